"""A pool's processes, each taking its own envs through a whole rollout, and the notes that they make of it."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from a2c_runtime.base.portable import Portable, Steps
from a2c_runtime.base.trees import with_leaves
from a2c_runtime.envs.python.sync import SyncEnvs
from a2c_runtime.envs.writer import ObservationWriter
from a2c_runtime.spaces import skeleton

Reading = tuple[str, float | None] | None  # what an effect does: reads this key of info, with its default; or steps


class Notes(NamedTuple):
    """Each has a row for each step that was taken."""

    seconds: np.ndarray
    actions: list[np.ndarray]
    answers: list[np.ndarray]  # the arrays that the envs' buffers have in use


def take_steps(
    envs: SyncEnvs, rows: range, portable: Portable, readings: Sequence[Reading], keep_going: Callable[[], bool]
) -> Notes:
    """It stops short at a failed check: the trainer will come to that step, and say what is wrong."""
    stepper = _Stepper(envs, len(portable.keys), readings)
    steps = Steps(portable, rows, stepper.effect)
    for step in range(len(portable.keys)):
        if not (steps.take(step) and keep_going()):
            break
    notes, taken = stepper.notes, stepper.taken
    return Notes(notes.seconds[:taken], [x[:taken] for x in notes.actions], [x[:taken] for x in notes.answers])


class _Stepper:
    """Stands between the step function and the envs. The trainer checks every action that comes of it."""

    def __init__(self, envs: SyncEnvs, length: int, readings: Sequence[Reading]) -> None:
        self._envs, self._length, self._readings, self.taken = envs, length, readings, 0
        self._info = envs.buffers.results()[-1]

    def effect(self, number: int, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> Callable[[], None]:
        if reading := self._readings[number]:
            return partial(self._read, *reading, outputs[0])
        spaces, answers = (
            (self._envs.single_observation_space, self._envs.single_action_space),
            self._envs.buffers.used(),
        )
        self._outputs, self._writer = outputs[:4], ObservationWriter(spaces, outputs[4:])
        self._writer.was_masked = True  # or a mask from an earlier rollout could stay
        self._actions = with_leaves(skeleton(spaces[1]), inputs)
        blank = ([np.empty((self._length, *x.shape), x.dtype) for x in arrays] for arrays in (inputs, answers))
        self.notes = Notes(np.empty(self._length), *blank)
        self._copies = list(zip(self.notes.actions + self.notes.answers, inputs + answers, strict=True))
        return self._step

    def _step(self) -> None:
        (reward, terminated, truncated, valid), started = self._outputs, time.perf_counter()
        np.logical_not(terminated | truncated, valid)
        obs, reward[...], terminated[...], truncated[...], self._info = self._envs.step(self._actions)
        self.notes.seconds[self.taken] = time.perf_counter() - started
        self._writer.write(obs, self._info)
        for column, array in self._copies:
            column[self.taken] = array
        self.taken += 1

    def _read(self, key: str, default: Any, values: np.ndarray) -> None:
        numbers = np.where(self._info.get(f"_{key}", False), self._info.get(key, 0), default or 0)
        values[...] = np.where(self._outputs[3], numbers, 0)


class Playback:
    """The notes of all processes, as the answers to the trainer's steps."""

    def __init__(self, notes: Sequence[Notes], actions: list[np.ndarray], answers: list[np.ndarray]) -> None:
        """`actions` and `answers` are the pool's arrays, with a row for each env."""
        lengths, self.step = [len(own.seconds) for own in notes], 0
        self.length, self.shortest = max(lengths), min(lengths)
        self.steps_by_row = np.repeat(lengths, [own.answers[0].shape[1] for own in notes])
        self._actions = list(zip(actions, self._joined([own.actions for own in notes]), strict=True))
        self._answers = list(zip(answers, self._joined([own.answers for own in notes]), strict=True))
        self.lockstep_seconds = float(np.max([own.seconds[: self.shortest] for own in notes], 0).sum())

    def answer(self) -> bool:
        """Fill in the next step's answers. False if its actions are not the ones that were taken."""
        step, self.step = self.step, self.step + 1
        rows = slice(None) if step < self.shortest else self.steps_by_row > step
        for array, column in self._answers:
            array[rows] = column[step, rows]
        return all(array[rows].tobytes() == column[step, rows].tobytes() for array, column in self._actions)

    def _joined(self, by_process: list[list[np.ndarray]]) -> list[np.ndarray]:
        def padded(x: np.ndarray) -> np.ndarray:
            return x if len(x) == self.length else np.resize(x, (self.length, *x.shape[1:]))

        return [np.concatenate([*map(padded, columns)], 1) for columns in zip(*by_process, strict=True)]
