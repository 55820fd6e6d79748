"""Notice two common ways for training to fail, and name the flag to try."""

import math
from collections import deque
from collections.abc import Callable
from statistics import fmean, median, pstdev
from typing import Any

from a2c_runtime.episodes import Episodes
from a2c_runtime.logs import Line

# Each verdict is on the latest log lines: at least this many, over at least this many steps and updates.
LINES, STEPS, UPDATES = 8, 80_000, 40
COLLAPSED = 0.02  # of a uniform choice's entropy, or of a continuous action's half-width as its deviation
NEAR_ZERO = 0.1
FIRST_EPISODES = 10
ENTROPY, EXPLAINED, RETURN = "losses/entropy", "losses/explained_variance", "charts/return_mean_100"


class Diagnosis:
    def __init__(
        self, args: Any, heads: list[tuple[int, int]], goal: float | None, first: Any, say: Callable[[str], None]
    ) -> None:
        """`goal` is the return that counts as solved, and `first` is `first_returns` from before a resume."""
        self._args, self._goal, self._say = args, goal, say
        self.first_returns: tuple[float, float] | None = first  # the mean and deviation of the untrained policy's
        narrow = math.log(COLLAPSED * math.sqrt(2 * math.pi * math.e))
        self._collapsed = sum(n * (COLLAPSED * math.log(options) if options else narrow) for n, options in heads)
        self._window: deque[Line] = deque()
        self._watch_entropy = self._watch_critic = True

    def note_first_returns(self, episodes: Episodes) -> None:
        mean = episodes.mean_100()
        if mean is not None and len(episodes.recent) >= FIRST_EPISODES:
            self.first_returns = mean, pstdev(episodes.recent)

    def read(self, line: Line) -> None:
        if not (self._watch_entropy or self._watch_critic):
            return
        self._window.append(line)
        if len(self._window) < LINES or not all(
            line[name] - self._window[0][name] >= least for name, least in (("step", STEPS), ("update", UPDATES))
        ):
            return
        entropies, explained, returns = (
            [seen[name] for seen in self._window if name in seen] for name in (ENTROPY, EXPLAINED, RETURN)
        )
        for _ in range(len(self._window) // 2):
            self._window.popleft()
        if self._watch_entropy and entropies and median(entropies) < self._collapsed and self._is_stuck(returns):
            self._watch_entropy = False
            self._say(
                f"warning at step {line['step']:,}: entropy has collapsed to {median(entropies):.2g} and the return "
                f"is flat at {fmean(returns):.4g}: try a higher --ent-coef, or a lower --learning-rate"
            )
        if self._watch_critic and explained:
            # A critic that worked once is let be: a solved task leaves little variance to explain.
            if sorted(explained)[len(explained) * 3 // 4] >= NEAR_ZERO:
                self._watch_critic = False
            elif not self._is_solved(returns):
                self._watch_critic = False
                self._say(
                    f"warning at step {line['step']:,}: explained variance stays at {median(explained):.2g}, so the "
                    "critic predicts nothing: try a higher --vf-coef, or another --critic-learning-rate"
                )

    def _is_solved(self, returns: list[float]) -> bool:
        return bool(returns) and self._goal is not None and max(returns) >= self._goal

    def _is_stuck(self, returns: list[float]) -> bool:
        """Flat, and not far from where it began: a policy that has solved its task is also sure and flat."""
        if len(returns) < 2 or not self.first_returns or self._is_solved(returns):
            return False
        first, spread = self.first_returns
        if self._goal is not None:
            far = (self._goal - first) / 2
        elif self._args.init_from:  # it may have been good from the start
            return False
        else:
            far = spread / math.sqrt(FIRST_EPISODES)
        half = len(returns) // 2
        return fmean(returns) - first <= far and fmean(returns[half:]) - fmean(returns[:half]) <= abs(far) / 10
