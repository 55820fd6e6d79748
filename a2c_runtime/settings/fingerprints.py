"""Tell whether an object that a checkpoint cannot hold is the one that a run began with."""

import contextlib
import hashlib
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from a2c_runtime.base.masks import as_array


def fingerprint(value: Any) -> str:
    """Of its contents, and the same in every process. A pickle is not: it varies with sets' order and with layout."""
    try:
        return _digest(value, {}).hex()[:12]
    except RecursionError:
        return "0" * 12


def _digest(value: Any, seen: dict[int, tuple[Any, bytes]]) -> bytes:
    if isinstance(value, bytes):
        return hashlib.sha256(value).digest()
    if value is None or type(value) in (bool, int, float, complex, str):
        return hashlib.sha256(ascii(value).encode()).digest()
    if id(value) not in seen:
        seen[id(value)] = value, b"itself"
        digests = [_digest(part, seen) for part in _parts(value)]
        digests = sorted(digests) if isinstance(value, set | frozenset) else digests
        seen[id(value)] = value, hashlib.sha256(type(value).__name__.encode() + b"".join(digests)).digest()
    return seen[id(value)][1]


def _parts(value: Any) -> Any:
    if isinstance(value, tuple | list | set | frozenset):
        return value
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, type | ModuleType):
        return [value.__name__]
    if isinstance(value, FunctionType):
        cells = []
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty one
                cells.append(cell.cell_contents)
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if hasattr(value, "iloc") and hasattr(value, "axes"):  # pandas, with each column in its own dtype
        columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
        return [np.asarray(part) for part in (*value.axes, *columns)]
    with contextlib.suppress(Exception):  # whatever the object raises, it still has attributes
        if hasattr(value, "__array__"):
            array = as_array(value)
            return str(array.dtype), array.shape, array.tolist() if array.dtype.hasobject else array.tobytes()
        recipe = value.__reduce_ex__(4)
        if isinstance(recipe, str):
            return [recipe]
        return [list(part) if isinstance(part, Iterator) else part for part in recipe[1:]]
    return [getattr(value, "__dict__", None)]
