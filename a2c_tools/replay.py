"""The flags with which a tool loads a trained policy and makes its env again."""

import dataclasses
import sys
from contextlib import closing

from a2c_runtime.envs import EnvConfig, make_envs
from a2c_runtime.errors import UserError
from a2c_runtime.policy.policy import Policy
from a2c_runtime.policy.statistics import LACKING, Normalisers
from a2c_runtime.run.env_sources import (
    ENV_SETTINGS,
    EVAL_ENV_SETTINGS,
    SPACES,
    env_config,
    eval_config,
    refuse_other_space,
)
from a2c_runtime.settings.flags import merged, read_flags
from a2c_runtime.settings.resolving import refuse_unless_given
from a2c_runtime.settings.schema import flag
from a2c_runtime.spaces import describe, rebuild


def env_of(policy: Policy, flags: list[str], held_out: bool = False) -> EnvConfig:
    """The env that the policy was trained on, with the changes that the trainer's env flags in `flags` make.

    With `held_out`, the one that it was evaluated on, unless the flags ask for another.
    """
    given, stored = read_flags(type(policy.args), flags), policy.args
    for name in sorted(given.keys() - {*ENV_SETTINGS, *EVAL_ENV_SETTINGS}):
        raise UserError(f"{flag(name)} is a flag of the trainer, and not of this tool: see --help")
    args = dataclasses.replace(stored, **merged(stored.settings(), given))
    is_other_env = args.env_id != stored.env_id and not policy.env_from_python or "env_kwargs" in given
    is_other_env |= "env_id" in given and bool(stored.eval_env_id)
    if given.keys() & set(EVAL_ENV_SETTINGS) or held_out and not is_other_env:
        config = eval_config(args, env_config(args))
        unused = {"env_id", "env_kwargs"} if args.eval_env_id not in (None, args.env_id) else set()
    else:
        config, unused = env_config(args), set(EVAL_ENV_SETTINGS)
    if policy.env_from_python and "env_id" not in {*given, *unused}:
        raise UserError("this run's env came from Python: register it, and name it with --env-id module:Name-v0")
    refuse_unless_given(stored, {*given, *unused})
    if config.is_godot:
        raise UserError("the tools cannot play a Godot game: export the policy and play it in the game")
    with closing(make_envs(config, 1, "sync").vector_env) as envs:
        for name in SPACES:
            found = rebuild(describe(getattr(envs, f"single_{name}")))
            refuse_other_space(name, getattr(policy, name), found, exact=False)
        if policy.observation_statistics and not Normalisers(envs):
            print(f"warning: {LACKING}: add it with --wrappers", file=sys.stderr)
    return config
