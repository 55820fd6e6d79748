"""Envs that stand for kinds of real work: a simulator that takes uneven time, small pictures, and sparse rewards."""

import math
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


class Rooms(gym.Env):
    """Two rooms with a door between them. It starts in a corner of one, and the far corner of the other pays 1."""

    WIDTH, HEIGHT, WALL, DOOR = 9, 5, 4, 2
    observation_space = gym.spaces.MultiDiscrete([WIDTH, HEIGHT])
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.place = 0, 0
        return np.array(self.place), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        right, down = ((1, 0), (0, 1), (-1, 0), (0, -1))[action]
        x, y = self.place[0] + right, self.place[1] + down
        if 0 <= x < self.WIDTH and 0 <= y < self.HEIGHT and (x != self.WALL or y == self.DOOR):
            self.place = x, y
        has_arrived = self.place == (self.WIDTH - 1, self.HEIGHT - 1)
        return np.array(self.place), float(has_arrived), has_arrived, False, {}


class Goal(gym.Env):
    """A point in a square, steered by its velocity, earns 1 for coming near a goal that is somewhere new each time."""

    observation_space = gym.spaces.Box(-1, 1, (4,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 4).astype(np.float32)
        return self.state, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        (x, y, *goal), (right, up) = self.state.tolist(), action.tolist()
        place = [min(1.0, max(-1.0, value)) for value in (x + 0.1 * right, y + 0.1 * up)]
        self.state, has_arrived = np.array([*place, *goal], np.float32), math.dist(place, goal) < 0.15
        return self.state, float(has_arrived), has_arrived, False, {}


gym.register("Rooms-v0", f"{__name__}:Rooms", max_episode_steps=100)
gym.register("Goal-v0", f"{__name__}:Goal", max_episode_steps=60)
gym.register("Uneven-v0", f"{__name__}:Uneven", max_episode_steps=500)
gym.register("Catch-v0", f"{__name__}:Catch")
