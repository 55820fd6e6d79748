"""When a vector env starts the next episode: as it declares, or as it is seen to."""

import copy
import time
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from a2c_runtime.base.masks import MASK, as_array
from a2c_runtime.base.trees import leaves, map_leaves
from a2c_runtime.envs.python.probe import allowed_action
from a2c_runtime.errors import UserError

FINAL_OBSERVATION_KEYS = ("final_obs", "terminal_observation", "final_observation")
MOST_STEPS, MOST_SECONDS = 5000, 30.0
ENOUGH_STARTS, ENOUGH_ENDS = 32, 64
DOUBT = 1e-3  # the chance of what was seen, if the env did not reset on the next step


def declared_mode(envs: Any) -> AutoresetMode | None:
    # The attribute comes first: Gymnasium's vector envs can share one metadata dict.
    mode = getattr(getattr(envs, "unwrapped", envs), "autoreset_mode", None)
    mode = mode or (getattr(envs, "metadata", None) or {}).get("autoreset_mode")
    if mode is None:
        return None
    try:
        mode = AutoresetMode(mode)
    except ValueError:
        raise UserError(f"the VectorEnv's autoreset mode is {mode!r}: make it an AutoresetMode") from None
    if mode is AutoresetMode.DISABLED:
        raise UserError("the VectorEnv has autoreset disabled: make it with next-step or same-step autoreset")
    return mode


def undeclared(reason: str) -> UserError:
    return UserError(
        f"the VectorEnv does not say when it resets, and {reason}: set its metadata['autoreset_mode'] to "
        "gymnasium.vector.AutoresetMode.NEXT_STEP or SAME_STEP"
    )


def observed_mode(envs: Any) -> AutoresetMode:
    """Play at random, and watch episodes end.

    An env that gives a final observation on the side has reset in the same step. One that resets on the next step
    pays nothing for that step, which is proof only if a real first step looks different: by its reward, or by
    leaving the observations that episodes start from.
    """
    player, starts = _Player(envs), set()
    first_steps: list[tuple[bytes, bool]] = []
    for number in range(-(-ENOUGH_STARTS // envs.num_envs)):
        starts |= set(player.reset(number))
        obs, rewards, ended, _ = player.step()
        first_steps += zip(obs, (rewards != 0) | ended, strict=True)
    unlike_resets = sum(tells or obs not in starts for obs, tells in first_steps) / len(first_steps)
    paid = sum(tells for _, tells in first_steps) / len(first_steps)
    player.reset(0)
    ended, ends, all_are_starts = np.zeros(envs.num_envs, bool), 0, True
    deadline = time.monotonic() + MOST_SECONDS
    for _ in range(MOST_STEPS):
        obs, rewards, now_ended, info = player.step()
        if now_ended.any() and "final_obs" in info:
            return AutoresetMode.SAME_STEP
        if ((rewards != 0) | now_ended)[ended].any():
            raise undeclared("it neither resets on the next step nor gives info['final_obs']")
        all_are_starts &= all(obs[row] in starts for row in np.flatnonzero(ended))
        ended, ends = now_ended, ends + int(ended.sum())
        if (1 - (unlike_resets if all_are_starts else paid)) ** ends < DOUBT:
            return AutoresetMode.NEXT_STEP
        if ends >= ENOUGH_ENDS or time.monotonic() > deadline:
            break
    raise undeclared("its episodes' ends do not show it" if ends else "no episode ended under random actions")


class _Player:
    """Takes random legal actions. Each env's observation is given as bytes, to compare."""

    def __init__(self, envs: Any) -> None:
        self._envs, self._space = envs, copy.deepcopy(envs.single_action_space)
        self._space.seed(0)

    def reset(self, seed: int) -> list[bytes]:
        return self._see(*self._envs.reset(seed=seed * self._envs.num_envs))

    def step(self) -> tuple[list[bytes], np.ndarray, np.ndarray, dict[str, Any]]:
        chosen = [allowed_action(self._space, mask) for mask in self._masks]
        blank: Any = create_empty_array(self._space, len(chosen))
        actions = concatenate(self._space, chosen, blank)
        if hasattr(self._sample, "detach"):  # it gives tensors, and so it takes them
            import torch

            actions = map_leaves(lambda array: torch.as_tensor(array, device=self._sample.device), actions)
        obs, rewards, terminated, truncated, info = self._envs.step(actions)
        return self._see(obs, info), as_array(rewards).ravel(), as_array(terminated | truncated).ravel() != 0, info

    def _see(self, obs: Any, info: dict[str, Any]) -> list[bytes]:
        def rows(tree: Any) -> list[np.ndarray]:
            return [as_array(part).reshape(count, -1) for part in leaves(tree)]

        count, self._sample = self._envs.num_envs, leaves(obs)[0]
        given = obs[MASK] if isinstance(obs, dict) and MASK in obs else info.get(MASK)
        self._masks: Any = [None] * count
        if given is not None and getattr(given, "dtype", None) != np.object_:
            self._masks = [mask if mask.any() else None for mask in (np.hstack(rows(given)) != 0).astype(np.int8)]
        parts = rows(obs)
        return [b"".join(part[row].tobytes() for part in parts) for row in range(count)]
