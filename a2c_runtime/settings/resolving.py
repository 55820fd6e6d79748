"""Work out a run's settings from the user's choices, a checkpoint or config file, a preset and the defaults."""

import json
import os
import re
import shlex
import tomllib
from collections.abc import Collection
from dataclasses import MISSING, dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from a2c_runtime.errors import UserError
from a2c_runtime.settings.effects import without_effect
from a2c_runtime.settings.env_ids import is_godot, names_code
from a2c_runtime.settings.files import read_mapping
from a2c_runtime.settings.fingerprints import fingerprint
from a2c_runtime.settings.flags import as_flags, merged, read_settings
from a2c_runtime.settings.limits import within_limits
from a2c_runtime.settings.schema import (
    OF_ONE_RUN,
    REPORTING,
    EnvFacts,
    RunArgs,
    checked,
    defaults_of,
    flag,
    kind_of,
    overrides,
    setting_types,
    unless_redefined,
)
from a2c_runtime.store.checkpoint import CHECKPOINT, read_checkpoint
from a2c_runtime.store.run_folder import CONFIG

Args = TypeVar("Args", bound=RunArgs)

# These say where and how fast a run goes on, or when it stops.
FREE_ON_RESUME = {
    *OF_ONE_RUN,
    *REPORTING,
    *("total_timesteps", "target_return", "vector", "runner", "cuda", "device", "tf32", "bf16", "threads", "preset"),
}
NETWORK = ("hidden_sizes", "layer_norm")
UNSAVED = "unsaved Python object"
FINGERPRINT = re.compile(r" #[0-9a-f]{12}>")


@dataclass
class Resolved:
    args: Any
    preset: dict[str, Any]  # the settings that came from a preset
    checkpoint: dict[str, Any] | None  # the one to resume from
    for_images: dict[str, Any]  # the defaults to change if the env turns out to give images
    for_algo: dict[str, Any]  # the defaults that the algorithm changed
    deliberate: set[str]  # what the user set on purpose, unlike the defaults in a whole config or a repeated command
    first_settings: dict[str, Any]  # as the run first began, before a callback changed any; checkpoints keep them
    settled: set[str] | None = None  # what derived defaults leave alone; None if they do not apply at all


def resolve(args: RunArgs, use_presets: bool = True) -> Resolved:
    cls = type(args)
    chosen, from_environment = within_limits(_checked(cls, args.chosen(), "Args")), _wandb_environment()
    given = from_environment | chosen
    if args.auto_resume and not args.run_dir:
        raise UserError("--auto-resume needs --run-dir, to know which run to resume")
    from_config = _read_config(cls, Path(args.config)) if args.config else {}
    given = merged(from_config, given)
    if args.config and UNSAVED in repr(given):
        raise UserError(f"{args.config} has an {UNSAVED} among its settings: pass that setting again")
    if args.resume:
        return _resumed(cls, given, Path(args.resume))
    if args.auto_resume and args.run_dir and os.path.exists(Path(args.run_dir, CHECKPOINT)):
        return _resumed(cls, given, Path(args.run_dir))
    given = _network_of(cls, given["init_from"]) | given if given.get("init_from") else given
    args = cls(**given)
    presets = _presets().get(args.algo, {}) if args.preset and use_presets else {}
    preset = presets.get(args.env_id) or presets.get(args.env_id.partition("/")[0] + "/*", {})
    settled = None if preset else set(given)
    preset = {name: value for name, value in preset.items() if name not in given and name in setting_types(cls)}
    preset = _checked(cls, preset, "presets.toml")
    for_algo, for_images = (
        {name: value for name, value in values.items() if name not in preset and name not in given}
        for values in (overrides(cls, "algo_defaults", args.algo), overrides(cls, "image_defaults"))
    )
    args = cls(**for_algo, **preset, **given)
    deliberate = {*chosen, *_unlike_defaults(args, from_config.keys() - from_environment.keys())}
    return Resolved(args, preset, None, for_images, for_algo, deliberate, plain(args.settings()), settled)


def derive(resolved: Resolved, env: EnvFacts) -> dict[str, Any]:
    """Change the defaults that depend on the env. Returns those that `derived_defaults` changed."""
    args, cls, changes = resolved.args, type(resolved.args), {}
    if resolved.settled is not None:
        offered = args.derived_defaults(env)
        derived = unless_redefined(cls, "derived_defaults", offered)
        derived = _checked(cls, {name: derived[name] for name in derived if name not in resolved.settled}, "Args")
        if derived.get("critic_learning_rate") and offered.get("learning_rate") and "learning_rate" not in derived:
            derived["critic_learning_rate"] *= args.learning_rate / offered["learning_rate"]  # it keeps its ratio
        changes = {name: value for name, value in derived.items() if value != getattr(args, name)}
    for values in resolved.for_images if env.has_images else {}, changes:
        vars(args).update(values)
        resolved.first_settings |= plain(values)
    return changes


def notes(
    args: RunArgs, resolved: Resolved, has_images: bool, derived: dict[str, Any] | None = None, **facts: bool
) -> list[str]:
    """Lines for the start of a run: what replaced the defaults in `Args`, and which settings have no effect.

    `facts` are what `only_with` may name besides settings, such as continuous_actions=False.
    """
    for_images, defaults = resolved.for_images if has_images else {}, defaults_of(type(args))
    for_algo = {name: value for name, value in resolved.for_algo.items() if name not in for_images | (derived or {})}
    lines = (
        ["preset: " + ", ".join(f"{name}={value}" for name, value in resolved.preset.items())]
        if resolved.preset
        else []
    )
    for table, values in (f"algo_defaults[{args.algo!r}]", for_algo), ("image_defaults", for_images):
        if changes := [f"{name}={v} (not {defaults[name]})" for name, v in values.items() if v != defaults[name]]:
            lines.append(f"Args.{table} replaces defaults: {', '.join(changes)}")
    if derived:
        changes = [f"{name}={value}" for name, value in derived.items()]
        lines.append(f"Args.derived_defaults chose, for this env and budget: {', '.join(changes)}")
    return lines + without_effect(resolved.args, resolved.deliberate, {"images": has_images, **facts})


