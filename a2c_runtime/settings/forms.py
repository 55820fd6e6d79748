"""Rewrite the forms that people and `wandb agent` give flags in, into the one form that tyro takes."""

import ast
import contextlib
import json
import re
import typing
from collections.abc import Sequence
from typing import Annotated, Any

from a2c_runtime.errors import UserError
from a2c_runtime.settings.schema import alternatives

_BOOLEANS = {"true": "True", "yes": "True", "1": "True", "false": "False", "no": "False", "0": "False"}


def grouped(argv: Sequence[str], kinds: dict[str, Any]) -> list[tuple[str, list[str]]]:
    """Each flag's name and words. W&B can also write name=value, +name=value, JSON, or the path of a JSON file."""
    groups: list[tuple[str, list[str]]] = []
    is_open = takes_pairs = False  # whether the last flag takes the next word, whatever it looks like
    for word in argv:
        name, equals, value = word.lstrip("+-").partition("=")
        if word.startswith("--") and name:
            groups.append((name, [value] if equals else []))
            is_open = not equals and kinds.get(name.replace("-", "_").removeprefix("no_")) is not bool
            takes_pairs = is_open and typing.get_origin(kinds.get(name.replace("-", "_"))) is dict
        elif is_open:
            groups[-1][1].append(word)
            is_open = takes_pairs
        elif word.startswith("{") or (word.endswith(".json") and not equals):
            groups.append(("", [word]))
        elif equals and re.fullmatch(r"[\w.-]+", name):  # or it is inside a call, as in a wrapper's
            groups.append((name, [value]))
        elif groups and groups[-1][0]:
            groups[-1][1].append(word)
        else:
            raise UserError(f"expected a flag, not {word!r}: see --help")
    return groups


def tyro_words(words: list[str], kind: Any) -> list[str]:
    """A flag's words with `1e6` written out, `false` as `False`, `64,64` as two words, and so on."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if members := alternatives(kind):
        is_none = type(None) in members and words in (["None"], ["none"], ["null"])
        return ["None"] if is_none else tyro_words(words, members[0])
    if origin is Annotated:
        return tyro_words(words, inner[0])
    if origin in (tuple, list):
        items = [item for word in words for item in re.split(r",\s*", word.strip("[]")) if item]
        return tyro_words(items, inner[0]) if items else []
    if kind is bool:
        return [_BOOLEANS.get(word.lower(), word) for word in words] or ["True"]
    return list(map(_written_out, words)) if kind is int else words


def collection(words: list[str], kind: Any) -> Any:
    """The dict or list that `a=1 b=2`, JSON or Python spells, which has no form in tyro. None for anything else."""
    origins = {typing.get_origin(member) or member for member in alternatives(kind) or (kind,)}
    text = " ".join(words)
    if dict in origins:
        if text.startswith("{") or not all("=" in word for word in words):
            return literal(text)
        return {key: literal(value) for key, _, value in (word.partition("=") for word in words)}
    if origins & {tuple, list} and text.startswith(("[", "(")) and not isinstance(items := literal(text), str):
        return items
    return None


def literal(text: str) -> Any:
    """JSON or a Python literal if it is one, and text otherwise."""
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return read(text)
    return text


def _written_out(word: str) -> str:
    with contextlib.suppress(ValueError):
        if re.search("[.eE]", word) and float(word).is_integer():
            return str(int(float(word)))
    return word
