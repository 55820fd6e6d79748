"""What the tools' command lines have in common."""

import argparse
from typing import NoReturn

from a2c_runtime.errors import UserError

ENV_FLAGS = "The trainer's env flags, such as --env-id, --env-kwargs and --wrappers, change the env that is played."


class Parser(argparse.ArgumentParser):
    def __init__(self, tool: str, description: str | None, epilog: str) -> None:
        super().__init__(f"a2c-tools {tool}", description=description, epilog=epilog, allow_abbrev=False)
        self.add_argument("--script", metavar="FILE", help="your copy of a2c_vec.py, if the runs are its")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}: see {self.prog} --help")


def whole(text: str, least: int = 0) -> int:
    if not (float(text).is_integer() and float(text) >= least):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of at least {least}")
    return int(float(text))


def count(text: str) -> int:
    return whole(text, least=1)
