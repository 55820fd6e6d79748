"""Take on a vector env that the user has already made."""

from typing import Any

from gymnasium.vector import VectorEnv

from a2c_runtime.envs.config import Envs
from a2c_runtime.errors import UserError
from a2c_runtime.settings.schema import RunArgs, flag


def is_vector_env(thing: Any) -> bool:
    """Whether this is a ready batch of envs, from Gymnasium or from elsewhere."""
    return isinstance(thing, VectorEnv)


def ready_envs(args: RunArgs, envs: Any, has_eval_env: bool = False) -> Envs:
    """With `has_eval_env`, evaluation needs no copy of these envs."""
    untouched = type(args)()  # type: ignore[call-arg]
    need_copies = () if has_eval_env else ("eval_every", "capture_video")
    for name in ("env_kwargs", "wrappers", "frame_stack", "obs_keys", "vector", *need_copies):
        if getattr(args, name) != getattr(untouched, name):
            raise UserError(f"{flag(name)} cannot apply to a ready VectorEnv: pass a function that makes one env")
    specs = [env.spec for env in getattr(envs.unwrapped, "envs", [])] or [envs.spec]
    limits = [spec and spec.max_episode_steps or 0 for spec in specs]
    time_limit = max(limits) if all(limits) else None
    if args.max_episode_steps and args.max_episode_steps != time_limit:
        raise UserError("--max-episode-steps cannot apply to a ready VectorEnv: give its envs a TimeLimit")
    return Envs(envs, "given", time_limit)
