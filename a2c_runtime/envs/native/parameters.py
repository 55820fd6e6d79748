"""The numbers and data arrays that a native env reads as `params`. Only their types are compiled in."""

from collections import namedtuple
from collections.abc import Mapping
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from a2c_runtime.base.masks import as_array
from a2c_runtime.errors import UserError


@cache
def params_class(names: tuple[str, ...]) -> Any:
    try:
        return namedtuple("Params", names)  # type: ignore[misc]
    except ValueError as error:
        raise UserError(f"a native env's params are read as params.name: {error}") from None


def as_params(values: Mapping[str, Any]) -> Any:
    """A named tuple of Python numbers and of read-only arrays, since every env shares them."""
    arrays = [_numbers(name, value) for name, value in values.items()]
    return params_class(tuple(values))(*(array if array.ndim else array.item() for array in arrays))


def overridden(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := [name for name in given if name not in defaults]:
        raise UserError(f"the env has no parameter {unknown[0]!r}: it has {', '.join(defaults) or 'none'}")
    return {**defaults, **{name: _like(_numbers(name, defaults[name]), name, value) for name, value in given.items()}}


def _like(default: np.ndarray, name: str, value: Any) -> np.ndarray:
    """With the default's type where that loses nothing, so that `price=2` needs no other code than `price=2.5`."""
    if default.ndim and isinstance(value, str | PathLike):
        value = _read_table(Path(value), default.ndim)
    array = _numbers(name, value)
    if array.ndim != default.ndim:
        wanted = f"an array with {default.ndim} axes" if default.ndim else "one number"
        raise UserError(f"the parameter {name} must be {wanted}, and has shape {array.shape}")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(default.dtype)
    return cast if np.array_equal(cast, array, equal_nan=True) else array


def _numbers(name: str, value: Any) -> np.ndarray:
    try:
        array = np.array(as_array(value), order="C")
        array = array.astype(float) if array.dtype == object and value is not None else array
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise UserError(f"the parameter {name} must hold only numbers, not {' '.join(repr(value).split()):.60}")
    if array.dtype == np.float16 or not array.dtype.isnative:  # which Numba lacks
        array = array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
    array.flags.writeable = False
    return array


def _read_table(path: Path, axes: int) -> np.ndarray:
    try:
        if path.suffix == ".npy":
            return np.load(path)
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        has_header = np.isnan(np.genfromtxt(lines[:1], delimiter=",")).all()
        return np.loadtxt(lines[int(has_header) :], delimiter=",", ndmin=2 if axes > 1 else 1)
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path} is not a .npy or CSV file of numbers: {error}") from error
