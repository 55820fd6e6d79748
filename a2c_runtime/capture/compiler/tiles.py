"""Follow the rows of a batch through the primitives, to prove which of them can be computed a tile at a time.

Nothing is assumed about what the rows mean. A primitive is tiled where a slice of its result needs only the same slice
of its operands, or where it reduces over the rows and the tiles' parts can be combined. All else sees whole tensors.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from a2c_runtime.capture.compiler.graph import VIEWS, Graph, Primitive, Shape, resized

SMALLEST_TILE, LARGEST_TILE = 16, 256  # rows: what fills a vector register, and what stays in cache
TILE_ELEMENTS = 1 << 17  # the most in one tensor of a tile, where rows are long
LARGE_WEIGHTS = 1 << 18
MOST_ROWS_UNTILED = 128  # with large weights, threads share so few rows' products better than their tiles
LEAST_WORK_A_ROW = 200  # below this, tiles cost more than they gain
LARGEST_SCATTERED_PART = 1 << 16


class Rows(NamedTuple):
    """Where a tensor has the batch: its `axis` has outer * batch * inner elements, in that order."""

    batch: int
    axis: int
    inner: int = 1

    def outer(self, shape: Shape) -> int:
        return shape[self.axis] // (self.batch * self.inner)

    def in_tile(self, shape: Shape, size: int) -> Shape:
        """In a tile, the rows are an axis of their own, which comes first."""
        return (size, *resized(shape, self.axis, shape[self.axis] // self.batch))


Needs = list[Rows | None]  # for each operand: the rows of it that a tile needs, or None for all of it


class Tiled(NamedTuple):
    batch: int
    rows: Rows | None  # of the result; None if it is reduced over them
    needs: Needs


def needs_for(x: Primitive, rows: Rows) -> Needs | None:
    """What a tile of `x` is computed from, or None if it is not a matter of slices."""
    axis, same = rows.axis, [rows] * len(x.operands)
    match x.kind, x.setting:
        case "map" | "check" | "output", _:
            return [*same]
        case "reshape", _:
            before = _reshaped(rows, x.shape, x.operands[0].shape)
            return None if before is None else [before]
        case "broadcast", _:
            return [rows if x.operands[0].shape[axis] > 1 else None]
        case "permute", order:
            return [rows._replace(axis=order[axis])]
        case "windows", _:
            return [rows] if axis < x.ndim - 4 else None
        case ("slice" | "gather" | "scatter", (along, *_)) | ("concat", along) if along != axis:
            return [*same]
        case "gather", _:
            return [None, rows]
        case "reduce" | "argmax" | "scan", (_, axes) if axis not in axes:
            return [rows]
        case "product", _ if axis == 0:
            return [rows, None, *same[2:]]
        case "product", _ if axis == 1 and x.ndim == 2:
            return [None, rows, *same[2:]]
    return None


def _reshaped(rows: Rows, before: Shape, after: Shape) -> Rows | None:
    following = rows.inner * math.prod(before[rows.axis + 1 :])
    for axis, size in enumerate(after):
        inner, rest = divmod(following, math.prod(after[axis + 1 :]))
        if inner and not rest and size % (rows.batch * inner) == 0:
            return Rows(rows.batch, axis, inner)
    return None


def combination(x: Primitive) -> str:
    """The operation that joins the tiles' parts of a primitive which reduces over the rows."""
    return x.setting[0] if x.kind == "reduce" else "add"


def _ways(x: Primitive, position: int, rows: Rows) -> Iterator[Tiled]:
    """How `x` could be tiled, given the rows of one operand."""
    found = _reshaped(rows, x.operands[0].shape, x.shape) if x.kind == "reshape" else None
    for own in [found] if found else [rows._replace(axis=axis) for axis in range(x.ndim)]:
        has_room = x.shape[own.axis] % (own.batch * own.inner) == 0
        if has_room and (needs := needs_for(x, own)) and needs[position] == rows:
            yield Tiled(rows.batch, own, needs)
    if x.kind == "reduce" and rows.axis in x.setting[1]:
        yield Tiled(rows.batch, None, [rows])
    if x.kind == "product" and [y.ndim for y in x.operands] == [2, 2] and rows.axis == 1 - position:
        yield Tiled(rows.batch, None, [rows._replace(axis=1), rows._replace(axis=0)])
    if x.kind == "correlation" and rows.axis == 0 and rows.batch == x.operands[0].shape[0]:
        yield Tiled(rows.batch, None, [rows, rows])
    if x.kind == "scatter" and position and x.setting == (rows.axis, "add") and x.size <= LARGEST_SCATTERED_PART:
        base = x.operands[0]
        while base.kind in VIEWS:
            base = base.operands[0]
        if base.kind == "literal" and base.setting == 0:
            yield Tiled(rows.batch, None, [None, rows, rows])


