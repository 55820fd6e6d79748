"""Make or reopen a run folder, and record what made the run."""

import contextlib
import functools
import itertools
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

import filelock

from a2c_runtime.base.files import write_atomically
from a2c_runtime.errors import UserError

LOCK, CONFIG, SUMMARY = ".lock", "config.json", "summary.json"


class Naming(Protocol):
    """The settings that decide where a run is kept."""

    run_dir: str | None
    env_id: str
    exp_name: str
    seed: int


@contextlib.contextmanager
def locked(folder: Path, flag: str) -> Iterator[None]:
    """Make the folder, and keep other processes from training in it. `flag` is the one that chooses it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(f"another process is training in {folder}: stop it, or choose another {flag}") from None
    except OSError as error:
        raise _unwritable(folder, error, flag) from error
    with lock:
        yield


@contextlib.contextmanager
def open_folder(args: Naming, resuming: bool) -> Iterator[Path]:
    folder = Path(args.run_dir) if args.run_dir else _new_folder(args)
    with locked(folder, "--run-dir"):
        if not resuming:
            _refuse_if_used(folder)
        for draft in folder.glob(f".*.{'[0-9a-f]' * 32}.tmp"):  # left by a run that was killed while saving
            draft.unlink()
        yield folder


def _refuse_if_used(folder: Path) -> None:
    ours = (CONFIG, "metrics.jsonl", SUMMARY, "checkpoint.pt", "best.pt")
    if found := [name for name in ours if (folder / name).exists()]:
        raise UserError(f"{folder} already holds {found[0]}: choose another --run-dir, or go on with --resume")


def _new_folder(args: Naming) -> Path:
    words = (re.sub(r"[^\w.-]+", "-", word) for word in (args.env_id, args.exp_name))
    words = (word.encode()[-60:].decode(errors="ignore") for word in words)  # a file name's limit is in bytes
    name = "__".join((*words, str(args.seed), time.strftime("%Y%m%d-%H%M%S")))
    for repeat in itertools.count(1):
        folder = Path("runs", name if repeat == 1 else f"{name}-{repeat}")
        try:
            folder.mkdir(parents=True)
            break
        except OSError as error:
            if not os.path.lexists(folder):  # if it does, another run began in the same second
                raise _unwritable(folder, error, "--run-dir") from error
    return folder


def _unwritable(folder: Path, error: OSError, flag: str) -> UserError:
    reason = error.strerror
    for path in (folder, *folder.parents):
        if os.path.islink(path) and not os.path.exists(path):
            reason = f"{path} is a link to {os.readlink(path)}, which is not there"
    return UserError(f"cannot write to {folder}: {reason}. Choose another {flag}")


def checkpoint_name(name: str) -> str:
    """The file in a run folder that `run.save(name)` writes."""
    if not isinstance(name, str) or not re.fullmatch(r'[^.\x00-\x1f/\\:*?"<>|][^\x00-\x1f/\\:*?"<>|]{0,199}', name):
        raise UserError(f"run.save takes a plain file name such as 'stage-1', not {name!r:.60}")
    return name.removesuffix(".pt") + ".pt"


def write_json(path: Path, content: dict[str, Any]) -> None:
    try:
        write_atomically(path, json.dumps(content, indent=2).encode() + b"\n")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


@functools.cache  # as the code that is running does not change
def provenance(script: Path) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("a2c-vec", "torch", "gymnasium", "numpy", "onnxruntime", "numba"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"script": script.name, "commit": _commit(script), "versions": versions, "platform": sys.platform}


def _commit(script: Path) -> str | None:
    """The commit of the repository that the script lies in, with -dirty if files have changed since."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    git = functools.partial(subprocess.run, cwd=script.parent, capture_output=True, text=True, check=True, timeout=5)
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if "site-packages" not in script.parts:  # there, the repository would be that of whoever installed it
            return git(command).stdout.strip()
    return None
