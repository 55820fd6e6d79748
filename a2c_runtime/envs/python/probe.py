"""Whether a pool would run an env faster than `sync` and exactly as `sync` does, tried on throwaway copies."""

import copy
import hashlib
import pickle
import random
import re
import statistics
import sys
import time
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from a2c_runtime.base.masks import MASK, mask_size
from a2c_runtime.envs.single import Recipe

STEPS = 24


class Findings(NamedTuple):
    digest: str  # of a short seeded rollout, and of the variables in the env's class and module
    step_seconds: float
    uses_global_generator: bool  # then its results depend on which envs share its process


def try_out(recipe: Recipe) -> Findings:
    """Run a new env for a few steps, and leave the global generators as they were."""
    generators: list[Any] = [(random.getstate, random.setstate), (np.random.get_state, np.random.set_state)]
    if torch := sys.modules.get("torch"):
        generators.append((lambda: torch.get_rng_state().numpy(), lambda s: torch.set_rng_state(torch.from_numpy(s))))
    before = [get() for get, _ in generators]
    digest, seconds = hashlib.sha256(), []
    try:
        with recipe.build(0) as env:
            actions = copy.deepcopy(env.action_space)
            actions.seed(0)
            result: tuple[Any, ...] = env.reset(seed=0)
            for _ in range(STEPS):
                digest.update(_bytes(result))
                mask = result[-1].get(MASK, result[0].get(MASK) if isinstance(result[0], dict) else None)
                action = allowed_action(actions, None if mask is None else (np.ravel(mask) != 0).astype(np.int8))
                start = time.perf_counter()
                result = env.reset() if any(result[2:4]) else env.step(action)
                seconds.append(time.perf_counter() - start)
            digest.update(_shared_variables(type(env.unwrapped)).encode())
        drew = pickle.dumps(before) != pickle.dumps([get() for get, _ in generators])
    finally:
        for (_, restore), state in zip(generators, before, strict=True):
            restore(state)
    return Findings(digest.hexdigest(), statistics.median(seconds), drew)


def allowed_action(space: Any, mask: np.ndarray | None) -> Any:
    """An action whose Discrete and MultiDiscrete parts the flat `mask` allows."""
    if mask is None or isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary):
        return space.sample()
    if isinstance(space, gym.spaces.Discrete):
        return space.sample(mask)
    if isinstance(space, gym.spaces.MultiDiscrete):
        choices = [part.argmax() for part in np.split(mask, np.cumsum(space.nvec)[:-1])]
        return (space.start + np.reshape(choices, space.shape)).astype(space.dtype)
    parts = list(space.values() if isinstance(space, gym.spaces.Dict) else space)
    actions = map(allowed_action, parts, np.split(mask, np.cumsum([mask_size(part) for part in parts])[:-1]))
    return dict(zip(space, actions, strict=True)) if isinstance(space, gym.spaces.Dict) else tuple(actions)


def _shared_variables(cls: type) -> str:
    """These change when a script sets or patches something, or when the envs keep a count or a log between them."""
    namespaces = vars(cls), getattr(sys.modules.get(cls.__module__), "__dict__", {})
    values = [item for namespace in namespaces for item in namespace.items() if not item[0].startswith("__")]
    shown = [
        (name, sorted(map(repr, value)) if isinstance(value, set | frozenset) else value) for name, value in values
    ]
    return re.sub(r"0x[0-9a-fA-F]+", "", repr(shown))


def _bytes(value: Any) -> bytes:
    if isinstance(value, dict | tuple):
        return b"".join(map(_bytes, value.values() if isinstance(value, dict) else value))
    return np.asarray(value).tobytes()
