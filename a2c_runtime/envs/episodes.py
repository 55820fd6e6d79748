"""Returns and lengths of finished episodes, worked out from many rollouts at once."""

from collections import defaultdict, deque
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from a2c_runtime.envs.buffers import to_numpy

MOST_PENDING_STEPS = 1 << 16  # so many still fit in cache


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
        rewards, ended, valid = (
            to_numpy(join(arrays) if arrays[1:] else arrays[0]) for arrays in zip(*self._pending, strict=True)
        )
        self._pending.clear()
        steps, num_envs = rewards.shape
        last_steps = ended.ravel().nonzero()[0]
        rows, envs = np.divmod(last_steps[valid.ravel()[last_steps] != 0], num_envs)  # in the order that they ended
        # Env by env, the steps fall into runs. A column of zeros after each env's steps closes its last run.
        by_env = np.zeros((2, num_envs, steps + 1), rewards.dtype)
        by_env[0, :, :-1], by_env[1, :, :-1] = rewards.T, valid.T
        by_env[0] *= by_env[1]
        env_starts, after_ends = np.arange(num_envs + 1) * (steps + 1), envs * (steps + 1) + rows + 1
        starts = np.sort(np.concatenate([env_starts[:-1], after_ends]))
        runs = np.stack([np.add.reduceat(x.ravel(), starts, dtype=np.float64) for x in by_env])
        firsts = starts.searchsorted(env_starts)
        runs[:, firsts[:-1]] += self._running
        self._running = runs[:, firsts[1:] - 1]
        if len(rows):
            returns, lengths = runs[:, starts.searchsorted(after_ends) - 1]
            self.count += len(rows)
            self.recent.extend(returns[-100:].tolist())
            self.note("charts/episodic_return", returns.sum(), len(rows))
            self.note("charts/episodic_length", lengths.sum(), len(rows))
