"""The names that a script imports from a2c_runtime."""

from a2c_runtime.agent.actions import Actions, Distribution
from a2c_runtime.agent.any_distribution import entropy_of, sample_with
from a2c_runtime.agent.normalisers import ReturnScale
from a2c_runtime.agent.observations import Features, Observations
from a2c_runtime.base.trees import map_leaves
from a2c_runtime.capture.recurrence import unroll
from a2c_runtime.envs.buffers import Stored
from a2c_runtime.envs.tensors import TensorEnvs
from a2c_runtime.errors import UserError
from a2c_runtime.policy.policy import Policy, load_policy
from a2c_runtime.run.env_sources import EnvSource
from a2c_runtime.run.ranks import Ranks
from a2c_runtime.run.run import Callback, Result, Run
from a2c_runtime.settings.flags import run_command
from a2c_runtime.settings.schema import EnvFacts

__all__ = [
    "Actions",
    "Callback",
    "Distribution",
    "EnvFacts",
    "EnvSource",
    "Features",
    "Observations",
    "Policy",
    "Ranks",
    "Result",
    "ReturnScale",
    "Run",
    "Stored",
    "TensorEnvs",
    "UserError",
    "entropy_of",
    "load_policy",
    "map_leaves",
    "run_command",
    "sample_with",
    "unroll",
]
