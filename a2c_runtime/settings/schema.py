"""The settings that are not the algorithm's, and how all settings are checked."""

import contextlib
import dataclasses
import difflib
import inspect
import itertools
import math
import numbers
import os
import sys
import types
import typing
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

from a2c_runtime.errors import UserError
from a2c_runtime.settings.other_names import our_name
from a2c_runtime.settings.wrappers import Wrapper, as_wrapper


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    text: str


Count = Annotated[int, Range(1, 2**63, "at least 1 and at most 2**63")]
Whole = Annotated[int, Range(0, 2**63, "0 or more, and at most 2**63")]
Fraction = Annotated[float, Range(0, 1, "between 0 and 1")]
Positive = Annotated[float, Range(1e-300, math.inf, "above 0")]
Weight = Annotated[float, Range(0, 1e30, "between 0 and 1e30")]

# These say where one run starts and is kept, so another run never inherits them.
OF_ONE_RUN = {"run_dir", "resume", "auto_resume", "config"}
# These change what a run reports, and not what it learns.
REPORTING = {
    *("log_info", "log_every", "quiet", "checkpoint_seconds", "track", "wandb_project_name", "wandb_entity"),
    *("eval_episodes", "eval_every", "eval_max_steps", "eval_env_id", "eval_env_kwargs", "capture_video", "keep_every"),
}


class EnvFacts(NamedTuple):
    """What defaults may be derived from, besides the settings."""

    observation_size: int  # numbers in one observation, with discrete parts as one-hots
    has_images: bool
    continuous_actions: int  # how many numbers in one action are
    action_half_width: float  # the mean for those, in the env's units; 0 if there are none
    time_limit: int | None = None


class _NotesChoices(type):
    """Remembers which settings were passed, so that passing the default value also overrides a preset."""

    def __call__(cls, **values: Any) -> Any:
        args = super().__call__(**values)
        # dataclasses.replace passes its changes first and then every other field, of which `given` is the first.
        passed = itertools.takewhile("given".__ne__, values) if values.get("given") is not None else values
        args.given = frozenset({*passed, *(values.get("given") or ())} - {"given"})
        return args


@dataclass(kw_only=True)
class RunArgs(metaclass=_NotesChoices):
    """Where and how a run happens. a2c_vec.Args adds the algorithm's settings to these."""

    if TYPE_CHECKING:
        env_id: str
        algo: Any
        num_envs: int
        num_steps: int
        num_minibatches: int
        total_timesteps: int

    given: frozenset[str] = field(default=None, repr=False, compare=False)  # type: ignore[arg-type]

    seed: Whole = 1
    """the same seed gives the same run"""
    preset: bool = True
    """use the tuned settings for this algorithm and env, where there are some"""
    config: str | None = None
    """a run folder, or a JSON or YAML file, to take settings from; flags override it"""

    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the env: NAME=VALUE ... or a JSON object"""
    wrappers: tuple[Wrapper, ...] = ()
    """module:Name or "module:Name(size=4)", each applied to every env"""
    frame_stack: Count = 1
    """how many of the latest observations the agent sees"""
    max_episode_steps: Count | None = None
    """truncate episodes here, in place of the env's own limit"""
    obs_keys: tuple[str, ...] = ()
    """the keys of a Dict observation to keep; all if empty"""
    log_info: tuple[str, ...] = ()
    """keys of the env's info to log, such as is_success"""

    vector: Literal["auto", "sync", "async", "pool", "native", "entry-point", "envpool"] = "auto"
    """how the envs are stepped"""
    runner: Literal["auto", "eager", "onnx", "cuda-graph"] = "auto"
    """how acting and updating run; eager suits a debugger"""
    cuda: bool = False
    """train on a GPU if there is one"""
    device: str | None = None
    """a torch device that must be used, such as cuda:1"""
    tf32: bool = False
    """let a GPU multiply matrices in TF32: faster on wide networks, and less exact"""
    bf16: bool = False
    """compute a CNN's gradient in bfloat16: faster where the hardware has it, and less exact"""
    threads: Whole = 0
    """how many cores to use; 0 for all"""

    target_return: float | None = None
    """stop once the mean return of the last 100 episodes reaches this"""
    eval_episodes: Whole = 10
    """greedy episodes in each evaluation; 0 for none"""
    eval_every: Whole = 0
    """steps between evaluations during training, which keep best.pt; 0 for only at the end"""
    eval_max_steps: Count = 30_000
    """cut an evaluation episode short here"""
    eval_env_id: str | None = None
    """evaluate on this env, such as one with held-out levels; by default, on training's"""
    eval_env_kwargs: dict[str, Any] = field(default_factory=dict)
    """arguments for the env that evaluation uses: NAME=VALUE ... or a JSON object"""

    exp_name: str = "a2c_vec"
    """a name for the experiment"""
    run_dir: str | None = None
    """the run folder; by default a new one under runs/"""
    resume: str | None = None
    """a run folder to go on from"""
    auto_resume: bool = False
    """resume --run-dir if it holds a run, and start it otherwise"""
    init_from: str | None = None
    """a run folder or checkpoint to take weights and normalisers from"""
    checkpoint_seconds: Annotated[float, Range(0, math.inf, "0 or more")] = 60.0
    """time between checkpoints"""
    keep_every: Whole = 0
    """steps between checkpoints that are kept beside the latest; 0 for none"""
    log_every: Whole = 0
    """steps between log lines; 0 for a two-hundredth of the run, and at least 10,000"""
    quiet: bool = False
    """print nothing but errors"""
    track: bool = False
    """log to Weights & Biases"""
    wandb_project_name: str = "a2c-vec"
    """the W&B project"""
    wandb_entity: str | None = None
    """the W&B team or user"""
    capture_video: bool = False
    """save a video of each evaluation in the run folder"""

    algo_defaults: ClassVar[dict[str, dict[str, Any]]] = {}
    image_defaults: ClassVar[dict[str, Any]] = {}
    # {"clip_coef": {"algo": "ppo"}}: a setting has an effect if any of its pairs holds. A tuple lists several values.
    only_with: ClassVar[dict[str, dict[str, Any]]] = {
        **dict.fromkeys(["clip_coef", "final_clip_coef", "clip_vloss", "target_kl"], {"algo": "ppo"}),
        **dict.fromkeys(["log_std", "noise_correlation"], {"continuous_actions": True}),
        **dict.fromkeys(["vf_coef", "critic_learning_rate"], {"algo": ("a2c", "ppo")}),
        "gae_lambda": {"advantage": "gae", "value_target": "gae"},
        "n_step": {"advantage": "n-step", "value_target": "n-step"},
    }

    def derived_defaults(self, env: EnvFacts) -> dict[str, Any]:
        return {}

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        if name != "given" and self.__dict__.get("given") is not None:
            self.given |= {name}

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in setting_types(type(self))}

    def chosen(self) -> dict[str, Any]:
        """The settings that the user passed, assigned or changed in place. Presets leave these alone."""
        defaults = defaults_of(type(self))
        named = {name: value for name, value in vars(self).items() if name != "given"}
        return {name: v for name, v in named.items() if name in self.given or v != defaults.get(name, v)}


