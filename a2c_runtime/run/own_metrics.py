"""What `run.log` was given: averaged into the next log line if it comes at every update, and otherwise kept."""

import re
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

from a2c_runtime.errors import UserError
from a2c_runtime.run.schedule import Schedule
from a2c_runtime.store.metrics import COUNTERS, Line

_EVALUATION = re.compile(r"(^|[^a-z])eval", re.IGNORECASE)


class OwnMetrics:
    def __init__(self, schedule: Schedule, add_to_mean: Callable[[str, float], None]) -> None:
        self._schedule, self._add_to_mean = schedule, add_to_mean
        self._frequent: set[str] = set()
        self._last_update: dict[str, int] = {}
        self._counters: dict[int, Line] = {}  # by step, as are the values
        self._values: defaultdict[str, dict[int, list[float]]] = defaultdict(dict)

    def note(self, name: str, value: float) -> None:
        if name in self._frequent:
            return self._add_to_mean(name, value)
        if name in COUNTERS:
            raise UserError(f"every log line has {name!r} already: give the metric another name")
        schedule = self._schedule
        self._values[name].setdefault(schedule.step, []).append(value)
        self._counters[schedule.step] = {"step": schedule.step, "update": schedule.update, "seconds": schedule.seconds}
        if self._last_update.get(name) == schedule.update - 1 and not _EVALUATION.search(name):
            self._frequent.add(name)
            for values in self._values.pop(name).values():
                for earlier in values:
                    self._add_to_mean(name, earlier)
        self._last_update[name] = schedule.update

    def take_lines(self) -> list[Line]:
        """One for each step that has a kept value, in order."""
        lines: dict[int, Line] = {}
        for name, by_step in self._values.items():
            for step, values in by_step.items():
                lines.setdefault(step, self._counters[step])[name] = fmean(values)
        self._values.clear()
        self._counters.clear()
        return [lines[step] for step in sorted(lines)]
