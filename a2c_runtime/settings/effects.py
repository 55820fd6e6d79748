"""Which of the settings that a user chose do nothing in this run."""

from collections.abc import Collection
from typing import Any

from a2c_runtime.settings.env_ids import is_godot
from a2c_runtime.settings.schema import RunArgs, flag


def without_effect(args: RunArgs, chosen: Collection[str], facts: dict[str, bool]) -> list[str]:
    """A line for each such setting. `facts` are about the env; a rule that needs an unknown one says nothing."""
    reasons, settings = _of_runs(args, facts["images"]), args.settings()
    known = facts | settings
    for name, pairs in args.only_with.items():
        wanted = [(key, value) for key, values in pairs.items() for value in _each(values)]
        if not any(known.get(key, value) == value for key, value in wanted):
            needs = (_as_flag(key, value) if key in settings else key.replace("_", " ") for key, value in wanted)
            reasons[name] = f"without {' or '.join(needs)}"
    # Switching off what does nothing is no mistake.
    idle = [name for name, value in settings.items() if name in chosen and value is not False and value is not None]
    return [f"{flag(name)} has no effect {reasons[name]}" for name in idle if name in reasons]


def _of_runs(args: RunArgs, has_images: bool) -> dict[str, str]:
    on_gpu = args.device != "cpu" if args.device else args.cuda
    evaluates = args.eval_episodes or args.capture_video
    estimators = getattr(args, "advantage", None), getattr(args, "value_target", None)
    rules = [
        (("num_steps",), "monte-carlo" in estimators, "where a rollout is whole episodes"),
        (("bf16",), not has_images, "without a CNN, and this env gives no images"),
        (("tf32",), not on_gpu, "without --cuda"),
        (("cuda",), args.device == "cpu", "with --device cpu"),
        (("wandb_project_name", "wandb_entity"), not args.track, "without --track"),
        (("eval_every",), args.eval_every and not args.eval_episodes, "with --eval-episodes 0"),
        (("eval_max_steps", "eval_env_id", "eval_env_kwargs"), not evaluates, "with --eval-episodes 0"),
        (("num_envs",), is_godot(args.env_id), "on a Godot game, which has an env for each of its agents"),
    ]
    return {name: reason for names, holds, reason in rules if holds for name in names}


def _each(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)


def _as_flag(name: str, value: Any) -> str:
    return flag(name if value else f"no_{name}") if isinstance(value, bool) else f"{flag(name)} {value}"
