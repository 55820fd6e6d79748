"""A batch of native envs, stepped by one compiled call."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from a2c_runtime.envs.config import Transitions
from a2c_runtime.envs.native.compiler import array_at, compile_for_cpu
from a2c_runtime.envs.native.physics import Physics
from a2c_runtime.envs.native.rng import counters
from a2c_runtime.errors import UserError
from a2c_runtime.spaces import storage_dtype

# The words of a kernel's table: three numbers, then the addresses of the envs' own arrays, then those of a record.
COUNT, LIMIT, CURRENT = range(3)
STATE, RNG, ELAPSED, ACTIONS, OBS, REWARDS, TERMINATED, TRUNCATED = range(3, 11)
OUT_REWARD, OUT_TERMINATED, OUT_TRUNCATED, OUT_VALID, OUT_OBS, LOG_REWARD, LOG_ENDED, LOG_VALID, WORDS = range(11, 20)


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


def cpu_kernel(advance: Callable, arrays: tuple[np.ndarray, ...], stored: np.dtype) -> Callable:
    """The function that moves some envs on. It takes the address of a table, so that machine code can call it.

    If the table has a record, the results are also written there: for the step function, and for the log of episodes.
    """
    state_size, action_shape, obs_shape = arrays[0].shape[1], arrays[3].shape[1:], arrays[4].shape[1:]
    action_type, obs_type, obs_size = arrays[3].dtype, arrays[4].dtype, arrays[4][0].size

    def advance_many(address: int) -> int:
        table = array_at(address, (WORDS,), np.int64)
        count, limit, recording = table[COUNT], table[LIMIT], table[OUT_OBS] != 0
        rewards = array_at(table[REWARDS], (count,), np.float64)
        terminated = array_at(table[TERMINATED], (count,), np.bool_)
        truncated = array_at(table[TRUNCATED], (count,), np.bool_)
        own = (
            array_at(table[STATE], (count, state_size), np.float64),
            array_at(table[RNG], (count, 1), np.uint64),
            array_at(table[ELAPSED], (count,), np.int64),
            array_at(table[ACTIONS], (count, *action_shape), action_type),
            array_at(table[OBS], (count, *obs_shape), obs_type),
            rewards,
            terminated,
            truncated,
        )
        valid, ended = array_at(table[OUT_VALID], (count,), np.bool_), array_at(table[LOG_ENDED], (count,), np.bool_)
        for i in range(count * recording):
            valid[i] = not (terminated[i] | truncated[i])
        for i in range(count):
            table[CURRENT] = i
            advance(i, own, limit)
        if recording:
            for i in range(count):
                ended[i] = terminated[i] | truncated[i]
            record(table[OUT_OBS], array_at(table[OBS], (count * obs_size,), obs_type), stored)
            record(table[OUT_REWARD], rewards, np.float32)
            record(table[OUT_TERMINATED], terminated, np.bool_)
            record(table[OUT_TRUNCATED], truncated, np.bool_)
            record(table[LOG_REWARD], rewards, np.float32)
            record(table[LOG_VALID], valid, np.bool_)
        return 0

    def record(address: int, values: np.ndarray, dtype: Any) -> None:
        row = array_at(address, values.shape, dtype)
        for i in range(len(values)):
            row[i] = values[i]

    return advance_many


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
        self.state, self._rng, elapsed, self.actions, obs, rewards, self._terminated, self._truncated = self._arrays
        self.memory = self.state, self._rng, elapsed, obs, self._terminated, self._truncated  # what steps depend on
        self._results: Transitions = (
            obs.reshape(self.observation_space.shape),
            rewards,
            self._terminated,
            self._truncated,
            {},
        )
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
        kernel = cpu_kernel(advance, self._arrays, storage_dtype(self.single_observation_space))
        self.kernel, self._table = compile_for_cpu(kernel, (0,)), np.array(self.table(slice(None)), np.int64)
        self._table_address = self._table.ctypes.data

    def table(self, envs: slice, record: Sequence[np.ndarray] = ()) -> list[int]:
        """For `kernel` to step `envs` by `actions`."""
        arrays = [array[envs] for array in self._arrays]
        words = [len(arrays[0]), self._limit, 0, *(array.ctypes.data for array in (*arrays, *record))]
        return words + [0] * (WORDS - len(words))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng[:] = self._place(counters(seed, self.num_envs))[0]
        self._terminated[:] = True
        return self.step(self.actions)[0], {}

    def step(self, actions: Any) -> Transitions:
        self.actions[...] = actions
        try:
            self.kernel.call(self._table_address)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise UserError(
                f"{self.name} (env {self._table[CURRENT]}) failed: {cause}; --vector sync shows where"
            ) from error
        return self._results
