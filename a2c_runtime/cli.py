"""Read settings from a command line, as people type it and as `wandb agent` builds it."""

import ast
import contextlib
import difflib
import json
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import make_dataclass
from typing import Annotated, Any, Literal, TypeVar

from a2c_runtime.errors import UserError
from a2c_runtime.settings import RunArgs, checked, flag, setting_types
from a2c_runtime.signals import Interrupted

Args = TypeVar("Args", bound=RunArgs)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def run_command(cls: type[Args], train: Callable[[Args], Any]) -> None:
    with errors_as_one_line():
        train(parse(cls, sys.argv[1:]))


@contextlib.contextmanager
def errors_as_one_line() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if os.environ.get("A2C_VEC_TRACEBACK"):
            raise
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as interrupt:
        sys.exit(128 + interrupt.signal if isinstance(interrupt, Interrupted) else 130)


def parse(cls: type[Args], argv: Sequence[str]) -> Args:
    """Only the flags in `argv` count as chosen, so presets fill in the rest."""
    if {"-h", "--help"} & set(argv):
        _print_help(cls)
    kinds = setting_types(cls)
    values = {}
    for name, words in _flags(argv):
        negated = name not in kinds and kinds.get(name.removeprefix("no_")) is bool and not words
        if negated:
            values[name.removeprefix("no_")] = False
        elif name in kinds:
            values[name] = checked(name, _value(name, words, kinds[name]), kinds[name])
        else:
            close = difflib.get_close_matches(name, kinds, n=1)
            raise UserError(
                f"unknown flag {flag(name)}: " + (f"did you mean {flag(close[0])}?" if close else "see --help")
            )
    return cls(**values)


def _flags(argv: Sequence[str]) -> list[tuple[str, list[str]]]:
    found: list[tuple[str, list[str]]] = []
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            found.append((name.replace("-", "_"), [value] if equals else []))
        elif found:
            found[-1][1].append(word)
        else:
            raise UserError(f"expected a flag, not {word!r}: see --help")
    return found


def _value(name: str, words: list[str], kind: Any) -> Any:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return None if words in (["None"], ["none"], ["null"]) else _value(name, words, inner[0])
    if origin is tuple:
        if len(words) == 1 and words[0].startswith(("[", "(")):
            return _literal(words[0])
        return [_value(name, [item], inner[0]) for word in words for item in re.split(r",\s*", word) if item]
    if origin is dict:
        if len(words) == 1 and words[0].startswith("{") or not all("=" in word for word in words):
            return _literal(" ".join(words))
        return {key: _literal(value) for key, _, value in (word.partition("=") for word in words)}
    if kind is bool and not words:
        return True
    if len(words) != 1:
        raise UserError(f"{flag(name)} takes one value, not {len(words)}")
    if kind is bool:
        return _BOOLEANS.get(words[0].lower(), words[0])
    if kind is str or (origin is Literal and words[0] in inner):
        return words[0]
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(words[0])
    return words[0]


def _literal(text: str) -> Any:
    """JSON or a Python literal if it is one, and text otherwise."""
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError):
            return read(text)
    return text


def _print_help(cls: type) -> None:
    import tyro

    hidden = [
        ("given", tyro.conf.Suppress[Any], None),
        ("env_kwargs", Annotated[str, tyro.conf.arg(metavar="NAME=VALUE ...")], ""),
    ]
    shown = make_dataclass(cls.__name__, hidden, bases=(cls,), kw_only=True)
    tyro.cli(shown, args=["--help"], description=cls.__doc__)
