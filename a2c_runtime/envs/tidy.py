"""The wrapper that turns whatever an env returns into exactly what its spaces promise."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from a2c_runtime.base.masks import MASK, MASK_METHOD, as_array, flat_mask, mask_size, masks_are_asked_for
from a2c_runtime.envs.config import EPISODE, EnvConfig
from a2c_runtime.errors import UserError

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Tidy(gym.Wrapper):
    """Fresh observations of the space's shape and dtype, float rewards, bool flags and a short `info`.

    Of `info` there remain the action mask, as one flat bool array, and the forwarded keys and a monitor's
    score, as floats.
    Any failure becomes a UserError that starts with `name`.
    """

    def __init__(self, env: gym.Env, config: EnvConfig, name: str):
        super().__init__(env)
        self._name = name
        self._forwarded = config.log_info
        self._raw_info: Any = None
        self.observation_space = _kept(env.observation_space, config.obs_keys)
        self._convert = converter(self.observation_space, "observation")
        converter(env.action_space, "action")  # refuses a space that cannot be batched
        self._mask_size = mask_size(env.action_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        try:
            arguments: dict[str, Any] = {} if options is None else {"options": options}
            if seed is not None:
                # For envs that draw from np_random but take no seed, or do not pass it on.
                gym.Env.reset(self.unwrapped, seed=seed)
                parameters = inspect.signature(self.env.reset).parameters
                if "seed" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
                    arguments["seed"] = seed
            result = self.env.reset(**arguments)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise UserError("it must return (observation, info)")
            self._raw_info = result[1]
            return self._convert(result[0]), self._short_info(result[1])
        except Exception as error:
            raise failure(f"{self._name} failed in reset()", error) from error

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        try:
            result = self.env.step(action)
            if len(result) != 5:
                raise UserError("it must return (observation, reward, terminated, truncated, info)")
            obs, reward, terminated, truncated, info = result
            self._raw_info = info
            return (
                self._convert(obs),
                reward if type(reward) is float else one_number(reward, "the reward"),
                bool(terminated),
                bool(truncated),
                self._short_info(info) if info else {},
            )
        except Exception as error:
            raise failure(f"{self._name} failed in step()", error) from error

    def forward_info(self, key: str) -> float | None:
        """Keep `key` from now on, and return its value in the last info."""
        value = self._raw_info.get(key) if hasattr(self._raw_info, "get") else None
        number = None if value is None else one_number(value, f"{self._name}: info[{key!r}]")
        if key not in self._forwarded:
            self._forwarded = (*self._forwarded, key)
        return number

    def info_keys(self) -> list[str]:
        return list(map(str, self._raw_info)) if hasattr(self._raw_info, "keys") else []

    def _short_info(self, info: Any) -> dict[str, Any]:
        short: dict[str, Any] = {}
        if hasattr(info, "get"):
            for key in self._forwarded:
                if info.get(key) is not None:
                    short[key] = one_number(info[key], f"info[{key!r}]")
            if (score := info.get(EPISODE)) is not None and is_score(score):
                short[EPISODE] = {key: one_number(score[key], f"info[{EPISODE!r}][{key!r}]") for key in "rl"}
            if self._mask_size and info.get(MASK) is not None:
                short[MASK] = checked_mask(info[MASK], self.action_space, self._mask_size)
        return short


class TidyWithMasks(Tidy):
    """Also asks the env's `action_masks()`, on each step that leaves a choice and has no mask in its `info`."""

    def __init__(self, env: gym.Env, config: EnvConfig, name: str, ask: Callable[[], Any]):
        super().__init__(env, config, name)
        self._ask = ask

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(seed=seed, options=options)
        return obs, self._with_mask(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, terminated, truncated, info if terminated or truncated else self._with_mask(info)

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        if MASK not in info:
            try:
                info[MASK] = checked_mask(self._ask(), self.action_space, self._mask_size)
            except Exception as error:
                raise failure(f"{self._name} failed in {MASK_METHOD}()", error) from error
        return info


def tidy(env: gym.Env, config: EnvConfig, name: str) -> Tidy:
    ask = mask_method(env) if masks_are_asked_for(env.observation_space, env.action_space) else None
    return TidyWithMasks(env, config, name, ask) if ask else Tidy(env, config, name)


def mask_method(env: Any) -> Callable[[], Any] | None:
    """The `action_masks` of the outermost layer that has one."""
    while not callable(method := getattr(env, MASK_METHOD, None)) and isinstance(env, gym.Wrapper):
        env = env.env
    return method if callable(method) else None


def asks_for_masks(env: gym.Env) -> bool:
    while isinstance(env, gym.Wrapper) and not isinstance(env, Tidy):
        env = env.env
    return isinstance(env, TidyWithMasks)


def checked_mask(given: Any, space: gym.Space, size: int) -> np.ndarray:
    if (mask := flat_mask(given, space)).size != size:
        raise UserError(f"its {MASK} has {mask.size} entries, and {space} needs {size}")
    return mask


def is_score(value: Any) -> bool:
    """Whether this is what a monitor leaves in `info`. Some envs keep an episode's number under the same key."""
    return isinstance(value, dict) and "r" in value and "l" in value


def failure(what: str, error: BaseException) -> UserError:
    """One line that says what failed, why and where."""
    if isinstance(error, UserError):
        return UserError(f"{what}: {error}")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    cause = " ".join(str(error).split())
    return UserError(f"{what}: {type(error).__name__}: {cause} ({frame.filename}, line {frame.lineno})")


def _kept(space: gym.Space, keys: tuple[str, ...]) -> gym.Space:
    if not keys:
        return space
    if not isinstance(space, spaces.Dict):
        raise UserError(f"--obs-keys needs a Dict observation, and this one is {space}")
    if unknown := [key for key in keys if key not in space.spaces]:
        raise UserError(f"--obs-keys names {', '.join(unknown)}, but the observation's keys are {list(space)}")
    return spaces.Dict([(key, part) for key, part in space.items() if key in keys or key == MASK])


def converter(space: gym.Space, name: str) -> Callable[[Any], Any]:
    """A function that copies a value into the structure, shapes and dtypes of `space`."""
    if isinstance(space, spaces.Dict):
        by_key = {key: converter(part, f"{name}[{key!r}]") for key, part in space.items()}
        return lambda value: {key: convert(value[key]) for key, convert in by_key.items()}
    if isinstance(space, spaces.Tuple):
        in_order = [converter(part, f"{name}[{i}]") for i, part in enumerate(space)]
        return lambda value: tuple(convert(part) for convert, part in zip(in_order, value, strict=True))
    if not isinstance(space, ARRAY_SPACES):
        fix = "keep only the other keys with --obs-keys, or convert" if name.startswith("observation") else "convert"
        raise UserError(f"{name} is a {type(space).__name__}, which cannot be learned: {fix} it with --wrappers")
    shape, dtype = space.shape or (), np.dtype(space.dtype)
    squeezed = tuple(size for size in shape if size != 1)

    def convert(value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape:
            return value.copy()
        array = as_array(value)
        if array.shape != shape:
            # Only reshape where the order of the numbers is beyond doubt: (H, W, C) is not (C, H, W).
            given = array.squeeze().shape
            if given != squeezed and (array.size != np.prod(shape) or min(len(given), len(squeezed)) > 1):
                raise UserError(f"{name} has shape {array.shape}, but its space says {shape}")
            array = array.reshape(shape)
        if dtype.kind == "f" or array.dtype == dtype:
            return array.astype(dtype)[()]
        with np.errstate(invalid="ignore"):
            cast = array.astype(dtype)
        if (changed := cast != array).any():
            raise UserError(f"{name} holds {array[changed][0]}, which its space's {dtype} cannot: use a float32 Box")
        return cast[()]

    return convert


def one_number(value: Any, name: str) -> float:
    if isinstance(value, float | int):
        return float(value)
    try:
        return float(as_array(value).item())
    except (TypeError, ValueError):
        raise UserError(f"{name} must be one number, not {' '.join(repr(value).split()):.60}") from None
