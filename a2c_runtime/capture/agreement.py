"""Whether a replay gives what PyTorch gave. This guards against a fault in the compiler, and no more."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

TOLERANCE = 1e-3
NUDGE, MOST_NUDGES, MARGIN = 1e-6, 4, 100


def agree(
    got: Sequence[Tensor],
    expected: Sequence[Tensor],
    inputs: Sequence[Tensor],
    written: Sequence[Tensor],
    run: Callable[[], Sequence[Tensor]],
) -> bool:
    """`got` ends with the new contents of the inputs in `written`, and those are judged by how they change.

    A sum that cancels, or a step that divides by a tiny gradient, is mostly rounding. So a larger difference passes if
    the replay's own answer moves about as far when the last digits of its inputs do. `run` replays, and undoes that.
    """
    doubtful, changes = {}, _as_changes(got, written)
    for n, (ours, theirs, change) in enumerate(zip(got, expected, _as_changes(expected, written), strict=True)):
        rounding = 2 * torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
        if (error := _distance(ours, theirs)) and error > TOLERANCE * bool(rounding) * _largest(
            change
        ) + rounding * _largest(theirs):
            doubtful[n] = error
    generator, spares_whole = torch.Generator().manual_seed(0), False
    for _ in range(MOST_NUDGES):
        if not doubtful:
            break
        with _nudged(inputs, generator, spares_whole):
            starts = [tensor.clone() for tensor in written]
            if others := run():
                moved = _as_changes(others, starts)
                doubtful = {
                    n: error for n, error in doubtful.items() if error > MARGIN * _distance(moved[n], changes[n])
                }
            else:  # a check failed, such as that a discrete action is a whole number
                spares_whole = True
    return not doubtful


def _as_changes(outputs: Sequence[Tensor], starts: Sequence[Tensor]) -> list[Tensor]:
    count = len(outputs) - len(starts)
    return [*outputs[:count], *(new.double() - old.double() for new, old in zip(outputs[count:], starts, strict=True))]


@contextmanager
def _nudged(tensors: Sequence[Tensor], generator: torch.Generator, spares_whole: bool) -> Iterator[None]:
    saved = [(x, x.clone()) for x in tensors if x.is_floating_point() and 0 not in x.stride()]
    try:
        for tensor, old in saved:
            moved = old * (1 + NUDGE * torch.randn(old.shape, generator=generator, device="cpu")).to(old)
            tensor.copy_(moved.where(old != old.round(), old) if spares_whole else moved)
        yield
    finally:
        for tensor, old in saved:
            tensor.copy_(old)


def _distance(a: Tensor, b: Tensor) -> float:
    if torch.equal(a, b):
        return 0.0
    same = (a == b) | ((a != a) & (b != b))
    return float((a.double() - b.double()).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0).max())


def _largest(x: Tensor) -> float:
    return float(x.double().nan_to_num(0, 0, 0).abs().max())
