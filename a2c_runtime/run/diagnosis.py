"""Notice two common ways for training to fail, and name the flag to try."""

import math
from collections.abc import Callable
from statistics import fmean, median, pstdev
from typing import Any

from a2c_runtime.envs.episodes import Episodes
from a2c_runtime.store.metrics import Line

LINES, STEPS, UPDATES = 4, 40_000, 20  # a verdict rests on at least this many of each
LONGEST_WAIT = 2_000_000  # steps that a critic is given, in a long run
COLLAPSED = 0.02  # of a uniform choice's entropy, or of a continuous action's half-width as its deviation
NEAR_ZERO, WORKED = 0.05, 0.5  # explained variance
FIRST_EPISODES = 10
CLEAR_RISE = 3  # standard errors of the untrained policy's return
ENTROPY, EXPLAINED, RETURN = "losses/entropy", "losses/explained_variance", "charts/return_mean_100"


class Diagnosis:
    def __init__(
        self, args: Any, groups: list[tuple[int, int]], goal: float | None, first: Any, say: Callable[[str], None]
    ) -> None:
        """`goal` is the return that counts as solved, and `first` is `first_returns` from before a resume."""
        self._args, self._goal, self._say = args, goal, say
        self.first_returns: tuple[float, float] | None = first  # the untrained policy's mean, and its standard error
        narrow = math.log(COLLAPSED * math.sqrt(2 * math.pi * math.e))
        self._collapsed = sum(n * (COLLAPSED * math.log(options) if options else narrow) for n, options in groups)
        share = 2 if goal is None else 5  # with no goal, a slow start is hard to tell from a failure
        self._critic_due = min(max(2 * STEPS, args.total_timesteps // share), LONGEST_WAIT)
        self._window: list[Line] | None = []  # each is None once its verdict is given
        self._explained: list[float] | None = []

    def note_first_returns(self, episodes: Episodes, steps: int) -> None:
        """The first episodes to end are the short ones, so this waits until they hold half of the `steps` taken."""
        mean, returns = episodes.mean_100(), episodes.recent
        if mean is not None and len(returns) >= FIRST_EPISODES and 2 * episodes.ended_steps >= steps:
            self.first_returns = mean, pstdev(returns) / math.sqrt(len(returns))

    def read(self, line: Line) -> None:
        if self._window is not None and ENTROPY in line and RETURN in line:
            self._watch_entropy(self._window, line)
        if self._explained is not None and EXPLAINED in line:
            self._watch_critic(self._explained, line)

    def _watch_entropy(self, window: list[Line], line: Line) -> None:
        window.append(line)
        steps, updates = (line[name] - window[0][name] for name in ("step", "update"))
        if len(window) < LINES or steps < STEPS or updates < UPDATES:
            return
        entropy, returns = median(seen[ENTROPY] for seen in window), [seen[RETURN] for seen in window]
        del window[: len(window) // 2]
        if entropy < self._collapsed and self._is_stuck(returns):
            self._window = None
            self._say(
                f"warning at step {line['step']:,}: entropy has collapsed to {entropy:.3f} and the return is flat "
                f"at {fmean(returns):.4g}: try a higher --ent-coef, or a lower --learning-rate"
            )

    def _watch_critic(self, explained: list[float], line: Line) -> None:
        """Only from the start, and not if the run does well: a solved task leaves little variance to explain."""
        explained.append(line[EXPLAINED])
        if len(explained) < 2 * LINES or line["step"] < self._critic_due or line["update"] < 2 * UPDATES:
            return
        self._explained = None
        if not self.first_returns:
            excused = max(explained) >= WORKED
        elif self._goal is None:
            first, error = self.first_returns
            has_risen = line.get(RETURN, -math.inf) > first + CLEAR_RISE * error
            excused = has_risen or max(explained) >= WORKED or bool(self._args.init_from)
        else:
            excused = line.get(RETURN, -math.inf) >= min(self._goal, (self.first_returns[0] + self._goal) / 2)
        if sorted(explained)[len(explained) * 3 // 4] < NEAR_ZERO and not excused:
            self._say(
                f"warning at step {line['step']:,}: explained variance stays at {median(explained):.2f}, so the "
                "critic predicts nothing: try a higher --vf-coef, or another --critic-learning-rate"
            )

    def _is_stuck(self, returns: list[float]) -> bool:
        """Flat, and not far from where it began: a policy that has solved its task is also sure and flat."""
        if not self.first_returns or (self._goal is None and self._args.init_from):  # it may have begun well
            return False
        first, error = self.first_returns
        far = error if self._goal is None else (self._goal - first) / 2
        half, mean = len(returns) // 2, fmean(returns)
        rise = fmean(returns[half:]) - fmean(returns[:half])
        return far >= 0 and mean - first <= far and rise <= max(error, far / 10)
