"""Take the units out of observations and rewards. Their statistics change only in `update`."""

import math

import torch
from torch import Tensor, nn

from a2c_runtime.agent.moments import STALE_RATIO, AddUp, Moments, highest_twice, is_window_full

LARGEST_GAIN = 1e38  # finite in float32


def _inverse(spread: Tensor) -> Tensor:
    """0 for what has never varied: nothing has been learned about it, and its unit is unknown."""
    return torch.where(spread > 0, (1 / spread).clamp(max=LARGEST_GAIN), 0)


class Standardiser(Moments):
    """(x - mean) / std, clipped to ±10. Only clipped until the first update."""

    def __init__(self, size: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(size)
        self.shift = nn.Buffer(torch.zeros(size, dtype=dtype))  # in the rows' dtype, so that acting converts nothing
        self.gain = nn.Buffer(torch.ones(size, dtype=dtype))

    def forward(self, rows: Tensor) -> Tensor:
        return ((rows - self.shift) * self.gain).float().clamp(-10.0, 10.0)

    def update(self, rows: Tensor, valid: Tensor, add_up: AddUp) -> None:
        super().update(rows, valid, add_up)
        self.shift.copy_(self.mean)
        self.gain.copy_(_inverse(self.variance.sqrt()))


class ImageScale(nn.Module):
    """(x - shift) * gain for [B, H, W, C] images. It divides by `brightest` until it is fitted.

    Bytes are pictures: each channel's usual range is taken to 0..1. Other dtypes may be tables, whose cells have units
    of their own, so `by_cell` standardises each. A cell that has never varied takes its channel's deviation.
    """

    LIMIT = 50.0  # wide, as a small sprite is many deviations from its background
    FAINTEST = 0.5  # the deviation left to a cell that varies far less than its channel, such as a picture's background

    def __init__(
        self, shape: tuple[int, int, int], dtype: torch.dtype, brightest: float, by_cell: bool, adapts: bool
    ) -> None:
        super().__init__()
        self.by_cell, cells = by_cell, shape if by_cell else shape[2:]
        self.moments = Moments(math.prod(cells) * (1 if by_cell else 2))
        self.shift = nn.Buffer(torch.zeros(cells, dtype=dtype))
        self.gain = nn.Buffer(torch.full(cells, 1 / brightest, dtype=dtype))
        self.limit = nn.Buffer(torch.tensor(1.0 if adapts else math.inf))  # until fitted, as bounds may be untrue
        self.adapts = nn.Buffer(torch.tensor(adapts))

    def forward(self, images: Tensor) -> Tensor:
        return ((images.to(self.gain.dtype) - self.shift) * self.gain).float().clamp(-self.limit, self.limit)

    def update(self, images: Tensor, valid: Tensor, add_up: AddUp) -> None:
        shift, spread = (self._fit_cells if self.by_cell else self._fit_range)(images, valid, add_up)
        self.shift.copy_(torch.where(self.adapts, shift, self.shift))
        self.gain.copy_(torch.where(self.adapts, _inverse(spread), self.gain))
        self.limit.copy_(torch.where(self.adapts, self.LIMIT, self.limit))

    def _fit_range(self, images: Tensor, valid: Tensor, add_up: AddUp) -> tuple[Tensor, Tensor]:
        pixels = images.movedim(3, 1).flatten(2).float()
        self.moments.update(torch.cat([pixels.amin(2), pixels.amax(2)], 1), valid, add_up)
        (darkest, brightest), (below, above) = self.moments.mean.chunk(2), self.moments.variance.sqrt().chunk(2)
        return darkest - below, brightest + above - (darkest - below)

    def _fit_cells(self, images: Tensor, valid: Tensor, add_up: AddUp) -> tuple[Tensor, Tensor]:
        self.moments.update(images.flatten(1), valid, add_up)
        variance = self.moments.variance.view_as(self.gain)
        shared, own = variance.mean((0, 1)).sqrt(), variance.sqrt()
        spread = torch.where(own > 0, shared.clamp(own, own / self.FAINTEST), shared)
        return self.moments.mean.view_as(self.gain), spread


class ReturnScale(nn.Module):
    """The root mean square of the discounted sum of each episode's rewards so far; 1 until a reward is seen."""

    FURTHEST = 10  # scales, at which a sum is counted
    GROWTH = 4  # the factor by which a lone reward may raise `peak`
    LONGEST_HORIZON = 1000
    LARGEST_SCALED = 1e4  # a reward in scales, whose square and gradient are far from overflowing

    def __init__(self) -> None:
        super().__init__()
        zero = torch.zeros((), dtype=torch.float64)
        self.squares, self.count, self.window_squares, self.window_count = (nn.Buffer(zero.clone()) for _ in range(4))
        self.peak = nn.Buffer(zero.clone())  # the largest size of reward that is believed
        self.scale = nn.Buffer(torch.ones(()))
        self.powers = nn.Buffer(2 ** torch.arange(-128, 128, dtype=torch.float64), persistent=False)

    def forward(self, rewards: Tensor) -> Tensor:
        """A rollout's rewards, all divided by one number: the scale, unless that is unknown or dwarfed."""
        largest = rewards.abs().amax()
        known = torch.maximum(self.scale, largest / self.LARGEST_SCALED)
        return rewards / torch.where((self.squares > 0) | (largest == 0), known, largest)

    def update(self, rewards: Tensor, returns_so_far: Tensor, valid: Tensor, gamma: float, add_up: AddUp) -> None:
        peak, rollouts_peak = self._peaks(rewards.abs().double().flatten(), valid.flatten(), add_up)
        sizes = returns_so_far.abs().double()
        # A stray reward stays in its episode's sum for long. Believed rewards could not add up to such a sum.
        counted = valid & (sizes <= peak * (1 + 1 / max(1 - gamma, 1 / self.LONGEST_HORIZON)))
        reach = torch.where(self.squares > 0, torch.maximum(self.FURTHEST * self.scale.double(), peak), math.inf)
        sizes = torch.where(counted, torch.minimum(sizes, reach), 0)
        new_squares, new_count = add_up(sizes.square().sum(), counted.double().sum())

        squares, count = self.squares + new_squares, self.count + new_count
        window_squares, window_count = self.window_squares + new_squares, self.window_count + new_count
        is_full = is_window_full(window_count, count)
        is_stale = is_full & (window_squares > 0) & (window_squares * count * STALE_RATIO**2 < squares * window_count)
        self.squares.copy_(torch.where(is_stale, window_squares, squares))
        self.count.copy_(torch.where(is_stale, window_count, count))
        self.peak.copy_(torch.where(is_stale, torch.minimum(rollouts_peak, window_squares.sqrt()), peak))
        self.window_squares.copy_(torch.where(is_full, 0, window_squares))
        self.window_count.copy_(torch.where(is_full, 0, window_count))
        self.scale.copy_(torch.where(self.squares > 0, (self.squares / self.count.clamp(min=1)).sqrt(), 1.0))

    def _peaks(self, sizes: Tensor, valid: Tensor, add_up: AddUp) -> tuple[Tensor, Tensor]:
        """The largest believed reward, so far and in this rollout, rounded up to a power of 2."""
        own = highest_twice(sizes[:, None], valid)[0], torch.where(valid, sizes, 0).amax()
        passed = add_up(*((size > self.powers).double() for size in own))  # a maximum over ranks, made of sums
        repeated, largest = (torch.where(ranks > 0, 2 * self.powers, 0).amax() for ranks in passed)
        known = torch.maximum(self.peak, repeated)
        believed = torch.where(known > 0, torch.minimum(largest, self.GROWTH * known), largest)
        return torch.maximum(self.peak, believed), believed
