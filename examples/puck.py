"""A native env of your own: slide a puck onto a target. Train it from the checkout with

    python a2c_vec.py --env-id examples.puck:Puck-v0

Numba compiles `reset`, `step` and every helper that they call, for the CPU or for CUDA. The same functions also run
as plain Python, in evaluation and under `--vector sync`, where a debugger can follow them.
"""

import math

import numpy as np
from gymnasium import spaces

from a2c_runtime.envs import native

X, Y, SPEED_X, SPEED_Y = range(4)  # where each number sits in `state`; the target is at the origin
DT = 0.1
FRICTION = 0.9
TARGET_RADIUS = 0.15


def reset(state: np.ndarray, obs: np.ndarray, rng: np.ndarray) -> None:
    angle = native.uniform(rng, 0.0, 2 * math.pi)
    state[X], state[Y] = math.cos(angle), math.sin(angle)
    observe(state, obs)


def step(state: np.ndarray, action: np.ndarray, obs: np.ndarray, rng: np.ndarray) -> tuple[float, bool]:
    for axis in range(2):
        gust = native.normal(rng, 0.0, 0.1)
        state[SPEED_X + axis] = FRICTION * state[SPEED_X + axis] + DT * (action[axis] + gust)
        state[X + axis] += DT * state[SPEED_X + axis]
    observe(state, obs)
    distance = math.hypot(state[X], state[Y])
    return -DT * distance, distance < TARGET_RADIUS


def observe(state: np.ndarray, obs: np.ndarray) -> None:
    for i in range(4):
        obs[i] = state[i]


PUCK = native.Physics(
    reset,
    step,
    state_size=4,
    observation_space=spaces.Box(-np.inf, np.inf, (4,), np.float32),
    action_space=spaces.Box(-1.0, 1.0, (2,), np.float32),
)
native.register("Puck-v0", PUCK, max_episode_steps=100)
