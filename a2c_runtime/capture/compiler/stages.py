"""Cut a graph into stages: runs of whole primitives, of tiled ones, or of calls to torch.

Each primitive goes into the latest stage that it can, so that activations are made in the stage that uses them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from a2c_runtime.capture.compiler.graph import VIEWS, Primitive, viewed
from a2c_runtime.capture.compiler.tiles import Needs, Rows, Tiled, needs_for

SMALL, LONGEST_SMALL_CHAIN = 256, 64  # elements and operations that are cheaper to compute again than to hand over
WHOLE, TORCH = 0, -1  # any other kind of stage is the number of rows that it tiles

Read = tuple[Primitive, Rows | None]


class Stage(NamedTuple):
    kind: int
    members: list[Primitive]


class Staging:
    def __init__(
        self,
        primitives: Sequence[Primitive],
        roots: Sequence[Primitive],
        tiles: dict[Primitive, Tiled],
        layout_of: Callable[[Primitive], np.ndarray],
    ) -> None:
        """`layout_of` gives the strides that a primitive has when it lies whole in memory."""
        self.tiles, self.layout_of = tiles, layout_of
        self._chains: dict[Primitive, int] = {}  # of the primitives that any stage may compute for itself
        for x in primitives:
            chain = (x.kind not in VIEWS) + sum(self._chains.get(operand, 0) for operand in set(x.operands))
            small = max(y.size for y in (x, *x.operands)) <= SMALL and chain <= LONGEST_SMALL_CHAIN and x not in tiles
            if x.kind in VIEWS or (
                small and x.operands and x.kind not in ("torch", "result", "check", "output", "write")
            ):
                self._chains[x] = chain
        self._reads: dict[Read, list[Read]] = {}
        self.readers: defaultdict[Primitive, list[Read]] = defaultdict(list)  # who reads it, and which rows
        self.computed, wanted = [], set(roots)
        for x in reversed(primitives):
            if x in wanted and x.kind not in ("input", "constant"):
                self.computed.append(x)
                for source, rows in self._sources(x):
                    wanted.add(source)
                    self.readers[source].append((x, rows))
        self.stages = self._schedule()

    def needs(self, x: Primitive) -> Needs:
        return self.tiles[x].needs if x in self.tiles else [None] * len(x.operands)

    def derivation(self, x: Primitive, rows: Rows | None) -> Needs | None:
        """What a stage needs to compute these rows of `x` for itself, if that is how it gets them."""
        if x.kind in ("literal", "iota"):
            return []
        if x not in self._chains:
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

    def _sources(self, x: Primitive) -> list[Read]:
        if x.kind in ("torch", "result"):
            return [(self.located(operand)[0], None) for operand in x.operands]
        return self._reads_of(x, self.needs(x))

    def _reads_of(self, x: Primitive, needs: Needs) -> list[Read]:
        return list(dict.fromkeys(read for pair in zip(x.operands, needs, strict=True) for read in self._read(*pair)))

    def _read(self, x: Primitive, rows: Rows | None) -> list[Read]:
        if (x, rows) not in self._reads:
            if (needs := self.derivation(x, rows)) is not None:
                self._reads[x, rows] = self._reads_of(x, needs)
            else:
                self._reads[x, rows] = [(self.located(x)[0], None) if x in self._chains else (x, rows)]
        return self._reads[x, rows]

    def _kind(self, x: Primitive) -> int:
        return TORCH if x.kind in ("torch", "result") else self.tiles[x].count if x in self.tiles else WHOLE

    def _schedule(self) -> list[Stage]:
        """From the end. Tiles go last in the order of choice, so that as few tiled stages as possible come of it."""
        stages, left, done = [], self.computed, set[Primitive]()
        while left:
            for kind in dict.fromkeys([WHOLE, TORCH, *map(self._kind, left)]):
                members: dict[Any, None] = {}
                for x in left:
                    if self._kind(x) == kind and all(
                        reader in done or (reader in members and (kind <= 0 or self.stays_in_tile(x, rows)))
                        for reader, rows in self.readers[x]
                    ):
                        members[x] = None
                if members:
                    break
            stages.append(Stage(kind, list(members)[::-1]))
            done.update(members)
            left = [x for x in left if x not in members]
        return stages[::-1]
