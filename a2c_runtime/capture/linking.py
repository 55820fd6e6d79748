"""All the steps of a scan as one call, where every part of a step is machine code."""

import ctypes
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from a2c_runtime.base.machine_code import Call
from a2c_runtime.capture.calls import joining
from a2c_runtime.capture.compiler.plan import FIRST_ARGUMENT, KEYS, Loops
from a2c_runtime.capture.cpu_runner import CpuRunner


class NativeEffect(Protocol):
    """An effect in machine code, whose rows are independent."""

    memory: Sequence[np.ndarray]  # all that it changes, with a row first: enough to take its steps back

    def calls(self, rows: slice, step: int, fault: int) -> list[Call]:
        """Addresses may move on with the step. The calls do nothing once the byte at `fault` is set, and may set it."""

    def prepare(self, steps: int) -> None: ...

    def finish(self, steps: int) -> None: ...


def can_link(runner: CpuRunner) -> bool:
    """A failed check shows only at the end, so whatever the steps did must be possible to take back."""
    return not runner.torch_calls and not runner.program.writes and all(effect.native for effect in runner.effects)


class Link:
    def __init__(self, runner: CpuRunner, table: np.ndarray, carried: int, arguments: int) -> None:
        """`table` has the runner's slots at each step. The first `carried` of its arguments are the carry."""
        self.runner, self._table, self._length, plan = runner, table, len(table), runner.plan
        self._natives: list[NativeEffect] = [effect.native for effect in runner.effects]
        self._keys = torch.zeros(len(table), plan.keys, dtype=torch.int32, device="cpu")
        table[:, KEYS] = self._keys.data_ptr() + 4 * plan.keys * np.arange(len(table))
        self._first_arguments = runner.setter(table, arguments)
        self._variables = (
            table[:, FIRST_ARGUMENT + carried : FIRST_ARGUMENT + arguments] if arguments > carried else None
        )
        self._saved = [(array, array.copy()) for native in self._natives for array in native.memory]
        for native in self._natives:
            native.prepare(len(table))
        stages = [step for step in plan.steps if isinstance(step, Loops)]
        if plan.keeps_rows_apart:  # so a tile can take all its steps on one thread, without waiting for the others
            size = stages[0].tile_size
            tiles = [self._all_steps(slice(n * size, (n + 1) * size), n) for n in range(stages[0].tiles)]
            self._run = runner.helpers.waking(runner.helpers.share(tiles), len(tiles) - 1)
        else:
            self._slots = table[0].copy()
            wanted = max((stage.strands - 1 for stage in stages if stage.is_worth_threads), default=0)
            self._run = runner.helpers.waking(self._all_steps(slice(None), None), wanted)

    def __call__(self, arguments: Sequence[Tensor]) -> bool:
        """False if a check failed. Then all is as it was before."""
        addresses, runner = [*map(Tensor.data_ptr, arguments)], self.runner
        self._first_arguments(*addresses)
        if self._variables is not None:
            self._variables[:] = addresses[-self._variables.shape[1] :]
        state = torch.default_generator.get_state() if runner.plan.keys else None
        if runner.plan.keys:
            self._keys.random_()
        self._run()
        if not runner.fault[0]:
            for native in self._natives:
                native.finish(self._length)
            return True
        runner.fault[0] = 0
        for array, saved in self._saved:
            array[...] = saved
        if state is not None:
            torch.default_generator.set_state(state)
        return False

    def _all_steps(self, rows: slice, tile: int | None) -> Call:
        whole: dict[Any, Call] = {}
        first, second = (self._step(t, rows, tile, whole) for t in (0, min(1, self._length - 1)))
        saving = [joining.copy(saved[rows], array[rows]) for array, saved in self._saved]
        return joining.in_turn([*saving, joining.repeated(first, second, self._length)])

    def _step(self, t: int, rows: slice, tile: int | None, whole: dict[Any, Call]) -> list[Call]:
        runner, natives = self.runner, iter(self._natives)
        fault = ctypes.addressof(ctypes.c_char.from_buffer(runner.fault))
        step = [joining.copy(self._slots, self._table[t])] if tile is None else []
        for n, part in enumerate(runner.plan.steps):
            if not isinstance(part, Loops):
                step += next(natives).calls(rows, t, fault)
            elif tile is None:
                step.append(whole.get(n) or whole.setdefault(n, runner.stage(part, self._slots.ctypes.data)))
            else:
                step.append(runner.tile(part, self._table[t].ctypes.data, tile))
        return step
