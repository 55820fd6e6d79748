"""Hold what a policy is given to the rules that its envs were held to in training."""

from typing import Any

import gymnasium as gym
import numpy as np

from a2c_runtime.base.masks import MASK, as_array, flat_mask, mask_size
from a2c_runtime.envs.tidy import converter
from a2c_runtime.errors import UserError
from a2c_runtime.spaces import parts_of


class Inputs:
    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self._space, self._action_space, self.mask_size = observation_space, action_space, mask_size(action_space)
        self._convert = converter(observation_space, "the observation")
        self._parts = parts_of(observation_space, "observation")
        self.mask_is_observed = any(part.path[:1] == (MASK,) for part in self._parts)

    def one(self, obs: Any) -> Any:
        try:
            obs = self._convert(obs)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise self._unlike_space(error) from error
        for part in self._parts:
            if part.space.dtype.kind == "f" and not np.isfinite(part.pick(obs)).all():
                raise UserError("the observation holds a NaN or infinite number")
        return obs

    def count(self, obs: Any) -> int:
        """Of the observations in a batch."""
        try:
            batches = [as_array(part.pick(obs)) for part in self._parts]
            for part, batch in zip(self._parts, batches, strict=True):
                if batch.shape[1:] != part.space.shape:
                    converter(part.space, "each observation in the batch")(batch[0])
                if batch.dtype.kind == "f" and not np.isfinite(batch).all():
                    raise UserError("an observation holds a NaN or infinite number")
            return len(batches[0])
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise self._unlike_space(error) from error

    def mask_info(self, action_mask: Any) -> dict[str, Any]:
        if action_mask is None or not self.mask_size:
            return {}
        try:
            return {MASK: flat_mask(action_mask, self._action_space)}
        except (IndexError, TypeError, ValueError) as error:
            raise UserError(f"the action mask does not fit {self._action_space}: {error}") from error

    def _unlike_space(self, error: Exception) -> UserError:
        return UserError(" ".join(f"the observation does not fit {self._space} ({error!r})".split()))
