"""Small tasks, each of which shows the point of one edit."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from a2c_runtime.envs import native

# Lock: a wrong choice goes back to the start, and a right one costs a little. Only the last right one pays.

LOCK_LENGTH = 20
COMBINATION = 0b1011_0010_0111_0100_1101


def reset_lock(state, obs, rng):
    obs[0] = 0


def step_lock(state, action, obs, rng):
    place = int(state[0])
    place = place + 1 if action == (COMBINATION >> place) & 1 else 0
    obs[0] = state[0] = place
    opened = place == LOCK_LENGTH
    return 1.0 if opened else -0.001 * (place > 0), opened


LOCK = native.Physics(
    reset_lock, step_lock, state_size=1, observation_space=Discrete(LOCK_LENGTH + 1), action_space=Discrete(2)
)
native.register("Lock-v0", LOCK, max_episode_steps=40)

# Ledge: where the observation is positive, the action must be near 0.5. Elsewhere any will do.


def reset_ledge(state, obs, rng):
    obs[0] = state[0] = native.uniform(rng, -1.0, 1.0)


def step_ledge(state, action, obs, rng):
    reward = -10.0 * (action[0] - 0.5) ** 2 if state[0] > 0 else 0.0
    reset_ledge(state, obs, rng)
    return reward, False


LEDGE = native.Physics(
    reset_ledge, step_ledge, state_size=1, observation_space=Box(-1, 1, (1,)), action_space=Box(-1, 1, (1,))
)
native.register("Ledge-v0", LEDGE, max_episode_steps=20)

# Windfall: following a cue earns 1, on top of luck that is far larger. The observation is the cue, and then the luck.

LUCK = 100.0


def reset_windfall(state, obs, rng):
    obs[0] = state[0] = native.integer(rng, 0, 4)
    obs[1] = state[1] = 2 * native.integer(rng, 0, 2) - 1


def step_windfall(state, action, obs, rng):
    reward = (action == state[0]) + LUCK * state[1]
    reset_windfall(state, obs, rng)
    return reward, False


def reset_blind(state, obs, rng):
    reset_windfall(state, obs, rng)
    obs[1] = 0


def step_blind(state, action, obs, rng):
    outcome = step_windfall(state, action, obs, rng)
    obs[1] = 0
    return outcome


for name, *functions in ("Windfall-v0", reset_windfall, step_windfall), ("BlindWindfall-v0", reset_blind, step_blind):
    physics = native.Physics(*functions, state_size=2, observation_space=Box(-3, 3, (2,)), action_space=Discrete(4))
    native.register(name, physics, max_episode_steps=20)

# Throttle: speed pays, and its square is info["cost"]. Native envs have no info, so this one is in NumPy.

THROTTLE_STEPS = 50


def drive(speed, action):
    """The new speed, the reward and the info, for one env or for a batch."""
    speed = (speed + action) / 2
    return speed, speed[..., 0], {"cost": speed[..., 0] ** 2}


class Throttle(gym.Env):
    observation_space = action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.speed = np.zeros(1, np.float32)
        return self.speed, {}

    def step(self, action):
        self.speed, reward, info = drive(self.speed, action)
        return self.speed, float(reward), False, False, info


class Throttles(VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    single_observation_space = single_action_space = Throttle.action_space

    def __init__(self, num_envs, max_episode_steps=THROTTLE_STEPS):
        self.num_envs, self.limit = num_envs, max_episode_steps
        self.observation_space = self.action_space = batch_space(Throttle.action_space, num_envs)
        self.nobody, self.everybody = np.zeros(num_envs, bool), np.ones(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        self.speed, self.steps = np.zeros((self.num_envs, 1), np.float32), 0
        return self.speed, {}

    def step(self, actions):
        if self.steps == self.limit:
            return self.reset()[0], np.zeros(self.num_envs), self.nobody, self.nobody, {}
        self.speed, rewards, info = drive(self.speed, actions)
        self.steps += 1
        return self.speed, rewards, self.nobody, self.everybody if self.steps == self.limit else self.nobody, info


gym.register("Throttle-v0", Throttle, vector_entry_point=Throttles, max_episode_steps=THROTTLE_STEPS)
