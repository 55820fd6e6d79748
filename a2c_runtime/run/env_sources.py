"""Which env trains and which evaluates, from the settings and from what was passed to `train`."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from a2c_runtime.envs import EnvConfig, Envs
from a2c_runtime.envs.adopt import is_vector_env, ready_envs
from a2c_runtime.errors import UserError
from a2c_runtime.settings.schema import RunArgs
from a2c_runtime.spaces import describe, parts_of, rebuild

EnvSource = Callable[[], gym.Env] | VectorEnv | None
ENV_SETTINGS = ("env_id", "env_kwargs", "wrappers", "frame_stack", "max_episode_steps", "obs_keys", "log_info")
EVAL_ENV_SETTINGS = ("eval_env_id", "eval_env_kwargs")
SPACES = ("observation_space", "action_space")


@dataclass(frozen=True)
class EvalEnv:
    """With neither `config` nor `ready`, training's own envs are evaluated on once it has ended."""

    config: EnvConfig | None = None
    ready: Envs | None = None
    is_separate: bool = False
    from_python: bool = False


def refuse_unless_source(name: str, env: Any) -> None:
    if not (env is None or is_vector_env(env) or callable(env)):
        raise UserError(f"{name} must be a VectorEnv, or a function that makes one env, such as lambda: MyEnv()")


def env_config(args: RunArgs, factory: Callable[[], Any] | None = None) -> EnvConfig:
    return EnvConfig(**{name: getattr(args, name) for name in ENV_SETTINGS}, factory=factory)


def eval_config(args: RunArgs, training: EnvConfig) -> EnvConfig:
    """Training's arguments apply only to training's env. Its wrappers apply to both, since they shape the spaces."""
    if args.eval_env_id and (args.eval_env_id != training.env_id or training.factory):
        return dataclasses.replace(training, env_id=args.eval_env_id, env_kwargs=args.eval_env_kwargs, factory=None)
    return dataclasses.replace(training, env_kwargs=training.env_kwargs | args.eval_env_kwargs)


def choose_eval_env(args: RunArgs, env: Any, eval_env: Any) -> EvalEnv:
    is_ready, is_separate = is_vector_env(env), bool(args.eval_env_id or args.eval_env_kwargs)
    if is_vector_env(eval_env) and eval_env is not env:
        if args.eval_env_kwargs or args.capture_video:
            unusable = "--eval-env-kwargs" if args.eval_env_kwargs else "--capture-video"
            raise UserError(f"{unusable} cannot apply to a ready eval_env: pass a function that makes one env")
        return EvalEnv(None, ready_envs(type(args)(), eval_env), True, True)  # type: ignore[call-arg]
    if eval_env is not None and not is_vector_env(eval_env):
        name, kwargs = args.eval_env_id or "eval_env", args.eval_env_kwargs
        config = dataclasses.replace(env_config(args, eval_env), env_id=name, env_kwargs=kwargs)
        return EvalEnv(config, None, True, True)
    if is_ready and not args.eval_env_id:
        if args.eval_env_kwargs:
            raise UserError("--eval-env-kwargs cannot apply to a ready VectorEnv: pass eval_env or --eval-env-id")
        return EvalEnv()
    config = eval_config(args, env_config(args, None if is_ready else env))
    if not config.is_godot:
        return EvalEnv(config, None, is_separate)
    if is_separate:
        raise UserError("a Godot game is evaluated as it was trained: leave out --eval-env-id and --eval-env-kwargs")
    if args.eval_every or args.capture_video:
        raise UserError("a Godot game has no spare envs for --eval-every or --capture-video: leave them out")
    return EvalEnv()


def refuse_other_space(name: str, saved: gym.Space, found: gym.Space, exact: bool) -> None:
    if not _fits(name, saved, found, exact):
        message = f"the checkpoint's {name} is {saved} but the env's is {found}: use the env that it was trained on"
        raise UserError(" ".join(message.split()))


def refuse_other_eval_spaces(training: VectorEnv, evaluation: VectorEnv) -> None:
    for name in SPACES:
        own, other = (rebuild(describe(getattr(envs, f"single_{name}"))) for envs in (training, evaluation))
        if not _fits(name, own, other, exact=False):
            message = f"the evaluation env's {name} is {other} but training's is {own}: give both the same shapes"
            raise UserError(" ".join(message.split()))


def _fits(name: str, saved: gym.Space, found: gym.Space, exact: bool) -> bool:
    """Unless `exact`, bounds may differ, as they do between variants of an env."""
    alike = type(saved) is type(found) and saved.shape == found.shape
    fits = saved == found if exact else alike and gym.spaces.flatdim(saved) == gym.spaces.flatdim(found)
    # Dict spaces compare equal whatever the order of their keys, which is the order of the network's inputs and heads.
    return fits and [part.path for part in parts_of(saved, name)] == [part.path for part in parts_of(found, name)]
