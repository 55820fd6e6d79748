"""The processes that torchrun started to train one agent. Alone, every method is trivial."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from a2c_runtime.capture.effects import Effect
from a2c_runtime.errors import UserError

MOST_BYTES_GATHERED = 1 << 20  # Gloo gathers in fewer round trips than it reduces in


class Ranks:
    def __init__(self) -> None:
        self.size, self.rank = int(os.environ.get("WORLD_SIZE", "1")), 0
        if self.size > 1:
            self.rank = int(os.environ["RANK"])
        self._add_up = Effect("ranks.add_up", self._summed)

    @contextmanager
    def joined(self, device: torch.device) -> Iterator[None]:
        if self.size > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        yield
        # Not sooner, as a group cannot be made twice; and not after an error, when it could wait for a lost rank.
        if self.size > 1:
            atexit.register(_leave)

    def add_up(self, *tensors: Tensor) -> list[Tensor]:
        """Each tensor's sum over the ranks, in one collective."""
        return self._add_up(*tensors) if self.size > 1 else list(tensors)

    def average(self, module: nn.Module, means: dict[str, Tensor], valid: Tensor) -> dict[str, Tensor]:
        """Turn `module`'s gradients and `means`, each over this rank's valid steps, into those over all ranks'."""
        if self.size == 1:
            return means
        grads = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
        count = valid.sum().float()
        total, *sums = self.add_up(count, *(x.detach() * count for x in (*grads, *means.values())))
        averages = [x / total.clamp(min=1) for x in sums]
        for grad, average in zip(grads, averages, strict=False):
            grad.copy_(average)
        return dict(zip(means, averages[len(grads) :], strict=True))

    def _summed(self, *parts: Tensor) -> list[Tensor]:
        packed = torch.cat([part.reshape(-1) for part in parts])
        with _together():
            if packed.is_cpu and packed.nbytes * self.size <= MOST_BYTES_GATHERED:
                everyones = packed.new_empty(self.size, len(packed))
                dist.all_gather(list(everyones), packed)
                packed = everyones.sum(0)
            else:
                dist.all_reduce(packed)
        totals = packed.split([part.numel() for part in parts])
        return [total.view(part.shape).to(part.dtype, copy=True) for part, total in zip(parts, totals, strict=True)]

    def gather(self, item: Any) -> list[Any]:
        """Every rank's `item`, in rank order."""
        items = [item] * self.size
        if self.size > 1:
            with _together():
                dist.all_gather_object(items, item)
        return items

    def copy_from_first(self, module: nn.Module) -> None:
        if self.size > 1:
            with _together():
                for tensor in module.state_dict().values():
                    dist.broadcast(tensor, 0)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UserError("lost contact with another rank: see its output, then go on with --resume") from error
