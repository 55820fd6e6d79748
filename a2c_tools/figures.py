"""Make a matplotlib figure without a screen, and write a figure or a table."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from a2c_runtime.errors import UserError, require

FORMATS = (".png", ".pdf", ".svg", ".csv")


@contextmanager
def figure(path: Path, rows: int, columns: int, size: tuple[float, float]) -> Iterator[tuple[Any, list[Any]]]:
    """A figure with a grid of axes, each `size` inches, which is written to `path` at the end."""
    matplotlib = require("matplotlib", "plot")
    style = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}  # a $ in a name is text
    with matplotlib.rc_context(style):
        drawn = require("matplotlib.figure", "plot").Figure((size[0] * columns, size[1] * rows), layout="constrained")
        yield drawn, list(drawn.subplots(rows, columns, squeeze=False).flat)
        with _writing(path):
            drawn.savefig(path, dpi=130, bbox_inches="tight")


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with _writing(path), path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *([_cell(value) for value in row] for row in rows)])


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return "'" + value if value.startswith(tuple("=+-@")) else value  # a spreadsheet would run it
    return value if value == value else ""


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Choose another --output") from error
