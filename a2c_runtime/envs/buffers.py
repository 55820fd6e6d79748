"""Storage that envs write to and that the learner reads as tensors, on any device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from a2c_runtime.base.devices import gpu_module
from a2c_runtime.base.masks import mask_size
from a2c_runtime.envs.writer import ObservationWriter, has_mask
from a2c_runtime.spaces import parts_of, storage_dtype, torch_dtype


class Stored(NamedTuple):
    """A batch of observations: a tensor for each part of the space, and the action mask if there may be one."""

    parts: tuple[Tensor, ...]
    mask: Tensor | None = None


class Mirrored:
    """`array` is the env's side and `tensor` the learner's.

    They are one memory unless NumPy envs feed a learner off the CPU: then `array` is pinned, and `upload` copies it.
    """

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, tensor_envs: bool) -> None:
        self.host = self.tensor = torch.zeros(tuple(shape), dtype=dtype, device=device)
        if not tensor_envs and device.type != "cpu":
            self.host = torch.zeros(tuple(shape), dtype=dtype, device="cpu", pin_memory=bool(gpu_module(device)))
        self.array: Any = self.tensor if tensor_envs else self.host.numpy()

    def upload(self) -> None:
        if self.host is not self.tensor:
            self.tensor.copy_(self.host, non_blocking=True)


class ObservationBuffer(ObservationWriter):
    """One observation from each of N envs, with their action masks."""

    def __init__(
        self, spaces: tuple[Space, Space], count: int, masked: bool, device: torch.device, tensor_envs: bool = False
    ) -> None:
        """`spaces` are of observations and actions. Without `masked`, only a mask in the observation is read."""
        parts = parts_of(spaces[0], "observation")
        self.buffers = [
            Mirrored((count, *space.shape), torch_dtype(storage_dtype(space)), device, tensor_envs)
            for _, space in parts
        ]
        self.mask: Mirrored | None = None
        if (masked or has_mask(parts)) and (size := mask_size(spaces[1])):
            self.mask = Mirrored((count, size), torch.bool, device, tensor_envs)
            self.mask.array[...] = True
        self.all = [*self.buffers, self.mask] if self.mask else self.buffers
        self.stored = Stored(tuple(buffer.tensor for buffer in self.buffers), self.mask.tensor if self.mask else None)
        super().__init__(spaces, [buffer.array for buffer in self.all])


def to_numpy(array: Any) -> np.ndarray:
    return array.cpu().numpy() if isinstance(array, Tensor) else np.asarray(array)
