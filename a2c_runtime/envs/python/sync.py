"""Envs stepped one after another into preallocated arrays. Each process of a pool runs one of these too."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import create_empty_array

from a2c_runtime.base.masks import MASK, mask_size
from a2c_runtime.base.trees import leaves
from a2c_runtime.envs.config import EPISODE, Transitions
from a2c_runtime.errors import UserError

SPARE_INFO_COLUMNS = 16  # memory that is shared with workers cannot grow once they have started


class Buffers:
    """Everything that a step returns, a row an env. `allocate` is called as `np.zeros` is."""

    def __init__(self, env: gym.Env, rows: int, log_info: Sequence[str], allocate: Callable[..., Any] = np.zeros):
        self.obs: Any = create_empty_array(env.observation_space, rows, allocate)
        self.rewards = allocate((rows,), dtype=np.float64)
        self.terminated = allocate((rows,), dtype=bool)
        self.truncated = allocate((rows,), dtype=bool)
        self.values = {key: allocate((rows,), dtype=np.float64) for key in log_info}
        self.values[MASK] = allocate((rows, mask_size(env.action_space)), dtype=bool)
        self._spare = [allocate((rows,), dtype=np.float64) for _ in range(SPARE_INFO_COLUMNS)]
        self.given = allocate((rows, len(self.values) + SPARE_INFO_COLUMNS + 1), dtype=bool)
        self._scores = allocate((rows, 2), dtype=np.float64)  # from monitors; the last column of `given` is theirs
        self._columns = {key: column for column, key in enumerate(self.values)}

    def add_info_column(self, key: str) -> None:
        if key in self.values:
            return
        if not self._spare:
            raise UserError(
                f"at most {SPARE_INFO_COLUMNS} keys of info can be read besides those that --log-info names: "
                f"add {key} to --log-info"
            )
        self._columns[key] = len(self.values)
        self.values[key] = self._spare.pop()

    def used(self) -> list[np.ndarray]:
        """The arrays that a step can write to."""
        flags = self.terminated, self.truncated, self.given
        return [x for x in (self.rewards, *leaves(self.obs), *flags, self._scores, *self.values.values()) if x.size]

    def put_info(self, row: int, info: dict[str, Any]) -> None:
        for key, value in info.items():
            if type(value) is dict:
                self._scores[row], self.given[row, -1] = (value["r"], value["l"]), True
            else:
                self.values[key][row] = value
                self.given[row, self._columns[key]] = True

    def results(self) -> Transitions:
        info: dict[str, Any] = {}
        if np.count_nonzero(self.given):
            for key, given in zip(self.values, self.given.T, strict=False):
                if np.count_nonzero(given):
                    info[key], info[f"_{key}"] = self.values[key], given
            if np.count_nonzero(scored := self.given[:, -1]):
                info[EPISODE], info[f"_{EPISODE}"] = {"r": self._scores[:, 0], "l": self._scores[:, 1]}, scored
        return self.obs, self.rewards, self.terminated, self.truncated, info


class SyncEnvs(gym.vector.SyncVectorEnv):
    """SyncVectorEnv over tidy envs, without its copies and its merging of infos."""

    def __init__(self, envs: Sequence[gym.Env], buffers: Buffers):
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise UserError("the env factory returned the same env twice: it must create a new one on each call")
        check_same_spaces([(env.observation_space, env.action_space) for env in envs])
        super().__init__([lambda env=env: env for env in envs], copy=False)  # type: ignore[misc]
        self.buffers = buffers
        self._ended = [False] * len(envs)
        self._put_obs = buffers.obs.__setitem__ if isinstance(buffers.obs, np.ndarray) else self._put_nested_obs

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.buffers.given.fill(False)
        for row, env in enumerate(self.envs):
            obs, info = env.reset(seed=None if seed is None else seed + row, options=options)
            self._put_obs(row, obs)
            self.buffers.put_info(row, info)
            self._ended[row] = False
        return self.buffers.obs, self.buffers.results()[-1]

    def step(self, actions: Any) -> Transitions:
        self.advance(actions)
        return self.buffers.results()

    def forward_info(self, key: str) -> dict[str, Any]:
        self.buffers.add_info_column(key)
        for row, number in enumerate(self.call("forward_info", key)):
            if number is not None:
                self.buffers.put_info(row, {key: number})
        return self.buffers.results()[-1]

    def info_keys(self) -> list[str]:
        return sorted(set().union(*self.call("info_keys")))

    def advance(self, actions: Any) -> None:
        """Step every env, and leave the results in the buffers."""
        buffers, ended, put_obs = self.buffers, self._ended, self._put_obs
        rewards, terminated, truncated = buffers.rewards, buffers.terminated, buffers.truncated
        buffers.given.fill(False)
        terminated.fill(False)
        truncated.fill(False)
        for row, (env, action) in enumerate(zip(self.envs, _rows(actions), strict=True)):
            if ended[row]:
                obs, info = env.reset()
                rewards[row], ended[row] = 0.0, False
            else:
                obs, rewards[row], is_terminal, is_cut, info = env.step(action)
                if is_terminal or is_cut:
                    terminated[row], truncated[row], ended[row] = is_terminal, is_cut, True
            put_obs(row, obs)
            if info:
                buffers.put_info(row, info)

    def _put_nested_obs(self, row: int, obs: Any) -> None:
        copy_into(self.buffers.obs, row, obs)


def copy_into(arrays: Any, where: Any, value: Any) -> None:
    """`arrays[where] = value`, through dicts and tuples."""
    if isinstance(arrays, np.ndarray):
        arrays[where] = value
    else:
        for key in arrays if isinstance(arrays, dict) else range(len(arrays)):
            copy_into(arrays[key], where, value[key])


def check_same_spaces(pairs: Sequence[tuple[gym.Space, gym.Space]]) -> None:
    for pair in pairs:
        if pair != pairs[0]:
            raise UserError(f"every copy of the env must have the same spaces, but one has {pairs[0]} and one {pair}")


def _rows(actions: Any) -> Iterable[Any]:
    """Each env's action, copied, since an env may keep it or write to it."""
    if isinstance(actions, dict):
        return (dict(zip(actions, row, strict=True)) for row in _rows(tuple(actions.values())))
    if isinstance(actions, tuple):
        return zip(*map(_rows, actions), strict=True)
    return np.array(actions)
