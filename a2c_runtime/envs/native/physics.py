"""What defines a native env, and the ordinary Gymnasium env that runs the same functions as plain Python."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from a2c_runtime.envs.native.rng import counters
from a2c_runtime.envs.tidy import ARRAY_SPACES
from a2c_runtime.errors import UserError


@dataclass(frozen=True)
class Physics:
    """One env as two functions, which write `state` (float64, zeroed before a reset) and `obs` in place.

    reset(state, obs, rng)
    step(state, action, obs, rng) -> (reward, terminated)
    """

    reset: Callable[..., None]
    step: Callable[..., tuple[float, bool]]
    state_size: int
    observation_space: gym.Space
    action_space: gym.Space

    def __post_init__(self) -> None:
        for space in (self.observation_space, self.action_space):
            if not isinstance(space, ARRAY_SPACES):
                raise UserError(f"a native env takes Box, Discrete, MultiDiscrete or MultiBinary spaces, not {space}")

    def __call__(self, render_mode: str | None = None) -> gym.Env:
        """Serve as a Gymnasium entry point."""
        return PythonEnv(self)

    def blank_obs(self, count: int) -> np.ndarray:
        """Rows that can be written in place: a Discrete observation is `obs[0]`."""
        return np.zeros((count, *(self.observation_space.shape or (1,))), self.observation_space.dtype)


def register(env_id: str, physics: Physics, max_episode_steps: int | None = None) -> None:
    """Make `env_id` a Gymnasium id that also runs on the native backend."""
    gym.register(env_id, entry_point=physics, max_episode_steps=max_episode_steps)  # type: ignore[arg-type]


class PythonEnv(gym.Env):
    def __init__(self, physics: Physics):
        self.physics = physics
        self.observation_space, self.action_space = physics.observation_space, physics.action_space
        self.state = np.zeros(physics.state_size)
        self._obs = physics.blank_obs(1)[0]
        self._rng = counters(None, 1)[0]

    @np.errstate(over="ignore")  # the generator's integers are meant to wrap
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._rng = counters(seed, 1)[0]
        self.state[:] = 0.0
        self.physics.reset(self.state, self._obs, self._rng)
        return self._observation(), {}

    @np.errstate(over="ignore")
    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward, terminated = self.physics.step(self.state, action, self._obs, self._rng)
        return self._observation(), float(reward), bool(terminated), False, {}

    def _observation(self) -> Any:
        return self._obs.copy() if self.observation_space.shape else self._obs[0]
