"""One env, as Gymnasium implements it, with a run's options applied."""

import copy
import dataclasses
import importlib
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from a2c_runtime.base.masks import MASK
from a2c_runtime.envs import atari
from a2c_runtime.envs.config import EnvConfig
from a2c_runtime.envs.tidy import failure, tidy
from a2c_runtime.errors import UserError, require
from a2c_runtime.settings.wrappers import Wrapper, read_wrapper


class Recipe:
    """A config with its names looked up, so that another process can build the same envs from a pickle of it."""

    def __init__(self, config: EnvConfig):
        self.config = config
        self.spec = None if config.factory else _find_spec(config.env_id)
        self.wrappers = list(map(_wrapper, config.wrappers))
        self.is_atari = self.spec is not None and atari.is_game(self.spec, config)

    def name(self, first: int, last: int | None = None) -> str:
        """What to call these envs in a message."""
        return f"{self.config.env_id} ({f'env {first}' if last in (None, first) else f'envs {first} to {last}'})"

    def is_importable(self) -> bool:
        """Whether another process finds the env by name alone, so that nothing of this program travels with it."""
        named = self.spec and (isinstance(self.spec.entry_point, str) or ":" in self.config.env_id)
        names = self.config.env_id, *self.config.wrappers
        return bool(named) and all(isinstance(name, str) and not name.startswith("__main__") for name in names)

    def build(self, index: int | None = None, render_mode: str | None = None) -> gym.Env:
        config = self.config
        name = config.env_id if index is None else self.name(index)
        try:
            if self.spec and ":" in config.env_id:  # in a worker too, for whatever else the module registers
                importlib.import_module(config.env_id.partition(":")[0])
            env = self._bare(render_mode)
            for wrapper in self.wrappers:
                env = wrapper(env)
            if not isinstance(env, gym.Env):
                raise UserError(f"a factory or wrapper must return a gymnasium.Env, not {type(env).__name__}")
            env = tidy(env, config, name)
            if config.max_episode_steps and (config.factory or self.is_atari):
                env = gym.wrappers.TimeLimit(env, config.max_episode_steps)
            frames = atari.frames(config) if self.is_atari else config.frame_stack
            padding = "zero" if self.is_atari else "reset"  # as ale-py's vector class does
            return _stack_frames(env, frames, padding) if frames > 1 else env
        except Exception as error:
            raise failure(f"{name} could not be created", error) from error

    def _bare(self, render_mode: str | None) -> gym.Env:
        config = self.config
        if config.factory:
            return config.factory(**config.env_kwargs)
        assert self.spec is not None
        kwargs: dict[str, Any] = config.env_kwargs | ({"render_mode": render_mode} if render_mode else {})
        if self.is_atari:
            return atari.make_game(self.spec, kwargs)
        if str(self.spec.entry_point).startswith("gymnasium.envs.box2d."):
            require("Box2D", "box2d")
        if str(self.spec.entry_point).startswith("gymnasium.envs.mujoco."):
            mujoco = require("mujoco", "mujoco")
            mujoco.set_mju_user_warning(mujoco.get_mju_user_warning() or _mujoco_warning)
        kwargs.setdefault("max_episode_steps", config.max_episode_steps)
        return gym.make(self.spec, **kwargs)


def make_env(config: EnvConfig, render_mode: str | None = None) -> gym.Env:
    """One env that gives the observations that training gets, for evaluation and videos."""
    if config.is_godot:
        raise UserError("a Godot game cannot run as a single env: export the policy and play it in the game")
    return Recipe(config).build(render_mode=render_mode)


def time_limit(env: gym.Env) -> int | None:
    """The tightest TimeLimit around `env`."""
    limits = []
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    return min(limits, default=None)


def _mujoco_warning(message: str) -> None:
    """MuJoCo would print it for every env, and write a log file into the current folder."""
    warnings.warn(message, DeprecationWarning if "deprecated" in message else RuntimeWarning, stacklevel=1)


def _stack_frames(env: gym.Env, frames: int, padding: str) -> gym.Env:
    single = env.observation_space
    env = gym.wrappers.FrameStackObservation(env, frames, padding_type=padding)
    stacked = env.observation_space
    if isinstance(single, gym.spaces.Dict) and isinstance(stacked, gym.spaces.Dict) and MASK in single.spaces:
        space = gym.spaces.Dict(list((stacked.spaces | {MASK: single[MASK]}).items()))
        return gym.wrappers.TransformObservation(env, lambda obs: obs | {MASK: obs[MASK][-1]}, space)
    return env


def _find_spec(env_id: str) -> EnvSpec:
    module, _, name = env_id.rpartition(":")
    if module:
        _load(module, "--env-id")
    elif name not in gym.registry:
        if name.startswith("ALE/") or "NoFrameskip-" in name:
            require("ale_py", "atari")
        elif name.startswith(("MiniGrid-", "BabyAI-")):
            require("minigrid", "minigrid")
        elif "NoVel" in name:
            importlib.import_module("a2c_runtime.envs.no_velocity")
    try:
        namespace, base, version = parse_env_id(name)
        spec = gym.spec(get_env_id(namespace, base, find_highest_version(namespace, base)) if version is None else name)
    except gym.error.Error as error:
        hint = "For an env of your own, use --env-id module:Name-v0"
        raise UserError(f"unknown env id {env_id!r}: {' '.join(str(error).split())} {hint}") from error
    entry_point = spec.entry_point
    if isinstance(entry_point, str) and entry_point.startswith("__main__:"):  # workers do not import the script
        entry_point = _load(entry_point, "--env-id")
    return dataclasses.replace(spec, entry_point=entry_point, order_enforce=False, disable_env_checker=True)


def _wrapper(wrapper: Wrapper) -> Callable[[gym.Env], gym.Env]:
    if not isinstance(wrapper, str):
        return wrapper
    name, arguments, keywords = read_wrapper(wrapper)
    function = _load(name, "--wrappers")
    return lambda env: function(env, *copy.deepcopy(arguments), **copy.deepcopy(keywords))  # no env shares a list


def _load(name: str, flag: str) -> Callable[..., Any]:
    """Import "module" or "module:attribute", from the current folder too."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise failure(f"{flag}: {name} could not be imported", error) from error
