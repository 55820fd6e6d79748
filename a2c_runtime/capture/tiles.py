"""Run a function of many rows in cache-sized tiles, spread over threads.

Tiles and the order in which they are summed depend on shapes alone, so the result has the same bits on
any number of threads.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from torch import Tensor

Tiling = Literal["concat", "sum"]
Bind = Callable[[Sequence[Tensor], Sequence[Tensor]], Callable[[], None]]

TILE_ROWS = 512
LANES = 16  # the most threads that can help; each lane sums its own tiles


def tile_bounds(rows: int) -> list[tuple[int, int]]:
    """Tiles of at most two sizes, one row apart."""
    count = -(-rows // TILE_ROWS)
    return list(pairwise(rows * n // count for n in range(count + 1)))


def bind_tiles(
    bind: Bind, tiling: Tiling, arguments: Sequence[Tensor], outputs: Sequence[Tensor], workers: "Workers"
) -> Callable[[], None]:
    """`bind(arguments, outputs)` gives the call for one tile."""
    bounds = tile_bounds(len(arguments[0]))
    if tiling == "concat":
        calls = [bind([x[a:b] for x in arguments], [y[a:b] for y in outputs]) for a, b in bounds]
        return partial(workers.run, calls)

    lanes = min(LANES, len(bounds))
    totals = [torch.empty(lanes, *y.shape, dtype=y.dtype) for y in outputs]
    work = []
    for lane in range(lanes):
        total, scratch = [t[lane] for t in totals], [torch.empty_like(y) for y in outputs]
        adds = [partial(np.add, t.numpy(), s.numpy(), out=t.numpy()) for t, s in zip(total, scratch, strict=True)]
        steps: list[Callable] = []
        for a, b in bounds[lane::lanes]:
            tile = [x[a:b] for x in arguments]
            steps += [bind(tile, scratch), *adds] if steps else [bind(tile, total)]
        work.append(partial(_in_turn, steps))
    sums = [partial(np.add.reduce, t.numpy(), axis=0, out=y.numpy()) for t, y in zip(totals, outputs, strict=True)]
    return partial(_in_turn, [partial(workers.run, work), *sums])


def _in_turn(calls: Iterable[Callable]) -> None:
    for call in calls:
        call()


class Workers:
    """Threads that share a list of calls with the caller. ONNX Runtime releases the GIL."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(max(1, threads - 1), thread_name_prefix="tiles")

    def run(self, calls: Sequence[Callable]) -> None:
        queue = iter(calls)  # shared, so that a thread that starts late takes less
        helpers = [self._pool.submit(_in_turn, queue) for _ in range(min(self.threads, len(calls)) - 1)]
        _in_turn(queue)
        for helper in helpers:
            if not helper.cancel():
                helper.result()

    def close(self) -> None:
        self._pool.shutdown()
