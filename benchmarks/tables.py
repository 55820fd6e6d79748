"""Stored rows as Markdown tables."""

import statistics
from collections import defaultdict

from benchmarks.harness import Sample
from benchmarks.results import Row

Cells = dict[str, dict[str, list[Sample]]]  # cell -> contender -> samples


def group(rows: list[Row]) -> Cells:
    cells: Cells = defaultdict(dict)
    for row in rows:
        cells[row.cell].setdefault(row.contender, []).extend(row.samples)
    return dict(cells)


def median(samples: list[Sample], metric: str) -> float:
    return statistics.median(sample[metric] for sample in samples)


def unsolved(samples: list[Sample]) -> int:
    return sum(not sample.get("solved", True) for sample in samples)


def number(value: float) -> str:
    if abs(value) >= 1e4:
        return f"{value / 1e6:.2f}M" if abs(value) >= 999_500 else f"{value / 1e3:.3g}k"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(samples: list[Sample], metric: str) -> str:
    values = [sample[metric] for sample in samples if metric in sample]
    if not values:
        return ""
    text = number(statistics.median(values))
    if len(values) > 1:
        text += f" ({number(min(values))} to {number(max(values))}, n={len(values)})"
    return text + (f", {unsolved(samples)} unsolved" if unsolved(samples) else "")


def ratio(ours: list[Sample], theirs: list[Sample], metric: str) -> str:
    """Of medians, so that above 1 the first is ahead. An unsolved run's time is only a lower bound."""
    if unsolved(ours) * 2 >= len(ours):
        return "unsolved"
    value = median(ours, metric) / median(theirs, metric)
    bound = "at least " if unsolved(theirs) * 2 >= len(theirs) else ""
    return f"{bound}{value if metric == 'steps_per_second' else 1 / value:.2f}x"


def markdown(corner: str, entries: dict[str, dict[str, str]], may_turn: bool = True) -> str:
    """Rows by columns, without those that are empty throughout; turned on its side if that is narrower."""
    entries = {name: row for name, row in entries.items() if any(row.values())}
    columns = list(dict.fromkeys(column for row in entries.values() for column, text in row.items() if text))
    lines = [[corner, *columns]]
    lines += [[name, *(row.get(column, "") for column in columns)] for name, row in entries.items()]
    if may_turn and len(columns) > max(len(entries), 3):
        lines = [list(line) for line in zip(*lines, strict=True)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if entries else ""


def tables(rows: list[Row], metrics: list[str], ratios: list[tuple[str, str]], notes: dict[str, dict[str, str]]) -> str:
    """A table of medians and ranges for each metric, then one of ratios. `notes` are more columns for the first."""
    cells, parts = group(rows), []
    for metric in metrics:
        medians = {
            cell: {name: spread(samples, metric) for name, samples in contenders.items()}
            | (notes.get(cell, {}) if metric == metrics[0] else {})
            for cell, contenders in cells.items()
        }
        parts.append(markdown(f"{metric.replace('_', ' ')}: median (range)", medians))
    compared: dict[str, dict[str, str]] = defaultdict(dict)
    for cell, contenders in cells.items():
        for first, second in ratios:
            if first in contenders and second in contenders:
                metric = next(metric for metric in metrics if metric in contenders[first][0])
                compared[cell][f"{first} against {second}"] = ratio(contenders[first], contenders[second], metric)
    return "\n".join(filter(None, [*parts, markdown("times as fast", compared)]))
