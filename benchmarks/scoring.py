"""The one evaluation that scores every library's final policy."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

FIRST_EVALUATION_SEED = 1_000_000
TIME_LIMITS = {"CliffWalking-v1": 200}  # it has none, so a lost greedy policy would never finish
EPISODES = {"Blackjack-v1": 10_000, "ALE/Pong-v5": 10}  # a hand says almost nothing; a game is long
EPISODES |= {"FrozenLake-v1": 1000, "FrozenLake8x8-v1": 500, "MiniGrid-Empty-5x5-v0": 20}


def make_env(env_id: str) -> gym.Env:
    module = "ale_py:" if env_id.startswith("ALE/") else "minigrid:" if env_id.startswith("MiniGrid-") else ""
    module = "a2c_runtime.envs.no_velocity:" if "NoVel" in env_id else module
    return gym.make(module + env_id, max_episode_steps=TIME_LIMITS.get(env_id))


def score(act: Callable[[Any], Any], env_id: str) -> float:
    """Mean return of `act` (one raw observation -> action) on Gymnasium's own env, from fixed seeds."""
    return mean_return(lambda obs, info: act(obs), env_id)


def score_with_memory(new_episode: Callable[[], Any], env_id: str) -> float:
    """The same, acting through a `new_episode()` after each reset."""
    episodes: list[Any] = []
    return mean_return(lambda obs, info: episodes[-1].act(obs), env_id, lambda: episodes.append(new_episode()))


def mean_return(act: Callable[[Any, dict], Any], env_id: str, on_reset: Callable[[], None] = lambda: None) -> float:
    episodes, total = EPISODES.get(env_id, 100), 0.0
    with make_env(env_id) as env:
        for episode in range(episodes):
            obs, info = env.reset(seed=FIRST_EVALUATION_SEED + episode)
            on_reset()
            done = False
            while not done:
                obs, reward, terminated, truncated, info = env.step(act(obs, info))
                total += float(reward)
                done = terminated or truncated
    return total / episodes


def random_score(env_id: str, seed: int) -> dict[str, float]:
    """Uniform over the actions that the env's mask allows."""
    with make_env(env_id) as env:
        actions = env.action_space
    actions.seed(seed)
    return {"score": mean_return(lambda obs, info: actions.sample(info.get("action_mask")), env_id)}


def threshold(env_id: str) -> float:
    """The mean return at which Gymnasium calls the env solved."""
    solved_at = gym.spec(env_id).reward_threshold
    assert solved_at is not None
    return solved_at
