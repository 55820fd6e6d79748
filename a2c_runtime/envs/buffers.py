"""Storage that envs write to and that the learner reads as tensors, on any device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c_runtime.agent.actions import Actions
from a2c_runtime.agent.observations import Observations, Stored
from a2c_runtime.base.trees import leaves
from a2c_runtime.envs.tidy import flat_mask
from a2c_runtime.errors import UserError
from a2c_runtime.spaces import storage_dtype, torch_dtype


class Buffer:
    """`array` is the env's side and `tensor` the learner's.

    They are one memory unless NumPy envs feed a learner off the CPU: then `array` is pinned, and `upload` copies it.
    """

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, tensor_envs: bool) -> None:
        self.tensor = torch.zeros(tuple(shape), dtype=dtype, device=device)
        self.host: Tensor | None = None
        self.array: Any = self.tensor
        if not tensor_envs:
            if device.type != "cpu":
                self.host = torch.zeros(tuple(shape), dtype=dtype, pin_memory=device.type == "cuda")
            self.array = (self.tensor if self.host is None else self.host).numpy()

    def upload(self, rows: int | slice = slice(None)) -> None:
        if self.host is not None:
            self.tensor[rows].copy_(self.host[rows], non_blocking=True)


class ObservationBuffer:
    """Rows of observations from N envs, with their action masks."""

    def __init__(
        self,
        observations: Observations,
        actions: Actions,
        shape: tuple[int, int],
        device: torch.device,
        tensor_envs: bool = False,
    ) -> None:
        self.parts, self.actions, self.shape = observations.parts, actions, shape
        self._place = device, tensor_envs
        self.buffers = [
            Buffer((*shape, *space.shape), torch_dtype(storage_dtype(space)), *self._place) for _, space in self.parts
        ]
        self._targets = [(part, buffer.array) for part, buffer in zip(self.parts, self.buffers, strict=True)]
        self._mask_is_observed = any(part.path[:1] == ("action_mask",) for part in self.parts)
        self.mask: Buffer | None = None  # made when the env first gives one

    def write(self, row: int, obs: Any, info: dict[str, Any]) -> None:
        for part, array in self._targets:
            value = part.pick(obs) if part.path else obs
            if getattr(value, "shape", None) != array.shape[1:]:
                value = self._reshaped(value, array.shape[1:])
            array[row] = value
        if self.mask or self._mask_is_observed or "action_mask" in info:
            self._write_mask(row, obs, info)

    def copy_row(self, source: int, target: int) -> None:
        for buffer in self.all():
            buffer.array[target] = buffer.array[source]

    def all(self) -> list[Buffer]:
        return [*self.buffers, self.mask] if self.mask else self.buffers

    def stored(self, rows: int | slice) -> Stored:
        """One row as [N, ...], or several as [rows * N, ...]."""
        take = (lambda t: t[rows]) if isinstance(rows, int) else (lambda t: t[rows].flatten(0, 1))
        return Stored(tuple(take(b.tensor) for b in self.buffers), take(self.mask.tensor) if self.mask else None)

    def without_actions(self, row: int) -> Any:
        """For each env, whether its mask leaves one of its choices no option."""
        assert self.mask
        mask, start, stuck = self.mask.array[row], 0, False
        for count, options in self.actions.heads:
            if options:
                head = mask[:, start : start + count * options].reshape(-1, count, options)
                start, stuck = start + count * options, stuck | ~head.any(2).all(1)
        return stuck

    def _write_mask(self, row: int, obs: Any, info: dict[str, Any]) -> None:
        if not self.actions.mask_size:
            return
        if self.mask is None:
            self.mask = Buffer((*self.shape, self.actions.mask_size), torch.bool, *self._place)
            self.mask.array[...] = True
        given = obs["action_mask"] if self._mask_is_observed else info.get("action_mask")
        target = self.mask.array[row]
        if given is None:
            target[...] = True
            return
        # Gymnasium fills the mask of an env that gave none with zeros.
        present = None if self._mask_is_observed else info.get("_action_mask")
        if getattr(given, "dtype", None) == np.object_:
            given = np.stack([flat_mask(mask, self.actions.space) for mask in given])
        pieces = [piece.reshape(len(target), -1) for piece in leaves(given)]
        if (size := sum(piece.shape[1] for piece in pieces)) != target.shape[1]:
            raise UserError(f"the action mask has {size} entries and {self.actions.space} needs {target.shape[1]}")
        start = 0
        for piece in pieces:
            target[:, start : start + piece.shape[1]] = piece != 0
            start += piece.shape[1]
        if present is not None:
            target |= ~present[:, None]

    @staticmethod
    def _reshaped(value: Any, shape: tuple[int, ...]) -> Any:
        value = value if isinstance(value, Tensor) else np.asarray(value)
        if np.prod(value.shape) != np.prod(shape):
            raise UserError(f"got observations of shape {list(value.shape)} where the space says {list(shape)}")
        return value.reshape(shape)


def all_finite(array: np.ndarray) -> bool:
    return 0 not in np.isfinite(array).tobytes()  # several times quicker than all() on a small array


def to_numpy(array: Any) -> np.ndarray:
    return array.cpu().numpy() if isinstance(array, Tensor) else np.asarray(array)
