"""Returns and lengths of finished episodes, worked out from many rollouts at once."""

from collections import defaultdict, deque
from itertools import zip_longest
from typing import Any

import numpy as np

RECENT = 100  # episodes
MOST_PENDING_STEPS = 1 << 16  # so many still fit in cache


class Episodes:
    def __init__(self, num_envs: int) -> None:
        self.count = self._reported = 0
        self.ended_steps = 0.0  # in the episodes that this process has seen end
        self.recent: deque[float] = deque(maxlen=RECENT)
        self._history: list[Any] = []  # the rewards, ends and validity of the steps that are not yet tallied
        self._rows = self._counted_rows = 0
        self._valid_steps: Any = 0
        self._running = np.zeros((2, num_envs))  # each env's return and length so far
        self._unlogged: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0])

    def add(self, rewards: Any, ended: Any, valid: Any) -> None:
        """Take [T, N] arrays."""
        if not self._history or self._rows + len(rewards) > len(self._history[0]):
            self._make_room(rewards, ended, valid)
        rows, history = slice(self._rows, self._rows + len(rewards)), self._history
        history[0][rows], history[1][rows], history[2][rows], self._rows = rewards, ended, valid, rows.stop

    def add_step(self, rewards: Any, ended: Any, valid: Any) -> None:
        row, history = self._rows, self._history
        if not history or row == len(history[0]):
            return self.add(rewards[None], ended[None], valid[None])
        history[0][row], history[1][row], history[2][row], self._rows = rewards, ended, valid, row + 1

    def take_valid_steps(self) -> Any:
        """How many there have been since the last call: a number, or a tensor on a GPU."""
        self._count_valid_steps()
        steps, self._valid_steps = self._valid_steps, 0
        return steps

    def abandon_unfinished(self) -> None:
        self._tally()
        self._running[:] = 0

    def note(self, name: str, total: float, count: int = 1) -> None:
        """Count values toward the mean that the next log line gives as `name`."""
        entry = self._unlogged[name]
        entry[0] += total
        entry[1] += count

    def mean_100(self) -> float | None:
        self._tally()
        return sum(self.recent) / len(self.recent) if self.recent else None

    def take_means(self) -> dict[str, float]:
        """The mean of each metric since the last call."""
        self._tally()
        means = {name: float(total / count) for name, (total, count) in self._unlogged.items() if count}
        self._unlogged.clear()
        self._reported = self.count
        return means

    def report(self) -> tuple:
        """What this rank has seen since the last log line, for `merge` on every rank."""
        self._tally()
        new = self.count - self._reported
        returns = list(self.recent)
        split = max(0, len(returns) - new)
        return dict(self._unlogged), new, returns[:split], returns[split:]

    def merge(self, reports: list[tuple]) -> None:
        """Become the episodes of all ranks. Ranks that merge the same reports agree."""
        self._unlogged.clear()
        for unlogged, *_ in reports:
            for name, (total, count) in unlogged.items():
                self.note(name, total, count)
        self.count = self._reported + sum(new for _, new, _, _ in reports)
        latest_first = zip_longest(*(reversed(returns) for *_, returns in reports))
        fresh = [value for values in latest_first for value in values if value is not None]
        self.recent = deque([*reports[0][2], *reversed(fresh)], maxlen=RECENT)

    def restore(self, count: int, recent: list[float]) -> None:
        self.count = self._reported = count
        self.recent.extend(recent)

    def _count_valid_steps(self) -> None:
        if self._rows > self._counted_rows:
            valid = self._history[2][self._counted_rows : self._rows]
            self._valid_steps += np.count_nonzero(valid)
        self._counted_rows = self._rows

    def _make_room(self, *arrays: Any) -> None:
        steps, num_envs = arrays[0].shape
        self._tally()
        if not self._history or steps > len(self._history[0]):
            shape = max(steps, MOST_PENDING_STEPS // num_envs), num_envs
            self._history = [np.zeros(shape, np.asarray(x).dtype) for x in arrays]

    def _tally(self) -> None:
        if not self._rows:
            return
        self._count_valid_steps()
        rewards, ended, valid = (array[: self._rows] for array in self._history)
        self._rows = self._counted_rows = 0
        num_envs = rewards.shape[1]
        last_steps = ended.ravel().nonzero()[0]
        rows, envs = np.divmod(last_steps[valid.ravel()[last_steps] != 0], num_envs)  # in the order that they ended
        totals = self._sums_between_ends(rewards * valid, valid, rows, envs)
        if len(rows):
            returns, lengths = totals
            self._note_ended(len(rows), returns.sum(), lengths.sum(), returns[-RECENT:].tolist())

    def _note_ended(self, count: int, returns: float, lengths: float, latest: list[float]) -> None:
        self.count += count
        self.ended_steps += lengths
        self.recent.extend(latest)
        self.note("charts/episodic_return", returns, count)
        self.note("charts/episodic_length", lengths, count)

    def _sums_between_ends(
        self, rewards: np.ndarray, valid: np.ndarray, rows: np.ndarray, envs: np.ndarray
    ) -> np.ndarray:
        """The return and length of the episode that ends at each (row, env). What is left over goes to `_running`."""
        steps, num_envs = rewards.shape
        # Laid out env by env, the steps fall into runs. A column of zeros after each env's steps closes its last run.
        by_env = np.zeros((2, num_envs, steps + 1), rewards.dtype)
        by_env[0, :, :-1], by_env[1, :, :-1] = rewards.T, valid.T
        env_starts, after_ends = np.arange(num_envs + 1) * (steps + 1), envs * (steps + 1) + rows + 1
        run_starts = np.sort(np.concatenate([env_starts[:-1], after_ends]))
        runs = np.stack([np.add.reduceat(x.ravel(), run_starts, dtype=np.float64) for x in by_env])
        first_runs = run_starts.searchsorted(env_starts)
        runs[:, first_runs[:-1]] += self._running
        self._running = runs[:, first_runs[1:] - 1]
        return runs[:, run_starts.searchsorted(after_ends) - 1]
