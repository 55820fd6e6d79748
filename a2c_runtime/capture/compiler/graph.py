"""The primitives that every compiled operation is made of.

| kind | operands | setting |
| --- | --- | --- |
| input | | where it lies |
| constant, literal | | an array kept as data; a number written into the code |
| iota | | (0, 1, 2, ... in the order of its elements) |
| map | of its own shape | the name of an element-wise operation |
| reshape, broadcast | x | |
| permute, slice, windows | x | the order; (axis, range); the kernel and strides over the last two axes |
| concat | parts | the axis |
| reduce, argmax, scan | x | (an operation or a relation, axes); reduced axes stay with size 1 |
| gather, scatter | x, index[, source] | the axis[, the operation]; the index is within range |
| product | a, b[, bias] | [rows, *inner, *places] and [*inner, columns] give [rows, columns, *places] |
| correlation | windows, gradient | (sums over images and places: [channels, *kernel, filters]) |
| check | condition | (the replay is abandoned unless it holds throughout) |
| torch, result | the node's operands; a torch primitive | the node's position; which of its outputs |
| carried | the output that starts it | (the memories of a loop over time: see recurrences.py) |
| total | x | (`x`, once the parts that tiles made of it are combined) |
| output, write | x | where it goes; a write is to an input, and comes last of all |
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from a2c_runtime.capture.compiler.code import Unsupported
from a2c_runtime.capture.compiler.operations import RELATIONS, supports

VIEWS = ("reshape", "broadcast", "permute", "slice", "windows")
_LITERALS = (0, 0.5, 1, 2, math.inf)  # other floats stay out of the code, so that a sweep's runs share it

Shape = tuple[int, ...]


def _operator(name: str, reflected: bool = False) -> Callable[["Primitive", Any], "Primitive"]:
    return lambda self, other: self.graph.map(name, *((other, self) if reflected else (self, other)))


@dataclass(eq=False, repr=False)
class Primitive:
    graph: "Graph"
    kind: str
    operands: tuple["Primitive", ...]
    shape: Shape
    dtype: str
    setting: Any = None

    __add__, __radd__, __sub__, __rsub__ = (_operator(name, side) for name in ("add", "sub") for side in (False, True))
    __mul__, __rmul__, __truediv__, __rtruediv__ = (
        _operator(n, side) for n in ("mul", "div") for side in (False, True)
    )
    __and__, __or__, __xor__ = map(_operator, ("and", "or", "xor"))
    eq, ne, __lt__, __le__, __gt__, __ge__ = map(_operator, RELATIONS)

    def __neg__(self) -> "Primitive":
        return self.map("neg")

    def __invert__(self) -> "Primitive":
        return self.map("xor", True if self.dtype == "bool" else -1)

    def __abs__(self) -> "Primitive":
        return self.map("abs")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    def map(self, name: str, *others: Any) -> "Primitive":
        return self.graph.map(name, self, *others)

    def where(self, chosen: Any, otherwise: Any) -> "Primitive":
        return self.graph.map("where", self, chosen, otherwise)

    def to(self, dtype: str) -> "Primitive":
        if self.kind == "broadcast" and dtype != self.dtype:
            return self.operands[0].to(dtype).broadcast(self.shape)
        return self if dtype == self.dtype else self.graph.add("map", [self], self.shape, dtype, "cast")

    def reshape(self, shape: Sequence[int]) -> "Primitive":
        assert math.prod(shape) == self.size
        x = self.operands[0] if self.kind == "reshape" else self
        if x.kind == "broadcast" and x.operands[0].size == 1:
            return x.operands[0].reshape(()).broadcast(shape)
        return x if x.shape == tuple(shape) else x._view("reshape", shape)

    def unsqueeze(self, axis: int) -> "Primitive":
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def broadcast(self, shape: Sequence[int]) -> "Primitive":
        x = self.operands[0] if self.kind == "broadcast" else self
        x = x.reshape((1,) * (len(shape) - x.ndim) + x.shape)
        assert all(size in (1, wanted) for size, wanted in zip(x.shape, shape, strict=True))
        return x if x.shape == tuple(shape) else x._view("broadcast", shape)

    def permute(self, order: Sequence[int]) -> "Primitive":
        if self.kind == "permute":
            return self.operands[0].permute([self.setting[axis] for axis in order])
        shape, long = [self.shape[axis] for axis in order], [axis for axis in order if self.shape[axis] > 1]
        return self.reshape(shape) if long == sorted(long) else self._view("permute", shape, tuple(order))

    def moved(self, source: int, target: int) -> "Primitive":
        order = [axis for axis in range(self.ndim) if axis != source]
        order.insert(target, source)
        return self.permute(order)

    def slice(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> "Primitive":
        picks = range(self.shape[axis])[start:stop:step]
        return self.picked(axis, picks)

    def picked(self, axis: int, picks: range) -> "Primitive":
        if picks == range(self.shape[axis]):
            return self
        return self._view("slice", resized(self.shape, axis, len(picks)), (axis, picks))

    def reduce(self, operation: str, axes: Sequence[int]) -> "Primitive":
        axes = tuple(sorted(axis for axis in axes if self.shape[axis] > 1))
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        operation = _for_dtype(operation, self.dtype)
        return self.graph.add("reduce", [self], shape, self.dtype, (operation, axes)) if axes else self

    def check(self) -> None:
        x = self
        while x.kind == "reshape" or (x.kind == "reduce" and x.setting[0] == "and"):
            x = x.operands[0]  # so that tiles need not meet to agree that all is well
        if x.kind == "map" and x.setting == "and":
            for part in x.operands:
                part.check()
        else:
            self.graph.roots.append(self.graph.add("check", [x], x.shape, "bool"))

    def _view(self, kind: str, shape: Sequence[int], setting: Any = None) -> "Primitive":
        return self.graph.add(kind, [self], shape, self.dtype, setting)


class Graph:
    def __init__(self) -> None:
        self.primitives: list[Primitive] = []  # each after its operands
        self.roots: list[Primitive] = []  # what has to be computed, beside the outputs
        self._known: dict[tuple, Primitive] = {}

    def add(
        self, kind: str, operands: Sequence[Primitive], shape: Sequence[int], dtype: str, setting: Any = None
    ) -> Any:
        """A new primitive, unless an equal one exists."""
        key = kind, tuple(operands), tuple(shape), dtype, repr(setting) if kind == "literal" else setting
        if key not in self._known:
            self._known[key] = Primitive(self, kind, key[1], key[2], dtype, setting)
            self.primitives.append(self._known[key])
        return self._known[key]

    def constant(self, array: np.ndarray) -> Primitive:
        return self.add("constant", [], array.shape, array.dtype.name, array.tobytes())

    def number(self, value: Any, dtype: str) -> Primitive:
        if isinstance(value, Primitive):
            return value.to(dtype)
        if isinstance(value, complex):
            raise Unsupported("a complex number")
        with np.errstate(all="ignore"):
            array = np.array(value).astype(dtype)
        if array.dtype.kind == "f" and abs(value) not in _LITERALS:
            return self.constant(array)
        return self.add("literal", [], (), dtype, array.item())

    def iota(self, shape: Sequence[int], dtype: str = "int64") -> Primitive:
        return self.add("iota", [], shape, dtype)

    def positions(self, shape: Sequence[int], axis: int, dtype: str = "int64") -> Primitive:
        """Each element's index along `axis`."""
        return self.iota(resized((1,) * len(shape), axis, shape[axis]), dtype).broadcast(shape)

    def map(self, name: str, *given: Any) -> Primitive:
        """Numbers take the type of the primitives beside them, and shapes are broadcast."""
        conditions, values = (given[:1], given[1:]) if name == "where" else ((), given)
        dtype = next(x.dtype for x in values if isinstance(x, Primitive))
        assert all(x.dtype == dtype for x in values if isinstance(x, Primitive)), name
        operands, name = [*conditions, *(self.number(x, dtype) for x in values)], _for_dtype(name, dtype)
        if not supports(name, dtype):
            raise Unsupported(f"{name} of {dtype}")
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        operands = [x.operands[0] if x.kind == "broadcast" else x for x in operands]  # compute first, then spread
        if name in ("mul", "div") and _is_one(operands[1]):
            return operands[0].broadcast(shape)
        if name == "mul" and _is_one(operands[0]):
            return operands[1].broadcast(shape)
        least = np.broadcast_shapes(*(x.shape for x in operands))
        result = "bool" if name in RELATIONS else dtype
        return self.add("map", [x.broadcast(least) for x in operands], least, result, name).broadcast(shape)

    def concat(self, parts: Sequence[Primitive], axis: int) -> Primitive:
        parts = [part for part in parts if part.size]
        shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.add("concat", parts, shape, parts[0].dtype, axis) if parts[1:] else parts[0]


def resized(shape: Sequence[int], axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def viewed(view: Primitive, layout: np.ndarray) -> np.ndarray:
    """What a view does to an array. ValueError if a reshape would have to copy."""
    match view.kind, view.setting:
        case "reshape", _:
            return layout.reshape(view.shape, copy=False)
        case "permute", order:
            return layout.transpose(order)
        case "slice", (axis, picks):
            before = (slice(None),) * axis
            return layout[*before, picks.start :: picks.step][*before, : len(picks)]
        case "windows", (kernel, (down, across)):
            windows = np.lib.stride_tricks.sliding_window_view(layout, kernel, (-2, -1))[..., ::down, ::across, :, :]
            return np.moveaxis(windows, (-2, -1), (-4, -3))
    return np.broadcast_to(layout, view.shape)


def _for_dtype(name: str, dtype: str) -> str:
    return {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(name, name) if dtype == "bool" else name


def _is_one(x: Primitive) -> bool:
    x = x.operands[0] if x.kind == "reshape" else x
    return x.kind == "literal" and x.setting == 1
