"""The interquartile mean of runs' scores with its bootstrap interval, as Agarwal et al. (2021) recommend."""

from typing import NamedTuple

import numpy as np

RESAMPLES, CONFIDENCE = 10_000, 0.95
MOST_DRAWN_AT_ONCE = 2**22


class Estimate(NamedTuple):
    middle: float
    low: float
    high: float


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Along the last axis, without the lowest and the highest quarter, rounded down."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def estimate(scores: np.ndarray) -> Estimate:
    """Of [envs, seeds], all together. Seeds are drawn again within each env, so every env keeps its weight."""
    generator, (envs, seeds) = np.random.default_rng(0), scores.shape
    at_once, means = max(1, MOST_DRAWN_AT_ONCE // scores.size), []
    for start in range(0, RESAMPLES, at_once):
        picks = generator.integers(seeds, size=(min(at_once, RESAMPLES - start), envs, seeds))
        means.append(interquartile_mean(scores[np.arange(envs)[:, None], picks].reshape(len(picks), -1)))
    low, high = np.quantile(np.concatenate(means), [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Estimate(float(interquartile_mean(scores.ravel())), float(low), float(high))
