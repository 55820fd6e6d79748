"""Build larger calls of machine code from smaller ones."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from a2c_runtime.base.machine_code import Call, Scratch, loaded
from a2c_runtime.capture.calls.objects import object_file


def in_turn(calls: Sequence[Call]) -> Call:
    return calls[0] if len(calls) == 1 else listed("in_turn", [], calls)


def repeated(first: Sequence[Call], second: Sequence[Call], count: int) -> Call:
    """`count` rounds of calls, in each of which every address moves on as it does from the `first` to the `second`."""
    starts, nexts = (np.concatenate([call.table for call in calls]) for calls in (first, second))
    tables = starts + np.arange(count)[:, None] * (nexts - starts)
    offsets = np.cumsum([0, *(ctypes.sizeof(call.table) for call in first[:-1])])
    entries = np.empty((count, len(first), 2), np.int64)
    entries[..., 0] = [call.entry[0] for call in first]
    entries[..., 1] = tables.ctypes.data + tables.strides[0] * np.arange(count)[:, None] + offsets
    return Call(glue("in_turn"), [count * len(first), *entries.ravel().tolist()], (first, tables), _largest(first))


def listed(function: str, words: list[int], calls: Sequence[Call]) -> Call:
    """A call of the glue's `function`, whose table ends with a list of calls."""
    entries = [word for call in calls for word in call.entry]
    return Call(glue(function), [*words, len(calls), *entries], calls, _largest(calls))


def _largest(calls: Sequence[Call]) -> Scratch:
    return max((call.scratch for call in calls), key=lambda scratch: scratch.size)


def copy(target: np.ndarray, source: np.ndarray) -> Call:
    assert target.nbytes == source.nbytes and target.flags.c_contiguous and source.flags.c_contiguous
    words = [address_of(ctypes.memmove), target.ctypes.data, source.ctypes.data, source.nbytes]
    return Call(glue("copy"), words, (target, source))


def from_numba(function: int, fault: int, words: Sequence[int], alive: Any) -> Call:
    """`function(address of words)`. It is skipped if the byte at `fault` is set, and sets it if it raises."""
    return Call(glue("from_numba"), [function, fault, *words], alive)


def glue(function: str) -> int:
    return _glue().get_function_address(function)


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def _glue() -> Any:
    def module() -> str:
        from a2c_runtime.capture.calls import glue

        return glue.module()

    return loaded(object_file("glue", module))
