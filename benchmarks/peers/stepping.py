"""Stepping envs with random actions and no agent: the ceiling for a trainer on that backend."""

from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.workload import KeepGoing, Workload


def make_envs(workload: Workload, vector: str, threads: int = 0) -> Any:
    """`gymnasium` is its stock SyncVectorEnv, `entry-point` the env's own vector class, `sync` a2c-vec's."""
    if vector == "envpool":
        import envpool

        return envpool.make_gymnasium(workload.env_id, num_envs=workload.num_envs, num_threads=threads, seed=0)
    if vector == "sync":
        from a2c_runtime import envs

        return envs.make_envs(envs.EnvConfig(workload.env_id), workload.num_envs, "sync").vector_env
    if workload.atari_game:
        from ale_py.vector_env import AtariVectorEnv

        return AtariVectorEnv(workload.atari_game.lower(), workload.num_envs)
    mode = "sync" if vector == "gymnasium" else "vector_entry_point"
    return gym.make_vec(workload.env_id, workload.num_envs, vectorization_mode=mode)


def train(workload: Workload, keep_going: KeepGoing, vector: str, threads: int = 0) -> None:
    with closing(make_envs(workload, vector, threads)) as envs:
        space = gym.vector.utils.batch_space(envs.single_action_space, workload.num_envs)
        space.seed(0)
        actions = [space.sample() for _ in range(256)]
        envs.reset()
        steps = resetting = 0
        while True:
            for action in actions:
                _, _, terminated, truncated, _ = envs.step(action)
                steps += workload.num_envs - resetting
                resetting = int(np.count_nonzero(terminated | truncated))
                if not keep_going(steps):
                    return