@cache
def setting_types(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {f.name: hints[f.name] for f in dataclasses.fields(cls) if f.name != "given"}


def defaults_of(cls: type) -> dict[str, Any]:
    return {f.name: f.default_factory() if callable(f.default_factory) else f.default for f in dataclasses.fields(cls)}


def overrides(cls: type, table: str, algo: str | None = None) -> dict[str, Any]:
    """The values in `algo_defaults` or `image_defaults`, less those that a later subclass gave its own default."""
    values = getattr(cls, table) if algo is None else getattr(cls, table).get(algo, {})
    return unless_redefined(cls, table, values)


def unless_redefined(cls: type, source: str, values: dict[str, Any]) -> dict[str, Any]:
    subclasses = itertools.takewhile(lambda base: source not in vars(base), cls.__mro__)
    redefined = {name for base in subclasses for name in inspect.get_annotations(base)}
    return {name: value for name, value in values.items() if name not in redefined}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def kind_of(cls: type, name: str, source: str) -> Any:
    kinds = setting_types(cls)
    if name not in kinds:
        raise UserError(f"{source} has the unknown setting {name!r}: {advice(name, kinds)}")
    return kinds[name]


def advice(name: str, settings: Collection[str], written: Callable[[str], str] = str) -> str:
    """What to write in place of a setting that does not exist."""
    if found := our_name(name, settings) or our_name(name.removeprefix("no_"), settings):
        return f"here it is {written(found[0])}" + (f" ({found[1]})" if found[1] else "")
    return suggestion(written(name), map(written, settings)) or "see --help"


def suggestion(name: str, known: Iterable[str]) -> str:
    return "".join(f"did you mean {close}?" for close in difflib.get_close_matches(name, list(known), n=1))


def alternatives(kind: Any) -> tuple[Any, ...]:
    """The members of a union, or nothing."""
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else ()


def checked(name: str, value: Any, kind: Any) -> Any:
    """`value` as a `kind`, taking 16.0 for 16 and a list for a tuple."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if kind == Wrapper:
        return as_wrapper(value)
    if members := alternatives(kind):
        if value is None and type(None) in members:
            return None
        first, *others = (member for member in members if member is not type(None))
        try:
            return checked(name, value, first)
        except UserError:
            for member in others:
                with contextlib.suppress(UserError):
                    return checked(name, value, member)
            raise
    if origin is Annotated:
        value = checked(name, value, inner[0])
        if isinstance(inner[1], Range) and not inner[1].low <= value <= inner[1].high:
            raise UserError(f"{flag(name)} must be {inner[1].text}, not {value}")
        return value
    if origin is Literal:
        if value not in inner:
            raise UserError(f"{flag(name)} must be one of {', '.join(map(str, inner))}, not {value!r}")
        return value
    if origin in (tuple, list):
        items = value if isinstance(value, tuple | list) else [value]
        kinds = inner if origin is tuple and inner[-1] is not ... else inner[:1] * len(items)
        if len(kinds) != len(items):
            raise UserError(f"{flag(name)} takes {len(kinds)} values, not {len(items)}")
        return origin(checked(name, *pair) for pair in zip(items, kinds, strict=True))
    if kind in (int, float):
        number = isinstance(value, numbers.Real) and not isinstance(value, bool) and value == value
        if number and isinstance(value, int) and abs(value) > sys.float_info.max:
            raise UserError(f"{flag(name)} is too large to be a number")
        if not number or (kind is int and not float(value).is_integer()):
            raise UserError(f"{flag(name)} must be a {'whole ' if kind is int else ''}number, not {value!r}")
        return kind(value)
    if kind in (str, Path) and isinstance(value, str | os.PathLike):
        return kind(os.fspath(value))
    if kind in (str, bool) or origin is dict:
        wanted = {str: "text", bool: "true or false", dict: "NAME=VALUE pairs or a JSON object"}[origin or kind]
        if not isinstance(value, origin or kind):
            raise UserError(f"{flag(name)} must be {wanted}, not {value!r}")
    return value
