"""Envs small enough that the right values and the best policy are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Corridor(gym.Env):
    """Reward 1 a step whatever the action, for `length` steps. The observation is the position."""

    action_space = spaces.Discrete(2)

    def __init__(self, length=3, terminates=True, truncates=False, reward=1.0, loops=False):
        self.length, self.flags, self.reward, self.loops = length, (terminates, truncates), reward, loops
        self.observation_space = spaces.Discrete(length + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action):
        self.position += 1
        done = self.position == self.length
        # A looping corridor's final observation is its second, so that the value to bootstrap from is learned.
        obs = 1 if done and self.loops else self.position
        return obs, self.reward, done and self.flags[0], done and self.flags[1], {"position": self.position}


class Cue(gym.Env):
    """One step: a hidden bit is shown by `show(bit)`, and `score(bit, action)` is the reward, 1 at best."""

    def __init__(self, observation_space=None, show=int, action_space=None, score=lambda bit, action: action == bit):
        self.observation_space = spaces.Discrete(2) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.show, self.score = show, score

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        return self.show(self.bit), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert _dtypes(action) == _dtypes(self.action_space.sample())
        return self.show(self.bit), float(self.score(self.bit, action)), True, False, {}


def _dtypes(action):
    if isinstance(action, dict | tuple):
        return [_dtypes(part) for part in (action.values() if isinstance(action, dict) else action)]
    return np.asarray(action).dtype


class Doors(gym.Env):
    """Three steps through `count` doors, of which a changing few are open. The highest open one pays."""

    def __init__(self, count=6, where="info", final_mask="empty", mask_at_reset=True):
        self.count, self.where, self.final_mask, self.mask_at_reset = count, where, final_mask, mask_at_reset
        self.action_space = spaces.Discrete(count)
        self.observation_space = spaces.Discrete(4)
        if where == "obs":
            self.observation_space = spaces.Dict(time=spaces.Discrete(4), action_mask=spaces.MultiBinary(count))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe()

    def step(self, action):
        assert self.open[action], "a masked action was taken"
        reward = float(action == np.flatnonzero(self.open)[-1])
        self.time += 1
        obs, info = self._observe()
        return obs, reward, self.time == 3, False, info

    def _observe(self):
        self.open = np.zeros(self.count, np.int8)
        if self.time == 0 and not self.mask_at_reset:
            self.open[:] = 1
            return 0, {}
        if self.time < 3:
            self.open[self.np_random.choice(self.count, 2, replace=False)] = 1
        if self.where == "obs":
            return {"time": self.time, "action_mask": self.open}, {}
        return self.time, {} if self.time == 3 and self.final_mask == "absent" else {"action_mask": self.open}


class InTensors(gym.vector.VectorWrapper):
    """A vector env that takes and gives tensors on one device."""

    def __init__(self, envs, device):
        super().__init__(envs)
        self.device = device

    def reset(self, **options):
        return self._tensor(self.env.reset(**options)[0]), {}

    def step(self, actions):
        assert str(actions.device) == self.device
        return *map(self._tensor, self.env.step(actions.cpu().numpy())[:4]), {}

    def _tensor(self, array):
        import torch  # which a pool's workers do without

        return torch.as_tensor(array, device=self.device)
