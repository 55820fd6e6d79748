"""Turn the nodes of an ONNX model into loops, computing each element-wise result only where it is used."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper

from a2c_runtime.capture.compiler import loops
from a2c_runtime.capture.compiler.arithmetic import OPERATIONS, cast
from a2c_runtime.capture.compiler.code import TYPES, Buffer, Code, Unsupported, View
from a2c_runtime.capture.compiler.loops import Expression, Formula, in_memory, rearranged, views_in, write

LARGEST_MATRIX = 512 * 512  # beyond this, and beyond these many nodes, ONNX Runtime's kernels do as well
MOST_NODES = 600
FEW_ROWS = 16  # except on so few rows, where its repacking of the weights costs more than the product


class Lowered(NamedTuple):
    ir: str
    constants: bytes  # kept out of the code, so that runs which differ in coefficients share it
    scratch_bytes: int
    can_fail: bool  # then an index that is out of range sets the first byte of the constants


def lower(model: bytes, overwritten: Sequence[int | None], lanes: int) -> Lowered:
    """The table of `run` is the constants, inputs and outputs. The last of those lie over `overwritten` inputs."""
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(model), data_prop=True).graph
    if len(graph.node) > MOST_NODES:
        raise Unsupported("too many nodes")
    return _Lowering(graph, Code(lanes)).run(overwritten)


class _Lowering:
    def __init__(self, graph: Any, code: Code) -> None:
        self.graph, self.code = graph, code
        self.types = {info.name: info.type.tensor_type for info in (*graph.input, *graph.value_info, *graph.output)}
        self.literals = {constant.name: numpy_helper.to_array(constant) for constant in graph.initializer}
        self.uses = Counter(name for node in graph.node for name in node.input)
        self.constants, self.can_fail = bytearray(8), False
        self.operands = [Buffer("%constants", "uint8", 0)]
        self.values: dict[str, Expression] = {info.name: self._operand(info.name) for info in graph.input}
        self._copies: dict[tuple[str, int], View] = {}

    def run(self, overwritten: Sequence[int | None]) -> Lowered:
        for node in self.graph.node:
            attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
            for name, value in zip(node.output, self._node(node, attributes), strict=True):
                shared = self.uses[name] > 1 or sum(1 for _ in views_in(value)) > 12
                self.values[name] = in_memory(self.code, value) if shared else value
        results = [(self.values[info.name], self._operand(info.name)) for info in self.graph.output]
        returned = len(results) - len(overwritten)
        for value, target in results[:returned]:
            write(self.code, value, target)
        # Every input has been read before the first is overwritten, except by a value that can be made in its place.
        staged = [(self._private(value), target) for value, target in results[returned:]]
        for (value, target), position in zip(staged, overwritten, strict=True):
            old = None if position is None else self.operands[1 + position]
            if _can_replace(value, target, old):
                value.buffer.lies_in = target.buffer
            else:
                write(self.code, value, target)
        ir, scratch_bytes = self.code.module(self.operands)
        return Lowered(ir, bytes(self.constants), scratch_bytes, self.can_fail)

    def _private(self, x: Expression) -> View:
        if isinstance(x, View) and x.buffer in self.code.scratch:
            return in_memory(self.code, x)
        return write(self.code, x, self.code.allocate(x.shape, x.dtype))

    def _described(self, name: str) -> tuple[tuple[int, ...], str]:
        kind = self.types.get(name)
        if kind is None or not kind.HasField("shape") or not all(dim.dim_value for dim in kind.shape.dim):
            raise Unsupported(f"{name} is empty or of unknown shape")
        return tuple(dim.dim_value for dim in kind.shape.dim), _known(helper.tensor_dtype_to_np_dtype(kind.elem_type))

    def _operand(self, name: str) -> View:
        shape, dtype = self._described(name)
        self.operands.append(buffer := Buffer(f"%{name}", dtype, math.prod(shape)))
        return View(buffer, buffer.elements.reshape(shape))

    def _value(self, name: str) -> Expression:
        if name not in self.values:
            array = self.literals[name]
            buffer = Buffer("%constants", _known(array.dtype), len(self.constants) // array.itemsize + array.size)
            self.values[name] = View(buffer, buffer.elements[buffer.size - array.size :].reshape(array.shape))
            self.constants += array.tobytes() + bytes(-array.nbytes % 8)
        return self.values[name]

    def _broadcast(self, name: str, shape: tuple[int, ...]) -> Expression:
        x = self._value(name)
        x = x if math.prod(x.shape) == math.prod(shape) else in_memory(self.code, x)  # or it would be computed again
        return rearranged(x, lambda layout: np.broadcast_to(layout, shape))

    def _reshaped(self, x: Expression, shape: Sequence[int]) -> Expression:
        try:
            return rearranged(x, lambda layout: layout.reshape(shape, copy=False))
        except ValueError:
            return self._reshaped(write(self.code, x, self.code.allocate(x.shape, x.dtype)), shape)

    def _node(self, node: Any, attributes: dict[str, Any]) -> list[Expression]:
        kind, names = node.op_type, list(node.input)
        shape, dtype = self._described(node.output[0])
        if kind in OPERATIONS or kind == "Cast":
            operation = OPERATIONS.get(kind) or partial(cast, dtype)
            return [Formula(operation, tuple(self._broadcast(name, shape) for name in names), dtype)]
        if kind == "Gemm":
            return [self._product(names, shape, attributes)]
        if kind == "Conv":
            return [self._convolution(names, shape, attributes)]
        x, axis = self._value(names[0]), attributes.get("axis", 0) % max(1, len(self._value(names[0]).shape))
        settings = [self.literals[name].tolist() for name in names[1:] if name in self.literals]
        match kind:
            case "Identity" | "Reshape" | "Unsqueeze":
                return [self._reshaped(x, shape)]
            case "Expand":
                return [self._broadcast(names[0], shape)]
            case "Transpose":
                return [rearranged(x, lambda layout: layout.transpose(attributes["perm"]))]
            case "Slice":
                starts, ends, axes, steps = (*settings, [1])[:4]
                return [_sliced(x, dict(zip(axes, map(slice, starts, ends, steps), strict=True)))]
            case "Gather" if settings and isinstance(settings[0], int):
                return [self._reshaped(_sliced(x, {axis: slice(settings[0], settings[0] + 1 or None)}), shape)]
            case "Gather":
                indices = in_memory(self.code, self._reshaped(self._value(names[1]), (-1,)))
                self.can_fail = True
                fault = View(flag := Buffer("%constants", "bool", 1), flag.elements)
                return [self._reshaped(loops.gather(self.code, in_memory(self.code, x), indices, axis, fault), shape)]
            case "Split":
                ends = np.cumsum(settings[0])
                return [_sliced(x, {axis: slice(end - size, end)}) for size, end in zip(settings[0], ends, strict=True)]
            case "Concat":
                return [self._joined([self._value(name) for name in names], axis)]
            case "Pad":
                pads, _, axes = settings
                for n, axis in enumerate(axes):
                    x = self._padded(x, axis % len(shape), pads[n], pads[n + len(axes)], names[2])
                return [x]
            case "ReduceSum" | "ReduceMax" | "ReduceMin" | "ReduceMean":
                combine = {"ReduceMax": "Max", "ReduceMin": "Min"}.get(kind, "Add")
                total = self._reshaped(
                    loops.reduce(self.code, combine, x, [n % len(x.shape) for n in settings[0]]), shape
                )
                count = math.prod(x.shape) / math.prod(shape)
                mean = Formula(lambda code, y: OPERATIONS["Div"](code, y, code.constant(count, y)), (total,), dtype)
                return [mean if kind == "ReduceMean" else total]
            case "ArgMax":
                return [self._reshaped(loops.argmax(self.code, x, axis), shape)]
        raise Unsupported(kind)

    def _joined(self, parts: Sequence[Expression], axis: int) -> View:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        largest = max(parts, key=lambda part: part.shape[axis])
        along = loops.best_axis(self.code, list(views_in(largest)), range(len(shape)))
        result, start = self.code.allocate(shape, largest.dtype, along), 0
        for part in parts:
            write(self.code, part, _sliced(result, {axis: slice(start, start := start + part.shape[axis])}))
        return result

    def _padded(self, x: Expression, axis: int, before: int, after: int, filler: str) -> Expression:
        """Negative padding crops."""
        kept = _sliced(x, {axis: slice(max(0, -before), x.shape[axis] + min(0, after))})
        first, last = (
            self._broadcast(filler, (*x.shape[:axis], max(0, n), *x.shape[axis + 1 :])) for n in (before, after)
        )
        return self._joined([part for part in (first, kept, last) if part.shape[axis]], axis)

    def _product(self, names: list[str], shape: tuple[int, ...], attributes: dict[str, Any]) -> View:
        def matrix(n: int, along: int | None) -> Any:
            """Operand n after its transposition. It stays in memory for the gradient's products."""
            flipped = attributes[("transA", "transB")[n]]
            x = self._value(names[n])
            if along is not None and (key := (names[n], along ^ flipped)) not in self._copies:
                self._copies[key] = in_memory(self.code, x, key[1])
            view = in_memory(self.code, x) if along is None else self._copies[key]
            return rearranged(view, np.transpose) if flipped else view

        # A weight's gradient sums over the batch, which is the axis that activations lie along.
        over_batch = (
            attributes["transA"] and loops.best_axis(self.code, [*views_in(self._value(names[0]))], (0, 1)) == 0
        )
        weights = math.prod(shape if over_batch else self._value(names[1]).shape)
        large = weights > LARGEST_MATRIX and min(shape) > 1 and (over_batch or shape[0] > FEW_ROWS)
        if large or (attributes["alpha"], attributes["beta"]) != (1, 1):
            raise Unsupported("a large or scaled product")
        bias = self._broadcast(names[2], shape) if names[2:] else None
        if over_batch or shape[0] < loops.SHORTEST_BATCH:
            return loops.product_along_inner(self.code, matrix(0, 1), matrix(1, 0), bias)
        return loops.product_along_rows(self.code, matrix(0, 0), matrix(1, None), bias)

    def _convolution(self, names: list[str], shape: tuple[int, ...], attributes: dict[str, Any]) -> View:
        plain = len(shape) == 4 and attributes["group"] == 1 and not any(attributes["pads"])
        if not plain or set(attributes["dilations"]) != {1} or shape[0] < loops.SHORTEST_BATCH:
            raise Unsupported("a padded, grouped or dilated convolution, or one of few images")
        images, filters = in_memory(self.code, self._value(names[0]), 0), in_memory(self.code, self._value(names[1]))
        down, across = attributes["strides"]
        windows = sliding_window_view(images.layout, filters.shape[2:], (2, 3))[:, :, ::down, ::across]
        a = View(images.buffer, windows.transpose(0, 1, 4, 5, 2, 3))
        b = View(filters.buffer, np.moveaxis(filters.layout, 0, -1))
        bias = None
        if names[2:]:
            bias = rearranged(self._value(names[2]), lambda layout: np.broadcast_to(layout[:, None, None], shape))
        return loops.product_along_rows(self.code, a, b, bias)


def _can_replace(value: View, target: View, old: Buffer | None) -> bool:
    new = value.buffer
    if new.lies_in or not value.is_whole or not target.is_whole:
        return False
    last_read = max(old.lines, default=0) if old else 0
    return last_read < new.lines[0] or (last_read == new.lines[0] and old in new.follows)


def _sliced(x: Any, slices: dict[int, slice]) -> Any:
    index = [slice(None)] * len(x.shape)
    for axis, part in slices.items():
        index[axis] = part
    return rearranged(x, lambda layout: layout[tuple(index)])


def _known(dtype: np.dtype) -> str:
    if dtype.name not in TYPES:
        raise Unsupported(dtype.name)
    return dtype.name
