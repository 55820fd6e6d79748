"""Storage that envs write to and that the learner reads as tensors, on any device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from a2c_runtime.base.masks import MASK, flat_mask, mask_size
from a2c_runtime.base.trees import leaves
from a2c_runtime.errors import UserError
from a2c_runtime.spaces import action_groups, parts_of, storage_dtype, torch_dtype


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
            self.host = torch.zeros(tuple(shape), dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
        self.array: Any = self.tensor if tensor_envs else self.host.numpy()

    def upload(self) -> None:
        if self.host is not self.tensor:
            self.tensor.copy_(self.host, non_blocking=True)


class ObservationBuffer:
    """One observation from each of N envs, with their action masks."""

    def __init__(
        self, spaces: tuple[Space, Space], count: int, masked: bool, device: torch.device, tensor_envs: bool = False
    ) -> None:
        """`spaces` are of observations and actions. Without `masked`, only a mask in the observation is read."""
        self.parts, self._action_space = parts_of(spaces[0], "observation"), spaces[1]
        self.buffers = [
            Mirrored((count, *space.shape), torch_dtype(storage_dtype(space)), device, tensor_envs)
            for _, space in self.parts
        ]
        self._targets = [(part, buffer.array) for part, buffer in zip(self.parts, self.buffers, strict=True)]
        self.mask_is_observed = any(part.path[:1] == (MASK,) for part in self.parts)
        self._groups = [group for group in action_groups(spaces[1]) if group.options]
        self.mask: Mirrored | None = None
        self.was_masked = False
        if (masked or self.mask_is_observed) and (size := mask_size(spaces[1])):
            self.mask = Mirrored((count, size), torch.bool, device, tensor_envs)
            self.mask.array[...] = True
        self.all = [*self.buffers, self.mask] if self.mask else self.buffers
        self.stored = Stored(tuple(buffer.tensor for buffer in self.buffers), self.mask.tensor if self.mask else None)

    def write(self, obs: Any, info: dict[str, Any]) -> None:
        for part, array in self._targets:
            value = part.pick(obs) if part.path else obs
            if getattr(value, "shape", None) != array.shape:
                value = _reshaped(value, array.shape)
            array[...] = value
        if self.mask and (self.was_masked or self.mask_is_observed or MASK in info):
            self._write_mask(self.mask.array, obs, info)

    def without_actions(self) -> Any:
        """For each env, whether its mask leaves one of its choices no option."""
        assert self.mask
        start, stuck = 0, False
        for count, options in self._groups:
            choices = self.mask.array[:, start : start + count * options].reshape(-1, count, options)
            start, stuck = start + count * options, stuck | ~choices.any(2).all(1)
        return stuck

    def _write_mask(self, target: Any, obs: Any, info: dict[str, Any]) -> None:
        self.was_masked = True
        given = obs[MASK] if self.mask_is_observed else info.get(MASK)
        if given is None:
            target[...] = True
            return
        # Gymnasium fills the mask of an env that gave none with zeros.
        present = None if self.mask_is_observed else info.get(f"_{MASK}")
        if getattr(given, "dtype", None) == np.object_:
            given = np.stack([flat_mask(mask, self._action_space) for mask in given])
        pieces = [piece.reshape(len(target), -1) for piece in leaves(given)]
        if (size := sum(piece.shape[1] for piece in pieces)) != target.shape[1]:
            raise UserError(f"the action mask has {size} entries and {self._action_space} needs {target.shape[1]}")
        start = 0
        for piece in pieces:
            target[:, start : start + piece.shape[1]] = piece != 0
            start += piece.shape[1]
        if present is not None:
            target |= ~present[:, None]


def _reshaped(value: Any, shape: tuple[int, ...]) -> Any:
    value = value if isinstance(value, Tensor) else np.asarray(value)
    if np.prod(value.shape) != np.prod(shape):
        raise UserError(f"got observations of shape {list(value.shape)} where the space says {list(shape)}")
    return value.reshape(shape)


def to_numpy(array: Any) -> np.ndarray:
    return array.cpu().numpy() if isinstance(array, Tensor) else np.asarray(array)
