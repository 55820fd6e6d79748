"""Work out a run's settings from the user's choices, a checkpoint or config.json, a preset and the defaults."""

import difflib
import json
import tomllib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from a2c_runtime.checkpoint import CHECKPOINT, read_checkpoint
from a2c_runtime.errors import UserError
from a2c_runtime.settings import RunArgs, checked, flag, setting_types

Args = TypeVar("Args", bound=RunArgs)

# These say where one run starts and is kept, so another run never inherits them.
OF_ONE_RUN = {"run_dir", "resume", "auto_resume", "init_from", "config"}
# These leave what is learned as it is, or only say when to stop.
FREE_ON_RESUME = OF_ONE_RUN | {
    *(
        "total_timesteps",
        "target_return",
        "vector",
        "runner",
        "cuda",
        "device",
        "tf32",
        "threads",
        "log_info",
        "preset",
    ),
    *("eval_episodes", "eval_every", "eval_max_steps", "checkpoint_seconds", "log_every", "quiet", "capture_video"),
    *("track", "wandb_project_name", "wandb_entity"),
}


class Resolved(NamedTuple):
    args: Any
    preset: dict[str, Any]  # the settings that came from a preset
    checkpoint: dict[str, Any] | None  # the one to resume from


def resolve(args: RunArgs, use_presets: bool = True) -> Resolved:
    cls = type(args)
    given = check_settings(cls, {name: value for name, value in vars(args).items() if name in args.given}, "Args")
    args = cls(**given)
    if args.auto_resume and not args.run_dir:
        raise UserError("--auto-resume needs --run-dir, to know which run to resume")
    if args.config:
        given = {**_read_config(cls, Path(args.config)), **given}
    folder = args.resume or (
        args.auto_resume and args.run_dir and Path(args.run_dir, CHECKPOINT).exists() and args.run_dir
    )
    if folder:
        return _resumed(cls, given, Path(folder))
    args = cls(**given)
    preset = _presets().get(args.algo, {}).get(args.env_id, {}) if args.preset and use_presets else {}
    preset = {name: value for name, value in preset.items() if name not in given and name in setting_types(cls)}
    preset = check_settings(cls, preset, "presets.toml")
    return Resolved(cls(**{**cls.algo_defaults.get(args.algo, {}), **preset, **given}), preset, None)


def check_settings(cls: type, settings: dict[str, Any], source: str) -> dict[str, Any]:
    kinds = setting_types(cls)
    for name in settings.keys() - kinds.keys():
        close = difflib.get_close_matches(name, kinds, n=1)
        raise UserError(f"{source} has the unknown setting {name!r}" + (f": did you mean {close[0]}?" if close else ""))
    return {name: checked(name, value, kinds[name]) for name, value in settings.items()}


def stored_args(cls: type[Args], checkpoint: dict[str, Any]) -> Args:
    """The settings that a checkpoint was trained with."""
    if unknown := sorted(checkpoint["settings"].keys() - setting_types(cls).keys()):
        raise UserError(f"the run has the setting {unknown[0]!r}, which this script lacks: use {checkpoint['script']}")
    return cls(**check_settings(cls, checkpoint["settings"], "the checkpoint"))


def code_named_by(args: RunArgs) -> list[str]:
    """The settings that would import a module or start a program."""
    return [name for name, names_code in (("env_id", ":" in args.env_id), ("wrappers", args.wrappers)) if names_code]


def _resumed(cls: type[RunArgs], given: dict[str, Any], folder: Path) -> Resolved:
    if not folder.is_dir():
        raise UserError(f"--resume takes a run folder, and {folder} is not one")
    if Path(given.get("run_dir") or folder).resolve() != folder.resolve():
        raise UserError("--resume goes on in the run's own folder: leave --run-dir out, or use --init-from")
    checkpoint = read_checkpoint(folder)
    stored = stored_args(cls, checkpoint)
    for name in sorted(given.keys() - FREE_ON_RESUME):
        if plain(given[name]) != plain(getattr(stored, name)):
            raise UserError(
                f"{flag(name)} is {given[name]!r} but the run in {folder} has {getattr(stored, name)!r}: "
                "leave it out, or start a new run with --init-from"
            )
    for name in code_named_by(stored):
        if name not in given:
            raise UserError(
                f"the run's {flag(name)} names code to run, {getattr(stored, name)!r}: pass it again to allow that"
            )
    return Resolved(cls(**{**stored.settings(), **given, "run_dir": str(folder)}), {}, checkpoint)


def plain(value: Any) -> Any:
    """As JSON holds it."""
    return json.loads(json.dumps(value, default=repr))


def _read_config(cls: type, path: Path) -> dict[str, Any]:
    path = path / "config.json" if path.is_dir() else path
    try:
        settings = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, ValueError) as error:
        raise UserError(f"--config {path} cannot be read: {error}") from error
    if not isinstance(settings, dict):
        raise UserError(f"--config {path} must hold one JSON object of settings")
    return check_settings(cls, {k: v for k, v in settings.items() if k not in {*OF_ONE_RUN, "provenance"}}, str(path))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"it sets {repeated[0]!r} twice")
    return dict(pairs)


@cache
def _presets() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("presets.toml").read_text(encoding="utf-8"))
