"""Small envs with the habits of real ones. Worker processes import this module by name."""

import copy
import os
import signal
import threading
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STEP_BONUS = 0.0


class Walk(gym.Env):
    """Tidy and seeded. Episodes last a few steps, and at step 2 an env seeded with `faulty_seed` meets `fault`."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, delay=0.0, fault=None, faulty_seed=3):
        self.delay, self.fault, self.faulty_seed = delay, fault, faulty_seed
        self.gain = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.integers(-4, 5, 3).astype(np.float32), 0
        return self.position.copy(), {}

    def step(self, action):
        self.steps += 1
        time.sleep(self.delay)
        if self.fault and self.np_random_seed == self.faulty_seed and self.steps == 2:
            FAULTS[self.fault]()
        self.position[:2] += action * self.gain
        terminated = self.steps > 2 and bool(self.np_random.random() < 0.3)
        info = {"success": terminated, "unused": object()} if self.steps > 2 else {}
        return self.position.copy(), float(self.position[0]) + STEP_BONUS, terminated, self.steps == 5, info

    def pid(self):
        return os.getpid()


def hang():
    print("hanging", flush=True)
    time.sleep(1000)


FAULTS = {"raise": lambda: 1 / 0, "kill": lambda: os.kill(os.getpid(), signal.SIGTERM), "hang": hang}


class UntidyWalk(Walk):
    """The same process as Walk, told in every loose way that a plain loop would put up with."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()  # cannot be pickled
        self.buffer = np.zeros((3, 1))
        self.kept = None

    def reset(self, seed=None):
        return super().reset(seed=seed)[0].tolist(), None

    def step(self, action):
        assert self.kept is None or (self.kept == 7).all(), "an action that the env kept was overwritten"
        obs, reward, terminated, truncated, info = super().step(action)
        action[:] = 7
        self.kept = action
        self.buffer[:, 0] = obs
        if info:
            info["success"] = (np.array([terminated]), int(terminated), float(terminated))[self.steps % 3]
        return self.buffer, np.array([reward]), np.array([terminated]), int(truncated), info or None


class Nested(gym.Env):
    """Every kind of space at once. It echoes its action, and gives a mask on some steps only."""

    action_space = spaces.Dict(
        move=spaces.Discrete(3, start=-1),
        rest=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(0, 1, (2,)), spaces.MultiBinary(2)]),
    )
    observation_space = spaces.Dict(
        echo=action_space, image=spaces.Box(0, 255, (4, 4, 3), np.uint8), flag=spaces.Box(0, 1, (), bool)
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe({"move": 0, "rest": ([0, 0], [0, 0], [0, 0])}), {}

    def step(self, action):
        assert action in self.action_space
        mask = {"move": [1, 0, 1], "rest": ((np.array([0, 1]), np.array([1, 1, 0])), None, None)}
        info = {"action_mask": mask} if self.np_random.random() < 0.5 else {}
        return self.observe(action), 1, self.np_random.random() < 0.2, False, info

    def observe(self, action):
        return {"echo": action, "image": self.np_random.integers(256, size=(4, 4, 3)), "flag": True}


class Fixed(gym.Env):
    """Returns whatever it is told to."""

    def __init__(self, space, obs, reward=0.0, info=None, action_space=None):
        self.observation_space, self.action_space = space, action_space or spaces.Discrete(2)
        self.obs, self.reward, self.info = obs, reward, info

    def reset(self):
        return self.obs, {}

    def step(self, action):
        return self.obs, self.reward, False, False, self.info


class GlobalNoise(Walk):
    def step(self, action):
        return super().step(action + np.random.uniform(size=2))


class Counted(Walk):
    instances = 0

    def __init__(self, delay):
        super().__init__(delay)
        Counted.instances += 1


def doubled_reward(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


for env_class in (Walk, UntidyWalk, Nested, GlobalNoise, Counted):
    gym.register(f"untidy/{env_class.__name__}-v0", f"{__name__}:{env_class.__name__}")


def env_id(name):
    return f"{__name__}:untidy/{name}-v0"


def rollout(envs, steps=30, seed=1):
    """Everything that a vector env returns under seeded random actions. Array actions are sent in a reused buffer."""
    envs.action_space.seed(0)
    results = [copy.deepcopy(envs.reset(seed=seed))]
    buffer = envs.action_space.sample()
    for _ in range(steps):
        if isinstance(buffer, np.ndarray):
            buffer[:] = envs.action_space.sample()
        else:
            buffer = envs.action_space.sample()
        results.append(copy.deepcopy(envs.step(buffer)))
    results.append(copy.deepcopy(envs.reset()))
    envs.close()
    for *_, info in results:  # an entry that its env did not give means nothing
        for key in [key for key in info if not key.startswith("_")]:
            info[key] = info[key][info[f"_{key}"]]
    return results
