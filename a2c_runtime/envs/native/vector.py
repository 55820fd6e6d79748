"""A batch of native envs, stepped by one compiled call."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from a2c_runtime.envs.native.compiler import compile_for_cpu
from a2c_runtime.envs.native.physics import Physics
from a2c_runtime.envs.native.rng import counters
from a2c_runtime.envs.sync import Step
from a2c_runtime.errors import UserError


def advance_one(physics: Physics) -> Callable:
    """The function that moves env `i` on: a step, or a reset if its episode has ended."""
    reset, step = physics.reset, physics.step

    def advance(i: int, arrays: Any, limit: int) -> None:
        state, rng, elapsed, actions, obs, rewards, terminated, truncated = arrays
        if terminated[i] or truncated[i]:
            for column in range(state.shape[1]):
                state[i, column] = 0.0
            reset(state[i], obs[i], rng[i])
            elapsed[i], rewards[i], terminated[i], truncated[i] = 0, 0.0, False, False
        else:
            rewards[i], terminated[i] = step(state[i], actions[i], obs[i], rng[i])
            elapsed[i] += 1
            truncated[i] = elapsed[i] == limit

    return advance


class NativeEnvs(gym.vector.VectorEnv):
    def __init__(self, name: str, physics: Physics, num_envs: int, time_limit: int | None):
        self.name, self.num_envs = name, num_envs
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = physics.observation_space, physics.action_space
        self.observation_space = batch_space(physics.observation_space, num_envs)
        self.action_space = batch_space(physics.action_space, num_envs)
        self._limit = time_limit or -1
        self._arrays = self._place(
            np.zeros((num_envs, physics.state_size)),
            counters(None, num_envs),
            np.zeros(num_envs, np.int64),
            np.zeros(self.action_space.shape or (), self.action_space.dtype),
            physics.blank_obs(num_envs),
            np.zeros(num_envs),
            np.ones(num_envs, bool),
            np.zeros(num_envs, bool),
        )
        self.state, self._rng, _, self._actions, obs, rewards, self._terminated, truncated = self._arrays
        self._results: Step = obs.reshape(self.observation_space.shape), rewards, self._terminated, truncated, {}
        try:
            self._compile(advance_one(physics))
        except Exception as error:
            # Numba's report nests the first error inside one paragraph for each caller.
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            cause = next((line for line in lines if not line.startswith("Failed in")), repr(error))
            where = next((f" ({line.rstrip(':')})" for line in lines if line.startswith("File ")), "")
            if "vector.py" in where:
                where = " (it needs reset(state, obs, rng) and step(state, action, obs, rng) -> (reward, terminated))"
            raise UserError(f"{name} does not compile: {cause}{where}; --vector sync runs it as Python") from error

    def _place(self, *arrays: np.ndarray) -> tuple[Any, ...]:
        return arrays

    def _compile(self, advance: Callable) -> None:
        def advance_all(arrays: Any, limit: int, current: np.ndarray) -> None:
            for i in range(len(arrays[0])):
                current[0] = i
                advance(i, arrays, limit)

        self._current = np.zeros(1, np.int64)
        self._advance_all = compile_for_cpu(advance_all, (self._arrays, self._limit, self._current))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng[:] = self._place(counters(seed, self.num_envs))[0]
        self._terminated[:] = True
        return self.step(self._actions)[0], {}

    def step(self, actions: Any) -> Step:
        self._actions[...] = actions
        try:
            self._advance_all(self._arrays, self._limit, self._current)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise UserError(
                f"{self.name} (env {self._current[0]}) failed: {cause}; --vector sync shows where"
            ) from error
        return self._results
