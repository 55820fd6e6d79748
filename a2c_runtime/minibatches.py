"""Shuffled row numbers for the optimizer steps of one epoch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from a2c_runtime.errors import UserError
from a2c_runtime.rollout import Rollout


class Minibatches:
    """Each iteration deals the rows of a batch anew into `count` tensors of indices, which keep their memory."""

    def __init__(self, rollout: Rollout, count: int) -> None:
        rows = rollout.num_steps * rollout.num_envs
        if count > rows:
            raise UserError(f"--num-minibatches {count} is more than the {rows} steps of a rollout: lower it")
        self.order, self.generator = torch.arange(rows, device=rollout.device), rollout.generator
        self.parts = self.order.tensor_split(count)

    def __iter__(self) -> Iterator[Tensor | None]:
        if len(self.parts) == 1:
            return iter([None])  # the whole batch, as it lies
        torch.randperm(len(self.order), generator=self.generator, out=self.order)
        return iter(self.parts)
