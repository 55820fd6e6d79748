"""A batch of native envs, stepped by one compiled call."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from a2c_runtime.base.masks import MASK, mask_size
from a2c_runtime.envs.config import Transitions
from a2c_runtime.envs.native.compiler import compile_for_cpu
from a2c_runtime.envs.native.kernel import COPIES, CURRENT, Arrays, Copy, cpu_kernel, params_table
from a2c_runtime.envs.native.parameters import as_params
from a2c_runtime.envs.native.physics import Physics, observations_in
from a2c_runtime.envs.native.rng import counters
from a2c_runtime.errors import UserError
from a2c_runtime.spaces import parts_of, storage_dtype


class NativeEnvs(gym.vector.VectorEnv):
    def __init__(self, name: str, physics: Physics, num_envs: int, time_limit: int | None):
        self.name, self.physics, self.num_envs = name, physics, num_envs
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = physics.observation_space, physics.action_space
        self.observation_space = batch_space(physics.observation_space, num_envs)
        self.action_space = batch_space(physics.action_space, num_envs)
        self._limit, self._params = time_limit or -1, as_params(physics.params)
        blank = Arrays(
            state=np.zeros((num_envs, physics.state_size)),
            rng=counters(None, num_envs),
            elapsed=np.zeros(num_envs, np.int64),
            actions=np.zeros(self.action_space.shape or (), self.action_space.dtype),
            obs=physics.blank_obs(num_envs),
            rewards=np.zeros(num_envs),
            terminated=np.ones(num_envs, bool),
            truncated=np.zeros(num_envs, bool),
            mask=np.ones((num_envs, mask_size(physics.action_space) if physics.action_mask else 1), bool),
            info=np.zeros((num_envs, len(physics.info_keys) or 1)),
        )
        self.arrays = arrays = Arrays(*map(self._place, blank))
        self.state, self.actions = arrays.state, arrays.actions
        self._masks = {MASK: arrays.mask} if physics.action_mask else {}
        info = {key: arrays.info[:, column] for column, key in enumerate(physics.info_keys)} | self._masks
        self._results = self._observations(blank.obs), arrays.rewards, arrays.terminated, arrays.truncated, info
        try:
            self._compile()
        except Exception as error:
            raise UserError(
                f"{name} does not compile: {_cause(error, physics)}; --vector sync runs it as Python"
            ) from error

    def _place(self, array: np.ndarray) -> Any:
        return array

    def _observations(self, rows: np.ndarray) -> Any:
        return observations_in(rows, self.single_observation_space)

    def _compile(self) -> None:
        obs, rewards, terminated, truncated, info = self._results
        parts = parts_of(self.single_observation_space, "observation")
        flag, number = np.dtype(bool), np.dtype(np.float32)
        self._copies = [Copy(rewards, number), Copy(terminated, flag), Copy(truncated, flag)]
        self._copies += [Copy(part.pick(obs), storage_dtype(part.space)) for part in parts]
        mask, mask_copy = obs[MASK] if isinstance(obs, dict) and MASK in obs else info.get(MASK), None
        if mask is not None and (size := mask_size(self.single_action_space)):
            if isinstance(mask, dict) or mask[0].size != size:
                raise UserError(f"obs[{MASK!r}] must be one array of {size} entries")
            mask_copy = len(self._copies)
            self._copies.append(Copy(mask, flag))
        self._copies += [Copy(info[key], number) for key in self.physics.info_keys]
        self._param_arrays = [np.asarray(value) for value in self._params]
        self._params_table = params_table(self._param_arrays)
        kernel = cpu_kernel(self.physics, self.arrays, self._params, self._copies, mask_copy)
        self.kernel, self._table = compile_for_cpu(kernel, (0,)), np.array(self.table(slice(None)), np.int64)
        self._table_address = self._table.ctypes.data

    def table(self, envs: slice, logs: Sequence[np.ndarray] = (), targets: Sequence[np.ndarray] = ()) -> list[int]:
        """For `kernel` to step `envs` by `actions`.

        A linked step fills `logs` (kernel.VALID and on), and `targets`: the reward, terminated, truncated, each part of
        the observation, the mask if there is one, and each number of `info`.
        """
        pairs = zip((copy.source for copy in self._copies), targets, strict=bool(targets))
        arrays = [array[envs] for array in (*self.arrays, *logs, *(array for pair in pairs for array in pair))]
        words = [len(arrays[0]), self._limit, 0, self._params_table.ctypes.data, *(x.ctypes.data for x in arrays)]
        return words + [0] * (COPIES + 2 * len(self._copies) - len(words))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.arrays.rng[:] = self._place(counters(seed, self.num_envs))
        self.arrays.terminated[:] = True
        return self.step(self.actions)[0], dict(self._masks)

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


def _cause(error: Exception, physics: Physics) -> str:
    """Numba's report nests the first error inside one paragraph for each caller."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    cause, *later = [line for line in lines if not line.startswith("Failed in")] or [repr(error)]
    if cause.endswith(":") and later:  # the call that it has no implementation of
        cause += f" {later[0].removeprefix('>>> ')}"
    where = next((line.rstrip(":") for line in lines if line.startswith("File ")), "")
    if str(Path("native", "kernel.py")) in where:
        where = f"it needs {physics.signatures()} -> (reward, terminated)"
    return f"{cause} ({where})" if where else cause
