"""What a run asks of its environments, and what it gets."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import gymnasium as gym

from a2c_runtime.settings.env_ids import is_godot
from a2c_runtime.settings.wrappers import Wrapper

EPISODE = "episode"  # the key of `info` under which a monitor gives an episode's return "r" and length "l"
Transitions = tuple[Any, Any, Any, Any, dict[str, Any]]  # what a vector env's `step` returns


@dataclass(frozen=True)
class EnvConfig:
    env_id: str  # also "module:Env-v0"
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[Wrapper, ...] = ()  # applied to each single env
    frame_stack: int = 1
    max_episode_steps: int | None = None
    obs_keys: tuple[str, ...] = ()  # the keys of a Dict observation to keep; "action_mask" is always kept
    log_info: tuple[str, ...] = ()  # the keys of `info` to forward, besides "action_mask"
    factory: Callable[..., gym.Env] | None = None  # used in place of env_id

    @property
    def is_godot(self) -> bool:
        return self.factory is None and is_godot(self.env_id)


@runtime_checkable
class ForwardsInfo(Protocol):
    """A vector env that drops the keys of `info` which nobody has asked for."""

    def forward_info(self, key: str) -> dict[str, Any]:
        """Keep `key` from now on, and return the last step's or reset's info as if it had been kept already.

        `info[key]` has a number for each env and `info["_" + key]` says which gave one; both are absent if none did.
        """

    def info_keys(self) -> list[str]:
        """Every key of the envs' last infos, kept or not."""


@dataclass
class Envs:
    vector_env: gym.vector.VectorEnv  # next-step autoreset; what it returns is only valid until its next call
    backend: str
    time_limit: int | None = None  # the most steps in an episode, if known
    clip_rewards: bool = False  # the env reports a game's real reward, and the trainer should learn from its sign
    mask_function: str | None = None  # what is called to fill info["action_mask"], if the env does not do that itself
