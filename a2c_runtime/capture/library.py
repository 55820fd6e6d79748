"""Recordings that outlive their run, for a process that trains many runs of one script.

A later run takes one over if its agent, settings and envs are like the earlier run's in everything that the recorded
call read. That is the test that each replay passes, made on other objects.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from a2c_runtime.base.trees import leaves
from a2c_runtime.capture.effects import Effect, FixedEffect
from a2c_runtime.capture.program import Program, overlapping
from a2c_runtime.capture.python_state import Likeness
from a2c_runtime.capture.replay import Replay
from a2c_runtime.capture.take import PLAIN

MOST_KEPT, MOST_BYTES = 32, 2**26  # recordings in all; the tensors that one of them keeps alive

_shelves: list[list[tuple[Any, Replay, Likeness]]] = []


@contextmanager
def keeping_recordings() -> Iterator[None]:
    _shelves.append([])
    try:
        yield
    finally:
        _shelves.pop()


def is_open() -> bool:
    return bool(_shelves)


def keep(function: Callable, replay: Replay) -> None:
    given = leaves(replay.arguments)
    if not _shelves or not replay.can_move or not all(isinstance(x, (Tensor, *PLAIN)) for x in given):
        return
    tensors = [*replay.program.outside, *(x for x in given if isinstance(x, Tensor))]
    if sum(tensor.nbytes for tensor in tensors) <= MOST_BYTES and _are_apart(replay.program.outside):
        _shelves[-1][:] = [(function, replay, Likeness(replay.watch)), *_shelves[-1][: MOST_KEPT - 1]]


def take_over(roots: Sequence[Any], arguments: tuple, function: Callable, make_runner: Callable) -> Replay | None:
    """`roots` are a function and its context, and `function` is the two joined."""
    shelf = _shelves[-1]
    for entry in shelf:
        recorded, replay, likeness = entry
        fits = recorded is roots[0] and replay.suits(arguments)
        if fits and (found := likeness.match(roots)) and (program := _moved(replay.program, found[1])):
            shelf.sort(key=lambda other: other is not entry)
            return replay.moved(function, arguments, program, *found, make_runner)
    return None


def _moved(program: Program, pairs: dict[int, Any]) -> Program | None:
    """None if a tensor or an effect has no counterpart: it may belong to the earlier run."""
    effects = [node.op for node in program.nodes if isinstance(node.op, Effect)]
    if not all(id(thing) in pairs for thing in (*program.outside, *effects)):
        return None
    if any(not isinstance(old, FixedEffect) or _forms(old) != _forms(pairs[id(old)]) for old in effects):
        return None
    moved = dataclasses.replace(
        program,
        inputs={value: x if isinstance(x, int) else pairs[id(x)] for value, x in program.inputs.items()},
        nodes=[node._replace(op=pairs[id(node.op)]) if isinstance(node.op, Effect) else node for node in program.nodes],
    )
    vars(moved)["fingerprint"] = program.fingerprint
    return moved if _are_apart(moved.outside) else None


def _forms(effect: FixedEffect) -> tuple:
    return str(effect), *([(x.shape, x.dtype, x.device) for x in side] for side in (effect.inputs, effect.outputs))


def _are_apart(tensors: Sequence[Tensor]) -> bool:
    """Views of one another are recorded as one input, so others would have to overlap in the same way."""
    owners = {tensor.untyped_storage()._cdata for tensor in tensors if tensor._base is None}
    return len(owners) == len(tensors) and not any(overlapping(tensors, range(len(tensors))))
