"""Returns and lengths of finished episodes, worked out from many rollouts at once."""

from collections import defaultdict, deque
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from a2c_runtime.buffers import to_numpy

MOST_PENDING_STEPS = 1 << 20


class Episodes:
    def __init__(self, num_envs: int) -> None:
        self.count = self._reported = 0
        self.recent: deque[float] = deque(maxlen=100)
        self._pending: list[tuple[Any, Any, Any]] = []
        self._running = np.zeros((2, num_envs))  # each env's return and length so far
        self._unlogged: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0])

    def add(self, rewards: Any, ended: Any, valid: Any) -> None:
        """Keep [T, N] arrays that the caller will not write to again. Tensors stay on their device for now."""
        self._pending.append((rewards, ended, valid))
        if len(self._pending) * len(rewards) * rewards.shape[1] >= MOST_PENDING_STEPS and not isinstance(
            rewards, torch.Tensor
        ):
            self._tally()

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
        self.recent = deque([*reports[0][2], *reversed(fresh)], maxlen=100)

    def restore(self, count: int, recent: list[float]) -> None:
        self.count = self._reported = count
        self.recent.extend(recent)

    def _tally(self) -> None:
        if not self._pending:
            return
        join: Any = torch.cat if isinstance(self._pending[0][0], torch.Tensor) else np.concatenate
        rewards, ended, valid = (to_numpy(join(arrays)) for arrays in zip(*self._pending, strict=True))
        self._pending.clear()
        steps, num_envs = rewards.shape
        # Env by env, the steps fall into runs that stop at an episode's end or at the last row.
        ends = np.flatnonzero((ended & (valid != 0)).T)
        starts = np.zeros(steps * num_envs + 1, bool)
        starts[ends + 1] = starts[::steps] = True
        first = np.flatnonzero(starts[:-1])
        runs = np.stack([np.add.reduceat(x.T.ravel(), first, dtype=np.float64) for x in (rewards * valid, valid)])
        runs[:, first % steps == 0] += self._running
        finished = np.searchsorted(first, ends, "right") - 1
        returns, lengths = runs[:, finished]
        runs[:, finished] = 0
        self._running = runs[:, np.searchsorted(first, np.arange(1, num_envs + 1) * steps) - 1]
        if len(ends):
            self.count += len(ends)
            self.recent.extend(returns[np.argsort(ends % steps * num_envs + ends // steps)[-100:]].tolist())
            self.note("charts/episodic_return", returns.sum(), len(ends))
            self.note("charts/episodic_length", lengths.sum(), len(ends))
