"""What a run asks of its environments, and what it gets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym


@dataclass(frozen=True)
class EnvConfig:
    env_id: str  # also "module:Env-v0"
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[str, ...] = ()  # "module:callable", applied to each single env
    frame_stack: int = 1
    max_episode_steps: int | None = None
    obs_keys: tuple[str, ...] = ()  # the keys of a Dict observation to keep; "action_mask" is always kept
    log_info: tuple[str, ...] = ()  # the keys of `info` to forward, besides "action_mask"
    factory: Callable[..., gym.Env] | None = None  # used in place of env_id


@dataclass
class Envs:
    vector_env: gym.vector.VectorEnv  # next-step autoreset; what it returns is only valid until its next call
    backend: str
    time_limit: int | None = None  # the most steps in an episode, if known
    clip_rewards: bool = False  # the env reports a game's real reward, and the trainer should learn from its sign
