"""Loops that compute element-wise expressions, reductions and matrix products."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from a2c_runtime.capture.compiler.arithmetic import binary, cast, compare, where
from a2c_runtime.capture.compiler.code import Buffer, Code, Index, Vector, View, neutral, offset_in
from a2c_runtime.capture.compiler.operations import OPERATIONS

SHORTEST_BATCH = 8  # with fewer rows, a product runs along its inner dimension instead
WORK_AN_ELEMENT = 16  # multiplications that take as long as fetching one from memory
LONGEST_FUSED = 16  # terms of a formula that is written out for each of a product's registers


class Formula(NamedTuple):
    """An operation on operands of its own shape, not computed until some loop needs it."""

    operation: Callable[..., Vector]
    operands: tuple["Expression", ...]
    dtype: str
    shape: tuple[int, ...]


Expression = Formula | View


class Product(NamedTuple):
    """a @ b + bias, put off in case the formula that uses it can be applied while it is still in registers."""

    a: View
    b: View
    bias: Expression | None
    result: View


def terms(x: Expression) -> list[Expression]:
    """Each part of `x` once, after its operands."""
    found: dict[int, Expression] = {}

    def visit(term: Expression) -> None:
        if id(term) not in found:
            for operand in term.operands if isinstance(term, Formula) else ():
                visit(operand)
            found[id(term)] = term

    visit(x)
    return list(found.values())


def views_in(x: Expression) -> list[View]:
    return [term for term in terms(x) if isinstance(term, View)]


def rearranged(x: Expression, change: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Slicing, transposing and broadcasting only change where the operands are read."""
    new: dict[int, Expression] = {}
    for term in terms(x):
        if isinstance(term, View):
            new[id(term)] = View(term.buffer, change(term.layout))
        else:
            operands = tuple(new[id(operand)] for operand in term.operands)
            new[id(term)] = term._replace(operands=operands, shape=operands[0].shape)
    return new[id(x)]


def evaluate(
    code: Code, x: Expression, at: dict[int, Index], axis: int, lanes: int, held: dict[Buffer, Vector] | None = None
) -> Vector:
    """`held` has the values of buffers that are still in registers."""
    values: dict[int, Vector] = {}
    for term in terms(x):
        if isinstance(term, Formula):
            values[id(term)] = term.operation(code, *(values[id(operand)] for operand in term.operands))
        else:
            values[id(term)] = (held or {}).get(term.buffer) or code.load(term, at, axis, lanes)
    return values[id(x)]


def best_axis(code: Code, views: Sequence[View], axes: Sequence[int]) -> int:
    """The axis to take vectors along: a long one, on which the operands are contiguous."""
    stored = [view for view in views if not view.is_virtual]

    def cost(axis: int) -> float:
        size = views[0].shape[axis]
        scattered = sum(view.layout.strides[axis] not in (0, 1) for view in stored if size > 1)
        return math.ceil(size / code.lanes) / size * (4 + len(stored)) + scattered / 2

    return min(axes, key=cost, default=-1)


def _positions(code: Code, shape: Sequence[int], axes: Sequence[int], along: int) -> Iterator[tuple[dict, int]]:
    """Indices for `axes`, and the number of lanes: `along` goes by vectors if it is one of them."""
    for at in code.nest({axis: shape[axis] for axis in axes if axis != along}):
        if along in axes:
            for start, lanes in code.blocks(shape[along], code.lanes):
                yield {**at, along: start}, lanes
        else:
            yield at, 1


def _begin_statement(code: Code, *operands: Expression | None, work: int = 0) -> None:
    for view in (view for x in operands if x is not None for view in views_in(x)):
        if product := view.buffer.product:
            _write_product(code, product, product.result, product.result)
    code.begin_statement(work)


def write(code: Code, x: Expression, target: View) -> View:
    _begin_statement(code, x, work=WORK_AN_ELEMENT * math.prod(x.shape))
    if target.is_whole:
        out_of_step = [view.buffer for view in views_in(x) if not view.is_whole]
        target.buffer.follows = [view.buffer for view in views_in(x) if view.buffer not in out_of_step]
    if 0 in target.shape:
        return target
    flat = target
    with suppress(ValueError):  # one long loop, if every operand allows it
        x, flat = (rearranged(y, lambda layout: layout.reshape(-1, copy=False)) for y in (x, target))
    if len(flat.shape) > 2:
        with suppress(ValueError):  # or one for each row, such as an image
            x, flat = (rearranged(y, lambda layout: layout.reshape(len(layout), -1, copy=False)) for y in (x, flat))
    if _write_transposed(code, x, flat):
        return target
    axes = range(len(flat.shape))
    along = best_axis(code, [flat, *views_in(x)], axes)
    for at, lanes in _positions(code, flat.shape, axes, along):
        code.store(flat, at, along, evaluate(code, x, at, along, lanes))
    return target


