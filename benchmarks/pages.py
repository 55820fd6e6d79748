"""The tables of the README and the manual, written from the stored results.

A page marks each with `<!-- results: SUITE [METRIC ...] -->`, and the table is the lines that follow the mark.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from benchmarks import real_work, speed
from benchmarks.results import Results
from benchmarks.speed import EAGER, JAX, NATIVE, POOL, SB3, SYNC
from benchmarks.suite import OURS, Suite
from benchmarks.tables import Cells, group, markdown, median, number, ratio, unsolved
from benchmarks.workload import Workload

ROOT = Path(__file__).parents[1]
MARKED = re.compile(r"^<!-- results: (.*) -->\n(?:\|.*\n)*", re.MULTILINE)
HEADLINES = [
    ("Gymnasium's CartPole, in Python", "core", Workload(), SYNC, [SB3, EAGER]),
    ("LunarLander", "envs", Workload("LunarLander-v3"), POOL, [SB3, EAGER]),
    ("HalfCheetah", "envs", Workload("HalfCheetah-v5"), POOL, [SB3, EAGER]),
    ("Ant, PPO with 512-256-128 networks", "work", real_work.ANT, OURS, [SB3, real_work.SBX]),
    ("Pong", "work", speed.PONG, OURS, [SB3, EAGER]),
    ("a simulator whose steps wait for uneven times", "work", real_work.UNEVEN, OURS, [SB3]),
    ("our compiled CartPole, beside Gymnasium's in Python", "envs", Workload(), NATIVE, [SB3]),
    ("our compiled CartPole, beside gymnax's", "jax", Workload(), NATIVE, [JAX]),
    ("the same, with 5-step rollouts", "jax", Workload(num_steps=5), NATIVE, [JAX]),
    ("the same, with 256-wide layers", "jax", Workload(width=256), NATIVE, [JAX]),
]


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def filled(page: str, results: Results, suites: Mapping[str, Callable[[bool], Suite]]) -> str:
    def table(mark: re.Match) -> str:
        name, *metrics = mark[1].split()
        if name == "headlines":
            text = _headlines(results)
        else:
            suite, stored = suites[name](False), group(results.rows(name))
            cells = {cell: stored[cell] for cell in suite.cells if cell in stored}
            text = _compared(cells, suite) if suite.ratios and not metrics else _listed(cells, suite, metrics)
        return f"<!-- results: {mark[1]} -->\n{text}"

    return MARKED.sub(table, page)


def _against(contenders: dict, ours: str, others: list[str], metric: str) -> str:
    return ", ".join(
        f"{ratio(contenders[ours], contenders[other], metric).replace('x', '×')} {other}"
        for other in others
        if other in contenders
    )


def _headlines(results: Results) -> str:
    rows, metric = {}, "steps_per_second"
    for label, suite, work, ours, others in HEADLINES:
        contenders = group(results.rows(suite))[str(work)]
        rate = number(median(contenders[ours], metric))
        rows[label] = {"our steps/s": rate, "which is": _against(contenders, ours, others, metric)}
    return markdown("env", rows)


def _compared(cells: Cells, suite: Suite) -> str:
    """A row for each of our contenders in each cell."""
    rows, metric = {}, suite.metrics[0]
    for cell, contenders in cells.items():
        for ours in dict.fromkeys(first for first, _ in suite.ratios if first in contenders):
            others = [second for first, second in suite.ratios if first == ours]
            rows[f"{cell},{ours.removeprefix(OURS)}".rstrip(",")] = {
                metric.replace("_", " "): number(median(contenders[ours], metric)),
                "times as fast as": _against(contenders, ours, others, metric),
            }
    return markdown("work", rows)


def _listed(cells: Cells, suite: Suite, metrics: list[str]) -> str:
    metrics, rows = metrics or suite.metrics[:1], {}
    for cell, contenders in cells.items():
        rows[cell] = {
            ", ".join(filter(None, (name * (len(contenders) > 1), metric.replace("_", " ") * is_named))): text
            for is_named in [len(metrics) > 1 or len(contenders) == 1]
            for metric in metrics
            for name, samples in contenders.items()
            if (text := _with_range(samples, metric))
        } | suite.notes.get(cell, {})
    return markdown("", rows, may_turn=False)


def _with_range(samples: list, metric: str) -> str:
    values = [sample[metric] for sample in samples if metric in sample]
    if not values:
        return ""
    middle, low, high = (number(x) for x in (median(samples, metric), min(values), max(values)))
    return middle + f" ({low} to {high})" * (low != high) + f", {unsolved(samples)} unsolved" * bool(unsolved(samples))
