"""Observations as flat rows of numbers: the parts of the space in order, each flattened."""

import argparse
import math
import re
from typing import Any

import numpy as np
from gymnasium import spaces

from a2c_runtime.base.trees import with_leaves
from a2c_runtime.errors import UserError
from a2c_runtime.policy.policy import Policy
from a2c_runtime.spaces import choices


def numbers(text: str) -> list[float]:
    """From "1 2", "1,2" or "[1, 2]"."""
    try:
        return [float(word) for word in re.split(r"[\s,\[\]()]+", text) if word]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers") from None


def flattened(policy: Policy, obs: Any) -> np.ndarray:
    return np.concatenate([np.ravel(part.pick(obs)) for part in policy.agent.observations.parts], dtype=float)


def whole_numbered(policy: Policy) -> np.ndarray:
    """For each number of a row, whether it is an integer."""
    kinds = [part.space for part in policy.agent.observations.parts]
    return np.concatenate([np.full(math.prod(kind.shape), kind.dtype.kind != "f") for kind in kinds])


def as_batch(policy: Policy, rows: np.ndarray) -> Any:
    """The observations that these rows stand for, as a VectorEnv would give them."""
    kinds = [part.space for part in policy.agent.observations.parts]
    ends = np.cumsum([math.prod(kind.shape) for kind in kinds])
    if rows.shape[1] != ends[-1] or not np.isfinite(rows).all():
        raise UserError(f"a state of {policy.args.env_id} is {ends[-1]} finite numbers, and {rows[0].tolist()} is not")
    pieces = np.split(rows, ends[:-1], axis=1)
    for kind, piece in zip(kinds, pieces, strict=True):
        if not isinstance(kind, spaces.Box):
            first, count = choices(kind)
            if ((piece % 1 != 0) | (piece < first) | (piece >= first + count)).any():
                raise UserError(f"{piece[0].tolist()} is not in {kind}")
    shaped = (piece.reshape(len(rows), *kind.shape) for kind, piece in zip(kinds, pieces, strict=True))
    return with_leaves(policy.agent.observations.skeleton, shaped)
