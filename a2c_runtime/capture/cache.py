"""Graphs and machine code on disk. A damaged, shared or read-only cache costs only time."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

from a2c_runtime.files import write_atomically
from a2c_runtime.machine import cache_dir

MOST_ENTRIES = 4000


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    path = cache_dir() / "graphs" / hashlib.sha256(_version() + key.encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == _seal(path, stored[32:]):
            return stored[32:]
    content = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _seal(path, content) + content)
        if len(names := os.listdir(path.parent)) > MOST_ENTRIES:
            for old in sorted((path.parent / name for name in names), key=os.path.getmtime)[: MOST_ENTRIES // 2]:
                old.unlink()
    return content


def _seal(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


@cache
def _version() -> bytes:
    """Of everything between a recording and its cached form."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(torch.__version__.encode() + sources).digest()
