"""Episodes of envs that run on a GPU, added up there so that no step waits for it."""

import numpy as np
import torch
from torch import Tensor

from a2c_runtime.envs.episodes import RECENT, Episodes


class GpuEpisodes(Episodes):
    """A step is only tensor operations on `state`, so a CUDA graph can hold it."""

    def __init__(self, num_envs: int, device: torch.device) -> None:
        super().__init__(num_envs)
        shapes = (2, num_envs), (2,), (), (), (RECENT + 1,)
        self.state = [torch.zeros(shape, dtype=torch.float64, device=device) for shape in shapes]
        self._so_far, self._totals, self._ended, self._steps, self._latest = self.state

    def add_step(self, rewards: Tensor, ended: Tensor, valid: Tensor) -> None:
        so_far, ended = self._so_far + torch.stack([rewards * valid, valid.float()]), ended & valid
        order = ended.cumsum(0)
        # `_latest` is a ring, with one more place at its end for all that it does not keep.
        kept = ended & (order > order[-1] - RECENT)
        places = torch.where(kept, (self._ended.long() + order - 1) % RECENT, RECENT)
        self._latest.scatter_(0, places, torch.where(kept, so_far[0], 0))
        self._totals.add_(torch.where(ended, so_far, 0).sum(1))
        self._so_far.copy_(torch.where(ended, 0, so_far))
        self._ended.add_(order[-1])
        self._steps.add_(valid.sum())

    def take_valid_steps(self) -> Tensor:
        steps = self._steps.clone()
        self._steps.zero_()
        return steps

    def abandon_unfinished(self) -> None:
        self._so_far.zero_()

    def _tally(self) -> None:
        returns, lengths, ended, *latest = torch.cat([self._totals, self._ended[None], self._latest[:RECENT]]).tolist()
        if count := int(ended):
            self._note_ended(count, returns, lengths, np.roll(latest, -count)[-count:].tolist())
            self._totals.zero_()
            self._ended.zero_()
