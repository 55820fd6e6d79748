"""Count a run's steps, updates and seconds, and say what falls due."""

import math
import time
from collections.abc import Sequence
from typing import Any

from a2c_runtime.settings.schema import RunArgs


class Schedule:
    def __init__(self, args: RunArgs, counters: dict[str, Any]) -> None:
        """`counters` are those of the checkpoint that the run goes on from, if any."""
        self._args = args
        self.step, self.update = counters.get("step", 0), counters.get("update", 0)
        self.first_step, self.first_update, self._earlier_seconds = self.step, self.update, counters.get("seconds", 0.0)
        self.started: float | None = None
        self._log_every = args.log_every or max(10_000, args.total_timesteps // 200)
        self._next_log = self._next_multiple(self._log_every)
        self._next_eval = self._next_multiple(args.eval_every) if args.eval_every and args.eval_episodes else math.inf
        self.next_keep = self._next_multiple(args.keep_every) if args.keep_every else math.inf
        self.next_save = math.inf  # by the clock

    def start(self) -> None:
        self.started = time.perf_counter()
        self.saved()

    @property
    def own_seconds(self) -> float:
        """Of training in this process."""
        return time.perf_counter() - self.started if self.started else 0.0

    @property
    def seconds(self) -> float:
        return self._earlier_seconds + self.own_seconds

    @property
    def next_line(self) -> float:
        """The step at which a line is next logged."""
        return min(self._next_log, self._next_eval, self._args.total_timesteps)

    def logged(self) -> bool:
        """Move on to the next line. True if this one is to have an evaluation."""
        self._next_log = self._next_multiple(self._log_every)
        if evaluating := self.step >= self._next_eval:
            self._next_eval = self._next_multiple(self._args.eval_every)
        return evaluating

    def kept(self) -> None:
        self.next_keep = self._next_multiple(self._args.keep_every)

    def saved(self) -> None:
        self.next_save = time.perf_counter() + self._args.checkpoint_seconds

    def goal_reached(self, recent_returns: Sequence[float]) -> str:
        target = self._args.target_return
        if target is not None and len(recent_returns) == 100 and sum(recent_returns) / 100 >= target:
            return "target-return"
        return "total-timesteps" if self.step >= self._args.total_timesteps else ""

    def _next_multiple(self, interval: int) -> int:
        return (self.step // interval + 1) * interval
