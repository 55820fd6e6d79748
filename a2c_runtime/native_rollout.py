"""A rollout of native envs on a CPU as one call of machine code. A tile of envs takes all its steps on one thread."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from a2c_runtime.capture import calls
from a2c_runtime.capture.captured import Captured

if TYPE_CHECKING:
    from a2c_runtime.envs.native.vector import NativeEnvs
    from a2c_runtime.rollout import Rollout


class NativeRollout:
    def __init__(self, rollout: "Rollout") -> None:
        self.rollout = rollout
        self._envs = cast("NativeEnvs", rollout.envs)
        self._obs = rollout.seen.buffers[0].array
        self._outcomes = [tensor.numpy() for tensor in rollout.outcomes]
        self._saved = [(array, array.copy()) for array in self._envs.memory]
        self._raised = np.zeros(1, np.int64)
        self._act: Captured | None = None
        self._version = 0
        self._run: Callable[[], None] | None = None

    def collect(self, act: Callable) -> bool:
        """False if the rollout is left, from where it began, to the step-by-step loop."""
        if not isinstance(act, Captured):
            self._act = self._run = None
        elif act is not self._act or act.version() != self._version:
            self._run = self._link(act)
            self._act, self._version = act, act.version()
        if self._run:
            self._run()
            if not self._raised[0]:
                rewards, terminated, truncated, valid = self._outcomes
                self.rollout.episodes.add(rewards.copy(), terminated | truncated, valid.copy())
                return True
            # The same steps will fail there too, where the cause can be named.
            for array, saved in self._saved:
                array[...] = saved
            self._obs[-1], self._run = self._obs[0], None
        self.rollout.live[-1] = ~self._envs.ended()
        return False

    def _link(self, act: Captured) -> Callable[[], None] | None:
        rollout, rounds = self.rollout, []
        for t in (0, min(1, rollout.num_steps - 1)):
            outputs = rollout.taken.tensor[t], (torch.from_numpy(self._envs.actions),)
            tiles: Any = act.in_tiles((rollout.seen.stored(t), rollout.noise[t]), outputs)
            if not tiles or not calls.are_machine_code([call for _, call in tiles]):
                return None
            rounds.append([(call, self._step(t, envs)) for envs, call in tiles])
        work = []
        for (envs, _), first, second in zip(tiles, *rounds, strict=True):
            copies = [(saved, array) for array, saved in self._saved] + [(self._obs[0], self._obs[-1])]
            begin = [calls.copy(target[envs], source[envs]) for target, source in copies]
            work.append(calls.in_turn([*begin, calls.repeated(first, second, rollout.num_steps)]))
        return act.owner.workers.share(work)

    def _step(self, t: int, envs: slice) -> Any:
        record = [self._obs[t + 1, envs], *(array[t, envs] for array in self._outcomes)]
        return calls.from_numba(self._envs.kernel.address, self._raised, self._envs.table(envs, record), self._envs)
