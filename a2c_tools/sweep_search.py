"""Choose each trial's values."""

import itertools
import math
import warnings
from typing import Any

from a2c_runtime.errors import require
from a2c_tools.sweep_file import SweepFile

Point = dict[str, float]  # for each parameter, an index into its values or a share of its range
RANDOM_FIRST = 8  # trials that a Bayesian search takes at random


def search_for(sweep: SweepFile, seed: int) -> "GridSearch | Search":
    return GridSearch(sweep) if sweep.method == "grid" else Search(sweep, seed)


class GridSearch:
    def __init__(self, sweep: SweepFile) -> None:
        self._axes = {name: parameter.grid or [] for name, parameter in sweep.parameters.items()}
        self.size: float = math.prod(map(len, self._axes.values()))
        self._points = itertools.product(*(range(len(axis)) for axis in self._axes.values()))

    def ask(self, earlier: Point | None = None) -> Point:
        return dict(zip(self._axes, next(self._points), strict=True))

    def tell(self, number: int, score: float | None) -> None:
        pass

    def values(self, point: Point) -> dict[str, Any]:
        return {name: axis[int(point[name])] for name, axis in self._axes.items()}


class Search:
    """Random or Bayesian, with Optuna."""

    def __init__(self, sweep: SweepFile, seed: int) -> None:
        self._sweep, self._seed, self._optuna = sweep, seed, require("optuna", "sweep")
        self._optuna.logging.set_verbosity(self._optuna.logging.ERROR)
        kinds, self.size = self._optuna.distributions, math.inf
        self._space = {}
        for name, parameter in sweep.parameters.items():
            listed = None if parameter.quantile else parameter.values
            self._space[name] = (
                kinds.CategoricalDistribution(range(len(listed))) if listed else kinds.FloatDistribution(0, 1)
            )
        self._study = self._optuna.create_study(direction="maximize")

    def ask(self, earlier: Point | None = None) -> Point:
        """The next trial's point. A resumed sweep passes its earlier points, in order."""
        if earlier is not None:
            self._study.enqueue_trial(earlier)
        # A sampler for each trial, so that a resumed sweep draws what an unbroken one would.
        seed = (self._seed * 1_000_003 + len(self._study.get_trials(deepcopy=False))) % 2**32
        with warnings.catch_warnings(action="ignore"):  # some versions call these options experimental
            options = {"n_startup_trials": RANDOM_FIRST, "multivariate": True, "constant_liar": True, "seed": seed}
            samplers = self._optuna.samplers
            is_bayes = self._sweep.method == "bayes" and earlier is None
            self._study.sampler = samplers.TPESampler(**options) if is_bayes else samplers.RandomSampler(seed)
        return self._study.ask(self._space).params

    def tell(self, number: int, score: float | None) -> None:
        """A failure counts as the worst of scores, so that the search keeps away from it."""
        self._study.tell(number, -math.inf if score is None else self._sweep.sign * score)

    def values(self, point: Point) -> dict[str, Any]:
        return {name: parameter.at(point[name]) for name, parameter in self._sweep.parameters.items()}
