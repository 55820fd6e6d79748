"""Whether a replay gives what PyTorch gave. This guards against a fault in the compiler, and no more."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

TOLERANCE = 1e-3
NUDGE, MOST_NUDGES = 1e-6, 4


def agree(
    got: Sequence[Tensor],
    expected: Sequence[Tensor],
    olds: Sequence[Tensor | None],
    run_nudged: Callable[[Callable[[Tensor], Tensor]], Sequence[Tensor]],
) -> bool:
    """A tensor that is changed in place has its content from before in `olds`, and is judged by the change.

    A sum that cancels, or a step that divides by a tiny gradient, is mostly rounding. So a larger difference passes if
    the replay's own answer moves about as far when `run_nudged` changes the last digits of its inputs.
    """
    doubtful = {}
    for n, (ours, theirs, old) in enumerate(zip(got, expected, olds, strict=True)):
        if (error := _distance(ours, theirs)) > 0:
            size, change = (_largest(x) for x in (theirs, theirs if old is None else theirs.double() - old.double()))
            if not ours.is_floating_point() or error > TOLERANCE * change + 2 * torch.finfo(ours.dtype).eps * size:
                doubtful[n] = error
    generator = torch.Generator().manual_seed(0)

    def nudged(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        return x * (1 + NUDGE * torch.randn(x.shape, generator=generator, device="cpu")).to(x)

    for _ in range(MOST_NUDGES):
        if doubtful and (others := run_nudged(nudged)):
            doubtful = {n: error for n, error in doubtful.items() if error > 100 * _distance(others[n], got[n])}
    return not doubtful


def _distance(a: Tensor, b: Tensor) -> float:
    if torch.equal(a, b):
        return 0.0
    same = (a == b) | ((a != a) & (b != b))
    return float((a.double() - b.double()).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0).max())


def _largest(x: Tensor) -> float:
    return float(x.double().nan_to_num(0, 0, 0).abs().max())