def _write_transposed(code: Code, x: Expression, target: View) -> bool:
    """Write in squares that are turned in registers, if the two are contiguous along different, long axes."""
    side, stored = code.lanes, [view for view in views_in(x) if not view.is_virtual]
    long = [axis for axis, size in enumerate(x.shape) if size % side == 0]
    read = [n for n in long if {0, 1} >= (strides := {view.layout.strides[n] for view in stored}) and 1 in strides]
    written = [n for n in long if target.layout.strides[n] == 1]
    if not read or not written or written[0] in read or x.dtype != "float32" or len(terms(x)) > LONGEST_FUSED // 2:
        return False
    across, down = read[0], written[0]
    halves = [[start + lane // 2 + lane % 2 * side for lane in range(side)] for start in (0, side // 2)]
    for at in code.nest({n: size for n, size in enumerate(x.shape) if n not in (across, down)}):
        for row in code.loop(x.shape[down] // side, side):
            for column in code.loop(x.shape[across] // side, side):
                lines = [
                    evaluate(code, x, at | {down: code.plus(row, n), across: column}, across, side) for n in range(side)
                ]
                for _ in range(side.bit_length() - 1):  # each pass is a perfect shuffle
                    pairs = zip(lines[: side // 2], lines[side // 2 :], strict=True)
                    lines = [code.shuffle(a, b, picks) for a, b in pairs for picks in halves]
                for n, line in enumerate(lines):
                    code.store(target, at | {down: row, across: code.plus(column, n)}, down, line)
    return True


def in_memory(code: Code, x: Expression, along: int | None = None) -> View:
    """`x` computed, and contiguous along an axis if one is named."""
    if isinstance(x, View) and (along is None or x.shape[along] == 1 or x.layout.strides[along] == 1):
        _begin_statement(code, x)
        return x
    along = best_axis(code, views_in(x), range(len(x.shape))) if along is None else along
    return (along == 0 and _with_its_product(code, x)) or write(code, x, code.allocate(x.shape, x.dtype, along))


def _with_its_product(code: Code, x: Expression) -> View | None:
    """`x` computed as a product in it leaves the registers, if it reads just one, element for element."""
    waiting = [view for view in views_in(x) if view.buffer.product]
    if len(waiting) != 1 or len(terms(x)) > LONGEST_FUSED:
        return None
    view, product = waiting[0], waiting[0].buffer.product
    own, theirs = (list(zip(y.shape, y.layout.strides, strict=True)) for y in (view, product.result))
    long = [pair for pair in theirs if pair[0] > 1]
    if offset_in(view.layout) or sorted(long) != sorted(pair for pair in own if pair[0] > 1) or own[0] != theirs[0]:
        return None
    order = [*map(own.index, long), *(axis for axis, size in enumerate(view.shape) if size == 1)]
    formula = rearranged(x, lambda layout: layout.transpose(order).reshape(product.result.shape, copy=False))
    target = _write_product(code, product, formula, code.allocate(product.result.shape, x.dtype, 0))
    view.buffer.product = product  # its own buffer is still unwritten, should anything else read it
    return View(target.buffer, as_strided(target.buffer.elements, view.shape, view.layout.strides))


def reduce(code: Code, operation: str, x: Expression, axes: Sequence[int]) -> View:
    """The reduced axes stay, with size 1."""
    _begin_statement(code, x, work=WORK_AN_ELEMENT * math.prod(x.shape))
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    along, combine = best_axis(code, views_in(x), range(len(x.shape))), OPERATIONS[operation]
    shape, nothing = [1 if axis in axes else size for axis, size in enumerate(x.shape)], neutral(operation, x.dtype)
    result = code.allocate(shape, x.dtype, along if along in kept else -1)
    for outer, lanes in _positions(code, x.shape, kept, along):
        width = lanes if along in kept or along < 0 else code.lanes
        total = code.keep(code.constant(nothing, Vector("", width, x.dtype)))
        for inner, count in _positions(code, x.shape, axes, along):
            value = evaluate(code, x, {**outer, **inner}, along, lanes * count)
            code.set(total, combine(code, code.get(total), _widened(code, value, width, nothing)))
        value = code.get(total)
        while value.lanes > lanes:
            half = value.lanes // 2
            value = combine(code, *(code.shuffle(value, value, range(start, start + half)) for start in (0, half)))
        code.store(result, outer, along, value)
    return result


def _across(code: Code, x: Expression, axis: int) -> tuple[list[int], int]:
    """Begins a statement that walks along `axis`: the other axes, and the one of them to take vectors along."""
    _begin_statement(code, x)
    kept = [other for other in range(len(x.shape)) if other != axis]
    return kept, best_axis(code, views_in(x), kept)


def argmax(code: Code, relation: str, x: Expression, axis: int) -> View:
    """The first of the extremes, where a NaN beats all."""
    kept, along = _across(code, x, axis)
    result = code.allocate([1 if other == axis else size for other, size in enumerate(x.shape)], "int64", along)
    for at, lanes in _positions(code, x.shape, kept, along):
        best = code.keep(evaluate(code, x, at, along, lanes))
        found, count = (code.keep(code.constant(0, Vector("", lanes, "int64"))) for _ in range(2))
        for index in code.loop(x.shape[axis] - 1):
            value, old = evaluate(code, x, {**at, axis: code.plus(index, 1)}, along, lanes), code.get(best)
            code.set(count, binary("add", code, code.get(count), code.constant(1, count)))
            first_nan = binary("and", code, compare("ne", code, value, value), compare("eq", code, old, old))
            better = binary("or", code, compare(relation, code, value, old), first_nan)
            code.set(best, where(code, better, value, old))
            code.set(found, where(code, better, code.get(count), code.get(found)))
        code.store(result, at, along, code.get(found))
    return result


def scan(code: Code, operation: str, x: Expression, axis: int) -> View:
    kept, along = _across(code, x, axis)
    result, wide = code.allocate(x.shape, x.dtype, along), "float64" if x.dtype == "float32" else x.dtype  # as in torch
    for at, lanes in _positions(code, x.shape, kept, along):
        total = code.keep(code.constant(neutral(operation, wide), Vector("", lanes, wide)))
        for index in code.loop(x.shape[axis]):
            value = cast(wide, code, evaluate(code, x, {**at, axis: index}, along, lanes))
            code.set(total, OPERATIONS[operation](code, code.get(total), value))
            code.store(result, {**at, axis: index}, along, cast(x.dtype, code, code.get(total)))
    return result


def _shared_axis(code: Code, index: Expression, axis: int, fits: Callable[[int], bool]) -> int:
    """A long axis along which the index stays the same, so that whole vectors can be moved; or -1."""
    others = [n for n, size in enumerate(index.shape) if n != axis and size >= code.lanes // 2 and fits(n)]
    return next((n for n in reversed(others) if not any(view.layout.strides[n] for view in views_in(index))), -1)


def _scalar(code: Code, index: Expression, at: dict[int, Index]) -> str:
    return code.emit(f"extractelement {cast('int64', code, evaluate(code, index, at, 0, 1))}, i32 0")


def gather(code: Code, x: Expression, index: Expression, axis: int) -> View:
    x = write(code, x, code.allocate(x.shape, x.dtype)) if isinstance(x, View) and x.is_virtual else in_memory(code, x)
    _begin_statement(code, x, index)
    axes, strides = range(len(x.shape)), x.layout.strides
    shared = _shared_axis(code, index, axis, lambda n: strides[n] == 1)
    along = shared if shared >= 0 else best_axis(code, views_in(index), axes)
    result = code.allocate(index.shape, x.dtype, -1 if along == len(axes) - 1 else along)
    first = View(x.buffer, np.broadcast_to(x.layout[(slice(None),) * axis + (slice(1),)], index.shape))
    for at, lanes in _positions(code, index.shape, axes, along):
        if shared >= 0:
            value = code.load(x, {**at, axis: _scalar(code, index, at)}, along, lanes)
        else:
            picks = cast("int64", code, evaluate(code, index, at, along, lanes))
            value = code.load(first, at, along, lanes, binary("mul", code, picks, code.constant(strides[axis], picks)))
        code.store(result, at, along, value)
    return result


def scatter(code: Code, operation: str | None, x: Expression, index: Expression, source: Expression, axis: int) -> View:
    along = _shared_axis(code, index, axis, lambda _: True)
    result = write(code, x, code.allocate(x.shape, x.dtype, -1 if along == len(x.shape) - 1 else along))
    result.buffer.follows = []  # it is not finished in one pass
    _begin_statement(code, index, source)
    for at, lanes in _positions(code, index.shape, range(len(x.shape)), along):
        there, value = {**at, axis: _scalar(code, index, at)}, evaluate(code, source, at, along, lanes)
        if operation:
            combine = OPERATIONS["or" if x.dtype == "bool" else operation]
            value = combine(code, code.load(result, there, along, lanes), value)
        code.store(result, there, along, value)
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
    result.buffer.product = None
    _begin_statement(code, a, b, bias, work=a.layout.size * b.shape[-1])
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


def correlation(code: Code, windows: View, gradient: View) -> View:
    """The gradient of a convolution's weights, with its filters in the lanes and each pixel read on its own."""
    _begin_statement(code, windows, gradient, work=windows.layout.size * gradient.shape[1])
    (images, channels, high, wide, *places), filters = windows.shape, gradient.shape[1]
    result, taps = code.allocate((channels, high, wide, filters), windows.dtype), list(np.ndindex(high, wide))
    most, registers = (4, 24) if code.lanes == 16 else (2, 12)
    for channel in code.loop(channels):
        for group in _register_groups(code, (filters, 1), most):
            count = math.ceil(len(taps) / math.ceil(len(taps) / (registers // len(group))))
            for some in (taps[n : n + count] for n in range(0, len(taps), count)):
                sums = [
                    [code.keep(Vector("zeroinitializer", lanes, windows.dtype)) for _, lanes in group] for _ in some
                ]
                for k in code.nest({4: places[0], 5: places[1], 0: images}):
                    at = {0: k[0], 2: k[4], 3: k[5]}
                    vectors = [code.load(gradient, at | {1: first[0]}, 1, lanes) for first, lanes in group]
                    for (down, across), totals in zip(some, sums, strict=True):
                        pixel = code.load(windows, k | {1: channel, 2: down, 3: across}, 0, 1)
                        for x, total in zip(vectors, totals, strict=True):
                            spread = code.shuffle(pixel, pixel, [0] * x.lanes)
                            code.set(total, code.intrinsic("fmuladd", x, spread, code.get(total)))
                for (down, across), totals in zip(some, sums, strict=True):
                    for (first, _), total in zip(group, totals, strict=True):
                        code.store(result, {0: channel, 1: down, 2: across, 3: first[0]}, 3, code.get(total))
    return result


def product_along_inner(code: Code, a: View, b: View, bias: Expression | None) -> View:
    """a @ b + bias as dot products, a register's worth at a time: a weight's gradient sums over the batch.

    They are [rows, *others, inner] and [*others, inner, columns].
    """
    _begin_statement(code, a, b, bias, work=a.layout.size * b.shape[-1])
    (rows, *others, inner), columns, last = a.shape, b.shape[-1], len(a.shape) - 1
    result, zero = code.allocate((rows, columns), a.dtype), Vector("zeroinitializer", code.lanes, a.dtype)
    for row, height in code.blocks(rows, code.lanes // 4):
        for column, width in code.blocks(columns, code.lanes // height):
            totals = [code.keep(zero) for _ in range(height * width)]
            for k, lanes in _positions(code, (*others, inner), range(last), last - 1):
                in_a = {axis + 1: index for axis, index in k.items()}
                left = [
                    _widened(code, code.load(a, in_a | {0: code.plus(row, n)}, last, lanes), code.lanes)
                    for n in range(height)
                ]
                for n in range(width):
                    right = _widened(code, code.load(b, k | {last: code.plus(column, n)}, last - 1, lanes), code.lanes)
                    for x, total in zip(left, totals[n::width], strict=True):
                        code.set(total, code.intrinsic("fmuladd", x, right, code.get(total)))
            sums = _sum_each(code, [*map(code.get, totals), *[zero] * (code.lanes - len(totals))])
            for n in range(height):
                at = {0: code.plus(row, n), 1: column}
                value = code.shuffle(sums, sums, range(n * width, (n + 1) * width))
                value = value if bias is None else binary("add", code, value, evaluate(code, bias, at, 1, width))
                code.store(result, at, 1, value)
    return result


def _sum_each(code: Code, vectors: list[Vector]) -> Vector:
    """From n vectors of n lanes, the vector of their sums."""
    while len(vectors) > 1:
        half = len(vectors) // 2  # each vector holds runs of 2 * half lanes that belong to one sum
        low = [lane for lane in range(2 * code.lanes) if lane // half % 2 == 0]
        vectors = [
            binary("add", code, code.shuffle(a, b, low), code.shuffle(a, b, [lane + half for lane in low]))
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def _widened(code: Code, x: Vector, lanes: int, filler: float = 0) -> Vector:
    return x if x.lanes == lanes else code.shuffle(x, code.constant(filler, x), [min(n, x.lanes) for n in range(lanes)])
