"""Envs whose true score is known, and which an evaluation can get wrong."""

import random

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


class Pays(gym.Env):
    """`wage` for each of `length` steps, whatever the action."""

    observation_space, action_space, render_mode = spaces.Box(0, 1000, (1,)), spaces.Discrete(2), "rgb_array"

    def __init__(self, wage=1.0, length=6):
        self.wage, self.length = wage, length

    def look(self):
        return np.float32([self.t])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look(), {}

    def step(self, action):
        self.t += 1
        return self.look(), self.wage, self.t == self.length, False, {}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class Playlist(Pays):
    number = -1

    def __init__(self, rewinds=False):
        super().__init__(length=1)
        self.rewinds = rewinds

    def look(self):
        return np.float32([self.number])

    def reset(self, *, seed=None, options=None):
        self.wage = self.number = 0 if self.rewinds and seed is not None else (self.number + 1) % 10
        return super().reset(seed=seed)


class SharesGenerators(Pays):
    noise, generator = spaces.Box(0, 1, (1,)), np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            random.seed(seed), np.random.seed(seed), torch.manual_seed(seed), self.noise.seed(seed)
            self.generator.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        return super().reset(seed=seed)

    def look(self):
        draws = random.random(), np.random.rand(), torch.rand(()).item(), self.generator.random()
        return self.noise.sample() + np.float32(sum(draws))


class Rig(Pays):
    in_use = False

    def __init__(self, wage=1.0):
        assert not Rig.in_use, "the rig is in use"
        Rig.in_use = True
        super().__init__(wage)

    def close(self):
        Rig.in_use = False


class Level(Pays):
    """Shows 100 or 120 by turns, which standardise to -1 and 1."""

    def look(self):
        return np.float32([100 + 20 * (self.t % 2)])


class PaysWhatItShows(gym.Wrapper):
    def step(self, action):
        obs, _, *rest = self.env.step(action)
        return obs, float(obs[0]), *rest


def normalised(length=5):
    return PaysWhatItShows(gym.wrappers.NormalizeObservation(Level(length=length)))


class Lives(gym.Wrapper):
    """Ends the agent's episode at every second step, and scales its rewards."""

    is_over = True

    def reset(self, **options):
        return self.env.reset(**options) if self.is_over else (self.unwrapped.look(), {})

    def step(self, action):
        obs, reward, self.is_over, truncated, info = self.env.step(action)
        return obs, reward / 100, self.is_over or self.unwrapped.t % 2 == 0, truncated, info


class OwnMonitor(gym.Wrapper):
    def step(self, action):
        *outcome, info = self.env.step(action)
        game = self.unwrapped
        return *outcome, {"episode": {"r": game.wage * game.t, "l": game.t}} if outcome[2] else info


class Puzzle(Pays):
    """Only action 1 moves, and every step costs 1."""

    steps = 0

    def step(self, action):
        Puzzle.steps += 1
        self.t += int(action)
        return self.look(), -1.0, self.t == 3, False, {}


gym.register("Pays-v0", Pays)
gym.register("Normalised-v0", normalised)
