"""Cut a graph into stages: runs of whole primitives, of tiled ones, or of calls to torch.

Each primitive goes into the latest stage that it can, so that activations are made in the stage that uses them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from a2c_runtime.capture.compiler.graph import VIEWS, Primitive, viewed
from a2c_runtime.capture.compiler.recurrences import Recurrence
from a2c_runtime.capture.compiler.tiles import Needs, Rows, Tiled, needs_for

SMALL, LONGEST_SMALL_CHAIN = 256, 64  # elements and operations that are cheaper to compute again than to hand over
WHOLE, TORCH, CYCLE = 0, -1, -2  # any other kind of stage is the number of rows that it tiles

Read = tuple[Primitive, Rows | None]


class Stage(NamedTuple):
    kind: int
    members: list[Primitive]
    loop: Recurrence | None = None  # if its tiles are that loop's steps


class Staging:
    def __init__(
        self,
        primitives: Sequence[Primitive],
        roots: Sequence[Primitive],
        tiles: dict[Primitive, Tiled],
        layout_of: Callable[[Primitive], np.ndarray],
        cycles: Sequence[tuple[Recurrence, list[Primitive]]],
    ) -> None:
        """`layout_of` gives the strides that a primitive has when it lies whole in memory."""
        self.tiles, self.layout_of = tiles, layout_of
        self._derivable = _derivable(primitives, tiles)
        self._reads: dict[Read, list[Read]] = {}
        self.readers: defaultdict[Primitive, list[Read]] = defaultdict(list)  # who reads it, and which rows
        sources, wanted = {}, set(roots)
        for x in reversed(primitives):
            if x in wanted and x.kind not in ("input", "constant"):
                sources[x] = self._sources(x)
                for source, rows in sources[x]:
                    wanted.add(source)
                    self.readers[source].append((x, rows))
        self._cycles = {
            loop.store: Stage(loop.rows.batch, [x for x in reversed(sources) if x in set(members)], loop)
            for loop, members in cycles
        }
        self.stages = self._schedule(_with_cycles_as_one(sources, self._cycles))

    def needs(self, x: Primitive) -> Needs:
        return self.tiles[x].needs if x in self.tiles else [None] * len(x.operands)

    def derivation(self, x: Primitive, rows: Rows | None) -> Needs | None:
        """What a stage needs to compute these rows of `x` for itself, if that is how it gets them."""
        if x.kind in ("literal", "iota"):
            return []
        if x not in self._derivable:
            return None
        return needs_for(x, rows) if rows else [None] * len(x.operands)

    def located(self, x: Primitive) -> tuple[Primitive, np.ndarray]:
        """The primitive in whose memory `x` can be found, and where."""
        views, base = [], x
        while base.kind in VIEWS:
            views.append(base)
            base = base.operands[0]
        layout = self.layout_of(base)
        try:
            for view in reversed(views):
                layout = viewed(view, layout)
        except ValueError:
            return x, self.layout_of(x)
        return (base, layout) if min(layout.strides, default=0) >= 0 else (x, self.layout_of(x))

    def stays_in_tile(self, source: Primitive, rows: Rows | None) -> bool:
        return rows is not None and source in self.tiles and self.tiles[source].rows == rows

    def derived_from(self, read: Read) -> list[Read]:
        needs = self.derivation(*read)
        return [] if needs is None else list(zip(read[0].operands, needs, strict=True))

    def _sources(self, x: Primitive) -> list[Read]:
        """What has to be in memory, or in the same stage, for `x` to be computed."""
        if x.kind in ("torch", "result"):
            return [(self.located(operand)[0], None) for operand in x.operands]
        wanted = list(zip(x.operands, self.needs(x), strict=True))
        for read in depth_first(wanted, self.derived_from, self._reads):
            if self.derivation(*read) is not None:
                self._reads[read] = self._all_reads(self.derived_from(read))
            else:
                self._reads[read] = [(self.located(read[0])[0], None) if read[0] in self._derivable else read]
        return self._all_reads(wanted)

    def _all_reads(self, wanted: Sequence[Read]) -> list[Read]:
        return list(dict.fromkeys(source for read in wanted for source in self._reads[read]))

    def _kind(self, x: Primitive) -> int:
        if x in self._cycles:
            return CYCLE
        return TORCH if x.kind in ("torch", "result") else self.tiles[x].batch if x in self.tiles else WHOLE

    def _schedule(self, sources: dict[Primitive, list[Read]]) -> list[Stage]:
        """From the end, as `sources` is. Tiles are chosen last, so that as few tiled stages as possible come of it."""
        distance = {x: n for n, x in enumerate(sources)}
        readers_left = Counter(source for reads in sources.values() for source, _ in reads)
        stages, ready = [], [x for x in sources if not readers_left[x]]
        while ready:
            kinds = [self._kind(x) for x in sorted(ready, key=distance.__getitem__)]
            kind = next(kind for kind in (WHOLE, TORCH, CYCLE, kinds[0]) if kind in kinds)
            members = [x for x in ready if self._kind(x) == kind][: 1 if kind == CYCLE else None]
            ready = (
                [x for x in ready if x not in members] if kind == CYCLE else [x for x in ready if self._kind(x) != kind]
            )
            across_tiles = set()  # what this stage needs more of than its own tile
            for member in members:  # which grows
                for x, rows in (read for read in sources[member] if read[0] in sources):
                    if kind == CYCLE or (kind > WHOLE and not self.stays_in_tile(x, rows)):
                        across_tiles.add(x)
                    readers_left[x] -= 1
                    if not readers_left[x]:
                        (members if self._kind(x) == kind and x not in across_tiles else ready).append(x)
            stages.append(
                self._cycles.get(members[0]) or Stage(kind, sorted(members, key=distance.__getitem__, reverse=True))
            )
        return stages[::-1]


def _with_cycles_as_one(
    sources: dict[Primitive, list[Read]], cycles: dict[Primitive, Stage]
) -> dict[Primitive, list[Read]]:
    """Each cycle's key stands for all its members."""
    key_of = {x: key for key, stage in cycles.items() for x in stage.members}
    joined: dict[Primitive, list[Read]] = {}
    for x, reads in sources.items():
        key, renamed = key_of.get(x, x), ((key_of.get(source, source), rows) for source, rows in reads)
        joined.setdefault(key, []).extend(read for read in renamed if read[0] is not key)
    return joined


def depth_first(
    wanted: Sequence[Read], parts: Callable[[Read], Sequence[Read]], done: Container[Read]
) -> Iterator[Read]:
    """Each read after its parts, for the caller to add to `done`. Chains can be too long for recursion."""
    stack = list(reversed(wanted))
    while stack:
        if stack[-1] in done:
            stack.pop()
        elif missing := [part for part in parts(stack[-1]) if part not in done]:
            stack += reversed(missing)
        else:
            yield stack.pop()


def _derivable(primitives: Sequence[Primitive], tiles: Container[Primitive]) -> set[Primitive]:
    """Those that any stage may compute for itself: views, and short chains of small operations."""
    chains: dict[Primitive, int] = {}
    for x in primitives:
        chain = (x.kind not in VIEWS) + sum(chains.get(operand, 0) for operand in set(x.operands))
        is_cheap = max(y.size for y in (x, *x.operands)) <= SMALL and chain <= LONGEST_SMALL_CHAIN
        is_pure = x.operands and x.kind not in ("torch", "result", "check", "output", "write", "carried")
        if x.kind in VIEWS or (is_cheap and is_pure and x not in tiles):
            chains[x] = chain
    return set(chains)
