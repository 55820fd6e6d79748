"""Envs in which one action of three is allowed at each step, and the others raise."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Turns(gym.Env):
    """Written for sb3-contrib. Its five steps pay 1 each."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.allowed = 0, self.np_random.integers(3)
        return 0, {}

    def action_masks(self):
        return [option == self.allowed for option in range(3)]

    def step(self, action):
        assert action == self.allowed, "a masked action"
        self.steps, self.allowed = self.steps + 1, self.np_random.integers(3)
        return 0, 1.0, self.steps == 5, False, {}


gym.register("masked/Turns-v0", f"{__name__}:Turns")
TURNS = f"{__name__}:masked/Turns-v0"


def parallel_turns():
    """The same for two PettingZoo agents, with masks in `info`. The episode is cut short, on observation 1."""
    from pettingzoo import ParallelEnv

    class Game(ParallelEnv):
        metadata, render_mode, possible_agents = {"name": "turns"}, None, ["a", "b"]  # noqa: RUF012

        def observation_space(self, agent):
            return Turns.observation_space

        def action_space(self, agent):
            return Turns.action_space

        def reset(self, seed=None, options=None):
            self.agents, self.steps = list(self.possible_agents), 0
            return self.each(0), self.infos()

        def step(self, actions):
            assert actions == {"a": self.steps % 3, "b": (self.steps + 1) % 3}, "a masked action"
            self.steps += 1
            is_cut = self.steps == 5
            self.agents = [] if is_cut else self.agents
            return self.each(int(is_cut)), self.each(1.0), self.each(False), self.each(is_cut), self.infos()

        def each(self, value):
            return dict.fromkeys(self.possible_agents, value)

        def infos(self):
            masks = {agent: np.arange(3) == (self.steps + n) % 3 for n, agent in enumerate(self.possible_agents)}
            return {
                agent: {"action_mask": mask, "name": agent} | ({"cost": 2} if self.steps else {})
                for agent, mask in masks.items()
            }

    return Game()
