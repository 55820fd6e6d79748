"""Running means and variances that a stray value cannot spoil, and that follow a real change of scale."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

AddUp = Callable[..., list[Tensor]]  # gives each tensor's sum over the ranks

STRETCHES = 8  # of a batch; a value is believed if two of them reach it
SHORTEST_WINDOW, WINDOW_SHARE = 2048, 1 / 8  # in samples, and of all that have been seen
STALE_RATIO = 100  # a window whose spread is this much less than the history's replaces the history


def highest_twice(rows: Tensor, valid: Tensor) -> Tensor:
    """For each column, the highest value that valid rows reach in two stretches of the batch; else -inf."""
    rows = torch.where(valid[:, None], rows, -math.inf)
    if missing := -len(rows) % STRETCHES:
        rows = torch.cat([rows, rows.new_full((missing, rows.shape[1]), -math.inf)])
    peaks = rows.reshape(STRETCHES, -1, rows.shape[1]).amax(1)
    highest = peaks.amax(0)
    is_lower = peaks < highest
    is_alone = is_lower.to(rows.dtype).sum(0) == STRETCHES - 1
    return torch.where(is_alone, torch.where(is_lower, peaks, -math.inf).amax(0), highest)


def pooled(first: tuple[Tensor, ...], second: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """The (count, mean, variance) of two samples together."""
    (count, mean, variance), (other_count, other_mean, other_variance) = first, second
    total, gap = count + other_count, other_mean - mean
    share = other_count / total.clamp(min=1)
    variance = (1 - share) * (variance + share * gap.square()) + share * other_variance
    return total, torch.where(share == 1, other_mean, mean + share * gap), variance


def is_window_full(window_count: Tensor, count: Tensor) -> Tensor:
    return window_count >= (count * WINDOW_SHARE).clamp(min=SHORTEST_WINDOW)


class Moments(nn.Module):
    """Of each column, over all that has been seen since its scale last collapsed."""

    FURTHEST = 20  # deviations from the mean, at which a lone value is counted
    MARGIN = 3  # widths by which a value may pass the range that the batch reaches twice
    LARGEST = 1e150  # whose square is finite

    def __init__(self, size: int) -> None:
        super().__init__()
        zeros = torch.zeros(size, dtype=torch.float64)
        self.count, self.window_count = (nn.Buffer(zeros.new_zeros(())) for _ in range(2))
        self.weight, self.mean, self.variance = (nn.Buffer(zeros.clone()) for _ in range(3))
        self.window_mean, self.window_variance = (nn.Buffer(zeros.clone()) for _ in range(2))

    def update(self, rows: Tensor, valid: Tensor, add_up: AddUp) -> None:
        rows, kept = self._limited(rows.double(), valid), valid[:, None]
        # In two passes, or a large offset would swamp the variance.
        count, total = add_up(valid.double().sum(), torch.where(kept, rows, 0).sum(0))
        centre = total / count.clamp(min=1)
        deviations = torch.where(kept, rows - centre, 0)
        drift, square = (x / count.clamp(min=1) for x in add_up(deviations.sum(0), deviations.square().sum(0)))
        batch = count, centre + drift, (square - drift.square()).clamp(min=0)

        history = pooled((self.weight, self.mean, self.variance), batch)
        window = pooled((self.window_count, self.window_mean, self.window_variance), batch)
        self.count.add_(count)
        is_full = is_window_full(window[0], self.count)
        is_stale = is_full & (window[2] > 0) & (window[2] * STALE_RATIO**2 < history[2])
        for buffer, recent, whole in zip((self.weight, self.mean, self.variance), window, history, strict=True):
            buffer.copy_(torch.where(is_stale, recent, whole))
        for buffer, recent in zip((self.window_count, self.window_mean, self.window_variance), window, strict=True):
            buffer.copy_(torch.where(is_full, 0, recent))

    def _limited(self, rows: Tensor, valid: Tensor) -> Tensor:
        """Within reach of the history or of the rest of the batch. With no spread in either, there is no yardstick."""
        low, high = -highest_twice(-rows, valid), highest_twice(rows, valid)
        has_range = high >= low
        low, high = torch.where(has_range, low, self.mean), torch.where(has_range, high, self.mean)
        margin, reach = self.MARGIN * (high - low), self.FURTHEST * self.variance.sqrt()
        centre, has_spread = torch.where(self.count > 0, self.mean, low), margin + reach > 0
        low = torch.where(has_spread, torch.minimum(low - margin, centre - reach), -math.inf)
        high = torch.where(has_spread, torch.maximum(high + margin, centre + reach), math.inf)
        return torch.minimum(torch.maximum(rows, low), high).clamp(-self.LARGEST, self.LARGEST)
