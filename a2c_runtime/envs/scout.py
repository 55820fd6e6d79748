"""Decide, for each rollout, whether a pool's processes take its steps ahead of the trainer or in lockstep with it."""

import time
from collections.abc import Callable, Sequence

import torch

from a2c_runtime.base.portable import Portable
from a2c_runtime.capture.effects import FixedEffect
from a2c_runtime.envs.python.ahead import Reading
from a2c_runtime.envs.python.pool import PoolEnvs

MOST_NOTE_BYTES = 2**28
TRIES, LONGEST_REST = 3, 1024  # rollouts: that are timed together, and that pass in lockstep after a loss
MARGIN = 1.03


class PoolScout:
    """Both ways give the same bits, so the clock may choose."""

    def __init__(self, pool: PoolEnvs, on_step: Callable[[], None]) -> None:
        """`on_step` is called after each step that the trainer's own envs take ahead."""
        self._pool, self._readings = pool, dict[FixedEffect, Reading]()
        self._on_step = on_step
        self.rollouts = 0  # that were taken ahead
        self._rest, self._next_rest, self._loss = 0.0, 16, 0.0

    def take_on(self, effect: FixedEffect, reading: Reading = None) -> None:
        effect.scout, self._readings[effect] = self, reading

    def run_ahead(self, effects: Sequence[FixedEffect], steps: Callable[[], Portable]) -> None:
        self._rest -= 1
        if self._rest >= 0:
            return
        started, portable = time.perf_counter(), steps()
        if len(portable.keys) * self._pool.bytes_a_step() > MOST_NOTE_BYTES:
            self._rest = float("inf")
            return
        generator = torch.get_rng_state()
        lockstep_seconds = self._pool.run_ahead(portable, [self._readings[effect] for effect in effects], self._on_step)
        if not torch.equal(generator, torch.get_rng_state()):  # an env drew from it, where the scan has yet to
            torch.set_rng_state(generator)
            self._rest = float("inf")
        self.rollouts += 1
        if self.rollouts > 1:  # the first loads the machine code
            self._loss += time.perf_counter() - started - MARGIN * lockstep_seconds
        if self.rollouts % TRIES == 0:
            if self._loss > 0:
                self._rest = max(self._rest, self._next_rest)
            self._next_rest, self._loss = min(4 * self._next_rest, LONGEST_REST) if self._loss > 0 else 16, 0.0
