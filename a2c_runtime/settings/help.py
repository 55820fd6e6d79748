"""`--help`: the settings in groups, with the defaults of the algorithm that was named."""

import ast
import contextlib
import inspect
import itertools
import sys
import textwrap
from dataclasses import field, make_dataclass
from typing import Annotated, Any, NoReturn

from a2c_runtime.settings.schema import RunArgs, defaults_of, overrides, setting_types

FIRST = ("env_id", "algo", "total_timesteps", "seed", "preset", "config")
LATER = {
    "env": ("env_kwargs", "wrappers", "frame_stack", "max_episode_steps", "obs_keys", "log_info"),
    "speed": ("vector", "runner", "cuda", "device", "tf32", "bf16", "threads"),
    "evaluation": (
        "target_return",
        "eval_episodes",
        "eval_every",
        "eval_max_steps",
        "eval_env_id",
        "eval_env_kwargs",
        "capture_video",
    ),
}


def print_help(cls: type[RunArgs], algo: str | None) -> NoReturn:
    import tyro

    kinds, defaults = setting_types(cls), defaults_of(cls)
    algo = algo or defaults.get("algo", "")
    pairs = ("env_kwargs", "eval_env_kwargs")
    defaults |= overrides(cls, "algo_defaults", algo) | {"algo": algo} | dict.fromkeys(pairs, "")
    kinds = kinds | dict.fromkeys(pairs, Annotated[str, tyro.conf.arg(metavar="NAME=VALUE ...")])
    kinds["wrappers"] = tuple[str, ...]  # only Python can give the others
    texts = _docstrings(cls)

    def group(title: str, names: list[str]) -> tuple[str, Any, Any]:
        fields = [(name, Annotated[kinds[name], tyro.conf.arg(help=texts.get(name, ""))]) for name in names]
        shown = make_dataclass(title, fields, namespace={"__doc__": " "})
        values = {name: defaults.get(name, tyro.MISSING) for name in names}
        return title, Annotated[shown, tyro.conf.OmitArgPrefixes], field(default_factory=lambda: shown(**values))

    everything = make_dataclass(cls.__name__, [group(title, names) for title, names in _groups(cls).items() if names])
    description = f"{cls.__doc__}\n\nDefaults are those of --algo {algo}. The env and budget may change them."
    with contextlib.suppress(BrokenPipeError):  # as under `| head`
        tyro.cli(everything, args=["--help"], description=description)
    sys.exit(0)


def _groups(cls: type) -> dict[str, list[str]]:
    names, of_runs = setting_types(cls), setting_types(RunArgs)
    groups = {"main": [name for name in FIRST if name in names]}
    groups["algorithm"] = [name for name in names if name not in of_runs and name not in FIRST]
    groups |= {title: list(members) for title, members in LATER.items()}
    placed = {name for members in groups.values() for name in members}
    return groups | {"records": [name for name in names if name not in placed]}


def _docstrings(cls: type) -> dict[str, str]:
    """The text under each field, or else the comment beside it."""
    texts = {}
    for base in reversed(cls.__mro__):
        with contextlib.suppress(OSError, TypeError):  # a class with no source file
            source = textwrap.dedent(inspect.getsource(base))
            body = ast.parse(source).body[0].body  # type: ignore[attr-defined]
            for node, after in itertools.zip_longest(body, body[1:]):
                if isinstance(node, ast.AnnAssign):
                    if isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant):
                        texts[ast.unparse(node.target)] = " ".join(str(after.value.value).split())
                    elif comment := source.splitlines()[node.lineno - 1].partition("  # ")[2]:
                        texts[ast.unparse(node.target)] = comment
    return texts
