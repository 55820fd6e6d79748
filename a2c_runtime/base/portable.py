"""A compiled step function in a form that another process can run, without torch."""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from a2c_runtime.base.machine_code import Call, Scratch, loaded


class Tile(NamedTuple):
    kernel: str
    number: int
    strand: int
    rows: range | None  # the only ones that it bears on, if that is known


class Slots(NamedTuple):
    """Where an effect's tensors are."""

    inputs: Sequence[int]
    outputs: Sequence[int]


class Portable(NamedTuple):
    code: bytes
    scratch_bytes: int
    parts: Sequence[Sequence[Tile] | Slots]  # compiled stages and effects, in order
    memory: Sequence[np.ndarray | int]  # for each slot, what it starts with, or only how many bytes it has
    carry: Sequence[tuple[int, int]]  # the slots of an argument, and of the result that takes its place
    fault: int  # the slot of a byte that a failed check sets
    keys_slot: int
    keys: np.ndarray  # for draws, a row a step


class Steps:
    """The steps of a `Portable`, on memory of their own. Only `rows` come out right."""

    def __init__(self, portable: Portable, rows: range, effects: Callable[..., Callable[[], None]]) -> None:
        """`effects(n, inputs, outputs)` gives the nth effect, from those rows of its arrays."""
        self._portable, self._memory = portable, [_own(content) for content in portable.memory]
        self._slots = (ctypes.c_int64 * len(self._memory))(*(array.ctypes.data for array in self._memory))
        self._fault, self._calls = self._memory[portable.fault], list[tuple[Callable[[], None], bool]]()
        engine, scratch, count = loaded(portable.code), Scratch(portable.scratch_bytes), 0
        for part in portable.parts:
            if isinstance(part, Slots):
                arrays = ([self._memory[slot][rows.start : rows.stop] for slot in slots] for slots in part)
                self._calls.append((effects(count, *arrays), True))
                count += 1
                continue
            for tile in part:
                if tile.rows is None or (tile.rows.start < rows.stop and rows.start < tile.rows.stop):
                    table = [ctypes.addressof(self._slots), tile.number, tile.strand]
                    self._calls.append((Call(engine.get_function_address(tile.kernel), table, engine, scratch), False))

    def take(self, step: int) -> bool:
        """False if a check has failed. No effect follows one that has."""
        slots, keys, fault = self._slots, self._portable.keys, self._fault
        slots[self._portable.keys_slot] = keys.ctypes.data + step * keys.strides[0]
        for call, is_effect in self._calls:
            if is_effect and fault[0]:
                return False
            call()
        for argument, result in self._portable.carry:
            slots[argument], slots[result] = slots[result], slots[argument]
        return not fault[0]


def _own(content: np.ndarray | int) -> np.ndarray:
    return np.zeros(content, np.uint8) if isinstance(content, int) else content.copy()
