"""The score of one evaluation episode, whatever wrappers have done to its rewards and its ends."""

import math
from collections.abc import Callable
from typing import Any, Literal

import gymnasium as gym

from a2c_runtime.envs.config import EPISODE
from a2c_runtime.policy.statistics import layers

Ending = Literal["ended", "cut", "stalled"]
Score = tuple[float, int]  # a return and a length
Monitor = Callable[[], Score]  # gives the score so far


def monitor_of(env: gym.Env) -> Monitor | None:
    """Gymnasium's or Stable-Baselines3's. Others show themselves only when they report."""
    for layer in layers(env):
        if isinstance(layer, gym.wrappers.RecordEpisodeStatistics) and layer._stats_key == EPISODE:
            return lambda: (float(layer.episode_returns), int(layer.episode_lengths))  # noqa: B023
        if type(layer).__name__ == "Monitor" and isinstance(vars(layer).get("rewards"), list):
            return lambda: (float(sum(layer.rewards)), len(layer.rewards))  # noqa: B023
    return None


class Game:
    """An episode as the env itself counts it. Under a life wrapper, the agent sees several."""

    def __init__(self, monitor: Monitor | None, has_lives: bool, max_steps: int, patience: float) -> None:
        """It has stalled after `patience` steps with no new observation and no positive reward."""
        self._monitor, self._has_lives = monitor, has_lives or monitor is not None
        self._max_steps, self._patience = max_steps, patience
        self.ending: Ending | None = None
        self.score: Score = 0.0, 0
        self.was_reported = False
        self.steps, self._rewards = 0, 0.0
        self._seen: set[int] = set()
        self._idle_steps, self._return_at_half_patience = 0, 0.0

    def step(self, reward: float, terminated: bool, truncated: bool, report: Score | None) -> None:
        self.steps += 1
        self._rewards += reward
        self._idle_steps = 0 if reward > 0 else self._idle_steps + 1
        if terminated or truncated:
            self.score, self.was_reported = report or self._so_far(), report is not None
            if report or truncated or not self._has_lives:
                self.ending = "ended"
        if not self.ending and self.steps >= self._max_steps:
            self.ending, self.score = "cut", self._so_far()

    def next_life(self) -> None:
        if self._monitor and self._monitor()[1] < self.steps:  # a wrapper ended the whole episode, not a life
            self.ending = "ended"

    def watch_for_stall(self, observation: Callable[[], Any]) -> None:
        if self.ending or self._patience == math.inf:
            return
        if (key := hash(observation())) not in self._seen:
            self._seen.add(key)
            self._idle_steps = 0
        elif self._idle_steps == (half := self._patience // 2):
            self._return_at_half_patience = self._so_far()[0]
        elif self._idle_steps >= self._patience:
            # What the loop costs is counted up to the limit, or stopping early would flatter it.
            total, length = self._so_far()
            cost = (total - self._return_at_half_patience) / (self._idle_steps - half)
            self.ending, self.score = "stalled", (total + cost * (self._max_steps - self.steps), length)

    def _so_far(self) -> Score:
        monitored = self._monitor() if self._monitor else None
        return monitored if monitored and monitored[1] >= self.steps else (self._rewards, self.steps)
