"""Processes that each step a slice of the envs into shared memory. The trainer's own process is one of them.

An ordinary step and its answer are each an empty message on a pipe. The pipe orders the writes to shared memory and
shows when the other side dies. A shared count of the messages sent lets a reader spin instead of going to sleep.
"""

import contextlib
import math
import os
import pickle
import time
from collections.abc import Callable
from itertools import pairwise
from operator import methodcaller
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space, create_empty_array

from a2c_runtime.base.machine import cores
from a2c_runtime.envs.config import Transitions
from a2c_runtime.envs.python import workers
from a2c_runtime.envs.python.sync import Buffers, SyncEnvs, check_same_spaces, copy_into
from a2c_runtime.envs.single import Recipe
from a2c_runtime.errors import UserError
from a2c_runtime.spaces import parts_of

SPIN_SECONDS = 0.002
MESSAGE_SECONDS = 10e-6  # what a step in lockstep costs the trainer for each worker
STEPS_AHEAD, CLOSING = 2, 3  # in a channel's counts, after those of each side's messages
OUT_OF_STEP = (
    "something that the step function reads changed during a rollout, while the pool's envs were running ahead of it: "
    "change it between rollouts, or use --vector sync"
)
_give_way = getattr(os, "sched_yield", lambda: time.sleep(0))


class Channel:
    """One end of a pipe. `counts` is shared with the other end, whose `side` is the other of 0 and 1."""

    def __init__(self, pipe: Any, counts: Any, side: int, spins: bool):
        self.pipe, self.counts, self.side, self.spins = pipe, counts, side, spins
        self.received = 0
        self.long_waits = 0  # in a row; spinning through those would only take the core from someone else

    def send(self, message: bytes = b"") -> None:
        self.pipe.send_bytes(message)
        self.counts[self.side] += 1

    def receive(self) -> bytes:
        deadline = time.perf_counter() + SPIN_SECONDS * self.spins
        while self.long_waits < 3 and self.counts[1 - self.side] <= self.received and time.perf_counter() < deadline:
            _give_way()
        message = self.pipe.recv_bytes()
        self.received += 1
        self.long_waits = self.long_waits + 1 if time.perf_counter() > deadline else 0
        return message


