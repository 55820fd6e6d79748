"""Stable-Baselines3."""

import functools
import sys
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import gymnasium as gym
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack, VecNormalize

from benchmarks import scoring
from benchmarks.peers.network import tune_torch
from benchmarks.workload import KeepGoing, Policy, Workload

ALGORITHMS = {"a2c": A2C, "ppo": PPO}
SHARED_SETTINGS = "learning_rate", "gamma", "gae_lambda", "ent_coef", "vf_coef", "max_grad_norm"


def annealed(start: float) -> Callable[[float], float]:
    return lambda remaining: start * remaining


def ppo(n_steps: int, batch_size: int, n_epochs: int, gamma: float, gae_lambda: float, **others: Any) -> dict[str, Any]:
    return dict(n_steps=n_steps, batch_size=batch_size, n_epochs=n_epochs, gamma=gamma, gae_lambda=gae_lambda, **others)


# The RL Baselines3 Zoo's tuned settings: envs, step budget, whether to normalise, and what differs from the defaults.
ZOO: dict[tuple[str, str], tuple[int, int, bool, dict[str, Any]]] = {
    ("CartPole-v1", "a2c"): (8, 500_000, False, {}),
    ("Acrobot-v1", "a2c"): (16, 500_000, True, {}),
    ("LunarLander-v3", "a2c"): (
        8,
        200_000,
        False,
        {"gamma": 0.995, "learning_rate": annealed(8.3e-4), "ent_coef": 1e-5},
    ),
    ("CartPole-v1", "ppo"): (
        8,
        100_000,
        False,
        ppo(32, 256, 20, 0.98, 0.8, learning_rate=annealed(1e-3), clip_range=annealed(0.2)),
    ),
    ("Acrobot-v1", "ppo"): (16, 1_000_000, True, ppo(256, 64, 4, 0.99, 0.94)),
    ("LunarLander-v3", "ppo"): (16, 1_000_000, False, ppo(1024, 64, 4, 0.999, 0.98, ent_coef=0.01)),
}


def default_score(env_id: str, algo: str, seed: int, total_timesteps: int) -> dict[str, float]:
    """Train with every setting at its default and score the greedy policy."""
    tune_torch(1)
    env = scoring.make_env(env_id)
    space = env.observation_space
    is_tuple = isinstance(space, gym.spaces.Tuple)
    env = gym.wrappers.FlattenObservation(env) if is_tuple else env
    model = ALGORITHMS[algo]("MlpPolicy", env, seed=seed, device="cpu")
    model.learn(total_timesteps)

    def act(obs: Any) -> Any:
        action = model.predict(gym.spaces.flatten(space, obs) if is_tuple else obs, deterministic=True)[0]
        return action if action.ndim else action.item()

    return {"score": scoring.score(act, env_id), "steps": model.num_timesteps}


class Hook(BaseCallback):
    """Asks `keep_going` after every update."""

    def __init__(self, keep_going: KeepGoing) -> None:
        super().__init__()
        self.keep_going, self.going = keep_going, True

    def _on_rollout_start(self) -> None:
        self.going = not self.model.num_timesteps or self.keep_going(self.model.num_timesteps)

    def _on_step(self) -> bool:
        return self.going


def make_envs(workload: Workload, subprocesses: bool) -> VecEnv:
    # Its default, forkserver, would import torch again in every worker; these workers never call it.
    start = {"start_method": "fork" if sys.platform == "linux" else None}
    vector: dict[str, Any] = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": start} if subprocesses else {}
    if not workload.atari_game:
        return make_vec_env(functools.partial(gym.make, workload.env_id), workload.num_envs, 0, **vector)
    game = functools.partial(gym.make, f"ale_py:{workload.env_id}", frameskip=1)
    return VecFrameStack(make_atari_env(game, workload.num_envs, 0, **vector), 4)


def settings_for(workload: Workload) -> dict[str, Any]:
    """By the names that Stable-Baselines3 and SBX share."""
    settings = {name: getattr(workload, name) for name in SHARED_SETTINGS} | {"n_steps": workload.num_steps, "seed": 0}
    if workload.algo == "a2c":
        return settings | {"use_rms_prop": False}
    size = workload.batch_size // workload.num_minibatches
    return settings | {"batch_size": size, "n_epochs": workload.update_epochs, "normalize_advantage": False}


def train(workload: Workload, keep_going: KeepGoing, threads: int = 1, subprocesses: bool = False) -> Policy:
    tune_torch(threads)
    network: dict[str, Any] = {"optimizer_kwargs": {"fused": True}}
    network |= {} if workload.atari_game else {"net_arch": list(workload.hidden_sizes)}
    policy = "CnnPolicy" if workload.atari_game else "MlpPolicy"
    with closing(make_envs(workload, subprocesses)) as envs:
        model = ALGORITHMS[workload.algo](policy, envs, policy_kwargs=network, device="cpu", **settings_for(workload))
        model.learn(sys.maxsize, Hook(keep_going))
    return lambda obs: model.predict(obs, deterministic=True)[0]


def solve(env_id: str, algo: str, seed: int, cap_seconds: float) -> dict[str, float]:
    """Train with the Zoo's settings until the last 100 episodes reach the env's threshold, or steps or time run out."""
    tune_torch(1)
    deadline = time.perf_counter() + cap_seconds
    num_envs, total_timesteps, normalize, settings = ZOO[env_id, algo]
    envs = make_vec_env(functools.partial(gym.make, env_id), num_envs, seed)
    envs = VecNormalize(envs, gamma=settings.get("gamma", 0.99)) if normalize else envs
    model = ALGORITHMS[algo]("MlpPolicy", envs, seed=seed, device="cpu", **settings)

    def solved() -> bool:
        returns = [episode["r"] for episode in model.ep_info_buffer or []]
        return len(returns) == 100 and sum(returns) / 100 >= scoring.threshold(env_id)

    model.learn(total_timesteps, Hook(lambda _: not solved() and time.perf_counter() < deadline))
    return {"solved": solved(), "steps": model.num_timesteps}
