"""Read settings from a command line, as people type them and as `wandb agent` builds them."""

import contextlib
import io
import os
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import make_dataclass
from pathlib import Path
from typing import Any, TypeVar

from a2c_runtime.errors import Interrupted, UserError
from a2c_runtime.settings.files import json_object, read_json, read_yaml
from a2c_runtime.settings.forms import collection, grouped, literal, tyro_words
from a2c_runtime.settings.help import print_help
from a2c_runtime.settings.limits import within_limits
from a2c_runtime.settings.schema import RunArgs, advice, alternatives, checked, flag, kind_of, setting_types
from a2c_runtime.settings.wrappers import Wrapper, split_wrappers

Args = TypeVar("Args", bound=RunArgs)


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
    except BrokenPipeError:
        try:
            print(flush=True)
        except BrokenPipeError:
            sys.exit(141)  # as a shell reports SIGPIPE
        raise  # it was another pipe
    finally:
        try:
            sys.stdout.flush()
        except BrokenPipeError:  # the reader has left, as `head` does, and Python would complain of it on exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def parse(cls: type[Args], argv: Sequence[str]) -> Args:
    """Only the flags in `argv` count as chosen, so presets fill in the rest."""
    if {"-h", "--help"} & set(argv):
        algo = None
        with contextlib.suppress(UserError):  # whoever asks for help may well have the other flags wrong
            for name, words in grouped([word for word in argv if word not in ("-h", "--help")], setting_types(cls)):
                algo = read_flags(cls, ["--algo", *words])["algo"] if name == "algo" else algo
        print_help(cls, algo)
    return cls(**read_settings(cls, _switched_off_by_sweep(cls), "the sweep") | read_flags(cls, argv))


def read_flags(cls: type, argv: Sequence[str]) -> dict[str, Any]:
    kinds = setting_types(cls)
    settings: dict[str, Any] = {}
    for name, words in grouped(argv, kinds):
        name, dot, key = name.partition(".")
        name = name.replace("-", "_")
        if not name and not dot:  # a JSON object, or a file of one
            found = json_object(words[0], words[0]) if words[0].startswith("{") else read_json(Path(words[0]))
            found = read_settings(cls, found, "the JSON")
        elif name not in kinds and kinds.get(name.removeprefix("no_")) is bool and not words:
            found = {name.removeprefix("no_"): False}
        elif name not in kinds:
            known = [*kinds, *(f"no_{setting}" for setting, kind in kinds.items() if kind is bool)]
            raise UserError(f"unknown flag {flag(name)}: {advice(name, known, flag)}")
        else:
            value = {key: literal(" ".join(words))} if dot else _from_words(name, words, kinds[name])
            found = within_limits({name: checked(name, value, kinds[name])})
        settings = merged(settings, found)
    return settings


def read_settings(cls: type, values: dict[str, Any], source: str) -> dict[str, Any]:
    """Settings from a file. Text is read as a flag's would be."""
    settings: dict[str, Any] = {}
    for name, value in values.items():
        name, dot, key = str(name).partition(".")
        name = name.replace("-", "_")
        kind = kind_of(cls, name, source)
        if name in settings and not dot and not isinstance(value, dict):
            raise UserError(f"{source} sets {name} twice")
        try:
            if dot:
                value = {key: literal(value) if isinstance(value, str) else value}
            settings = merged(settings, within_limits({name: checked(name, _from_file(name, value, kind), kind)}))
        except UserError as error:
            raise UserError(f"in {source}, {error}") from None
    return settings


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


def _from_file(name: str, value: Any, kind: Any) -> Any:
    if isinstance(value, list) and typing.get_origin(kind) in (tuple, list):
        return [_from_file(name, item, typing.get_args(kind)[0]) for item in value]
    return _from_words(name, [value], kind) if isinstance(value, str) and kind != Wrapper else value


def _from_words(name: str, words: list[str], kind: Any) -> Any:
    """tyro gets one flag at a time, so that a refusal names its flag without our reading tyro's messages."""
    if (whole := collection(words, kind)) is not None:
        return whole
    if kind == tuple[Wrapper, ...]:
        return split_wrappers(words)
    import tyro

    words = tyro_words(words, kind)
    origins = {typing.get_origin(member) for member in alternatives(kind) or (kind,)}
    is_list = bool(origins & {tuple, list, set, frozenset})
    if len(words) != 1 and not is_list:
        raise UserError(f"{flag(name)} takes one value" + (f", not {' '.join(words)!r}" if words else ""))
    argv = [f"--value={words[0]}"] if len(words) == 1 else ["--value", *words]
    one_flag = make_dataclass("OneFlag", [("value", kind)], repr=False, eq=False)
    try:
        markers = (tyro.conf.FlagConversionOff,)
        with contextlib.redirect_stderr(io.StringIO()):  # some of its messages come whatever console_outputs says
            parsed: Any = tyro.cli(one_flag, args=argv, config=markers, add_help=False)
    except SystemExit:
        checked(name, list(map(literal, words)) if is_list else literal(words[0]), kind)  # says what it must be
        raise UserError(f"{flag(name)} cannot be {' '.join(words)!r}: see --help") from None
    return parsed.value


def _switched_off_by_sweep(cls: type) -> dict[str, Any]:
    """${args_no_boolean_flags} leaves a false flag out, but `wandb agent` also writes the trial's values to a file."""
    path = os.environ.get("WANDB_SWEEP_PARAM_PATH")
    if not path or not Path(path).exists():
        return {}
    trial = read_yaml(Path(path))
    off = [name.replace("-", "_") for name, entry in trial.items() if entry == {"value": False}]
    return {name: False for name in off if setting_types(cls).get(name) is bool}
