"""Read settings from a command line or a JSON file, as people type them and as `wandb agent` builds them."""

import ast
import contextlib
import io
import json
import os
import re
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import make_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from a2c_runtime.errors import Interrupted, UserError
from a2c_runtime.settings.schema import RunArgs, alternatives, checked, flag, kind_of, setting_types, suggestion

Args = TypeVar("Args", bound=RunArgs)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def run_command(cls: type[Args], train: Callable[[Args], Any]) -> None:
    with errors_as_one_line():
        train(parse(cls, sys.argv[1:]))


@contextlib.contextmanager
def errors_as_one_line() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show stops no run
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
    return cls(**read_settings(cls, _switched_off_by_sweep(cls), "the sweep") | read_flags(cls, argv))


def read_flags(cls: type, argv: Sequence[str]) -> dict[str, Any]:
    kinds = setting_types(cls)
    settings: dict[str, Any] = {}
    for name, words in _grouped(argv, kinds):
        name, dot, key = name.partition(".")
        name = name.replace("-", "_")
        if not name:  # a JSON object, or a file of one
            found = _json_object(words[0], words[0]) if words[0].startswith("{") else read_json(Path(words[0]))
            found = read_settings(cls, found, "the JSON")
        elif name not in kinds and kinds.get(name.removeprefix("no_")) is bool and not words:
            found = {name.removeprefix("no_"): False}
        elif name not in kinds:
            flags = [flag(no + known) for known in kinds for no in ("", "no_") if not no or kinds[known] is bool]
            raise UserError(f"unknown flag {flag(name)}: {suggestion(flag(name), flags) or 'see --help'}")
        else:
            value = {key: _literal(" ".join(words))} if dot else _value(name, words, kinds[name])
            found = {name: checked(name, value, kinds[name])}
        settings = merged(settings, found)
    return settings


def read_settings(cls: type, values: dict[str, Any], source: str) -> dict[str, Any]:
    """Settings from a file. Text is read as a flag's would be, since YAML takes 1e-4 for text."""
    settings: dict[str, Any] = {}
    for name, value in values.items():
        name, dot, key = str(name).partition(".")
        name = name.replace("-", "_")
        kind = kind_of(cls, name, source)
        if dot:
            value = {key: _literal(value) if isinstance(value, str) else value}
        elif name in settings and not isinstance(value, dict):
            raise UserError(f"{source} sets {name} twice")
        elif isinstance(value, str):
            value = _value(name, [value], kind)
        elif isinstance(value, list) and typing.get_origin(kind) in (tuple, list):
            value = [_value(name, [x], typing.get_args(kind)[0]) if isinstance(x, str) else x for x in value]
        try:
            settings = merged(settings, {name: checked(name, value, kind)})
        except UserError as error:
            raise UserError(f"in {source}, {error}") from None
    return settings


def read_json(path: Path) -> dict[str, Any]:
    try:
        return _json_object(path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def merged(settings: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Later values win, and those that are dicts, such as env_kwargs, add to the earlier ones unless empty."""
    return settings | {k: settings.get(k, {}) | v if v and isinstance(v, dict) else v for k, v in later.items()}


def as_flags(settings: dict[str, Any]) -> list[str]:
    """What `read_flags` reads as these settings."""
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, tuple | list):
            words += [flag(name), *map(str, value)]
        else:
            words += [f"{flag(name)}={value}"] if str(value).startswith("--") else [flag(name), str(value)]
    return words


def _grouped(argv: Sequence[str], kinds: dict[str, Any]) -> list[tuple[str, list[str]]]:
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
        elif equals and name:
            groups.append((name, [value]))
        elif groups and groups[-1][0]:
            groups[-1][1].append(word)
        else:
            raise UserError(f"expected a flag, not {word!r}: see --help")
    return groups


def _value(name: str, words: list[str], kind: Any) -> Any:
    origin, inner, text = typing.get_origin(kind), typing.get_args(kind), " ".join(words)
    if members := alternatives(kind):
        return None if text in ("None", "none", "null") else _value(name, words, members[0])
    if origin in (tuple, list):
        if text.startswith(("[", "(")) and not isinstance(items := _literal(text), str):
            return items
        return [
            _value(name, [item], inner[0]) for word in words for item in re.split(r",\s*", word.strip("[]")) if item
        ]
    if origin is dict:
        if text.startswith("{") or not all("=" in word for word in words):
            return _literal(text)
        return {key: _literal(value) for key, _, value in (word.partition("=") for word in words)}
    if kind is bool and not words:
        return True
    if len(words) != 1:
        raise UserError(f"{flag(name)} takes one value" + (f", not {text!r}" if words else ""))
    if kind is bool:
        return _BOOLEANS.get(text.lower(), text)
    if kind in (str, Path) or (origin is Literal and text in inner):
        return text
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return text


def _literal(text: str) -> Any:
    """JSON or a Python literal if it is one, and text otherwise."""
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    return text


def _json_object(text: str | bytes, source: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        names = [name for name, _ in pairs]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UserError(f"{source} sets {repeated[0]} twice")
        return dict(pairs)

    try:
        content = json.loads(text, object_pairs_hook=without_repeats)
    except ValueError as error:
        raise UserError(f"{source} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{source} must hold one JSON object of settings")
    return content


def _switched_off_by_sweep(cls: type) -> dict[str, Any]:
    """${args_no_boolean_flags} leaves a false flag out, but `wandb agent` also writes the trial's values to a file."""
    path = os.environ.get("WANDB_SWEEP_PARAM_PATH")
    if not path or not Path(path).exists():
        return {}
    import yaml

    trial = yaml.safe_load(Path(path).read_bytes())
    off = [name.replace("-", "_") for name, entry in trial.items() if entry == {"value": False}]
    return {name: False for name in off if setting_types(cls).get(name) is bool}


def _print_help(cls: type) -> None:
    import tyro

    hidden = [
        ("given", Annotated[Any, tyro.conf.Suppress], None),
        ("env_kwargs", Annotated[str, tyro.conf.arg(metavar="NAME=VALUE ...")], ""),
    ]
    shown = make_dataclass(cls.__name__, hidden, bases=(cls,), kw_only=True)
    tyro.cli(shown, args=["--help"], description=cls.__doc__)
