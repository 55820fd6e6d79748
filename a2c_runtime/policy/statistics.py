"""The running statistics of Gymnasium's NormalizeObservation, which a policy is useless without."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers.utils import RunningMeanStd

from a2c_runtime.envs.python.pool import PoolEnvs
from a2c_runtime.errors import UserError

ATTRIBUTE = "obs_rms"
LACKING = "training's observations passed through NormalizeObservation, and this env has no such wrapper"


class Statistics(NamedTuple):
    mean: np.ndarray
    var: np.ndarray
    samples: float  # that each copy of the wrapper has seen


class _Frozen(RunningMeanStd):
    """The wrapper's own switch has the name of NormalizeReward's, which may lie outside it."""

    def update(self, x: Any) -> None:
        pass


class Normalisers:
    """The outermost NormalizeObservation of an env, of a vector env, or of each env within one."""

    def __init__(self, env: gym.Env | VectorEnv) -> None:
        self._local = [layer for layer in layers(env) if _normalises(layer)][:1]
        self._remote: Any = None
        inner = env.unwrapped
        if self._local or not isinstance(inner, VectorEnv):
            return
        if copies := local_envs(inner):
            self._local = [own for copy in copies for own in Normalisers(copy)._local]
        elif _has_workers(inner) and all(inner.call("has_wrapper_attr", ATTRIBUTE)):  # type: ignore[attr-defined]
            self._remote = inner if isinstance(inner.call(ATTRIBUTE)[0], RunningMeanStd) else None  # type: ignore[attr-defined]

    def __bool__(self) -> bool:
        return bool(self._local or self._remote)

    @property
    def are_remote(self) -> bool:
        return self._remote is not None

    def read(self) -> Statistics | None:
        """Over all that the copies have seen."""
        if not self:
            return None
        each = self._get()
        counts = [float(own.count) for own in each]
        means, variances = (np.array([getattr(own, name) for own in each], float) for name in ("mean", "var"))
        mean = np.average(means, 0, counts)
        var = np.average(variances + (means - mean) ** 2, 0, counts)
        return Statistics(np.asarray(mean), np.asarray(var), sum(counts) / len(counts))

    def write(self, statistics: Statistics | None, frozen: bool) -> None:
        if not self or statistics is None:
            return
        fresh = []
        for old in self._get():
            if old.mean.shape != statistics.mean.shape:
                raise UserError(
                    f"this env's NormalizeObservation has shape {old.mean.shape} and training's had "
                    f"{statistics.mean.shape}: wrap the env as it was wrapped in training"
                )
            fresh.append(own := _Frozen() if frozen else RunningMeanStd())
            own.mean, own.var = statistics.mean.astype(old.mean.dtype), statistics.var.astype(old.var.dtype)
            own.count = statistics.samples
        self._set(fresh)

    @contextmanager
    def frozen_at(self, statistics: Statistics | None) -> Iterator[None]:
        """For envs that go back to their owner afterwards."""
        own = self._get()
        self.write(statistics, frozen=True)
        try:
            yield
        except BaseException:
            self._remote = None  # its workers may be in the middle of a step
            raise
        finally:
            self._set(own)

    def _get(self) -> list[Any]:
        return list(self._remote.call(ATTRIBUTE)) if self._remote else [layer.obs_rms for layer in self._local]

    def _set(self, each: list[Any]) -> None:
        if self._remote:
            self._remote.set_attr(ATTRIBUTE, each)
        for layer, own in zip(self._local, each, strict=False):
            layer.obs_rms = own


def layers(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the env itself."""
    yield env
    while isinstance(env, gym.Wrapper | VectorWrapper):
        yield (env := env.env)


def local_envs(envs: VectorEnv) -> list[gym.Env]:
    """Its env objects, if they are all in this process."""
    return envs.unwrapped.envs if isinstance(envs.unwrapped, gym.vector.SyncVectorEnv) else []


def _has_workers(envs: VectorEnv) -> bool:
    return isinstance(envs, gym.vector.AsyncVectorEnv | PoolEnvs)


def _normalises(layer: Any) -> bool:
    return isinstance(vars(layer).get(ATTRIBUTE), RunningMeanStd)
