"""Score a policy on whole episodes."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv

from a2c_runtime.base.trees import leaves, map_leaves
from a2c_runtime.envs import EnvConfig, make_envs
from a2c_runtime.envs.buffers import to_numpy
from a2c_runtime.policy.policy import Policy

MOST_ENVS = 16


class Scores(NamedTuple):
    returns: np.ndarray
    lengths: np.ndarray


class Transition(NamedTuple):
    obs: Any
    reward: float
    next_obs: Any
    terminated: bool


def play(policy: Policy, env: gym.Env, seed: int, max_steps: int, greedy: bool = True) -> Iterator[Transition]:
    """One episode of one env, step by step."""
    obs, info = env.reset(seed=seed)
    episode = policy.episode()
    for _ in range(max_steps):
        next_obs, reward, terminated, truncated, info = env.step(episode.act(obs, info.get("action_mask"), greedy))
        yield Transition(obs, float(reward), next_obs, terminated)
        if terminated or truncated:
            return
        obs = next_obs


def evaluate(
    policy: Policy, config: EnvConfig, episodes: int, seed: int, max_steps: int, greedy: bool = True
) -> Scores:
    """On fresh copies of Gymnasium's own env. Episode i is seeded with seed + i."""
    rounds = -(-episodes // MOST_ENVS)
    with closing(make_envs(config, -(-episodes // rounds), "sync", seed).vector_env) as envs:
        return evaluate_on(policy, envs, episodes, seed, max_steps, greedy)


def evaluate_on(
    policy: Policy, envs: VectorEnv, episodes: int, seed: int, max_steps: int, greedy: bool = True
) -> Scores:
    """Every episode that counts is chosen before it starts, so short ones are not favoured."""
    returns, lengths = [], []
    for first in range(0, episodes, envs.num_envs):
        obs, info = envs.reset(seed=seed + first)
        device = next((leaf.device for leaf in leaves(obs) if isinstance(leaf, torch.Tensor)), None)
        playing = np.arange(envs.num_envs) < episodes - first
        total, length = np.zeros(envs.num_envs), np.zeros(envs.num_envs, int)
        episode = policy.episode()
        for _ in range(max_steps):
            if device:
                actions = episode.act_batch(map_leaves(to_numpy, obs), map_leaves(to_numpy, info), greedy, playing)
                actions = map_leaves(lambda action: torch.as_tensor(action, device=device), actions)  # noqa: B023
            else:
                actions = episode.act_batch(obs, info, greedy, playing)
            obs, rewards, terminated, truncated, info = envs.step(actions)
            total += to_numpy(rewards) * playing
            length += playing
            playing = playing & ~np.logical_or(to_numpy(terminated), to_numpy(truncated))
            if not playing.any():
                break
        returns.append(total)
        lengths.append(length)
    return Scores(np.concatenate(returns)[:episodes], np.concatenate(lengths)[:episodes])
