"""Adam and RMSprop on all the weights as one vector, so that a step is a dozen tensor operations.

They give torch.optim's steps, without the seconds that importing it takes.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn


class Optimizer(nn.Module):
    steps: Tensor
    mean: Tensor
    square: Tensor

    def __init__(
        self, module: nn.Module, kind: Literal["adam", "rmsprop"], rate_of: Callable[[str], float], eps: float = 1e-5
    ) -> None:
        """`rate_of` gives the learning rate for a parameter's name. The parameters become views of `weights`."""
        super().__init__()
        named = [(name, parameter) for name, parameter in module.named_parameters() if parameter.requires_grad]
        self.kind, self.eps = kind, eps
        self.trained = [parameter for _, parameter in named]
        self.weights = flatten(self.trained).detach()
        nn.utils.vector_to_parameters(self.weights, self.trained)
        self._addresses = [parameter.data_ptr() for parameter in self.trained]
        rates = [rate_of(name) for name, _ in named]
        each = (torch.full_like(parameter, rate) for parameter, rate in zip(self.trained, rates, strict=True))
        self.rates = rates[0] if len(set(rates)) == 1 else flatten(list(each))
        self.register_buffer("steps", self.weights.new_zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros_like(self.weights))
        self.register_buffer("square", torch.zeros_like(self.weights))

    def gradient(self, loss: Tensor) -> Tensor:
        return flatten(torch.autograd.grad(loss, self.trained, materialize_grads=True))

    def step(self, gradient: Tensor, rate_factor: Tensor | float = 1.0) -> None:
        decay = 0.999 if self.kind == "adam" else 0.99
        self.square.mul_(decay).add_(gradient.square(), alpha=1 - decay)
        if self.kind == "adam":
            self.steps += 1
            self.mean.mul_(0.9).add_(gradient, alpha=0.1)
            # The corrections for starting at zero are folded into scalars.
            correction = (1 - decay**self.steps).sqrt()
            factor = (rate_factor * correction / (1 - 0.9**self.steps)).float()
            self.weights -= self.mean / (self.square.sqrt() + (self.eps * correction).float()) * (factor * self.rates)
        else:
            self.weights -= gradient / (self.square.sqrt() + self.eps) * (rate_factor * self.rates)

    def holds_the_parameters(self) -> bool:
        return self._addresses == [parameter.data_ptr() for parameter in self.trained]


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
