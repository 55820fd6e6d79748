"""Loops that compute element-wise expressions, reductions and matrix products."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from a2c_runtime.capture.compiler.arithmetic import OPERATIONS, cast, compare, where
from a2c_runtime.capture.compiler.code import Buffer, Code, Index, Vector, View

SHORTEST_BATCH = 8  # with fewer rows, a product runs along its inner dimension instead


class Formula(NamedTuple):
    """An operation on operands of its own shape, not computed until some loop needs it."""

    operation: Callable[..., Vector]
    operands: tuple["Expression", ...]
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.operands[0].shape


Expression = Formula | View


class Product(NamedTuple):
    """a @ b + bias, put off in case the formula that uses it can be applied while it is still in registers."""

    a: View
    b: View
    bias: Expression | None
    result: View


def views_in(x: Expression) -> Iterator[View]:
    if isinstance(x, View):
        yield x
    else:
        for operand in x.operands:
            yield from views_in(operand)


def rearranged(x: Expression, change: Callable[[np.ndarray], np.ndarray]) -> Expression:
    """Slicing, transposing and broadcasting only change where the operands are read."""
    if isinstance(x, View):
        return View(x.buffer, change(x.layout))
    return x._replace(operands=tuple(rearranged(operand, change) for operand in x.operands))


def evaluate(
    code: Code, x: Expression, at: dict[int, Index], axis: int, lanes: int, held: dict[Buffer, Vector] | None = None
) -> Vector:
    """`held` has the values of buffers that are still in registers."""
    if isinstance(x, View):
        return held[x.buffer] if held and x.buffer in held else code.load(x, at, axis, lanes)
    return x.operation(code, *(evaluate(code, operand, at, axis, lanes, held) for operand in x.operands))


def best_axis(code: Code, views: Sequence[View], axes: Sequence[int]) -> int:
    """The axis to take vectors along: a long one, on which the operands are contiguous."""

    def cost(axis: int) -> float:
        size = views[0].shape[axis]
        vectors = math.ceil(size / code.lanes) / size
        return (
            vectors * (4 + len(views)) + sum(view.layout.strides[axis] not in (0, 1) for view in views if size > 1) / 2
        )

    return min(reversed(axes), key=cost, default=-1)


def _positions(code: Code, shape: Sequence[int], axes: Sequence[int], along: int) -> Iterator[tuple[dict, int]]:
    """Indices for `axes`, and the number of lanes: `along` goes by vectors if it is one of them."""
    for at in code.nest({axis: shape[axis] for axis in axes if axis != along}):
        if along in axes:
            for start, lanes in code.blocks(shape[along], code.lanes):
                yield {**at, along: start}, lanes
        else:
            yield at, 1


def _begin_statement(code: Code, *operands: Expression | None) -> None:
    for view in (view for x in operands if x is not None for view in views_in(x)):
        if product := view.buffer.product:
            view.buffer.product = None
            _write_product(code, product, product.result, product.result)
    code.statement += 1


def write(code: Code, x: Expression, target: View) -> View:
    _begin_statement(code, x)
    if target.is_whole:
        out_of_step = [view.buffer for view in views_in(x) if not view.is_whole]
        target.buffer.follows = [view.buffer for view in views_in(x) if view.buffer not in out_of_step]
    axes = range(len(target.shape))
    along = best_axis(code, [target, *views_in(x)], axes)
    for at, lanes in _positions(code, target.shape, axes, along):
        code.store(target, at, along, evaluate(code, x, at, along, lanes))
    return target


def in_memory(code: Code, x: Expression, along: int | None = None) -> View:
    """`x` computed, and contiguous along an axis if one is named."""
    if isinstance(x, View) and (along is None or x.shape[along] == 1 or x.layout.strides[along] == 1):
        _begin_statement(code, x)
        return x
    along = best_axis(code, list(views_in(x)), range(len(x.shape))) if along is None else along
    waiting = [view for view in views_in(x) if view.buffer.product]
    if len(waiting) == 1 and along == 0:
        (view,), product = waiting, waiting[0].buffer.product
        if (view.shape, view.layout.strides) == (product.result.shape, product.result.layout.strides):
            return _write_product(code, product, x, code.allocate(x.shape, x.dtype, 0))
    return write(code, x, code.allocate(x.shape, x.dtype, along))


def reduce(code: Code, operation: str, x: Expression, axes: Sequence[int]) -> View:
    """Add, Max or Min over `axes`, which stay with size 1."""
    _begin_statement(code, x)
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    along, combine = best_axis(code, list(views_in(x)), range(len(x.shape))), OPERATIONS[operation]
    result = code.allocate([1 if axis in axes else size for axis, size in enumerate(x.shape)], x.dtype, along)
    limits = (
        np.array([-np.inf, np.inf]) if x.dtype.startswith("float") else [np.iinfo(x.dtype).min, np.iinfo(x.dtype).max]
    )
    neutral = {"Add": 0, "Max": limits[0], "Min": limits[1]}[operation]
    for outer, lanes in _positions(code, x.shape, kept, along):
        width = lanes if along in kept else code.lanes
        nothing = code.constant(neutral, Vector("", width, x.dtype))
        total = code.keep(nothing)
        for inner, count in _positions(code, x.shape, axes, along):
            value = evaluate(code, x, {**outer, **inner}, along, lanes * count)
            code.set(total, combine(code, code.get(total), _widened(code, value, width, neutral)))
        value = code.get(total)
        while value.lanes > lanes:
            half = value.lanes // 2
            value = combine(code, *(code.shuffle(value, value, range(start, start + half)) for start in (0, half)))
        code.store(result, outer, along, value)
    return result


def argmax(code: Code, x: Expression, axis: int) -> View:
    _begin_statement(code, x)
    kept = [other for other in range(len(x.shape)) if other != axis]
    along = best_axis(code, list(views_in(x)), kept)
    result = code.allocate([1 if other == axis else size for other, size in enumerate(x.shape)], "int64", along)
    for at, lanes in _positions(code, x.shape, kept, along):
        best = code.keep(evaluate(code, x, at, along, lanes))
        found, count = (code.keep(code.constant(0, Vector("", lanes, "int64"))) for _ in range(2))
        for index in code.loop(x.shape[axis] - 1):
            value = evaluate(code, x, {**at, axis: code.plus(index, 1)}, along, lanes)
            code.set(count, OPERATIONS["Add"](code, code.get(count), code.constant(1, count)))
            better = compare("gt", code, value, code.get(best))
            code.set(best, where(code, better, value, code.get(best)))
            code.set(found, where(code, better, code.get(count), code.get(found)))
        code.store(result, at, along, code.get(found))
    return result


def gather(code: Code, x: View, indices: View, axis: int, fault: View) -> View:
    """The slices of `x` along `axis` at `indices`. One that is out of range is not read, and sets `fault`."""
    _begin_statement(code, x, indices)
    result = code.allocate([indices.shape[0] if n == axis else size for n, size in enumerate(x.shape)], x.dtype)
    others = [n for n in range(len(x.shape)) if n != axis]
    along, failed = best_axis(code, [x], others), code.keep(Vector("zeroinitializer", 1, "bool"))
    for position in code.loop(indices.shape[0]):
        index = cast("int64", code, code.load(indices, {0: position}, 0, 1))
        zero, size = code.constant(0, index), code.constant(x.shape[axis], index)
        index = where(code, compare("lt", code, index, zero), OPERATIONS["Add"](code, index, size), index)
        outside = OPERATIONS["Or"](code, compare("lt", code, index, zero), compare("ge", code, index, size))
        code.set(failed, OPERATIONS["Or"](code, code.get(failed), outside))
        source = code.emit(f"extractelement {where(code, outside, zero, index)}, i32 0")
        for at, lanes in _positions(code, x.shape, others, along):
            code.store(result, {**at, axis: position}, along, code.load(x, {**at, axis: source}, along, lanes))
    code.store(fault, {}, 0, OPERATIONS["Or"](code, code.load(fault, {}, 0, 1), code.get(failed)))
    return result


def product_along_rows(code: Code, a: View, b: View, bias: Expression | None) -> View:
    """a @ b + bias with a's rows in the lanes. Weights are read one by one, so they need no repacking.

    A convolution has more axes: [rows, *inner, *places] and [*inner, columns] give [rows, columns, *places].
    """
    result = code.allocate((a.shape[0], b.shape[-1], *a.shape[len(b.shape) :]), a.dtype, 0)
    result.buffer.product = Product(a, b, bias, result)
    return result


def _register_groups(code: Code, shape: Sequence[int], most: int) -> Iterator[list[tuple[dict[int, Index], int]]]:
    """Up to `most` vectors at a time, as (position, lanes), which cover each column of a product's result."""
    *slow, last = [axis for axis in range(len(shape)) if axis != 1]
    for row, height in code.blocks(shape[0], most * code.lanes):
        # A register each: LLVM takes a vector of three registers' width apart into scalars.
        rows = [({0: code.plus(row, n)}, min(code.lanes, height - n)) for n in range(0, height, code.lanes)]
        if not slow:
            yield rows
            continue
        for at in code.nest({axis: shape[axis] for axis in slow[1:]}):
            for first, count in code.blocks(shape[last], most // len(rows)):
                yield [(at | row | {last: code.plus(first, n)}, lanes) for n in range(count) for row, lanes in rows]


def _write_product(code: Code, product: Product, formula: Expression, target: View) -> View:
    """Write `formula`, in which the product is one operand, to `target`."""
    a, b, bias, result = product
    _begin_statement(code, a, b, bias)
    *inner, columns = b.shape
    most, registers = (4, 24) if code.lanes == 16 else (2, 12)
    for group in _register_groups(code, result.shape, most):
        for first, count in code.blocks(columns, min(16, registers // len(group))):
            sums = []
            for column in (code.plus(first, n) for n in range(count)):
                for place, lanes in group:
                    at, zero = place | {1: column}, Vector("zeroinitializer", lanes, a.dtype)
                    sums.append((at, code.keep(zero if bias is None else evaluate(code, bias, at, 0, lanes))))
            for k in code.nest(dict(enumerate(inner))):
                xs = []
                for place, lanes in group:
                    row, *places = (place[axis] for axis in sorted(place))
                    xs.append(code.load(a, dict(enumerate([row, *k.values(), *places])), 0, lanes))
                for n in range(0, len(sums), len(group)):
                    weight = code.load(b, k | {len(inner): sums[n][0][1]}, 0, 1)
                    for x, (_, total) in zip(xs, sums[n:], strict=False):
                        spread = code.shuffle(weight, weight, [0] * x.lanes)
                        code.set(total, code.intrinsic("fmuladd", x, spread, code.get(total)))
            for at, total in sums:
                code.store(target, at, 0, evaluate(code, formula, at, 0, total.lanes, {result.buffer: code.get(total)}))
    return target


def product_along_inner(code: Code, a: View, b: View, bias: Expression | None) -> View:
    """a @ b + bias as dot products, a register's worth at a time: a weight's gradient sums over the batch."""
    _begin_statement(code, a, b, bias)
    (rows, inner), columns = a.shape, b.shape[1]
    result, zero = code.allocate((rows, columns), a.dtype), Vector("zeroinitializer", code.lanes, a.dtype)
    for row, height in code.blocks(rows, code.lanes // 4):
        for column, width in code.blocks(columns, code.lanes // height):
            totals = [code.keep(zero) for _ in range(height * width)]
            for k, lanes in code.blocks(inner, code.lanes):
                left = [
                    _widened(code, code.load(a, {0: code.plus(row, n), 1: k}, 1, lanes), code.lanes)
                    for n in range(height)
                ]
                for n in range(width):
                    right = _widened(code, code.load(b, {0: k, 1: code.plus(column, n)}, 0, lanes), code.lanes)
                    for x, total in zip(left, totals[n::width], strict=True):
                        code.set(total, code.intrinsic("fmuladd", x, right, code.get(total)))
            sums = _sum_each(code, [*map(code.get, totals), *[zero] * (code.lanes - len(totals))])
            for n in range(height):
                at = {0: code.plus(row, n), 1: column}
                value = code.shuffle(sums, sums, range(n * width, (n + 1) * width))
                value = value if bias is None else OPERATIONS["Add"](code, value, evaluate(code, bias, at, 1, width))
                code.store(result, at, 1, value)
    return result


def _sum_each(code: Code, vectors: list[Vector]) -> Vector:
    """From n vectors of n lanes, the vector of their sums."""
    while len(vectors) > 1:
        half = len(vectors) // 2  # each vector holds runs of 2 * half lanes that belong to one sum
        low = [lane for lane in range(2 * code.lanes) if lane // half % 2 == 0]
        vectors = [
            OPERATIONS["Add"](code, code.shuffle(a, b, low), code.shuffle(a, b, [lane + half for lane in low]))
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def _widened(code: Code, x: Vector, lanes: int, filler: float = 0) -> Vector:
    return x if x.lanes == lanes else code.shuffle(x, code.constant(filler, x), [min(n, x.lanes) for n in range(lanes)])
