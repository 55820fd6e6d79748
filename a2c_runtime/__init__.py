"""What the algorithm in a2c_vec.py stands on. docs/architecture.md is the map."""

import importlib.util
import os
from typing import TYPE_CHECKING, Any

# Both libraries read these when first imported, and report home otherwise.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

if TYPE_CHECKING:
    from a2c_runtime.for_script import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """On demand, so that a process which only steps envs never imports torch."""
    if not name.startswith("_") and not importlib.util.find_spec(f"{__name__}.{name}"):  # or it is a submodule
        offered = importlib.import_module("a2c_runtime.for_script")
        globals().update({name: getattr(offered, name) for name in offered.__all__})
    if name not in globals():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]
