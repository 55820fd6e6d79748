"""The training script that a tool works with: a2c_vec.py, or the copy of it that the user names."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from a2c_runtime.errors import UserError
from a2c_runtime.policy.policy import Policy
from a2c_runtime.store.checkpoint import read_checkpoint

SCRIPT_HELP = "the copy of a2c_vec.py that trained the run"


def load_script(path: str | None) -> ModuleType:
    if path is None:
        return importlib.import_module("a2c_vec")
    file = Path(path).resolve()
    spec = importlib.util.spec_from_file_location(file.stem, file)
    if not (file.is_file() and spec and spec.loader):
        raise UserError(f"{path} is not a Python file: name your copy of a2c_vec.py")
    if (loaded := sys.modules.get(spec.name)) and getattr(loaded, "__file__", None) == str(file):
        return loaded
    sys.path.insert(0, str(file.parent))  # as `python script.py` does, for the modules beside it
    sys.modules[spec.name] = script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


def load_trained(run: str, script_path: str | None) -> Policy:
    """The policy in a run folder or checkpoint. A script is run only if the user names it."""
    # A copy may use the same layers in another way, so weights that fit a2c_vec's network prove nothing.
    if script_path is None and (trainer := read_checkpoint(run)["script"]) != "a2c_vec.py":
        raise UserError(f"{run} was trained by {trainer}: name that file with --script")
    script = load_script(script_path)
    if not hasattr(script, "load"):
        raise UserError(f"{script_path} has no load(run_dir) function: keep the one from a2c_vec.py")
    return script.load(run)
