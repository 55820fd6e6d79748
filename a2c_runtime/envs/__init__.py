"""Any Gymnasium env behind one VectorEnv interface. docs/environments.md describes the backends."""

from a2c_runtime.envs.choose import make_envs
from a2c_runtime.envs.config import EnvConfig, Envs, ForwardsInfo
from a2c_runtime.envs.single import make_env

__all__ = ["EnvConfig", "Envs", "ForwardsInfo", "make_env", "make_envs"]
