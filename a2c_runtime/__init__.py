"""What the algorithm in a2c_vec.py stands on. docs/architecture.md is the map."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# Both libraries read these when first imported, and report home otherwise.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

if TYPE_CHECKING:
    from a2c_runtime.for_script import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """On demand, so that a process which only steps envs never imports torch."""
    if name[0].isupper() or name in ("load_policy", "map_leaves", "run_command", "unroll"):
        return getattr(importlib.import_module("a2c_runtime.for_script"), name)
    raise AttributeError(name)
