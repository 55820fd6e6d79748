"""Write one stage's primitives as loops, computing each element-wise result only where it is used."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from a2c_runtime.capture.compiler import loops
from a2c_runtime.capture.compiler.arithmetic import cast, compare
from a2c_runtime.capture.compiler.code import Buffer, Code, Vector, View, offset_in
from a2c_runtime.capture.compiler.graph import VIEWS, Graph, Primitive, viewed
from a2c_runtime.capture.compiler.loops import Expression, Formula, in_memory, rearranged, terms, views_in, write
from a2c_runtime.capture.compiler.operations import OPERATIONS
from a2c_runtime.capture.compiler.plan import FAULT, Location
from a2c_runtime.capture.compiler.recurrences import LEAST_COLUMNS
from a2c_runtime.capture.program import needed

LONGEST_FORMULA = 80  # terms


def lower(graph: Graph, code: Code, aliases: dict[Any, list[Any]], can_fail: bool, along_columns: bool = False) -> None:
    """`aliases` has the slots that may overlap each one that is written. After a failed check, none is.

    With `along_columns`, activations lie row by row, and not batch-last.
    """
    writes, fault = [x for x in graph.roots if x.kind == "write"], code.operand(Location(FAULT, ()), (), "bool")
    if writes and can_fail:  # they are in the last stage, so this covers the checks of all the others
        code.stop_if(fault)
    lowering = _Lowering(needed(graph.primitives, graph.roots, lambda x: x.operands), code, fault, along_columns)
    lowering.write_inputs(writes, aliases, any(x.kind == "check" for x in graph.roots))


class _Lowering:
    def __init__(self, primitives: Sequence[Primitive], code: Code, fault: View, along_columns: bool) -> None:
        self.code, self.values, self._along_columns = code, dict[Primitive, Expression](), along_columns
        self._copies: dict[tuple[Primitive, int], View] = {}
        self._fault = fault
        shared = _shared(primitives)
        for x in primitives:
            if x.kind == "output":
                self._output(x)
            elif x.kind == "check":
                self._check(self.values[x.operands[0]])
            elif x.kind != "write":
                value = self._value(x)
                is_stored = x in shared or len(terms(value)) > LONGEST_FORMULA
                self.values[x] = in_memory(code, value) if is_stored else value

    def write_inputs(self, writes: Sequence[Primitive], aliases: dict[Any, list[Any]], can_fail: bool) -> None:
        """Every input has been read before the first is overwritten, except by a value that is made in its place."""
        code, copies = self.code, []
        values = [self._private(self.values[x.operands[0]]) for x in writes]
        by_slot = defaultdict(list)
        for buffer in code.operands:
            by_slot[buffer.slot].append(buffer)
        for x, value in zip(writes, values, strict=True):
            target = code.operand(x.setting, x.shape, x.dtype)
            olds = [old for slot in (x.setting.slot, *aliases[x.setting.slot]) for old in by_slot[slot]]
            if not can_fail and _fits(value, target) and all(_is_done_with(old, value, target) for old in olds):
                value.buffer.lies_in = target.buffer
            else:
                copies.append((value, target))
        if copies and can_fail:
            code.stop_if(self._fault)
        for value, target in copies:
            write(code, value, target)

    def _private(self, x: Expression) -> View:
        if isinstance(x, View) and x.buffer.is_scratch:
            return in_memory(self.code, x)
        return write(self.code, x, self.code.allocate(x.shape, x.dtype))

    def _output(self, x: Primitive) -> None:
        value, target = self.values[x.operands[0]], self.code.operand(x.setting, x.shape, x.dtype)
        if isinstance(value, View) and _fits(value, target):
            in_memory(self.code, value).buffer.lies_in = target.buffer
        else:
            write(self.code, value, target)

    def _check(self, condition: Expression) -> None:
        code = self.code
        holds = code.load(loops.reduce(code, "and", condition, range(len(condition.shape))), {}, 0, 1)
        for _ in code.when(compare("eq", code, holds, code.constant(0, holds))):
            code.store(self._fault, {}, 0, code.constant(1, Vector("", 1, "bool")))

    def _value(self, x: Primitive) -> Expression:
        code, operands = self.code, [self.values[operand] for operand in x.operands]
        match x.kind, x.setting:
            case "input", place:
                return code.operand(place, x.shape, x.dtype)
            case "literal", value:
                buffer = Buffer("", x.dtype, 1, literal=value)
                return View(buffer, buffer.elements.reshape(()))
            case "map", name:
                operation = partial(cast, x.dtype) if name == "cast" else OPERATIONS[name]
                return Formula(operation, tuple(operands), x.dtype, x.shape)
            case "concat", axis:
                return self._joined(operands, x.shape, axis)
            case "reduce", (operation, axes):
                return loops.reduce(code, operation, operands[0], axes)
            case "argmax", (relation, (axis,)):
                return loops.argmax(code, relation, operands[0], axis)
            case "scan", (operation, (axis,)):
                return loops.scan(code, operation, operands[0], axis)
            case "gather", (axis,):
                return loops.gather(code, operands[0], operands[1], axis)
            case "scatter", (axis, operation):
                return loops.scatter(code, operation, operands[0], operands[1], operands[2], axis)
            case "correlation", _:
                return loops.correlation(code, in_memory(code, operands[0]), self._along(x.operands[1], 1))
            case "product", _:
                return self._product(x)
        assert x.kind in VIEWS, x.kind
        return self._view(x, operands[0])

    def _view(self, x: Primitive, source: Expression) -> Expression:
        if x.kind in ("broadcast", "windows"):  # or each element would be computed again and again
            source = in_memory(self.code, source, 0 if x.kind == "windows" else None)
        try:
            return rearranged(source, partial(viewed, x))
        except ValueError:
            rows_last = x.shape[0] == source.shape[0] and self._best_axis(source) == 0
            copy = write(self.code, source, self.code.allocate(source.shape, x.dtype, 0 if rows_last else -1))
            return rearranged(copy, partial(viewed, x))

    def _best_axis(self, x: Expression) -> int:
        return loops.best_axis(self.code, views_in(x), range(len(x.shape)))

    def _joined(self, parts: Sequence[Expression], shape: Sequence[int], axis: int) -> View:
        stored = [part for part in parts if any(view.layout.strides[axis] for view in views_in(part))]
        largest = max(stored or parts, key=lambda part: part.shape[axis])
        along = self._best_axis(largest)
        result, start = self.code.allocate(shape, largest.dtype, -1 if along == len(shape) - 1 else along), 0
        for part in parts:
            index = (slice(None),) * axis + (slice(start, start := start + part.shape[axis]),)
            write(self.code, part, View(result.buffer, result.layout[index]))
        return result

    def _along(self, x: Primitive, axis: int) -> View:
        """`x` contiguous along an axis. A product and its gradient's share the copy, each through its own view."""
        value = self.values[x]
        if isinstance(value, View) and (x.shape[axis] == 1 or value.layout.strides[axis] == 1):
            return in_memory(self.code, value)
        if x.kind == "permute":
            return rearranged(self._along(x.operands[0], x.setting[axis]), partial(viewed, x))
        if x.kind == "reshape" and x.shape[axis] > 1:
            own, theirs = ([n for n, size in enumerate(y.shape) if size > 1] for y in (x, x.operands[0]))
            if [x.shape[n] for n in own] == [x.operands[0].shape[n] for n in theirs]:
                return rearranged(self._along(x.operands[0], theirs[own.index(axis)]), partial(viewed, x))
        if (x, axis) not in self._copies:
            self._copies[x, axis] = in_memory(self.code, value, axis)
        return self._copies[x, axis]

    def _product(self, x: Primitive) -> View:
        a, b, *rest = x.operands
        bias = self.values[rest[0]] if rest else None
        if self._along_columns and x.ndim == 2 and a.size == a.shape[0] * a.shape[-1]:
            if x.shape[1] >= LEAST_COLUMNS:  # the transposed product, along its rows
                left, right = (
                    _as_matrix(self._along(b, b.ndim - 1), 0),
                    _as_matrix(in_memory(self.code, self.values[a]), 1),
                )
                turned = (rearranged(y, np.transpose) if y else None for y in (left, right, bias))
                return rearranged(loops.product_along_rows(self.code, *turned), np.transpose)  # type: ignore[arg-type]
            if x.setting and x.shape[0] >= LEAST_COLUMNS:
                left, right = _as_matrix(self._along(a, 0), 1), _as_matrix(in_memory(self.code, self.values[b]), 0)
                return loops.product_along_rows(self.code, left, right, bias)
            return loops.product_along_inner(self.code, self._along(a, a.ndim - 1), self._along(b, b.ndim - 2), bias)
        # A weight's gradient sums over the batch, which is the axis that activations lie along.
        over_rows = a.ndim == 2 and a.kind == "permute" and self._best_axis(self.values[a]) == 1
        if x.setting or over_rows or (a.ndim == 2 and a.shape[0] < loops.SHORTEST_BATCH):
            return loops.product_along_inner(self.code, self._along(a, a.ndim - 1), self._along(b, b.ndim - 2), bias)
        return loops.product_along_rows(self.code, self._along(a, 0), in_memory(self.code, self.values[b]), bias)


