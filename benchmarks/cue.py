"""A task that only memory can solve. Importing this registers it."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy import ndarray

from a2c_runtime.envs import native

DELAY = 30


def reset(state: ndarray, obs: ndarray, rng: ndarray) -> None:
    state[0] = 1.0 if native.uniform(rng, 0.0, 1.0) < 0.5 else -1.0
    obs[0], obs[1] = state[0], 0.0


def step(state: ndarray, action: int, obs: ndarray, rng: ndarray) -> tuple[float, bool]:
    """The cue is in the first observation, and a flag DELAY steps later asks for it: +1 if right, -1 if wrong."""
    state[1] += 1
    obs[0], obs[1] = 0.0, 1.0 if state[1] == DELAY else 0.0
    answered = state[1] > DELAY
    return (state[0] * (2 * action - 1) if answered else 0.0), answered


native.register("Cue-v0", native.Physics(reset, step, 2, Box(-1, 1, (2,), np.float32), Discrete(2)))
