"""A sweep over envs and algorithms, which ends in a table of them and not in a ranking."""

import numpy as np

from a2c_runtime.envs import EnvConfig
from a2c_runtime.envs.single import Recipe
from a2c_runtime.settings.schema import defaults_of
from a2c_tools.intervals import CONFIDENCE, estimate
from a2c_tools.sweep_trials import Sweep, print_table

FEWEST_TRUSTED_SEEDS = 10


class Grid(Sweep):
    def report(self) -> None:
        self._refuse_unless_scored()
        defaults = defaults_of(self.args_class) | self.typed
        cells = {(v["env_id"], v["algo"]): self._scores(t) for t in self.trials for v in [defaults | t.values]}
        env_ids, algos = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
        rows = [[env_id, *(_cell([cells[env_id, algo]]) for algo in algos)] for env_id in env_ids]
        has_total = len(env_ids) > 1 and len(algos) > 1 and all(cells.values())
        if has_total:
            scores = np.array([[cells[env_id, algo] for env_id in env_ids] for algo in algos])
            worst, span = scores.min((0, 2), keepdims=True), np.ptp(scores, (0, 2), keepdims=True)
            rows.append(["all envs", *map(_cell, np.where(span > 0, (scores - worst) / np.where(span, span, 1), 1))])
        seeds = self.options.seeds
        interval = f"interquartile mean of {seeds} seeds [{CONFIDENCE:.0%} bootstrap interval]"
        print(f"\n{self.file.metric}: {interval if seeds > 1 else 'one seed'}")
        print_table([["env", *algos], *rows])
        if has_total:
            print("For all envs, each env's scores are scaled from its lowest run here (0) to its highest (1).")
        if 1 < seeds < FEWEST_TRUSTED_SEEDS:
            print(f"With fewer than {FEWEST_TRUSTED_SEEDS} seeds, such intervals are too narrow: raise --seeds.")
        self._tell_of_failures()

    def _refuse_mistakes(self) -> None:
        super()._refuse_mistakes()
        for env_id in self.file.content["parameters"].get("env_id", ()):
            if not (config := EnvConfig(env_id)).is_godot:
                Recipe(config)


def _cell(scores: list[list[float]] | np.ndarray) -> str:
    """Leaving out a failed run would flatter the others."""
    if not (scores := np.array(scores)).size:
        return "failed"
    middle, low, high = (f"{x:.4g}" if abs(x) < 1000 else f"{x:.0f}" for x in estimate(scores))
    return f"{middle} [{low}, {high}]" if scores.shape[1] > 1 else middle
