"""A run's evaluations and videos, which leave training as it would have been without them."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from a2c_runtime.base.devices import derived_seed
from a2c_runtime.envs import make_env
from a2c_runtime.errors import UserError
from a2c_runtime.policy import video
from a2c_runtime.policy.evaluation import LEAST_PATIENCE, Scores, evaluate, evaluate_on, is_stock
from a2c_runtime.policy.statistics import LACKING, Normalisers
from a2c_runtime.run.generators import own_generators
from a2c_runtime.run.setup import EVALUATION
from a2c_runtime.run.state import State
from a2c_runtime.settings.resolving import plain

ON_TRAINING_ENV = ""
EPISODES_OF_PATIENCE = 10  # a loop that lasts as long as this many of training's episodes is taken to be endless


class Evaluator:
    def __init__(self, state: State, say: Callable[[str], None]) -> None:
        self._state, self._args, self._env = state, state.setup.args, state.setup.eval_env
        self._seed, self._is_training = derived_seed(self._args.seed, EVALUATION), True
        config, ready = self._env.config, self._env.ready
        during_training = self._args.eval_every and self._args.eval_episodes
        lacks_wrapper = bool(state.normalisers and ready and not Normalisers(ready.vector_env))
        if config and (during_training and not is_stock(config) or self._env.is_separate and state.normalisers):
            try:
                with self._apart(), make_env(config) as env:
                    env.reset(seed=self._seed)
                    lacks_wrapper = bool(state.normalisers and not Normalisers(env))
            except UserError as error:
                if during_training:
                    raise UserError(
                        f"--eval-every needs a copy of the env open beside training's, and {error}. Leave it out to "
                        "evaluate once training's is closed, or evaluate on another env"
                    ) from error
        if lacks_wrapper:
            say(f"evaluation: {LACKING}")

    @property
    def subject(self) -> str:
        """Scores can be compared only while this stays the same."""
        if not self._env.is_separate:
            return ON_TRAINING_ENV
        return repr((self._args.eval_env_id, sorted(plain(self._args.eval_env_kwargs).items()), self._env.from_python))

    def end_training(self) -> None:
        """Close the envs that the run opened, since some simulators allow one copy at a time."""
        self._is_training, setup = False, self._state.setup
        if setup.envs.backend != "given" and (self._env.config or self._env.ready):
            self._state.envs_can_answer = False
            setup.envs.vector_env.close()

    def score(self, greedy: bool = True) -> Scores:
        args = self._args
        settings = args.eval_episodes, self._seed, args.eval_max_steps, greedy, self._patience()
        with self._apart():
            policy = self._state.policy()
            if self._env.config:
                return evaluate(policy, self._env.config, *settings)
            return evaluate_on(policy, self._env.ready or self._state.setup.envs, *settings)

    def remarks(self, scores: Scores) -> list[str]:
        return scores.remarks(self._args.eval_episodes, f"--eval-max-steps {self._args.eval_max_steps}")

    def film(self, path: Path) -> None:
        assert self._env.config
        with self._apart():
            video.film(self._state.policy(), self._env.config, path, self._seed, self._args.eval_max_steps)

    def _apart(self) -> AbstractContextManager[None]:
        config = self._env.config
        return own_generators(self._seed, self._is_training and not (config and is_stock(config)))

    def _patience(self) -> float:
        episodes = self._state.envs.episodes
        episodes.mean_100()  # brings the count up to date
        if self._env.is_separate or not episodes.count:  # nothing says how long its episodes are
            return math.inf
        return max(LEAST_PATIENCE, EPISODES_OF_PATIENCE * self._state.schedule.step // episodes.count)
