"""The errors that end a command without a traceback."""

import importlib
from types import ModuleType


class UserError(Exception):
    """Something the user can mend. The message names the cause and the fix."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. A command then exits with 128 plus its number, as shells expect."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.signal = number


def require(module: str, extra: str) -> ModuleType:
    """Import an optional package, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        command = f"pip install {_packages_of(extra)}"
        raise UserError(f"{error.name} is not installed: run {command} (a2c-vec's [{extra}] extra)") from error


def _packages_of(extra: str) -> str:
    """By their own names, which need no checkout. A checkout that was never installed has no list of them."""
    from importlib import metadata

    lines = [line for found in metadata.distributions(name="a2c-vec") for line in found.requires or ()]
    packages = [line.partition(";")[0].strip() for line in lines if line.endswith(f'extra == "{extra}"')]
    return " ".join(f'"{package}"' for package in dict.fromkeys(packages or [f".[{extra}]"]))
