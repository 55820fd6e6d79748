"""The envs that a run's settings ask for, or the ready ones that it was given."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from a2c_runtime.envs import EnvConfig, Envs
from a2c_runtime.errors import UserError
from a2c_runtime.settings.schema import RunArgs, flag
from a2c_runtime.spaces import parts_of

EnvSource = Callable[[], gym.Env] | VectorEnv | None
ENV_SETTINGS = ("env_id", "env_kwargs", "wrappers", "frame_stack", "max_episode_steps", "obs_keys", "log_info")


def env_config(args: RunArgs, factory: Callable[[], Any] | None = None) -> EnvConfig:
    return EnvConfig(**{name: getattr(args, name) for name in ENV_SETTINGS}, factory=factory)


def ready_envs(args: RunArgs, envs: VectorEnv) -> Envs:
    untouched = type(args)()  # type: ignore[call-arg]
    for name in ("env_kwargs", "wrappers", "frame_stack", "obs_keys", "vector", "eval_every", "capture_video"):
        if getattr(args, name) != getattr(untouched, name):
            raise UserError(f"{flag(name)} cannot apply to a ready VectorEnv: pass a function that makes one env")
    specs = [env.spec for env in getattr(envs.unwrapped, "envs", [])] or [envs.spec]
    limits = [spec and spec.max_episode_steps or 0 for spec in specs]
    time_limit = max(limits) if all(limits) else None
    if args.max_episode_steps and args.max_episode_steps != time_limit:
        raise UserError("--max-episode-steps cannot apply to a ready VectorEnv: give its envs a TimeLimit")
    return Envs(envs, "given", time_limit)


def refuse_other_space(name: str, saved: gym.Space, found: gym.Space, exact: bool) -> None:
    """Unless `exact`, bounds may differ, as they do between variants of an env."""
    alike = type(saved) is type(found) and saved.shape == found.shape
    fits = saved == found if exact else alike and gym.spaces.flatdim(saved) == gym.spaces.flatdim(found)
    # Dict spaces compare equal whatever the order of their keys, which is the order of the network's inputs and heads.
    if not fits or [part.path for part in parts_of(saved, name)] != [part.path for part in parts_of(found, name)]:
        message = f"the checkpoint's {name} is {saved} but the env's is {found}: use the env that it was trained on"
        raise UserError(" ".join(message.split()))
