"""Graphs and machine code on disk. A damaged, shared or read-only cache costs only time."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

from a2c_runtime.base.files import read_cache_entry, write_cache_entry
from a2c_runtime.base.machine import cache_dir

MOST_ENTRIES = 4000


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    path = cache_dir() / "graphs" / hashlib.sha256(_version() + key.encode()).hexdigest()
    if (stored := read_cache_entry(path)) is not None:
        return stored
    content = make()
    write_cache_entry(path, content)
    with contextlib.suppress(OSError):
        if len(names := os.listdir(path.parent)) > MOST_ENTRIES:
            for old in sorted((path.parent / name for name in names), key=os.path.getmtime)[: MOST_ENTRIES // 2]:
                old.unlink()
    return content


@cache
def _version() -> bytes:
    """Of everything between a recording and its cached form."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(torch.__version__.encode() + sources).digest()
