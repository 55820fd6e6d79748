"""What defines a native env, and the ordinary Gymnasium env that runs the same functions as plain Python."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from a2c_runtime.base.masks import MASK, mask_size
from a2c_runtime.envs.native.parameters import as_params, overridden
from a2c_runtime.envs.native.rng import counters
from a2c_runtime.envs.tidy import ARRAY_SPACES
from a2c_runtime.errors import UserError


@dataclass(frozen=True, eq=False)
class Physics:
    """One env as plain functions, which write `state` (float64, zeroed before a reset) and `obs` in place.

    reset(state, obs, rng[, params])
    step(state, action, obs, rng[, params][, info]) -> (reward, terminated)
    action_mask(state, mask[, params])

    They take `params` if there are any, and `info` if there are `info_keys`.
    """

    reset: Callable[..., None]
    step: Callable[..., tuple[float, bool]]
    state_size: int
    observation_space: gym.Space
    action_space: gym.Space
    params: Mapping[str, Any] = field(default_factory=dict)  # numbers and arrays, which --env-kwargs replaces
    info_keys: tuple[str, ...] = ()  # the numbers that `step` may write, each 0 until it does
    action_mask: Callable[..., None] | None = None  # `mask` allows everything until it writes False

    def __post_init__(self) -> None:
        if not isinstance(self.action_space, ARRAY_SPACES):
            raise UserError(
                f"a native env's action is Box, Discrete, MultiDiscrete or MultiBinary, not {self.action_space}"
            )
        if self.action_mask and not mask_size(self.action_space):
            raise UserError(f"{self.action_space} has no choices to mask: leave action_mask out")
        if isinstance(self.info_keys, str) or MASK in self.info_keys or len({*self.info_keys}) < len(self.info_keys):
            raise UserError(f"info_keys must be a tuple of different names other than {MASK}, not {self.info_keys!r}")
        self.blank_obs(1)  # refuses a space that does not fit

    def __call__(self, render_mode: str | None = None, **kwargs: Any) -> gym.Env:
        """Serve as a Gymnasium entry point."""
        return PythonEnv(self.configured(kwargs))

    def configured(self, kwargs: Mapping[str, Any]) -> "Physics":
        return dataclasses.replace(self, params=overridden(self.params, kwargs))

    def signatures(self) -> str:
        params, info = ", params" * bool(self.params), ", info" * bool(self.info_keys)
        mask = f"action_mask(state, mask{params}), " * bool(self.action_mask)
        return f"{mask}reset(state, obs, rng{params}) and step(state, action, obs, rng{params}{info})"

    def blank_obs(self, count: int) -> np.ndarray:
        """Rows that can be written in place: a Discrete observation is `obs[0]`, and a Dict is a record."""
        return np.zeros(count, _row_type(self.observation_space))

    def info_type(self) -> np.dtype:
        """A record of float64s. It has one even where there are no keys, as nothing can be a view of no bytes."""
        return np.dtype([(key, np.float64) for key in self.info_keys or ("unused",)], align=True)


@dataclass(frozen=True)
class PhysicsMaker:
    """A function from --env-kwargs to Physics, for an env whose spaces or functions depend on them."""

    make: Callable[..., Physics]

    def __call__(self, render_mode: str | None = None, **kwargs: Any) -> gym.Env:
        return PythonEnv(self.configured(kwargs))

    def configured(self, kwargs: Mapping[str, Any]) -> Physics:
        if not isinstance(physics := self.make(**kwargs), Physics):
            raise UserError(f"the function given to native.register must return Physics, not {type(physics).__name__}")
        return physics


def register(env_id: str, physics: Physics | Callable[..., Physics], max_episode_steps: int | None = None) -> None:
    """Make `env_id` a Gymnasium id that also runs on the native backend."""
    entry_point: Any = physics if isinstance(physics, Physics) else PhysicsMaker(physics)
    gym.register(env_id, entry_point=entry_point, max_episode_steps=max_episode_steps)


def _row_type(space: gym.Space) -> np.dtype:
    if isinstance(space, spaces.Dict):
        return np.dtype([(key, _row_type(part)) for key, part in space.items()], align=True)
    if not isinstance(space, ARRAY_SPACES):
        raise UserError(
            f"a native env observes Box, Discrete, MultiDiscrete or MultiBinary spaces, or a Dict of them, not {space}"
        )
    return np.dtype((space.dtype, space.shape or (1,)))


def observations_in(rows: np.ndarray, space: Any) -> Any:
    """Views of `blank_obs` rows, nested and shaped as a batch of `space` is."""
    if isinstance(space, spaces.Dict):
        return {key: observations_in(rows[key], part) for key, part in space.items()}
    return rows if space.shape else rows[:, 0]


class PythonEnv(gym.Env):
    def __init__(self, physics: Physics):
        self.physics = physics
        self.observation_space, self.action_space = physics.observation_space, physics.action_space
        self.state = np.zeros(physics.state_size)
        rows = physics.blank_obs(1)
        self._obs = (rows.view(np.recarray) if rows.dtype.names else rows)[0]
        self._batch = observations_in(rows, self.observation_space)
        self._numbers = np.zeros(len(physics.info_keys))
        self._params = (as_params(physics.params),) if physics.params else ()
        self._info = (self._numbers.view(physics.info_type(), np.recarray)[0],) if physics.info_keys else ()
        self._mask_size = mask_size(self.action_space)
        self._rng = counters(None, 1)[0]

    @np.errstate(over="ignore")  # the generator's integers are meant to wrap
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._rng = counters(seed, 1)[0]
        self.state[:] = 0.0
        self.physics.reset(self.state, self._obs, self._rng, *self._params)
        return _first(self._batch), self._mask(False)

    @np.errstate(over="ignore")
    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._numbers[:] = 0.0
        reward, terminated = self.physics.step(self.state, action, self._obs, self._rng, *self._params, *self._info)
        info = dict(zip(self.physics.info_keys, self._numbers.tolist(), strict=True)) | self._mask(terminated)
        return _first(self._batch), float(reward), bool(terminated), False, info

    def _mask(self, terminated: bool) -> dict[str, Any]:
        if self.physics.action_mask is None:
            return {}
        mask = np.ones(self._mask_size, bool)
        if not terminated:
            self.physics.action_mask(self.state, mask, *self._params)
        return {MASK: mask}


def _first(batch: Any) -> Any:
    return {key: _first(part) for key, part in batch.items()} if isinstance(batch, dict) else batch[0].copy()
