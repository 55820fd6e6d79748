"""Read a W&B sweep file, and refuse what no trial could run with."""

import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Any

from a2c_runtime.errors import UserError
from a2c_runtime.settings.files import read_yaml
from a2c_runtime.settings.schema import suggestion

USUAL_COUNT = 20  # of trials, where neither the file nor the user says
METHODS = ("grid", "random", "bayes")
FOR_THE_SERVER = ("name", "description", "project", "entity", "early_terminate", "controller", "apiVersion", "kind")
KEYS = ("program", "method", "metric", "parameters", "command", "run_cap", *FOR_THE_SERVER)
PARAMETER_KEYS = ("value", "values", "probabilities", "distribution", "min", "max", "mu", "sigma", "q", "parameters")


def _between(low: float, high: float, share: float) -> float:
    return low + (high - low) * share


def _log_between(low: float, high: float, share: float) -> float:
    return math.exp(_between(math.log(low), math.log(high), share))


def _normal(mu: float, sigma: float, share: float) -> float:
    return NormalDist(mu, sigma).inv_cdf(min(max(share, 1e-6), 1 - 1e-6))


# The quantile function of each W&B distribution, given its min and max or its mu and sigma. A q_ in front rounds it.
QUANTILES: dict[str, Callable[[float, float, float], float]] = {
    "uniform": _between,
    "int_uniform": lambda low, high, share: int(min(high, math.floor(_between(low, high + 1, share)))),
    "log_uniform": lambda low, high, share: math.exp(_between(low, high, share)),
    "log_uniform_values": _log_between,
    "inv_log_uniform": lambda low, high, share: math.exp(-_between(low, high, share)),
    "inv_log_uniform_values": _log_between,
    "normal": _normal,
    "log_normal": lambda mu, sigma, share: math.exp(_normal(mu, sigma, share)),
}


@dataclass
class Parameter:
    """A list of `values` to choose from, or a `quantile` function from 0..1 to a value."""

    values: list[Any] | None = None
    quantile: Callable[[float], Any] | None = None
    grid: list[Any] | None = None  # every value, if there are few enough

    def at(self, position: float) -> Any:
        return self.quantile(position) if self.quantile else (self.values or [])[int(position)]

    def examples(self) -> list[Any]:
        return self.values or [self.at(share) for share in (0, 0.37, 1)]


@dataclass
class SweepFile:
    program: str | None
    method: str
    metric: str
    sign: int  # 1 to maximise and -1 to minimise
    target: float | None
    run_cap: int | None
    parameters: dict[str, Parameter]  # a nested one is named outer.inner
    flags: list[str]  # those that `command` gives every trial
    content: dict[str, Any]


def read_sweep_file(path: Path) -> SweepFile:
    content = _mapping(read_yaml(path), str(path), KEYS)
    try:
        metric = _mapping(
            content.get("metric", {"name": "eval_return_mean", "goal": "maximize"}),
            "metric",
            ("name", "goal", "target"),
        )
        method, goal = content.get("method"), metric.get("goal", "minimize")  # W&B's default
        if method not in METHODS:
            raise UserError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
        if goal not in ("maximize", "minimize") or not isinstance(metric.get("name"), str):
            raise UserError("metric needs a name, and a goal of maximize or minimize")
        parameters = dict(_parameters(content.get("parameters"), ""))
        for name, parameter in parameters.items():
            if method == "grid" and not parameter.grid:
                raise UserError(f"a grid cannot cover the range of {name}: list its values")
        return SweepFile(
            content.get("program") and str(content["program"]),
            method,
            metric["name"],
            1 if goal == "maximize" else -1,
            None if metric.get("target") is None else _number(metric, "target", "metric"),
            None if content.get("run_cap") is None else int(_number(content, "run_cap", "the sweep")),
            parameters,
            _flags(content.get("command") or []),
            content,
        )
    except UserError as error:
        raise UserError(f"in {path}, {error}") from None


def _mapping(content: Any, name: str, keys: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise UserError(f"{name} must be a mapping with keys such as {', '.join(keys[:4])}, not {content!r:.40}")
    for key in content.keys() - set(keys):
        raise UserError(f"{name} has the unknown key {key!r}: {suggestion(str(key), keys) or 'use ' + ', '.join(keys)}")
    return content


def _number(content: dict[str, Any], key: str, name: str, default: float | None = None) -> float:
    try:
        number = float(str(content.get(key, default)))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"{name} needs a number for {key}, not {content.get(key)!r}")
    return number


