"""What the tools' command lines have in common."""

import argparse
import re
from typing import NoReturn

from a2c_runtime.errors import UserError

ENV_FLAGS = "The trainer's env flags, such as --env-id, --env-kwargs and --wrappers, change the env that is played."
MOST_COUNT, MOST_FEW = 10**9, 10_000


class Parser(argparse.ArgumentParser):
    def __init__(self, tool: str, description: str | None, epilog: str) -> None:
        super().__init__(f"a2c-tools {tool}", description=description, epilog=epilog, allow_abbrev=False)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # before Python 3.14, -1e-3 would be taken for a flag
        self.add_argument("--script", metavar="FILE", help="your copy of a2c_vec.py, if the runs are its")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}: see {self.prog} --help")


def whole(text: str, least: int = 0, most: int = 2**63) -> int:
    if not (float(text).is_integer() and float(text) >= least):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of at least {least}")
    if float(text) > most:
        raise argparse.ArgumentTypeError(f"{text} is more than the limit of {most:,}")
    return int(float(text))


def count(text: str) -> int:
    return whole(text, least=1, most=MOST_COUNT)


def few(text: str) -> int:
    """A count of things that each take a process, or a whole run."""
    return whole(text, least=1, most=MOST_FEW)
