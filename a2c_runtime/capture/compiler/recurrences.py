"""Prove that a loop over time, recorded on all its steps' rows at once, can be run a tile of one step at a time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from a2c_runtime.capture.compiler.graph import VIEWS, Primitive
from a2c_runtime.capture.compiler.tiles import Rows, Tiled, follow_rows
from a2c_runtime.capture.program import NotCapturable, needed

LEAST_COLUMNS = 16  # of a product that runs along them
SHORTEST_SHARE = 8  # rows of a step, for one thread


class Recurrence(NamedTuple):
    """The memories lie in one buffer, where `start` and `store` write them one step ahead of `carried`."""

    start: Primitive
    carried: Primitive
    store: Primitive
    backwards: bool
    inputs: list[Primitive]  # of a forward step, beside its memory
    outputs: list[Primitive]

    @property
    def rows(self) -> Rows:
        return Rows(self.carried.shape[0], 0)

    @property
    def strands(self) -> int:
        """Sequences are independent, so a thread can take some of them through all the steps."""
        count = self.start.shape[0]
        return next((n for n in (8, 4, 2) if count % n == 0 and count // n >= SHORTEST_SHARE), 1)


def cycle(loop: Recurrence, primitives: Sequence[Primitive], tiles: dict[Primitive, Tiled]) -> list[Primitive]:
    """What has to wait for the step before."""
    if loop.store is loop.start:
        raise NotCapturable("it takes a gradient from within the step that it unrolls")
    seeds, ends = dict.fromkeys([loop.carried, *loop.inputs], loop.rows), [loop.store.operands[0], *loop.outputs]
    step = _between(seeds, ends, loop.carried.graph.primitives)
    members = _between([loop.carried], [loop.store], primitives)
    own = follow_rows(step, seeds) | {x: Tiled(loop.rows.batch, loop.rows, [None] * len(x.operands)) for x in seeds}
    # A backward step is the transpose of a forward one, so only its cycle is in doubt.
    if not _keeps_rows_apart(step, own, ends, loop.rows) or not _keeps_rows_apart(
        members, tiles, [loop.store], loop.rows
    ):
        raise NotCapturable("the step that it unrolls mixes rows, or has an operation that is not compiled")
    return _with_own_formulas(list(dict.fromkeys([loop.carried, *members, loop.store])), primitives, tiles)


def _with_own_formulas(
    members: list[Primitive], primitives: Sequence[Primitive], tiles: dict[Primitive, Tiled]
) -> list[Primitive]:
    """Element-wise work that only the cycle reads costs less inside it than it would to hand over."""
    inside = dict.fromkeys(members)
    wanted: defaultdict[Primitive, set[Rows | None]] = defaultdict(set)
    for x in reversed(primitives):
        if (x.kind == "map" or x.kind in VIEWS) and x in tiles and tiles[x].rows and wanted[x] == {tiles[x].rows}:
            inside[x] = None
        for n, operand in enumerate(x.operands):
            wanted[operand].add(tiles[x].needs[n] if x in inside and x.kind != "carried" else None)
    return list(inside)


def _between(
    starts: Iterable[Primitive], ends: Iterable[Primitive], primitives: Sequence[Primitive]
) -> list[Primitive]:
    reached = dict.fromkeys(starts)
    for x in needed(primitives, ends, lambda x: () if x in reached else x.operands):
        if any(operand in reached for operand in x.operands):
            reached[x] = None
    return list(reached)


def _keeps_rows_apart(
    members: list[Primitive], tiles: dict[Primitive, Tiled], ends: list[Primitive], rows: Rows
) -> bool:
    inside = set(members)
    if not all(x in tiles and tiles[x].rows and tiles[x].batch == rows.batch for x in members):
        return False
    is_seed = {x for x in members if not any(tiles[x].needs)}
    edges = [(y, need) for x in members if x not in is_seed for y, need in zip(x.operands, tiles[x].needs, strict=True)]
    return all(tiles[y].rows == need for y, need in [*edges, *((end, rows) for end in ends)] if y in inside)


def with_weights_turned(primitives: Sequence[Primitive], tiles: dict[Primitive, Tiled]) -> list[Primitive]:
    """A step has too few rows to fill a register, so products run along their columns, on a copy of the weights."""
    turned: dict[Primitive, Primitive] = {}
    result = []
    for x in primitives:
        if x.kind == "product" and x.ndim == 2 and x in tiles and tiles[x].needs[1] is None:
            a, b, *bias = x.operands
            if b.kind == "permute" and b.shape[1] >= LEAST_COLUMNS:
                if b not in turned:
                    result.append(turned.setdefault(b, b.graph.add("concat", [b], b.shape, b.dtype, 0)))
                x.operands = a, turned[b], *bias
        result.append(x)
    return result