def _parameters(content: Any, prefix: str) -> Iterator[tuple[str, Parameter]]:
    if not isinstance(content, dict) or not content:
        raise UserError(f"{prefix}parameters must name at least one setting")
    for key, entry in content.items():
        name = f"{prefix}{key}"
        entry = _mapping(entry, name, PARAMETER_KEYS)
        if "parameters" in entry:
            yield from _parameters(entry["parameters"], f"{name}.")
        elif "value" in entry or "values" in entry:
            yield name, _listed(name, entry)
        else:
            yield name, _ranged(name, entry)


def _listed(name: str, entry: dict[str, Any]) -> Parameter:
    values, weights = [entry["value"]] if "value" in entry else entry["values"], entry.get("probabilities")
    if not isinstance(values, list) or not values or len(entry.keys() & {"value", "values", "min", "max"}) > 1:
        raise UserError(f"{name} needs one of: a value, a list of values, or a min and a max")
    if weights is None:
        return Parameter(values, grid=values)
    if not isinstance(weights, list) or len(weights) != len(values):
        raise UserError(f"{name} needs one probability for each of its values")
    shares = [_number({"probabilities": weight}, "probabilities", name) for weight in weights]
    starts = [sum(shares[:index]) for index in range(len(shares))]
    if min(shares) < 0 or not math.isclose(sum(shares), 1):
        raise UserError(f"the probabilities of {name} must add up to 1")
    return Parameter(values, lambda share: values[sum(start <= share for start in starts) - 1], values)


def _ranged(name: str, entry: dict[str, Any]) -> Parameter:
    whole = all(type(entry.get(key)) is int for key in ("min", "max"))
    named = str(entry.get("distribution", "int_uniform" if whole else "uniform"))
    kind, rounded = named.removeprefix("q_"), named.startswith("q_")
    if kind not in QUANTILES:
        known = suggestion(named, QUANTILES) or f"use one of {', '.join(QUANTILES)}"
        raise UserError(f"{name} has the unknown distribution {named!r}: {known}")
    if kind.endswith("normal"):
        first, second = _number(entry, "mu", name, 0), _number(entry, "sigma", name, 1)
        if second <= 0:
            raise UserError(f"the sigma of {name} must be above 0")
    else:
        first, second = _number(entry, "min", name), _number(entry, "max", name)
        if first > second or (kind.endswith("_values") and first <= 0):
            raise UserError(f"the min of {name} must be {'above 0, and ' * kind.endswith('_values')}at most its max")
    if (q := _number(entry, "q", name, 1)) <= 0:
        raise UserError(f"the q of {name} must be above 0")

    def quantile(share: float) -> float:
        try:
            value = QUANTILES[kind](first, second, share)
        except OverflowError:
            raise UserError(f"{named} takes logarithms for {name}: for the values, use log_uniform_values") from None
        # Six digits are enough to tell trials apart, and keep the best one's command short.
        value = (
            value if isinstance(value, int) else float(f"{round(value / q) * q:.12g}" if rounded else f"{value:.6g}")
        )
        return int(value) if rounded and q.is_integer() else value

    steps = round((second - first) / q) if named in ("int_uniform", "q_uniform") else math.inf
    grid = sorted({quantile(n / max(steps, 1)) for n in range(int(steps) + 1)}) if steps <= 10_000 else None
    return Parameter(quantile=quantile, grid=grid)


def _flags(command: Any) -> list[str]:
    """The words of `command` that are the trainer's own flags."""
    if not isinstance(command, list):
        raise UserError("command must be a list of words")
    words = [re.sub(r"\$\{envvar:(\w+)\}", lambda m: os.environ.get(m[1], m[1]), str(word)) for word in command]
    words = words[words.index("${program}") :] if "${program}" in words else words
    first = next((index for index, word in enumerate(words) if word.startswith("--")), len(words))
    return [word for word in words[first:] if not re.fullmatch(r"\$\{\w+\}", word)]
