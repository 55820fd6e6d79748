"""Put a batch of observations and their action masks into flat storage, which may be arrays or tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from a2c_runtime.base.masks import MASK, flat_mask
from a2c_runtime.base.trees import leaves
from a2c_runtime.errors import UserError
from a2c_runtime.spaces import Part, action_groups, parts_of


def has_mask(parts: Sequence[Part]) -> bool:
    return any(part.path[:1] == (MASK,) for part in parts)


class ObservationWriter:
    def __init__(self, spaces: tuple[Space, Space], arrays: Sequence[Any]) -> None:
        """`arrays` has one for each part of the observation, and then one for the mask if there may be one."""
        self.parts, self._action_space = parts_of(spaces[0], "observation"), spaces[1]
        self._targets = list(zip(self.parts, arrays, strict=False))
        self._mask: Any = arrays[-1] if len(arrays) > len(self.parts) else None
        self._groups = [group for group in action_groups(spaces[1]) if group.options]
        self.mask_is_observed, self.was_masked = has_mask(self.parts), False

    def write(self, obs: Any, info: dict[str, Any]) -> None:
        for part, array in self._targets:
            value = part.pick(obs) if part.path else obs
            if getattr(value, "shape", None) != array.shape:
                value = _reshaped(value, array.shape)
            array[...] = value
        if self._mask is not None and (self.was_masked or self.mask_is_observed or MASK in info):
            self._write_mask(self._mask, obs, info)

    def without_actions(self) -> Any:
        """For each env, whether its mask leaves one of its choices no option."""
        start, stuck = 0, False
        for count, options in self._groups:
            choices = self._mask[:, start : start + count * options].reshape(-1, count, options)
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
    value = value if hasattr(value, "reshape") else np.asarray(value)
    if np.prod(value.shape) != np.prod(shape):
        raise UserError(f"got observations of shape {list(value.shape)} where the space says {list(shape)}")
    return value.reshape(shape)
