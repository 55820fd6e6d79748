"""Learning curves: runs grouped by their settings, with bootstrap intervals over each group's runs."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from a2c_runtime.errors import UserError
from a2c_runtime.settings.flags import read_json
from a2c_runtime.settings.schema import OF_ONE_RUN, REPORTING, suggestion
from a2c_runtime.store.metrics import METRICS, Line, read_metrics
from a2c_runtime.store.run_folder import CONFIG
from a2c_tools.figures import figure, write_table

USUAL = ("episodic_return", "eval/return_mean", "policy_loss", "value_loss", "entropy", "explained_variance")
HEADLINE = ("env_id", "algo", "exp_name", "script")
UNGROUPED = {"seed", "preset", "threads", "provenance", *OF_ONE_RUN, *REPORTING}
MOST_POINTS, RESAMPLES = 200, 2000
FEW_POINTS = 12  # each of so few is marked
SPIKE, DECADES = 5, 2  # usual ranges beyond the usual range; and how many powers of ten call for a log scale


class Logged(NamedTuple):
    settings: dict[str, Any]
    lines: list[Line]


class Curve(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    runs: int


def plot_curves(
    folders: list[Path], asked: list[str] | None, group_by: list[str] | None, x: str, smooth: int, output: Path
) -> None:
    runs = _read_runs(folders)
    metrics, groups = _metrics(runs, asked), _groups(runs, group_by)
    axis = "step" if x == "steps" else "seconds"
    curves = {
        (metric, label): curve
        for metric in metrics
        for label, members in groups.items()
        if (curve := _curve(members, metric, axis, smooth))
    }
    if output.suffix.lower() == ".csv":
        rows = (
            (label, metric, *point, curve.runs)
            for (metric, label), curve in curves.items()
            for point in np.column_stack(curve[:4]).tolist()
        )
        write_table(output, ("group", "metric", x, "mean", "low", "high", "runs"), rows)
    else:
        _draw(curves, metrics, groups, x, output)


def _read_runs(folders: list[Path]) -> list[Logged]:
    found: dict[Path, Logged] = {}
    for folder in folders:
        logs = sorted(path for path in folder.rglob(METRICS) if path.with_name(CONFIG).exists())
        if not logs:
            raise UserError(f"there is no run in {folder}: name a folder that holds {METRICS} and {CONFIG}")
        for path in logs:
            settings = read_json(path.with_name(CONFIG))
            settings["script"] = settings.get("provenance", {}).get("script")
            found[path.resolve()] = Logged(settings, read_metrics(path.parent))
    if not (runs := [run for run in found.values() if run.lines]):
        raise UserError("nothing has been logged yet: wait, or train with a lower --log-every")
    return runs


def _metrics(runs: list[Logged], asked: list[str] | None) -> list[str]:
    """Full names, given with or without their section."""
    logged = sorted({name for run in runs for line in run.lines for name in line})
    names = {name.rpartition("/")[2]: name for name in logged} | {name: name for name in logged}
    for name in asked or ():
        if name not in names:
            raise UserError(f"no run logs {name!r}: {suggestion(name, names) or 'there are ' + ', '.join(logged)}")
    return [names[name] for name in asked or USUAL if name in names]


def _groups(runs: list[Logged], group_by: list[str] | None) -> dict[str, list[Logged]]:
    known = list(dict.fromkeys(name for run in runs for name in run.settings))
    asked = [name.replace("-", "_") for name in group_by or ()]
    for name in asked:
        if name not in known:
            raise UserError(f"--group-by: no run has the setting {name!r}: {suggestion(name, known) or 'see --help'}")

    def differing(names: Any, among: list[Logged]) -> list[str]:
        return [name for name in names if len({json.dumps(run.settings.get(name)) for run in among}) > 1]

    def label(run: Logged, names: list[str]) -> str:
        return ", ".join(f"{name}={run.settings.get(name)}" for name in names)

    # What follows from the env or the algorithm, such as a preset's settings, is left out of the label.
    headline, families = asked or differing(HEADLINE, runs), defaultdict(list)
    for run in runs:
        families[label(run, headline)].append(run)
    groups = defaultdict(list)
    for family in families.values():
        names = headline + ([] if asked else differing((name for name in known if name not in UNGROUPED), family))
        for run in family:
            groups[label(run, names) or f"{run.settings.get('algo')} on {run.settings.get('env_id')}"].append(run)
    return groups


def _curve(runs: list[Logged], metric: str, axis: str, smooth: int) -> Curve | None:
    """Over the span that all the runs cover, so that the mean never jumps where one of them ends."""
    series = [
        np.array([(line[axis], line[metric]) for line in run.lines if line.get(metric) is not None]) for run in runs
    ]
    series = [points for points in series if len(points)]
    if not series:
        return None
    end = min(points[-1, 0] for points in series)
    start = min(end, max(points[0, 0] for points in series))
    size = min(MOST_POINTS, max(map(len, series))) if start < end else 1
    x = series[0][:, 0] if len(series) == 1 else np.linspace(start, end, size)
    values = np.array([np.interp(x, points[:, 0], _trailing_mean(points[:, 1], smooth)) for points in series])
    count = len(values)
    if count == 1:
        return Curve(x, values[0], values[0], values[0], 1)
    weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES) / count
    low, high = np.quantile(weights @ values, [0.025, 0.975], axis=0)
    return Curve(x, values.mean(0), low, high, count)


def _trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    sums = np.convolve(values, np.ones(min(window, len(values))))[: len(values)]
    return sums / np.minimum(np.arange(1, len(values) + 1), window)


def _fit_without_spikes(panel: Any, curves: list[Curve]) -> None:
    """Leave out of the axis the few values that would flatten the rest, and say how far they go."""
    if not curves:
        return
    values = np.concatenate([np.concatenate([curve.mean, curve.low, curve.high]) for curve in curves])
    low = min(np.quantile(curve.mean, 0.1, method="higher") for curve in curves)
    high = max(np.quantile(curve.mean, 0.9, method="lower") for curve in curves)
    if values.min() > 0 and high > low * 10**DECADES:
        panel.set_yscale("log")
        return
    shown = values[(values >= low - SPIKE * (high - low)) & (values <= high + SPIKE * (high - low))]
    if high <= low or len(shown) == len(values):
        return
    margin = 0.05 * np.ptp(shown)
    panel.set_ylim(shown.min() - margin, shown.max() + margin)
    for extreme, edge, height, word in (
        (values.max(), shown.max(), 0.97, "top"),
        (values.min(), shown.min(), 0.03, "bottom"),
    ):
        if extreme != edge:
            panel.text(0.98, height, f"off the {word}: {extreme:.3g}", transform=panel.transAxes, ha="right", va=word)


def _draw(
    curves: dict[tuple[str, str], Curve], metrics: list[str], groups: dict[str, list[Logged]], x: str, output: Path
) -> None:
    columns = min(3, len(metrics))
    with figure(output, math.ceil(len(metrics) / columns), columns, (4.2, 3.1)) as (drawn, axes):
        from matplotlib.ticker import EngFormatter

        handles = {}
        for (metric, label), curve in curves.items():
            panel, index = axes[metrics.index(metric)], list(groups).index(label)
            style = {
                "linestyle": ("-", "--", ":", "-.")[index // 10 % 4],
                "marker": "o" * (len(curve.x) <= FEW_POINTS),
                "markersize": 3,
            }
            (handles[label],) = panel.plot(curve.x, curve.mean, color=f"C{index}", linewidth=1.3, **style)
            panel.fill_between(curve.x, curve.low, curve.high, color=f"C{index}", alpha=0.2, linewidth=0)
        for panel, metric in zip(axes, metrics, strict=False):
            panel.set(title=metric.removeprefix("charts/").removeprefix("losses/").replace("_", " "), xlabel=x)
            panel.grid(alpha=0.25)
            if x == "steps":
                panel.xaxis.set_major_formatter(EngFormatter(sep=""))
            if metric.endswith("explained_variance"):  # one wild value would flatten the rest
                panel.set_ylim(max(panel.get_ylim()[0], -1.05), 1.05)
            elif metric.startswith("losses/"):
                _fit_without_spikes(panel, [curve for (name, _), curve in curves.items() if name == metric])
        for panel in axes[len(metrics) :]:
            panel.set_axis_off()
        sizes = {label: len(groups[label]) for label in handles}
        labels = [label + (f" ({size} runs, 95% interval)" if size > 1 else "") for label, size in sizes.items()]
        drawn.legend(handles.values(), labels, loc="upper center", bbox_to_anchor=(0.5, 0), frameon=False)
