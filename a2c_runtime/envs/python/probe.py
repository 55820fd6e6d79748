"""Whether a pool would run an env faster than `sync` and exactly as `sync` does, tried on throwaway copies."""

import copy
import hashlib
import pickle
import random
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from a2c_runtime.base.machine import times_asleep
from a2c_runtime.base.masks import MASK, mask_size
from a2c_runtime.envs.python.workers import seed_global_generators
from a2c_runtime.envs.single import Recipe, time_limit

STEPS = 24  # that are compared
TIMING_SECONDS, MOST_STEPS = 0.02, 2000  # a quick env is timed for longer, in case it is slow now and then
LONG_STEP = 200e-6  # seconds, from which a step may have waited for something, or for a core
USUAL_EPISODE = 1000  # steps, if none ends in the trial and there is no time limit


class Findings(NamedTuple):
    digest: str  # of a short seeded rollout, and of the variables in the env's class and module
    computing: float  # seconds a step, with resets shared out among the steps
    waiting: float  # and those that it spends on a sleep, a socket or another process
    uses_global_generator: bool  # then its results depend on which envs share its process


class _Clock:
    def __init__(self) -> None:
        self.computing, self.waiting, self._sleeps = list[float](), list[float](), times_asleep()

    def timed(self, call: Callable[[], Any]) -> Any:
        cpu, start = time.process_time(), time.perf_counter()
        result = call()
        seconds, waited = time.perf_counter() - start, 0.0
        if seconds > LONG_STEP:
            busy, sleeps = min(seconds, time.process_time() - cpu), times_asleep()
            seconds, waited, self._sleeps = busy, (seconds - busy) * (sleeps > self._sleeps), sleeps
        self.computing.append(seconds)
        self.waiting.append(waited)
        return result

    def means(self, share_of_first: float) -> tuple[float, float]:
        """The longest computation is left out: it may have been a collection of garbage."""
        (first, *steps), (first_wait, *waits) = self.computing, self.waiting
        return fmean(sorted(steps)[:-1]) + share_of_first * first, fmean(waits) + share_of_first * first_wait


def try_out(recipe: Recipe, timing: bool = False) -> Findings:
    """Run a new env for a few steps, and leave the global generators as they were."""
    generators: list[Any] = [(random.getstate, random.setstate), (np.random.get_state, np.random.set_state)]
    if torch := sys.modules.get("torch"):
        generators.append((lambda: torch.get_rng_state().numpy(), lambda s: torch.set_rng_state(torch.from_numpy(s))))
    before = [get() for get, _ in generators]
    try:
        seed_global_generators(0)
        seeded = pickle.dumps([get() for get, _ in generators])
        with recipe.build(0) as env:
            digest, seconds = _roll_out(env, timing)
        return Findings(digest, *seconds, seeded != pickle.dumps([get() for get, _ in generators]))
    finally:
        for (_, restore), state in zip(generators, before, strict=True):
            restore(state)


def _roll_out(env: gym.Env, timing: bool) -> tuple[str, tuple[float, float]]:
    digest, clock, actions, has_ended = hashlib.sha256(), _Clock(), copy.deepcopy(env.action_space), False
    actions.seed(0)
    result: tuple[Any, ...] = clock.timed(partial(env.reset, seed=0))
    deadline = time.perf_counter() + TIMING_SECONDS * timing
    for step in range(MOST_STEPS):
        if step < STEPS:
            digest.update(_bytes(result))
        elif step == STEPS:
            digest.update(_shared_variables(type(env.unwrapped)).encode())
        if step >= STEPS and time.perf_counter() > deadline:
            break
        mask = result[-1].get(MASK, result[0].get(MASK) if isinstance(result[0], dict) else None)
        action = allowed_action(actions, None if mask is None else (np.ravel(mask) != 0).astype(np.int8))
        has_ended |= (is_over := any(result[2:4]))
        result = clock.timed(env.reset if is_over else partial(env.step, action))
    return digest.hexdigest(), clock.means(0 if has_ended else 1 / (time_limit(env) or USUAL_EPISODE))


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
