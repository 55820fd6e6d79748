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
        raise UserError(
            f'{error.name} is not installed: run pip install ".[{extra}]" in the a2c-vec checkout'
        ) from error
