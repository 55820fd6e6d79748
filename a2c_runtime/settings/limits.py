"""Refuse absurd sizes at once. A stored run is not held to these, so that it always opens."""

import itertools
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from a2c_runtime.base.machine import memory_bytes
from a2c_runtime.errors import UserError
from a2c_runtime.settings.schema import flag

# Beyond these a value is a slip of the keyboard, on which a run would hang or fail far from the cause.
MOST = {
    "hidden_sizes": 65_536,
    "num_envs": 10**8,
    "num_steps": 10**8,
    "num_minibatches": 10**6,
    "update_epochs": 10_000,
    "n_step": 10**6,
    "frame_stack": 1024,
    "threads": 1024,
    "eval_episodes": 100_000,
}
FILE_NAMES = {"run_dir", "resume", "init_from", "config", "exp_name"}
MOST_NAME_BYTES, MOST_PATH_BYTES = 255, 3800  # the second leaves room for the files in a run folder
BYTES_PER_WEIGHT = 16  # in float32: itself, its gradient and two moments


def within_limits(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings`, whose types have been checked, if none is too large."""
    for name, value in settings.items():
        for number in value if isinstance(value, tuple | list) else [value]:
            if name in MOST and isinstance(number, int) and number > MOST[name]:
                raise UserError(f"{flag(name)} must be at most {MOST[name]:,}, not {number:.10g}")
        if name in FILE_NAMES and value:
            _check_file_name(name, os.fspath(value))
        if name == "hidden_sizes" and isinstance(value, tuple | list):
            _refuse_oversized_network(value)
    return settings


def _refuse_oversized_network(hidden_sizes: Collection[int]) -> None:
    """Initialising such layers would take hours before anything ran out of memory."""
    needed = BYTES_PER_WEIGHT * sum(before * after for before, after in itertools.pairwise(hidden_sizes))
    if needed > 2**30 and needed > (free := memory_bytes()):
        raise UserError(
            f"these layers need {needed / 2**30:,.1f} GiB and {free / 2**30:,.1f} GiB are free: lower --hidden-sizes"
        )


def _check_file_name(name: str, path: str) -> None:
    if "\0" in path:
        raise UserError(f"{flag(name)} holds a null character, which no file's name can")
    sizes = [len(part.encode(errors="replace")) for part in Path(path).parts]
    if max(sizes, default=0) > MOST_NAME_BYTES or sum(sizes) + len(sizes) > MOST_PATH_BYTES:
        limits = f"{MOST_NAME_BYTES} bytes in a name, and {MOST_PATH_BYTES} in a path"
        raise UserError(f"{flag(name)} is too long: a file system takes {limits}")
