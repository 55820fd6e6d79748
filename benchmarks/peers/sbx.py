"""SBX: Stable-Baselines3's PPO, with its networks and updates in JAX."""

import sys
from contextlib import closing

from benchmarks.peers.sb3 import Hook, make_envs, settings_for
from benchmarks.workload import KeepGoing, Policy, Workload


def train(workload: Workload, keep_going: KeepGoing, subprocesses: bool = False) -> Policy:
    with closing(make_envs(workload, subprocesses)) as envs:
        from sbx import PPO

        model = PPO(
            "MlpPolicy", envs, policy_kwargs={"net_arch": list(workload.hidden_sizes)}, **settings_for(workload)
        )
        model.learn(sys.maxsize, Hook(keep_going))
    return lambda obs: model.predict(obs, deterministic=True)[0]
