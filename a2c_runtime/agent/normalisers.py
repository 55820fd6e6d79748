"""Running statistics. Each is measured as sums, which ranks can add up, and changes only in `update`."""

import torch
from torch import Tensor, nn

from gae import discounted_sum


def weighted_sums(rows: Tensor, valid: Tensor) -> Tensor:
    """[2, D]: the sum of the valid rows and of their squares, in float64."""
    rows, weights = rows.double(), valid.double()[None]
    return torch.cat([weights @ rows, weights @ rows.square()])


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

    def measure(self, rows: Tensor, valid: Tensor) -> Tensor:
        return weighted_sums(rows - self.mean, valid)  # about the mean, or a large offset would swamp the variance

    def update(self, sums: Tensor, count: Tensor) -> None:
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
    running: Tensor

    def __init__(self, num_envs: int) -> None:
        super().__init__()
        self.register_buffer("squares", torch.zeros((), dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("running", torch.zeros(1, num_envs), persistent=False)

    def measure(self, rewards: Tensor, ended: Tensor, valid: Tensor, gamma: float) -> Tensor:
        """Takes [T, N] rollouts in order: an episode's sum carries over from one to the next."""
        kept = gamma * (valid * ~ended).flip(0)
        # Reversed in time, the estimators' sum over what follows is a sum over what came before.
        sums = discounted_sum(
            torch.cat([rewards.flip(0), self.running]), torch.cat([kept[1:], torch.ones_like(kept[:1]), kept[:1]])
        )
        self.running.copy_(sums[:1] * kept[:1])
        return (sums[:-1] * valid.flip(0)).double().square().sum()

    def update(self, squares: Tensor, count: Tensor) -> None:
        self.squares += squares
        self.count += count
        self.scale.copy_(torch.where(self.squares > 0, (self.squares / self.count.clamp(min=1)).sqrt(), 1.0))
