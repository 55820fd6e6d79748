"""Write a file so that readers see the old content or the new, never a part."""

import contextlib
import hashlib
import os
import time
import uuid
from pathlib import Path
from typing import BinaryIO

READER_PAUSES = 0.01, 0.05, 0.2, 0.7  # seconds


def write_atomically(path: Path, content: bytes, durable: bool = False) -> None:
    """With `durable`, the content is on the disk before it replaces the old, so it outlives a power cut."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            _write(file, content, durable)
        _replace(path, draft, content)
    finally:
        draft.unlink(missing_ok=True)


def _replace(path: Path, draft: Path, content: bytes) -> None:
    """Windows replaces no file that is open. If its reader stays, it is written over, with the draft as a spare."""
    for pause in READER_PAUSES:
        with contextlib.suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(pause)
    with path.open("wb") as file:
        spare = draft.rename(draft.with_suffix(".whole"))  # left behind if this write fails
        _write(file, content, durable=True)
    spare.unlink()


def _write(file: BinaryIO, content: bytes, durable: bool) -> None:
    file.write(content)
    if durable:
        file.flush()
        os.fsync(file.fileno())


def discard(path: Path) -> None:
    """Windows deletes no file that is open, so such a one is emptied."""
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        path.write_bytes(b"")


def write_cache_entry(path: Path, content: bytes) -> None:
    """With a checksum of its name and content. A folder that cannot be written to is not an error."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _checksum(path, content) + content)


def read_cache_entry(path: Path) -> bytes | None:
    """None if it is missing, damaged, or was written under another name."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == _checksum(path, stored[32:]):
            return stored[32:]
    return None


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
