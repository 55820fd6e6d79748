"""Gymnasium's AsyncVectorEnv, with workers that start, fail and end as a pool's do."""

import contextlib
import sys
from functools import partial
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
from gymnasium.vector.async_vector_env import _async_worker

from a2c_runtime.envs.config import Transitions
from a2c_runtime.envs.python import workers
from a2c_runtime.envs.single import Recipe
from a2c_runtime.errors import UserError


class AsyncEnvs(gym.vector.AsyncVectorEnv):
    def __init__(self, recipe: Recipe, first: gym.Env, num_envs: int, seed: int):
        serve = partial(_serve, workers.pack(recipe), seed)
        self._names = [recipe.name(index) for index in range(num_envs)]
        self._watch = workers.HangWatch()
        self._info: dict[str, Any] = {}
        self.parent_pipes, self.processes = [], []
        try:
            with workers.starting():
                super().__init__([_Sample(first)] * num_envs, copy=False, context="spawn", worker=serve)
        except BaseException:
            self.close()
            raise

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, self._info = super().reset(**options)
        return obs, self._info

    def step(self, actions: Any) -> Transitions:
        result = super().step(actions)
        self._info = result[-1]
        return result

    def forward_info(self, key: str) -> dict[str, Any]:
        self._info = dict(self._info)
        for row, number in enumerate(self.call("forward_info", key)):
            if number is not None:
                self._add_info(self._info, {key: number}, row)
        return self._info

    def info_keys(self) -> list[str]:
        return sorted(set().union(*self.call("info_keys")))

    def _check_spaces(self) -> None:
        """Gymnasium's first word to the workers, and so the place to put our pipes in place of its own."""
        ends = zip(self.parent_pipes, self.processes, self._names, strict=True)
        self.parent_pipes = [_TrainerEnd(*end, self._watch) for end in ends]  # type: ignore[misc]
        try:
            super()._check_spaces()
        except RuntimeError as error:
            raise UserError("every copy of the env must have the same spaces") from error

    def close_extras(self, *args: Any, **kwargs: Any) -> None:
        self._watch.closed.set()
        for pipe in self.parent_pipes:
            pipe.close()
        workers.stop(self.processes)


class _Sample:
    """Shows Gymnasium the env that we have already built. It does not travel: each worker builds its own."""

    def __init__(self, env: gym.Env | None = None):
        self.env = env

    def __call__(self) -> Any:
        return self.env

    def __reduce__(self) -> tuple:
        return _Sample, ()


class _TrainerEnd:
    """A pipe that names the env when its worker fails, dies or hangs."""

    def __init__(self, pipe: Any, process: Any, name: str, watch: workers.HangWatch):
        self.pipe, self.process, self.name, self.watch = pipe, process, name, watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pipe, name)

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # recv() says why
            self.pipe.send(message)

    def recv(self) -> Any:
        self.watch.waiting = [self.name]
        try:
            answer = self.pipe.recv()
        except (EOFError, OSError):
            raise workers.died(self.name, self.process) from None
        finally:
            self.watch.waiting = None
        if isinstance(answer, UserError):
            raise answer
        return answer


def _serve(
    packed: bytes, seed: int, index: int, _: Any, pipe: Any, their_pipe: Any, obs: Any, __: Any, *rest: Any
) -> None:
    """Gymnasium's worker, with errors sent straight down the pipe."""

    def report(*_: Any) -> None:
        error = sys.exception()
        if not isinstance(error, EOFError):  # the trainer has closed the pipe
            pipe.send(workers.sendable(f"env {index}", error))  # type: ignore[arg-type]

    with contextlib.suppress(OSError):
        try:
            _, (env,) = workers.settle_in(packed, [index], seed + index)
        except UserError:
            return report()
        _async_worker(index, lambda: env, pipe, their_pipe, obs, SimpleNamespace(put=report), *rest)  # type: ignore[arg-type]
