"""Running statistics, which change only in `update`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

AddUp = Callable[..., list[Tensor]]  # gives each tensor's sum over the ranks


class Standardiser(nn.Module):
    """(x - mean) / std over everything seen so far, clipped to ±10. The identity until the first update."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    gain: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(size, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(size))  # float32 forms, so that acting converts nothing
        self.register_buffer("gain", torch.ones(size))

    def forward(self, rows: Tensor) -> Tensor:
        return ((rows - self.shift) * self.gain).clamp(-10.0, 10.0)

    def update(self, rows: Tensor, valid: Tensor, add_up: AddUp) -> None:
        # About the mean, or a large offset would swamp the variance.
        deviations, weights = rows - self.mean, valid.double()[None]
        count, *sums = add_up(weights.sum(), (weights @ deviations)[0], (weights @ deviations.square())[0])
        total = (self.count + count).clamp(min=1)
        drift = sums[0] / total
        self.variance.copy_(((self.variance * self.count + sums[1]) / total - drift.square()).clamp(min=0))
        self.mean += drift
        self.count += count
        self.shift.copy_(self.mean)
        self.gain.copy_((self.variance + 1e-8).rsqrt())


class ReturnScale(nn.Module):
    """The root mean square of the discounted sum of each episode's rewards so far; 1 until a reward is seen."""

    squares: Tensor
    count: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("squares", torch.zeros((), dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("scale", torch.ones(()))

    def update(self, returns_so_far: Tensor, valid: Tensor, add_up: AddUp) -> None:
        squares, count = add_up((returns_so_far * valid).double().square().sum(), valid.double().sum())
        self.squares += squares
        self.count += count
        self.scale.copy_(torch.where(self.squares > 0, (self.squares / self.count.clamp(min=1)).sqrt(), 1.0))
