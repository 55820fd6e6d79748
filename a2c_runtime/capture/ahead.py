"""Let the processes that hold a scan's envs take its steps ahead of it, each at its own pace.

They run the step function's machine code, and note what the envs answer. The scan then runs as it always does, and
is answered from those notes. So this needs a step in which no env's action depends on another env.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from a2c_runtime.base.portable import Portable, Slots, Tile
from a2c_runtime.capture.compiler.plan import FAULT, FIRST_ARGUMENT, KEYS, EffectCall, Loops
from a2c_runtime.capture.cpu_runner import CpuRunner
from a2c_runtime.capture.effects import FixedEffect
from a2c_runtime.capture.program import byte_range, decisions


class Scout(Protocol):
    def run_ahead(self, effects: Sequence[FixedEffect], steps: Callable[[], Portable]) -> None:
        """It may decline, and then never calls `steps`."""


def scout_for(runner: CpuRunner) -> Scout | None:
    """An env's step cannot be taken back, so the step function may not branch, or change anything itself."""
    scouts, program = {effect.scout for effect in runner.effects}, runner.program
    is_plain = not (runner.torch_calls or program.writes or decisions(program.nodes))
    return scouts.pop() if len(scouts) == 1 and is_plain and runner.plan.feeds_back_row_by_row else None


def portable(runner: CpuRunner, arguments: Sequence[Tensor], carried: int, length: int) -> Callable[[], Portable]:
    def make() -> Portable:
        plan, first_result = runner.plan, FIRST_ARGUMENT + len(arguments)
        memory: list[Any] = [0 if tensor is None else _bytes_of(tensor) for tensor in runner.tensors]
        memory[FIRST_ARGUMENT:first_result] = map(_bytes_of, arguments)
        for slot, value in enumerate(runner.program.results, first_result):
            memory[slot] = int(np.prod(value.shape)) * value.dtype.itemsize
        for slot, size in plan.buffers.items():
            memory[slot] = size
        parts: list[Any] = []
        for step in plan.steps:
            if isinstance(step, EffectCall):
                inputs = len(runner.program.nodes[step.node].operands)
                parts.append(Slots(step.slots[:inputs], step.slots[inputs:]))
                for slot in step.slots:
                    memory[slot] = runner.tensors[slot].numpy()
            elif isinstance(step, Loops):
                parts.append([_tile(step, n, plan.keeps_rows_apart) for n in range(step.tiles)])
        carry = [(FIRST_ARGUMENT + n, first_result + n) for n in range(carried)]
        with torch.random.fork_rng(devices=[]):  # the scan will draw the same ones
            keys = torch.zeros(length, plan.keys, dtype=torch.int32, device="cpu").random_().numpy()
        return Portable(plan.code, plan.scratch_bytes, parts, memory, carry, FAULT, KEYS, keys)

    return make


def _tile(loops: Loops, number: int, is_apart: bool) -> Tile:
    rows = range(number * loops.tile_size, (number + 1) * loops.tile_size) if is_apart else None
    return Tile(loops.kernels[number == loops.tiles - 1], number, number % loops.strands, rows)


def _bytes_of(tensor: Tensor) -> np.ndarray | int:
    span = byte_range(tensor)
    return np.ctypeslib.as_array((ctypes.c_uint8 * len(span)).from_address(span.start)) if span else 0
