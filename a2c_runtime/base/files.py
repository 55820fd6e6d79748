"""Write a file so that readers see the old content or the new, never a part."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path


def write_atomically(path: Path, content: bytes, durable: bool = False) -> None:
    """With `durable`, the content is on the disk before it replaces the old, so it outlives a power cut."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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
