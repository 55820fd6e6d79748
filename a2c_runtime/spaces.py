"""Take Gymnasium's nested spaces apart into their simple parts, and store them as plain data."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces

from a2c_runtime.base.masks import mask_size
from a2c_runtime.errors import UserError

if TYPE_CHECKING:  # the workers of a pool use this module, and do without torch
    import torch

Path = tuple[str | int, ...]
SIMPLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Part(NamedTuple):
    path: Path
    space: Any

    def pick(self, value: Any) -> Any:
        for key in self.path:
            value = value[key]
        return value


def parts_of(space: spaces.Space, role: str) -> list[Part]:
    """The Box, Discrete, MultiDiscrete and MultiBinary spaces within `space`, in order."""
    parts = list(_walk(space, ()))
    fix = "choose the keys to keep with --obs-keys, or wrap the env" if role == "observation" else "wrap the env"
    for path, part in parts:
        if not isinstance(part, SIMPLE):
            where = "".join(f"[{key!r}]" for key in path)
            raise UserError(f"cannot learn from {role}{where}, a {type(part).__name__} space: {fix}")
    if not any(np.prod(part.space.shape) for part in parts):
        raise UserError(f"the {role} space {space} is empty: wrap the env to give it one")
    return parts


def _walk(space: spaces.Space, path: Path) -> Iterator[Part]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from _walk(child, (*path, key))
    else:
        yield Part(path, space)


def skeleton(space: spaces.Space) -> Any:
    """The space's nesting as dicts and tuples, to be filled by trees.with_leaves."""
    if isinstance(space, spaces.Dict):
        return {key: skeleton(child) for key, child in space.spaces.items()}
    return tuple(map(skeleton, space.spaces)) if isinstance(space, spaces.Tuple) else 0


def choices(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each element of an integer space, its first value and how many it has."""
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, np.int64).ravel(), np.full(space.shape, 2).ravel()
    if isinstance(space, spaces.Box):
        low, high = space.low.astype(np.int64).ravel(), space.high.astype(np.int64).ravel()
        return low, high - low + 1
    count = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(space.start).astype(np.int64), np.ravel(count).astype(np.int64)


def is_continuous(space: Any) -> bool:
    """Whether an action in this simple space is a number, and not a choice."""
    return isinstance(space, spaces.Box) and not mask_size(space)


class ActionGroup(NamedTuple):
    """Neighbouring elements of an action that are alike."""

    count: int  # type: ignore[assignment]
    options: int  # for each; 0 if they are continuous


def action_groups(space: spaces.Space) -> list[ActionGroup]:
    groups = []
    for _, kind in parts_of(space, "action"):
        options = [0] * math.prod(kind.shape) if is_continuous(kind) else choices(kind)[1].tolist()
        groups += [ActionGroup(len(list(alike)), size) for size, alike in groupby(options)]
    return groups


def storage_dtype(space: Any) -> np.dtype:
    """What a rollout keeps these observations as. It loses no digits, since a signal may ride on a large offset."""
    if space.dtype.kind == "f":
        return np.dtype(np.float64 if space.dtype.itemsize > 4 else np.float32)
    return np.dtype(np.uint8 if isinstance(space, spaces.Box) and space.dtype == np.uint8 else np.int64)


def torch_dtype(dtype: Any) -> "torch.dtype":
    import torch

    return torch.from_numpy(np.empty(0, dtype)).dtype


def describe(space: Any) -> dict[str, Any]:
    """Strings, numbers and tensors, so that loading a checkpoint needs no pickled object."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "items": [[key, describe(child)] for key, child in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "items": [describe(child) for child in space.spaces]}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "shape": [int(size) for size in space.shape]}
    if isinstance(space, spaces.Box):
        import torch

        return {"kind": "Box", "low": torch.tensor(space.low.copy()), "high": torch.tensor(space.high.copy())}
    kind, count = ("Discrete", space.n) if isinstance(space, spaces.Discrete) else ("MultiDiscrete", space.nvec)
    return {"kind": kind, "count": count.tolist(), "start": space.start.tolist(), "dtype": str(space.dtype)}


def rebuild(description: dict[str, Any]) -> spaces.Space:
    match description:
        case {"kind": "Dict", "items": items}:
            return spaces.Dict([(key, rebuild(child)) for key, child in items])
        case {"kind": "Tuple", "items": items}:
            return spaces.Tuple(map(rebuild, items))
        case {"kind": "MultiBinary", "shape": shape}:
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        case {"kind": "Box", "low": low, "high": high}:
            return spaces.Box(low.numpy(), high.numpy(), dtype=low.numpy().dtype)
        case {"kind": "Discrete", "count": count, "start": start, "dtype": dtype}:
            return spaces.Discrete(count, start=start, dtype=dtype)
        case {"kind": "MultiDiscrete", "count": count, "start": start, "dtype": dtype}:
            return spaces.MultiDiscrete(count, start=start, dtype=dtype)
    raise UserError(f"the checkpoint holds an unknown kind of space: {description.get('kind')}")
