"""Write a file so that readers see the old content or the new, never a part."""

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
