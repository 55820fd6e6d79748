"""Envs that stand for two kinds of real work: a simulator that takes uneven time, and small pictures."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

SIDE = 24


class Uneven(CartPoleEnv):
    """Each step waits for an exponentially distributed time, as if for a simulator in another process."""

    def __init__(self, mean_wait: float = 0.005) -> None:
        super().__init__()
        self.mean_wait = mean_wait

    def step(self, action: Any) -> Any:
        time.sleep(self.np_random.exponential(self.mean_wait))
        return super().step(action)


class Catch(gym.Env):
    """A red ball falls down a colour picture, and a green paddle earns 1 for catching it."""

    observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.row, self.ball, self.paddle = 0, int(self.np_random.integers(SIDE)), SIDE // 2
        return self._picture(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.row, self.paddle = self.row + 1, min(max(self.paddle + int(action) - 1, 1), SIDE - 2)
        has_landed = self.row == SIDE - 1
        return self._picture(), float(has_landed and abs(self.ball - self.paddle) <= 1), has_landed, False, {}

    def _picture(self) -> np.ndarray:
        picture = np.zeros((SIDE, SIDE, 3), np.uint8)
        picture[self.row, self.ball, 0] = picture[-1, self.paddle - 1 : self.paddle + 2, 1] = 255
        return picture


gym.register("Uneven-v0", f"{__name__}:Uneven", max_episode_steps=500)
gym.register("Catch-v0", f"{__name__}:Catch")