def _as_matrix(x: View, axis: int) -> View:
    """Without the axis of size 1 that a sum over a tile's rows has."""
    return x if len(x.shape) == 2 else View(x.buffer, x.layout.squeeze(axis))


def _shared(primitives: Sequence[Primitive]) -> set[Primitive]:
    """Those that more than one formula reads."""
    readers, shared = defaultdict[Primitive, set[Primitive]](set), set()
    for x in reversed(primitives):
        is_part = x.kind == "map" and len(readers[x]) == 1 and all(y.kind == "map" for y in readers[x])
        if len(readers[x]) > 1:
            shared.add(x)
        for operand in x.operands:
            readers[operand] |= readers[x] if is_part else {x}
    return shared


def _fits(value: View, target: View) -> bool:
    """Whether the scratch that `value` is could be `target` itself."""
    strides = (
        [stride for size, stride in zip(y.shape, y.layout.strides, strict=True) if size > 1] for y in (value, target)
    )
    is_all = value.layout.size == value.buffer.count and not offset_in(value.layout)
    return is_all and not value.buffer.lies_in and next(strides) == next(strides)


def _is_done_with(old: Buffer, value: View, target: View) -> bool:
    new, last_read = value.buffer, max(old.lines, default=0)
    in_step = old in new.follows and (old.slot, old.size) == (target.buffer.slot, target.buffer.size) and value.is_whole
    return last_read < new.lines[0] or (last_read == new.lines[0] and in_step)
