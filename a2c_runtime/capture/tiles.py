"""Run a function of many rows in cache-sized tiles, spread over threads.

Tiles and the order in which they are summed depend on shapes alone, so the result has the same bits on
any number of threads.
"""

import time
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

LANES = 16  # the most threads that can help; each lane sums its own tiles
WORTH_A_THREAD = 120e-6  # seconds of work; waking a thread takes a good part of that


def tile_bounds(rows: int, weights: int) -> list[tuple[int, int]]:
    """Equal tiles and a remainder. A wide network fills the cache with fewer rows."""
    size = 512 if weights < 50_000 else 256
    if weights >= 1_000_000:  # such as a CNN's, where a few rows are worth a thread
        size = min(size, max(8, rows // 4))
    return list(pairwise([*range(0, rows, size), rows])) if rows > 1.25 * size else [(0, rows)]


def bind_tiles(
    bind: Bind,
    tiling: Tiling,
    bounds: list[tuple[int, int]],
    arguments: Sequence[Tensor],
    outputs: Sequence[Tensor],
    workers: "Workers",
) -> Callable[[], None]:
    """`bind(arguments, outputs)` gives the call for one tile."""
    if tiling == "concat":
        return workers.share([bind([x[a:b] for x in arguments], [y[a:b] for y in outputs]) for a, b in bounds])

    # A lane's outputs lie end to end, so that one addition serves them all.
    lanes, sizes = min(LANES, len(bounds)), [y.numel() for y in outputs]
    totals = torch.empty(lanes, sum(sizes), dtype=outputs[0].dtype)

    def pieces(row: Tensor) -> list[Tensor]:
        return [piece.view(y.shape) for piece, y in zip(row.split(sizes), outputs, strict=True)]

    work = []
    for lane, total in enumerate(totals):
        scratch = torch.empty_like(total)
        add = partial(np.add, total.numpy(), scratch.numpy(), total.numpy())
        steps: list[Callable] = []
        for a, b in bounds[lane::lanes]:
            tile = [x[a:b] for x in arguments]
            steps += [bind(tile, pieces(scratch)), add] if steps else [bind(tile, pieces(total))]
        work.append(partial(_in_turn, steps))
    total = torch.empty_like(totals[0])
    copies = [partial(np.copyto, y.numpy(), piece.numpy()) for y, piece in zip(outputs, pieces(total), strict=True)]
    return partial(
        _in_turn, [workers.share(work), partial(np.add.reduce, totals.numpy(), 0, out=total.numpy()), *copies]
    )


def _in_turn(calls: Iterable[Callable]) -> None:
    for call in calls:
        call()


class Workers:
    """Threads that share calls with the caller. Both engines release the GIL."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(max(1, threads - 1), thread_name_prefix="tiles")

    def share(self, calls: Sequence[Callable]) -> Callable[[], None]:
        """A call that makes all of `calls`, in any order."""
        helpers = None

        def run() -> None:
            nonlocal helpers
            queue = iter(calls)  # shared, so that a thread that starts late takes less
            started = time.perf_counter()
            helping = [self._pool.submit(_in_turn, queue) for _ in range(helpers or 0)]
            _in_turn(queue)
            for helper in helping:
                if not helper.cancel():
                    helper.result()
            if helpers is None:
                helpers = min(self.threads - 1, len(calls) - 1, int((time.perf_counter() - started) / WORTH_A_THREAD))

        return run

    def close(self) -> None:
        self._pool.shutdown()
