"""A step of native envs as machine code, which a scan links to the compiled step function on either side of it."""

from typing import Any

import numpy as np

from a2c_runtime.capture.calls import joining
from a2c_runtime.capture.calls.machine_code import Call
from a2c_runtime.envs.episodes import Episodes


class LinkedSteps:
    def __init__(self, envs: Any, outputs: list[np.ndarray], episodes: Episodes) -> None:
        """`outputs` take each step's reward, terminated, truncated, valid and observation."""
        self._envs, self._outputs, self._episodes = envs, outputs, episodes
        self.memory = [*envs.memory, *outputs[1:4]]
        self._histories: dict[int, list[np.ndarray]] = {}  # the rewards, ends and validity of so many steps

    def prepare(self, steps: int) -> None:
        blank = [np.zeros((steps, self._envs.num_envs), dtype) for dtype in (np.float32, bool, bool)]
        self._history = self._histories.setdefault(steps, blank)

    def calls(self, rows: slice, step: int, fault: int) -> list[Call]:
        record = [array[rows] for array in (*self._outputs, *(history[step] for history in self._history))]
        return [joining.from_numba(self._envs.kernel.address, fault, self._envs.table(rows, record), self)]

    def finish(self, steps: int) -> None:
        self._episodes.add(*self._histories[steps])