def work(x: Primitive) -> int:
    """Roughly, in multiplications."""
    if x.kind == "product":
        return x.size * math.prod(x.operands[1].shape[:-1])
    if x.kind == "correlation":
        return x.operands[0].size * x.shape[-1]
    return 0 if x.kind in VIEWS or not x.operands else 2 * max(y.size for y in (x, *x.operands))


def find_tiles(
    primitives: Sequence[Primitive], arguments: Sequence[Primitive], of_loops: dict[Primitive, Rows]
) -> dict[Primitive, Tiled]:
    """The rows to follow are the arguments' first axis, or their first two where the function joins those."""
    joined = [x for x in primitives if x.kind == "reshape" and x.operands[0] in arguments and _joins_two_axes(x)]
    pairs = {x.operands[0].shape[:2] for x in joined}
    choices = [[*joined, *(x for x in arguments if x.shape[:2] not in pairs)]] * bool(joined) + [arguments]
    if of_loops:  # their rows are the ones to follow, whatever the arguments are
        tiles = follow_rows(primitives, of_loops)
        tiles |= {x: Tiled(rows.batch, rows, [None]) for x, rows in of_loops.items() if x.kind == "carried"}
    else:
        tiles = max((_worthwhile(primitives, batches) for batches in choices), key=_work_in_products)
    _pull_in(primitives, tiles)
    return tiles


def _joins_two_axes(reshape: Primitive) -> bool:
    before = reshape.operands[0].shape
    return len(before) > 1 and before[1] > 1 and reshape.shape[0] == before[0] * before[1]


def _work_in_products(tiles: dict[Primitive, Tiled]) -> int:
    return sum(work(x) for x in tiles if x.kind == "product" or (x.kind == "reduce" and x.ndim > 3))


def _worthwhile(primitives: Sequence[Primitive], batches: Sequence[Primitive]) -> dict[Primitive, Tiled]:
    seeds = {x: Rows(x.shape[0], 0) for x in batches if x.ndim and x.shape[0] >= 2 * SMALLEST_TILE}
    totals = Counter[int]()
    for x, tiled in follow_rows(primitives, seeds).items():
        totals[tiled.batch] += work(x)
        if _has_large_weights(x) and tiled.batch <= MOST_ROWS_UNTILED:
            seeds = {seed: rows for seed, rows in seeds.items() if rows.batch != tiled.batch}
    return follow_rows(
        primitives, {x: rows for x, rows in seeds.items() if totals[rows.batch] >= LEAST_WORK_A_ROW * rows.batch}
    )


def _has_large_weights(x: Primitive) -> bool:
    return x.kind == "product" and x.operands[1].size > LARGE_WEIGHTS


def with_totals(primitives: Sequence[Primitive], tiles: dict[Primitive, Tiled]) -> list[Primitive]:
    """Split each primitive that reduces over the rows into the tiles' parts, and their total."""
    split = []
    for x in primitives:
        if x in tiles and tiles[x].rows is None:
            split.append(parts := copy.copy(x))
            tiles[parts] = tiles.pop(x)
            x.kind, x.operands, x.setting = "total", (parts,), None
        split.append(x)
    return split


def follow_rows(primitives: Sequence[Primitive], seeds: dict[Primitive, Rows]) -> dict[Primitive, Tiled]:
    known, tiles = dict(seeds), {}
    for x in (x for x in primitives if x not in seeds):
        operands = x.operands[0].operands if x.kind == "result" else x.operands
        given = [(n, y, known[y]) for n, y in enumerate(operands) if y in known]
        ways = (way for n, _, rows in given if x.kind != "result" for way in _ways(x, n, rows))
        if tiled := next(ways, None):
            tiles[x] = tiled
            known |= {x: tiled.rows} if tiled.rows else {}
        else:  # it needs the whole batch, but what follows it may not
            alike = (rows for _, y, rows in given if x.shape[: rows.axis + 1] == y.shape[: rows.axis + 1])
            known |= {x: rows} if (rows := next(alike, None)) else {}
    return tiles


def is_row_wise(primitives: Sequence[Primitive], seeds: dict[Primitive, Rows]) -> bool:
    """Whether row n of every output comes from row n of the seeds, and from no other row of theirs."""
    tiles, known = follow_rows(primitives, seeds), dict(seeds)
    for x in (x for x in primitives if x not in seeds and any(y in known for y in x.operands)):
        if x not in tiles or (rows := tiles[x].rows) is None:
            return False
        if any(y in known and known[y] != need for y, need in zip(x.operands, tiles[x].needs, strict=True)):
            return False
        if x.kind == "output" and (rows != Rows(x.shape[0], 0)):
            return False
        known[x] = rows
    return True


