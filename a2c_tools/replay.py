"""The flags with which a tool loads a trained policy and makes its env again."""

import dataclasses
from contextlib import closing

from a2c_runtime.envs import EnvConfig, make_envs
from a2c_runtime.errors import UserError
from a2c_runtime.policy.policy import Policy
from a2c_runtime.run.setup import ENV_SETTINGS, env_config, refuse_other_space
from a2c_runtime.settings.flags import merged, read_flags
from a2c_runtime.settings.resolving import refuse_unless_given
from a2c_runtime.settings.schema import flag
from a2c_runtime.spaces import describe, rebuild


def env_of(policy: Policy, flags: list[str]) -> EnvConfig:
    """The env that the policy was trained on, with the changes that the trainer's env flags in `flags` make."""
    given = read_flags(type(policy.args), flags)
    for name in sorted(given.keys() - set(ENV_SETTINGS)):
        raise UserError(f"{flag(name)} is a flag of the trainer, and not of this tool: see --help")
    if policy.env_from_python and "env_id" not in given:
        raise UserError("this run's env came from Python: register it, and name it with --env-id module:Name-v0")
    refuse_unless_given(policy.args, given)
    config = env_config(dataclasses.replace(policy.args, **merged(policy.args.settings(), given)))
    if config.is_godot:
        raise UserError("the tools cannot play a Godot game: export the policy and play it in the game")
    with closing(make_envs(config, 1, "sync").vector_env) as envs:
        for name in ("observation_space", "action_space"):
            found = rebuild(describe(getattr(envs, f"single_{name}")))
            refuse_other_space(name, getattr(policy, name), found, exact=False)
    return config
