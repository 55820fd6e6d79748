"""Action masks, as one flat bool array with an entry for each option of each choice in the action."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MASK = "action_mask"  # its key in `info`, or in a Dict observation
MASK_METHOD = "action_masks"  # by which envs written for sb3-contrib give theirs
MASK_METHOD_NAME = f"the env's {MASK_METHOD}()"
MOST_INTEGERS_AS_CHOICES = 64  # an integer Box with more values is a continuous action


def mask_size(space: gym.Space) -> int:
    """The length of a flat mask for this action space."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(map(mask_size, space.values() if isinstance(space, spaces.Dict) else space))
    if isinstance(space, spaces.Box):
        options = space.high.astype(float) - space.low.astype(float) + 1
        return (
            0 if np.dtype(space.dtype).kind == "f" or options.max() > MOST_INTEGERS_AS_CHOICES else int(options.sum())
        )
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return 0
    return spaces.flatdim(space) * (2 if isinstance(space, spaces.MultiBinary) else 1)


def masks_are_asked_for(observations: gym.Space, actions: gym.Space) -> bool:
    """Whether there are choices to mask, and the observation does not hold their mask."""
    return bool(mask_size(actions)) and not (isinstance(observations, spaces.Dict) and MASK in observations.spaces)


def flat_mask(mask: Any, space: gym.Space | None = None) -> np.ndarray:
    """Flatten a mask that is nested as `space.sample` takes it; a part left out or None allows everything."""
    if mask is None and space is not None:
        return np.ones(mask_size(space), bool)
    if isinstance(space, spaces.Dict) and isinstance(mask, dict):
        return np.concatenate([flat_mask(mask.get(key), part) for key, part in space.items()])
    if isinstance(mask, tuple | list) and not np.isscalar(mask[0]):
        parts = space if isinstance(space, spaces.Tuple) and len(space) == len(mask) else [None] * len(mask)
        return np.concatenate([flat_mask(*pair) for pair in zip(mask, parts, strict=True)])
    return as_array(mask).astype(bool).ravel()


def as_array(value: Any) -> np.ndarray:
    """Takes tensors too, without importing torch."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
