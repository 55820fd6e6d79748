"""A step of native envs as machine code, which a scan links to the compiled step function on either side of it."""

from typing import Any

import numpy as np

from a2c_runtime.base.machine_code import Call
from a2c_runtime.capture.calls import joining
from a2c_runtime.envs.episodes import Episodes
from a2c_runtime.envs.info import InfoLog


class LinkedSteps:
    def __init__(self, envs: Any, outputs: list[np.ndarray], episodes: Episodes, info_log: InfoLog | None) -> None:
        """`outputs` take each step's reward, terminated, truncated, valid, observation and mask."""
        self._envs, self._episodes, self._info_log = envs, episodes, info_log
        self._numbers = {key: np.zeros(envs.num_envs, np.float32) for key in envs.physics.info_keys}
        self._valid, self._targets = outputs[3], [*outputs[:3], *outputs[4:], *self._numbers.values()]
        own = envs.arrays
        self.memory = [own.state, own.rng, own.elapsed, own.obs, own.terminated, own.truncated, *outputs[1:4]]
        self._histories: dict[int, list[np.ndarray]] = {}  # the rewards, ends, validity and info of so many steps

    def prepare(self, steps: int) -> None:
        blank = [np.zeros((steps, self._envs.num_envs), dtype) for dtype in (np.float32, bool, bool)]
        blank.append(np.zeros((steps if self._info_log else 0, *self._envs.arrays.info.shape)))
        self._history = self._histories.setdefault(steps, blank)

    def calls(self, rows: slice, step: int, fault: int) -> list[Call]:
        *logs, infos = self._history
        table = self._envs.table(rows, [self._valid, *(log[step] for log in logs)], self._targets)
        calls = [joining.from_numba(self._envs.kernel.address, fault, table, self)]
        return [*calls, joining.copy(infos[step, rows], self._envs.arrays.info[rows])] if self._info_log else calls

    def finish(self, steps: int) -> None:
        rewards, ended, valid, infos = self._histories[steps]
        self._episodes.add(rewards, ended, valid)
        if self._info_log:
            numbers = {key: infos[..., column].ravel() for column, key in enumerate(self._numbers)}
            self._info_log.note(valid.ravel(), ended.ravel(), numbers)

    def info_reader(self, key: str, target: np.ndarray) -> "LinkedInfo | None":
        return LinkedInfo(target, self._numbers[key]) if key in self._numbers else None


class LinkedInfo:
    """Reading `out.info[key]`, which the step before has left in `source`."""

    memory: tuple[np.ndarray, ...] = ()

    def __init__(self, target: np.ndarray, source: np.ndarray) -> None:
        self._target, self._source = target, source

    def calls(self, rows: slice, step: int, fault: int) -> list[Call]:
        return [joining.copy(self._target[rows], self._source[rows])]

    def prepare(self, steps: int) -> None:
        pass

    def finish(self, steps: int) -> None:
        pass