class Slice:
    """Some of the envs, and their rows of the shared arrays."""

    def __init__(self, recipe: Recipe, envs: list[gym.Env], rows: range, blocks: list[Any], counts: Any):
        def own_rows(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
            return _view(next(remaining), (rows.stop, *shape[1:]), dtype)[rows.start :]

        remaining = iter(blocks)
        self.rows, self._counts = rows, counts
        self.envs = SyncEnvs(envs, Buffers(envs[0], len(rows), recipe.config.log_info, own_rows))
        self.actions = create_empty_array(envs[0].action_space, len(rows), own_rows)

    def step(self) -> None:
        self.envs.advance(self.actions)

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> None:
        self.envs.reset(seed=None if seed is None else seed + self.rows.start, options=options)

    def run_ahead(self, *what: Any, on_step: Callable[[], None] = lambda: None) -> Any:
        from a2c_runtime.envs.python.ahead import take_steps  # LLVM, which a worker may never need

        def keep_going() -> bool:
            self._counts[STEPS_AHEAD] += 1
            on_step()
            return not self._counts[CLOSING]

        return take_steps(self.envs, self.rows, what[0], what[1], keep_going)


class PoolEnvs(gym.vector.VectorEnv):
    def __init__(self, recipe: Recipe, first: gym.Env, num_envs: int, processes: int, seed: int):
        def shared(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
            blocks.append(workers.SPAWN.RawArray("b", max(1, math.prod(shape) * np.dtype(dtype).itemsize)))
            return _view(blocks[-1], shape, dtype)

        self.num_envs = num_envs
        self.metadata = {**first.metadata, "autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = first.observation_space, first.action_space
        self.observation_space = batch_space(first.observation_space, num_envs)
        self.action_space = batch_space(first.action_space, num_envs)
        blocks: list[Any] = []
        self._buffers = Buffers(first, num_envs, recipe.config.log_info, shared)
        self._actions = create_empty_array(first.action_space, num_envs, shared)
        own, *others = (range(*ends) for ends in pairwise(num_envs * k // processes for k in range(processes + 1)))
        self._own_name = recipe.name(own[0], own[-1])
        self._own: Slice | None = None
        self._workers: list[tuple[str, Any, Channel]] = []
        self.can_run_ahead = processes > 1
        self._playback: Any = None  # of steps that were taken ahead
        self._watch, own_counts, spins = workers.HangWatch(), [0] * 4, processes <= cores()
        self._watch.pulse = lambda: own_counts[STEPS_AHEAD] + sum(w[2].counts[STEPS_AHEAD] for w in self._workers)
        try:
            for rows in others:
                pipe, their_pipe = workers.SPAWN.Pipe()
                name, counts = recipe.name(rows[0], rows[-1]), workers.SPAWN.RawArray("q", 4)
                arguments = (name, rows, seed, blocks, Channel(their_pipe, counts, 1, spins))
                process = workers.SPAWN.Process(target=_serve, args=arguments, daemon=True)
                with workers.starting(), their_pipe:
                    process.start()
                self._workers.append((name, process, Channel(pipe, counts, 0, spins)))
            # Every process builds its envs at the same time.
            self._own, *_ = self._exchange(
                workers.pack(recipe),
                lambda _: Slice(recipe, [first, *map(recipe.build, own[1:])], own, blocks, own_counts),
            )
            check_same_spaces(
                self.run(lambda part: (part.envs.single_observation_space, part.envs.single_action_space))
            )
        except BaseException:
            self.close()
            raise

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._playback = None
        self.run(lambda part: part.reset(seed, options))
        return self._buffers.obs, self._buffers.results()[-1]

    def step(self, actions: Any) -> Transitions:
        copy_into(self._actions, ..., actions)
        if self._playback:
            self._play_back()
        else:
            self._exchange(b"", Slice.step, is_step=True)
        return self._buffers.results()

    def run_ahead(self, portable: Any, readings: list, on_step: Callable[[], None]) -> float:
        """Take a rollout's steps now, and answer the next calls of `step` from the notes.

        Returns the seconds that those steps would have taken in lockstep.
        """
        from a2c_runtime.envs.python.ahead import Playback

        message = pickle.dumps(methodcaller("run_ahead", portable, readings))
        notes = self._exchange(message, lambda own: own.run_ahead(portable, readings, on_step=on_step), is_step=True)
        actions = [part.pick(self._actions) for part in parts_of(self.single_action_space, "action")]
        playback = Playback(notes, actions, self._buffers.used())
        self._playback = playback if playback.length else None
        return playback.lockstep_seconds + playback.length * len(self._workers) * MESSAGE_SECONDS

    def bytes_a_step(self) -> int:
        return sum(array.nbytes for array in self._buffers.used())

    def _play_back(self) -> None:
        playback, step = self._playback, self._playback.step
        if not playback.answer():
            raise UserError(OUT_OF_STEP)
        if step >= playback.shortest:  # some stopped short, and go on in lockstep
            behind = playback.steps_by_row <= step
            self.run(lambda part: part.step() if behind[part.rows.start] else None)
        self._playback = playback if playback.step < playback.length else None

    def forward_info(self, key: str) -> dict[str, Any]:
        if self._playback:
            raise UserError(OUT_OF_STEP)
        self._buffers.add_info_column(key)
        self.run(lambda part: part.envs.forward_info(key))
        return self._buffers.results()[-1]

    def info_keys(self) -> list[str]:
        return sorted(set().union(*self.call("info_keys")))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method, or read an attribute, of every env, as SyncVectorEnv does."""
        return sum(self.run(lambda part: part.envs.call(name, *args, **kwargs)), ())

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        each = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(each) != self.num_envs:
            raise ValueError(f"set_attr got {len(each)} values for {self.num_envs} envs")
        self.run(lambda part: part.envs.set_attr(name, [each[row] for row in part.rows]))

    def run(self, function: Callable[[Slice], Any]) -> list[Any]:
        """What `function` returns in each process."""
        return self._exchange(cloudpickle.dumps(function), function)

    def _exchange(self, message: bytes, own_share: Callable[[Any], Any], is_step: bool = False) -> list[Any]:
        """Send `message` to every worker, do this process's share of the work, and gather the answers."""
        for _, _, channel in self._workers:
            try:  # noqa: SIM105  contextlib.suppress is slow, and a dead worker is reported below
                channel.send(message)
            except OSError:
                pass
        self._watch.waiting = [self._own_name]
        try:
            answers = [own_share(self._own)]
        except Exception as error:
            if is_step:
                raise  # a failed step ends the run; after anything else, stay in step with the workers
            answers = [_Raised(error)]
        for name, process, channel in self._workers:
            self._watch.waiting = [name]
            try:
                answer = channel.receive()
            except (EOFError, OSError):
                raise workers.died(name, process) from None
            answers.append(pickle.loads(answer) if answer else None)
        self._watch.waiting = None
        for answer in answers:
            if type(answer) is _Raised:
                raise answer.error
        return answers

    def close_extras(self, **kwargs: Any) -> None:
        self._watch.closed.set()
        for _, _, channel in self._workers:
            channel.counts[CLOSING] = 1
            channel.pipe.close()
        workers.stop([process for _, process, _ in self._workers])
        if self._own:
            self._own.envs.close()


class _Raised:
    def __init__(self, error: BaseException):
        self.error = error


def _serve(name: str, rows: range, seed: int, blocks: list[Any], channel: Channel) -> None:
    """A worker's life. Its first message is the recipe, and it ends when the trainer closes the pipe."""
    part = None
    with contextlib.suppress(EOFError, OSError):
        while True:
            message, answer = channel.receive(), b""
            try:
                if part is None:
                    part = Slice(*workers.settle_in(message, rows, seed + rows.start), rows, blocks, channel.counts)
                elif message:
                    answer = cloudpickle.dumps(pickle.loads(message)(part))
                else:
                    part.step()
            except Exception as error:
                answer = pickle.dumps(_Raised(workers.sendable(name, error)))
            channel.send(answer)
    if part is not None:
        part.envs.close()


def _view(block: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.frombuffer(block, dtype, math.prod(shape)).reshape(shape)
