"""SplitMix64: an env's whole generator is one counter, `rng[0]`, so it runs in Python, Numba and CUDA alike."""

import math

import numpy as np

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)


def uniform(rng: np.ndarray, low: float, high: float) -> float:
    """A float in [low, high)."""
    rng[0] += _INCREMENT
    return low + (high - low) * ((_mix(rng[0]) >> np.uint64(11)) * 2.0**-53)


def integer(rng: np.ndarray, low: int, high: int) -> int:
    """An int in [low, high)."""
    return low + int(uniform(rng, 0.0, high - low))


def normal(rng: np.ndarray, mean: float, std: float) -> float:
    radius = math.sqrt(-2.0 * math.log(1.0 - uniform(rng, 0.0, 1.0)))
    return mean + std * radius * math.cos(uniform(rng, 0.0, 2.0 * math.pi))


def counters(seed: int | None, count: int) -> np.ndarray:
    """The [count, 1] generators of envs seeded with seed, seed + 1 and so on, far apart in the sequence."""
    first = np.random.default_rng().integers(2**62) if seed is None else seed
    return _mix(np.uint64(first) + np.arange(count, dtype=np.uint64))[:, None]


def _mix(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND_MULTIPLIER
    return bits ^ (bits >> np.uint64(31))
