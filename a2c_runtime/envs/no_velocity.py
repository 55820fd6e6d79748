"""Classic-control tasks whose velocities read 0, so that a policy needs memory. Importing this registers them.

The ids and what they hide are the RL Baselines3 Zoo's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator
from numpy import ndarray

from a2c_runtime.envs.native import Physics, classic


class HideVelocities(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    def __init__(self, env: gym.Env, hidden: tuple[int, ...]):
        gym.utils.RecordConstructorArgs.__init__(self, hidden=hidden)
        super().__init__(env)
        self.hidden = list(hidden)

    def observation(self, observation: ndarray) -> ndarray:
        observation = np.array(observation)
        observation[self.hidden] = 0
        return observation


@dataclass(frozen=True, kw_only=True)
class NoVelocity(Physics):
    """Native in a batch, and as a single env Gymnasium's own, which can be rendered."""

    stock: Callable[..., gym.Env]
    hidden: tuple[int, ...]

    def __call__(self, render_mode: str | None = None, **kwargs: Any) -> gym.Env:
        return HideVelocities(self.stock(render_mode=render_mode, **kwargs), self.hidden)


def _register(env_id: str, stock_id: str, hidden: tuple[int, ...]) -> None:
    if env_id in gym.registry:  # the Zoo's own, if it was imported first
        return
    spec = gym.spec(stock_id)
    stock: Any = load_env_creator(str(spec.entry_point))
    stock_reset, stock_step, size = classic.TASKS[str(spec.entry_point).rpartition(".")[2]]

    def reset(state: ndarray, obs: ndarray, rng: ndarray) -> None:
        stock_reset(state, obs, rng)
        for i in hidden:
            obs[i] = 0.0

    def step(state: ndarray, action: Any, obs: ndarray, rng: ndarray) -> tuple[float, bool]:
        outcome = stock_step(state, action, obs, rng)  # type: ignore[operator]
        for i in hidden:
            obs[i] = 0.0
        return outcome

    env = stock()
    physics: Any = NoVelocity(reset, step, size, env.observation_space, env.action_space, stock=stock, hidden=hidden)
    gym.register(env_id, physics, spec.reward_threshold, max_episode_steps=spec.max_episode_steps)


_register("CartPoleNoVel-v1", "CartPole-v1", (1, 3))
_register("PendulumNoVel-v1", "Pendulum-v1", (2,))
_register("MountainCarContinuousNoVel-v0", "MountainCarContinuous-v0", (1,))
