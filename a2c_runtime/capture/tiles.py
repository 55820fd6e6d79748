"""Run a function of many rows in cache-sized tiles, spread over threads.

Tiles and the order in which they are summed depend on shapes alone, so the result has the same bits on
any number of threads.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from a2c_runtime.capture.calls import add_up, in_turn
from a2c_runtime.capture.recording import Program, Value
from a2c_runtime.capture.workers import Workers
from a2c_runtime.trees import leaves

Tiling = Literal["concat", "sum"]
Bind = Callable[[Sequence[Tensor], Sequence[Tensor]], Callable[[], None]]

LANES = 16  # the most threads that can help; each lane sums its own tiles
SMALLEST_TILE, LARGEST_TILE = 16, 256  # rows: what fills a vector register, and what stays in cache


def tile_bounds(rows: int, modules: Sequence[nn.Module]) -> list[tuple[int, int]]:
    """Equal tiles and a remainder: at least two, if there are rows enough for two threads."""
    if any(isinstance(layer, nn.Conv2d) for module in modules for layer in module.modules()):
        size = SMALLEST_TILE  # so many images fill the cache
    elif rows < 2 * SMALLEST_TILE:
        size = LARGEST_TILE
    else:
        size = min(LARGEST_TILE, SMALLEST_TILE * math.ceil(rows / 2 / SMALLEST_TILE))  # half, in whole registers
    return list(pairwise([*range(0, rows, size), rows]))


def spreads_a_summary(tile: Program, longer: Program) -> bool:
    """Whether something like a mean over the rows goes back into them, however little it changes the numbers now.

    These are one function's recordings on two numbers of rows: a value has rows if its shape differs between them.
    """
    if [node.op for node in tile.nodes] != [node.op for node in longer.nodes]:
        return False  # which leaves it to the comparison of results
    from_rows = {value for value, source in tile.inputs.items() if isinstance(source, int)}
    summaries = set()
    for node, other in zip(tile.nodes, longer.nodes, strict=True):
        name = node.op.overloadpacket.__name__
        reads_only_a_shape = name.endswith("_like") or name.startswith("new_")
        operands = [] if reads_only_a_shape else [x for x in leaves((node.args, node.kwargs)) if isinstance(x, Value)]
        for value, twin in zip(node.outputs, other.outputs, strict=False):
            if value and twin and not from_rows.isdisjoint(operands):
                from_rows.add(value)
                if value.shape == twin.shape:
                    summaries.add(value)
                elif not summaries.isdisjoint(operands):
                    return True
    return False


def bind_tiles(
    bind: Bind,
    tiling: Tiling,
    bounds: list[tuple[int, int]],
    arguments: Sequence[Tensor],
    outputs: Sequence[Tensor],
    workers: Workers,
) -> Callable[[], None]:
    """`bind(arguments, outputs)` gives the call for one tile."""
    if tiling == "concat":
        return workers.share([bind([x[a:b] for x in arguments], [y[a:b] for y in outputs]) for a, b in bounds])

    # A lane's outputs lie end to end, so that one addition serves them all.
    lanes, sizes = min(LANES, len(bounds)), [y.numel() for y in outputs]
    totals = [outputs[0].new_empty(sum(sizes)) for _ in range(lanes)]

    def pieces(row: Tensor) -> list[Tensor]:
        return [piece.view(y.shape) for piece, y in zip(row.split(sizes), outputs, strict=True)]

    work = []
    for lane, total in enumerate(totals):
        first, *later = ([x[a:b] for x in arguments] for a, b in bounds[lane::lanes])
        steps = [bind(first, pieces(total))]
        if later:
            latest = torch.empty_like(total)
            parts, add = pieces(latest), add_up([total], [total, latest])
            steps += [call for tile in later for call in (bind(tile, parts), add)]
        work.append(in_turn(steps))
    return workers.share(work, add_up(outputs, totals))