def _pull_in(primitives: Sequence[Primitive], tiles: dict[Primitive, Tiled]) -> None:
    """Tile what only tiles need, though it does not come from the batch: a dropout mask, a mean's gradient."""
    wanted: defaultdict[Primitive, set[Rows | None]] = defaultdict(set)
    for x in reversed(primitives):
        if x not in tiles and len(wanted[x]) == 1 and (rows := next(iter(wanted[x]))) and (needs := needs_for(x, rows)):
            tiles[x] = Tiled(rows.batch, rows, needs)
        for operand, need in zip(x.operands, tiles[x].needs if x in tiles else [None] * len(x.operands), strict=True):
            wanted[operand].add(need)


def tile_size(count: int, tiled: Sequence[Primitive]) -> int:
    """At most half the batch, in whole registers. It depends on shapes alone, never on the number of threads."""
    longest = max((x.size // count for x in tiled if x.kind not in VIEWS or x.kind == "windows"), default=1)
    fitting = TILE_ELEMENTS // max(1, longest)
    # Each tile reads all the weights, and writes its own part of their gradient, so large ones need rows to pay.
    if any(map(_has_large_weights, tiled)):
        fitting = max(64, 4 * fitting)
    size = min(LARGEST_TILE, math.ceil(count / 2), fitting)
    return SMALLEST_TILE * max(1, math.ceil(size / SMALLEST_TILE))


def in_tile(graph: Graph, x: Primitive, tiled: Tiled, size: int, operands: list[Primitive]) -> Primitive:
    """One tile's share of `x`, from that of its operands."""
    if tiled.rows is None:
        return _part(graph, x, operands)
    shape, axis = tiled.rows.in_tile(x.shape, size), tiled.rows.axis
    match x.kind, x.setting:
        case "reshape", _:
            return operands[0].reshape(shape)
        case "broadcast", _:
            return operands[0].broadcast(shape)
        case "permute", order:
            return operands[0].permute([0, *(n + 1 for n in order)])
        case "product", _ if axis == 0:
            return _rows_product(graph, *operands)
        case "product", _:
            a, b, *bias = operands
            return _rows_product(graph, b.moved(2, 1), a.moved(1, 0), *(y.moved(2, 1) for y in bias)).moved(2, 1)
        case "gather", (along,):
            table = operands[0] if along != axis else operands[0].broadcast((size, *operands[0].shape))
            return graph.add("gather", [table, operands[1]], shape, x.dtype, (along + 1,))
        case "slice" | "scatter", (along, detail):
            return graph.add(x.kind, operands, shape, x.dtype, (along + 1, detail))
        case "concat", along:
            return graph.add("concat", operands, shape, x.dtype, along + 1)
        case "reduce" | "argmax" | "scan", (operation, axes):
            return graph.add(x.kind, operands, shape, x.dtype, (operation, tuple(n + 1 for n in axes)))
    return graph.add(x.kind, operands, shape, x.dtype, x.setting)


def _rows_product(graph: Graph, a: Primitive, b: Primitive, *bias: Primitive) -> Primitive:
    """What else the batch's axis held, such as the tokens of a sequence, becomes one more axis of places."""
    more = a.shape[1] > 1
    a, *biases = (y.moved(1, y.ndim - 1) if more else y.reshape((y.shape[0], *y.shape[2:])) for y in (a, *bias))
    result = graph.add("product", [a, b, *biases], (a.shape[0], b.shape[-1], *a.shape[b.ndim :]), a.dtype)
    return result.moved(result.ndim - 1, 1) if more else result.unsqueeze(1)


def _part(graph: Graph, x: Primitive, operands: list[Primitive]) -> Primitive:
    if x.kind == "reduce":
        return operands[0].reduce(x.setting[0], [0, *(n + 1 for n in x.setting[1])]).reshape(x.shape)
    if x.kind == "product":
        a, b = operands  # [rows, M, k] and [rows, k, N]
        return graph.add("product", [a.moved(0, 2), b.moved(0, 1)], x.shape, x.dtype, "over rows")
    if x.kind == "correlation":
        return graph.add(x.kind, [y.reshape((y.shape[0], *y.shape[2:])) for y in operands], x.shape, x.dtype)
    axis = x.setting[0]
    index, source = (
        y.moved(0, axis).reshape(resized(x.shape, axis, y.shape[0] * y.shape[axis + 1])) for y in operands[1:]
    )
    return graph.add("scatter", [operands[0], index, source], x.shape, x.dtype, x.setting)