def stored_args(cls: type[Args], checkpoint: dict[str, Any]) -> Args:
    """The settings that a checkpoint was trained with."""
    if unknown := sorted(checkpoint["settings"].keys() - setting_types(cls).keys()):
        raise UserError(f"the run has the setting {unknown[0]!r}, which this script lacks: use {checkpoint['script']}")
    return cls(**_checked(cls, checkpoint["settings"], "the checkpoint"))


def refuse_unless_given(stored: RunArgs, given: Collection[str]) -> None:
    """What would import a module or start a program is never taken from a checkpoint alone."""
    runs_code = {
        "env_id": names_code(stored.env_id),
        "eval_env_id": names_code(stored.eval_env_id or ""),
        "wrappers": bool(stored.wrappers),
    }
    for name, value in stored.settings().items():
        if name not in given and UNSAVED in repr(value):
            raise UserError(f"the run's {flag(name)} held an object that a checkpoint cannot: pass it again")
        if name not in given and runs_code.get(name):
            again = shlex.join(as_flags({name: value}))
            raise UserError(f"the run's {flag(name)} names code to run: to allow that, add {again}")


def plain(value: Any) -> Any:
    """As a checkpoint and config.json can hold it."""
    if isinstance(value, dict):
        return {key if type(key) is int else str(key): plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if isinstance(value, np.generic | os.PathLike):
        return plain(value.item() if isinstance(value, np.generic) else os.fspath(value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    return f"<{UNSAVED}: {type(value).__name__} #{fingerprint(value)}>"


def _checked(cls: type, settings: dict[str, Any], source: str) -> dict[str, Any]:
    return {name: checked(name, value, kind_of(cls, name, source)) for name, value in settings.items()}


def _wandb_environment() -> dict[str, Any]:
    names = {"wandb_project_name": "WANDB_PROJECT", "wandb_entity": "WANDB_ENTITY"}
    settings: dict[str, Any] = {name: os.environ[key] for name, key in names.items() if os.environ.get(key)}
    return settings | ({"track": True} if os.environ.get("WANDB_SWEEP_ID") else {})


def _resumed(cls: type[RunArgs], given: dict[str, Any], folder: Path) -> Resolved:
    if not os.path.isdir(folder):
        raise UserError(f"--resume takes a run folder, and {folder} is not one")
    if Path(given.get("run_dir") or folder).resolve() != folder.resolve():
        raise UserError("--resume goes on in the run's own folder: leave --run-dir out, or use --init-from")
    checkpoint = read_checkpoint(folder)
    stored = stored_args(cls, checkpoint)
    launch_options = {"env_kwargs"} if is_godot(stored.env_id) else set()  # time-outs and such
    first_settings, changed_since = checkpoint.get("first_settings") or checkpoint["settings"], {}
    for name in sorted(given.keys() - FREE_ON_RESUME - launch_options):
        values = given[name], getattr(stored, name), first_settings.get(name, getattr(stored, name))
        asked, kept, first = (json.loads(json.dumps(plain(value))) for value in values)
        if UNSAVED in repr(kept) and not FINGERPRINT.search(repr(kept)):  # 0.2.0 kept only the object's type
            asked = json.loads(FINGERPRINT.sub(">", json.dumps(asked)))
        if asked == first != kept:  # a requeued job repeats its command, and the run has changed this itself
            changed_since[name] = given[name] if UNSAVED in repr(kept) else getattr(stored, name)
        elif asked != kept:
            raise UserError(
                f"{flag(name)} is {asked!r} but the run in {folder} has {kept!r}: "
                "leave it out, or start a new run with --init-from"
            )
    refuse_unless_given(stored, given)
    args = cls(**{**stored.settings(), **given, **changed_since, "run_dir": str(folder)})
    deliberate = _unlike_defaults(args, given.keys() - _wandb_environment().keys())
    return Resolved(args, {}, checkpoint, {}, {}, deliberate, first_settings)


def _network_of(cls: type[RunArgs], source: str) -> dict[str, Any]:
    """The settings that a checkpoint's weights need, where defaults and presets might choose others."""
    stored = defaults_of(cls) | read_checkpoint(source)["settings"]
    return _checked(cls, {name: stored[name] for name in NETWORK if name in setting_types(cls)}, "the checkpoint")


def _unlike_defaults(args: RunArgs, names: Collection[str]) -> set[str]:
    defaults = defaults_of(type(args)) | overrides(type(args), "algo_defaults", args.algo)
    return {name for name in names if getattr(args, name) != defaults[name]}


def _read_config(cls: type, path: Path) -> dict[str, Any]:
    path = path / CONFIG if os.path.isdir(path) else path
    content = read_mapping(path)
    # A run's own file has every setting that there was. Those added since are off, as they are in a checkpoint.
    settings = defaults_of(cls) if content.pop("provenance", None) else {}
    settings = {name: settings[name] for name in setting_types(cls) if settings.get(name, MISSING) is not MISSING}
    settings |= read_settings(cls, content, str(path))
    return {name: value for name, value in settings.items() if name not in OF_ONE_RUN}


@cache
def _presets() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("presets.toml").read_text(encoding="utf-8"))
