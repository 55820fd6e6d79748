"""Keep other envs from disturbing the random generators that training's envs draw from."""

import gc
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from a2c_runtime.base.devices import seed_everything


@contextmanager
def own_generators(seed: int, envs_may_share: bool = True) -> Iterator[None]:
    """Seed the global generators, and afterwards put them back, with any that copies of an env may share."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state())
        for restore in _restorers() if envs_may_share else ():
            stack.callback(restore)
        seed_everything(seed)
        yield


def _restorers() -> Iterator[Callable[[], Any]]:
    """A shared generator can be in a class, a module or a closure, and only the collector sees all of those."""
    kinds = {np.random.Generator, np.random.RandomState, random.Random, *_with_subclasses(Space)}
    for thing in [thing for thing in gc.get_objects() if type(thing) in kinds]:
        if isinstance(thing, Space):  # seeding one replaces its generator
            yield partial(setattr, thing, "_np_random", getattr(thing, "_np_random", None))
        elif isinstance(thing, np.random.Generator):
            yield partial(setattr, thing.bit_generator, "state", thing.bit_generator.state)
        elif isinstance(thing, np.random.RandomState):
            yield partial(thing.set_state, thing.get_state(legacy=False))
        else:
            yield partial(thing.setstate, thing.getstate())


def _with_subclasses(cls: type) -> list[type]:
    subclasses: list[type] = cls.__subclasses__()
    return [cls, *(found for subclass in subclasses for found in _with_subclasses(subclass))]
