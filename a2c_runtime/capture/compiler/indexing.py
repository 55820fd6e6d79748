"""PyTorch's operations that rearrange and index tensors, as primitives."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from a2c_runtime.capture.compiler.code import Unsupported
from a2c_runtime.capture.compiler.graph import Primitive, resized
from a2c_runtime.capture.compiler.rules import RULES, Out, rule
from a2c_runtime.capture.memories import contiguous_strides

FEW_INDICES = 4  # so many are scattered by comparing each with every position, which stays in vector registers


def axis_of(x: Primitive | Out, dim: int) -> int:
    return dim % max(1, len(x.shape))


@rule("view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze")
def _reshape(out: Out, x: Primitive, *_: Any) -> Primitive:
    if x.dtype != out.dtype:
        raise Unsupported("a view as another type")
    return x.reshape(out.shape)


@rule("transpose", "t")
def _transpose(out: Out, x: Primitive, first: int = 0, second: int = -1) -> Primitive:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


@rule("slice")
def _slice(out: Out, x: Primitive, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Primitive:
    return x.slice(axis_of(x, dim), start, end, step)


@rule("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unbind")
def _split(outs: Any, x: Primitive, *args: Any, dim: int = 0) -> list[Primitive]:
    outs = [outs] if isinstance(outs, Out) else outs
    unbinds = len(outs[0].shape) < x.ndim
    axis = axis_of(x, (*args, dim)[0 if unbinds else 1])
    sizes = [1 if unbinds else out.shape[axis] for out in outs]
    parts = (x.slice(axis, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True))
    return [part.reshape(out.shape) for part, out in zip(parts, outs, strict=True)]


@rule("flip")
def _flip(out: Out, x: Primitive, dims: Sequence[int]) -> Primitive:
    for dim in dims if x.ndim else ():
        x = x.slice(axis_of(x, dim), None, None, -1)
    return x


@rule("repeat")
def _repeat(out: Out, x: Primitive, counts: Sequence[int]) -> Primitive:
    sizes = (1,) * (len(counts) - x.ndim) + x.shape
    spread = x.reshape([n for size in sizes for n in (1, size)])
    return spread.broadcast([n for pair in zip(counts, sizes, strict=True) for n in pair]).reshape(out.shape)


def padded(x: Primitive, axis: int, before: int, after: int, filler: Any = 0) -> Primitive:
    """Negative padding crops."""
    kept = x.slice(axis, max(0, -before), x.shape[axis] + min(0, after))
    first, last = (
        x.graph.number(filler, x.dtype).broadcast(resized(x.shape, axis, max(0, n))) for n in (before, after)
    )
    return x.graph.concat([first, kept, last], axis)


@rule("constant_pad_nd")
def _pad(out: Out, x: Primitive, pads: Sequence[int], value: float = 0) -> Primitive:
    for n in range(len(pads) // 2):
        x = padded(x, x.ndim - 1 - n, pads[2 * n], pads[2 * n + 1], value)
    return x


def _triangle(relation: str, out: Out, x: Primitive, diagonal: int = 0) -> Primitive:
    rows, columns = (out.graph.positions(x.shape[-2:], axis) for axis in (0, 1))
    return (columns - rows).map(relation, diagonal).where(x, 0)


def _put(x: Primitive, part: Primitive, picks: dict[int, range]) -> Primitive:
    """`x` with `part` in place of the box that `picks` slices out of it."""
    if part.shape == x.shape:
        return part
    (axis, chosen), *others = picks.items()
    part = _put(x.picked(axis, chosen), part, dict(others))
    if chosen.step > 1 and len(chosen) > 1:
        index = x.graph.positions(part.shape, axis) * chosen.step + chosen.start
        return x.graph.add("scatter", [x, index, part], x.shape, x.dtype, (axis, None))
    return x.graph.concat([x.slice(axis, 0, chosen.start), part, x.slice(axis, chosen[-1] + 1, None)], axis)


@rule("slice_scatter")
def _slice_scatter(
    out: Out, x: Primitive, part: Primitive, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Primitive:
    return _put(x, out.of(part), {axis_of(x, dim): range(x.shape[dim])[start:end:step]})


@rule("select_scatter")
def _select_scatter(out: Out, x: Primitive, part: Primitive, dim: int, index: int) -> Primitive:
    return _slice_scatter(out, x, part.unsqueeze(axis_of(x, dim)), dim, index, index + 1 or None)


RULES.update(
    permute=lambda out, x, dims: x.permute([axis_of(x, dim) for dim in dims]),
    select=lambda out, x, dim, index: _slice(out, x, dim, index, index + 1 or None).reshape(out.shape),
    cat=lambda out, parts, dim=0: out.graph.concat([out.of(x) for x in parts if x.size], axis_of(out, dim)),
    stack=lambda out, parts, dim=0: RULES["cat"](out, [x.unsqueeze(axis_of(out, dim)) for x in parts], dim),
    slice_backward=lambda out, grad, _, *where: _slice_scatter(out, out.filled(0), grad, *where),
    select_backward=lambda out, grad, _, *where: _select_scatter(out, out.filled(0), grad, *where),
    tril=partial(_triangle, "le"),
    triu=partial(_triangle, "ge"),
)


# Views by strides


def _box(size: int, shape: Sequence[int], strides: Sequence[int], offset: int) -> tuple[list, dict, list] | None:
    """A shape for `size` elements, in which the view is a slice of each axis; those slices; the view's axes there."""
    order = sorted((axis for axis in range(len(shape)) if shape[axis] > 1), key=lambda axis: -strides[axis])
    extents, picks = list[int](), dict[int, range]()
    for count, stride in [*((shape[axis], strides[axis]) for axis in order), (1, 1)]:
        if not stride or size % stride or offset // stride + count > size // stride:
            return None
        picks[len(extents)] = range(offset // stride, offset // stride + count)
        extents.append(size // stride)
        size, offset = stride, offset % stride
    return extents, picks, order


def _addresses(out: Out, shape: Sequence[int], strides: Sequence[int], offset: int) -> Primitive:
    steps = (out.graph.positions(shape, axis) * stride for axis, stride in enumerate(strides))
    return sum(steps, out.graph.number(offset, "int64")).broadcast(shape).reshape([math.prod(shape)])


@rule("strided")
def _strided(out: Out, flat: Primitive, shape: Sequence[int], strides: Sequence[int], offset: int) -> Primitive:
    distinct = [size if stride else 1 for size, stride in zip(shape, strides, strict=True)]
    if not (box := _box(flat.size, distinct, strides, offset)):
        return _gathered(flat, 0, _addresses(out, shape, strides, offset)).reshape(shape)
    extents, picks, order = box
    x = flat.reshape(extents)
    for axis, chosen in picks.items():
        x = x.picked(axis, chosen)
    return x.reshape(x.shape[:-1]).permute(np.argsort(order).tolist()).reshape(distinct).broadcast(shape)


@rule("strided_put")
def _strided_put(out: Out, flat: Primitive, part: Primitive, strides: Sequence[int], offset: int) -> Primitive:
    if not (box := _box(flat.size, part.shape, strides, offset)):
        return _scattered(flat, 0, _addresses(out, part.shape, strides, offset), part.reshape([part.size]), None)
    extents, picks, order = box
    in_order = part.permute([*order, *(axis for axis in range(part.ndim) if axis not in order)])
    return _put(flat.reshape(extents), in_order.reshape([*map(len, picks.values())]), picks).reshape(flat.shape)


def _strided_view(out: Out, x: Primitive, strides: Sequence[int], offset: int = 0) -> Primitive:
    return _strided(out, x.reshape([x.size]), out.shape, strides, offset)


def _diagonal_place(x: Primitive | Out, offset: int, first: int, second: int) -> tuple[list[int], int]:
    """The strides and offset of a diagonal, were `x` contiguous."""
    strides, axes = contiguous_strides(x.shape), (axis_of(x, first), axis_of(x, second))
    down, across = (strides[axis] for axis in axes)
    others = [stride for axis, stride in enumerate(strides) if axis not in axes]
    return [*others, down + across], offset * across if offset >= 0 else -offset * down


@rule("diagonal", "diagonal_copy")
def _diagonal(out: Out, x: Primitive, offset: int = 0, first: int = 0, second: int = 1) -> Primitive:
    return _strided_view(out, x, *_diagonal_place(x, offset, first, second))


@rule("diag_embed")
def _diag_embed(out: Out, x: Primitive, offset: int = 0, first: int = -2, second: int = -1) -> Primitive:
    zeros = out.filled(0).reshape([math.prod(out.shape)])
    return _strided_put(out, zeros, x, *_diagonal_place(out, offset, first, second)).reshape(out.shape)


@rule("unfold")
def _unfold(out: Out, x: Primitive, dim: int, size: int, step: int) -> Primitive:
    if not x.ndim:
        return x.reshape(out.shape)
    strides, axis = contiguous_strides(x.shape), axis_of(x, dim)
    return _strided_view(out, x, [*resized(strides, axis, strides[axis] * step), strides[axis]])


@rule("unfold_backward")
def _unfold_backward(out: Out, grad: Primitive, shape: Sequence[int], dim: int, size: int, step: int) -> Primitive:
    if not out.shape:
        return grad.reshape(())
    axis = axis_of(out, dim)
    index = _addresses(out, (grad.shape[axis], size), (step, 1), 0)
    source = grad.moved(grad.ndim - 1, axis + 1).reshape(resized(out.shape, axis, index.size))
    return _scattered(out.filled(0), axis, _along(index, out.shape, axis), source, "add")


# Indexing by tensors


def _checked(index: Primitive, size: int, wraps: bool = False) -> Primitive:
    """In range, whatever it was: the check decides whether the result counts."""
    if index.dtype not in ("int64", "int32"):
        raise Unsupported("indexing by a mask")
    index = (index < 0).where(index + size, index) if wraps else index
    inside = (index >= 0) & (index < size)
    inside.check()
    return inside.where(index, 0)


def _gathered(x: Primitive, axis: int, index: Primitive) -> Primitive:
    return x.graph.add("gather", [x, index], index.shape, x.dtype, (axis,))


def _scattered(x: Primitive, axis: int, index: Primitive, source: Primitive, operation: str | None) -> Primitive:
    if index.shape[axis] > FEW_INDICES:
        return x.graph.add("scatter", [x, index, source], x.shape, x.dtype, (axis, operation))
    for n in range(index.shape[axis]):
        here = x.graph.positions(x.shape, axis, index.dtype).eq(index.slice(axis, n, n + 1))
        value = source.slice(axis, n, n + 1)
        x = here.where(x.map(operation, value) if operation else value, x)
    return x


def _cropped(x: Primitive, shape: Sequence[int], but: int | None = None) -> Primitive:
    for axis, size in enumerate(shape):
        x = x if axis == but else x.slice(axis, 0, size)
    return x


def _at_least_1d(x: Primitive) -> Primitive:
    return x.reshape(x.shape or (1,))


def _along(index: Primitive, shape: Sequence[int], axis: int) -> Primitive:
    """A list of indices along `axis`, the same for every position on the other axes."""
    return index.reshape(resized((1,) * len(shape), axis, index.size)).broadcast(resized(shape, axis, index.size))


@rule("gather")
def _gather(out: Out, x: Primitive, dim: int, index: Primitive, sparse_grad: bool = False) -> Primitive:
    x, index, axis = _at_least_1d(x), _at_least_1d(index), axis_of(x, dim)
    return _gathered(_cropped(x, index.shape, axis), axis, _checked(index, x.shape[axis])).reshape(out.shape)


@rule("index_select")
def _index_select(out: Out, x: Primitive, dim: int, index: Primitive) -> Primitive:
    x, axis = _at_least_1d(x), axis_of(x, dim)
    return _gathered(x, axis, _along(_checked(index, x.shape[axis]), x.shape, axis)).reshape(out.shape)


def _scatter(
    operation: str | None, out: Out, x: Primitive, dim: int, index: Primitive, source: Any, reduce: str | None = None
) -> Primitive:
    x, index, axis = _at_least_1d(x), _at_least_1d(index), axis_of(x, dim)
    if reduce:
        raise Unsupported("a scatter with a reduction")
    values = _cropped(_at_least_1d(source), index.shape) if isinstance(source, Primitive) else out.of(source)
    index, reached = _checked(index, x.shape[axis]), _cropped(x, index.shape, axis)
    part = _scattered(reached, axis, index, values.broadcast(index.shape), operation)
    return _put(x, part, dict(enumerate(map(range, part.shape)))).reshape(out.shape)


@rule("index_add")
def _index_add(out: Out, x: Primitive, dim: int, index: Primitive, source: Primitive, alpha: Any = 1) -> Primitive:
    x, axis = _at_least_1d(x), axis_of(x, dim)
    index = _along(_checked(index, x.shape[axis]), x.shape, axis)
    return _scattered(x, axis, index, source.reshape(index.shape) * alpha, "add").reshape(out.shape)


def _index_set(wraps: bool, out: Out, x: Primitive, dim: int, index: Primitive, source: Any) -> Primitive:
    x, axis, source = _at_least_1d(x), axis_of(x, dim), out.of(source)
    index = _along(_checked(index, x.shape[axis], wraps), x.shape, axis)
    source = source.reshape(index.shape) if source.ndim else source.broadcast(index.shape)
    return _scattered(x, axis, index, source, None).reshape(out.shape)


@rule("embedding_dense_backward")
def _embedding_backward(out: Out, grad: Primitive, index: Primitive, count: int, padding: int, scaled: bool) -> Any:
    if scaled:
        raise Unsupported("a gradient scaled by frequency")
    rows = grad.reshape((index.size, out.shape[1]))
    rows = rows if padding < 0 else index.reshape((index.size, 1)).eq(padding).where(0, rows)
    return _index_add(out, out.filled(0), 0, index, rows)


def _flat_index(x: Primitive, indices: Sequence[Primitive | None]) -> tuple[Primitive, int, Primitive, list[int]]:
    """`x` with its indexed axes as one, that axis, the index into it, and the order that `x`'s axes were put in."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0  # NumPy's rule for where the index's own axes go
    others = [axis for axis in range(x.ndim) if axis not in axes]
    order, flat = [*others[:first], *axes, *others[first:]], None
    for axis, index in zip(axes, filter(None, indices), strict=True):
        index = _checked(index, x.shape[axis], wraps=True).to("int64")
        flat = index if flat is None else flat * x.shape[axis] + index
    assert flat is not None
    shape = [x.shape[axis] for axis in others]
    shape.insert(first, math.prod(x.shape[axis] for axis in axes))
    return x.permute(order).reshape(shape), first, flat, order


def _is_each_row(x: Primitive, indices: Sequence[Primitive | None]) -> bool:
    """x[torch.arange(len(x)), picks], which needs no row but its own."""
    rows, picks = (*indices, None)[:2]
    each = len(indices) == 2 and rows is not None and rows.kind == "iota" and rows.shape == x.shape[:1]
    return each and picks is not None and picks.shape == x.shape[:1]


def _row_picks(x: Primitive, picks: Any) -> Primitive:
    picks = _checked(picks, x.shape[1], wraps=True).reshape((x.shape[0],) + (1,) * (x.ndim - 1))
    return picks.broadcast(resized(x.shape, 1, 1))


@rule("index")
def _index(out: Out, x: Primitive, indices: Sequence[Primitive | None]) -> Primitive:
    if _is_each_row(x, indices):
        return _gathered(x, 1, _row_picks(x, indices[1])).reshape(out.shape)
    x, axis, flat, _ = _flat_index(x, indices)
    return _gathered(x, axis, _along(flat, x.shape, axis)).reshape(out.shape)


@rule("index_put", "_index_put_impl")
def _index_put(
    out: Out, x: Primitive, indices: Sequence[Any], values: Primitive, accumulate: bool = False, *_: Any
) -> Any:
    operation, values = "add" if accumulate else None, out.of(values)
    if len(indices) == 1 and indices[0].dtype == "bool" and values.size == 1:
        mask, value = indices[0].reshape(indices[0].shape + (1,) * (x.ndim - indices[0].ndim)), values.reshape(())
        return mask.where(x + value if accumulate else value, x)
    if _is_each_row(x, indices) and values.ndim < x.ndim:
        source = values.broadcast((x.shape[0], *x.shape[2:])).unsqueeze(1)
        return _scattered(x, 1, _row_picks(x, indices[1]), source, operation)
    merged, axis, flat, order = _flat_index(x, indices)
    index, shape = _along(flat, merged.shape, axis), (*merged.shape[:axis], *flat.shape, *merged.shape[axis + 1 :])
    source = values.reshape(values.shape[max(0, values.ndim - len(shape)) :]).broadcast(shape).reshape(index.shape)
    result = _scattered(merged, axis, index, source, operation)
    return result.reshape([x.shape[axis] for axis in order]).permute(np.argsort(order).tolist())


RULES.update(
    index_copy=partial(_index_set, False),
    index_fill=partial(_index_set, True),
    diagonal_backward=lambda out, grad, _, *where: _diag_embed(out, grad, *where),
    scatter=partial(_scatter, None),
    scatter_add=partial(_scatter, "add"),
    embedding=lambda out, weight, index, *_, **__: _index_select(out, weight, 0, index),
)
