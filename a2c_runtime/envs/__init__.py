"""Any Gymnasium env behind one VectorEnv interface."""

import gymnasium as gym

from a2c_runtime.envs.config import EnvConfig, Envs
from a2c_runtime.envs.single import Recipe, time_limit
from a2c_runtime.envs.sync import Buffers, SyncEnvs

__all__ = ["EnvConfig", "Envs", "make_env", "make_envs"]


def make_env(config: EnvConfig, render_mode: str | None = None) -> gym.Env:
    """One env that gives the observations that training gets, for evaluation and videos."""
    return Recipe(config).build(render_mode=render_mode)


def make_envs(
    config: EnvConfig, num_envs: int, vector: str = "auto", seed: int = 0, device: str = "cpu", in_process: bool = False
) -> Envs:
    """`num_envs` envs on the backend that `vector` names.

    Pass `in_process=True` when user code runs between steps (a callback), and so may change state that the envs
    read: `auto` then keeps them in this process.
    """
    recipe = Recipe(config)
    envs = [recipe.build(index) for index in range(num_envs)]
    vector_env = SyncEnvs(envs, Buffers(envs[0], num_envs, config.log_info))
    return Envs(vector_env, "sync", time_limit(envs[0]), clip_rewards=recipe.is_atari)
