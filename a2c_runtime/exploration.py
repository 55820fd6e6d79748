"""The noise that turns a policy into sampled actions, drawn ahead for a whole rollout."""

from typing import Any

import torch

from a2c_runtime.agent.actions import Actions

NUMBERS_AT_ONCE = 1 << 14  # small rollouts share a draw, which costs more to start than to fill


class Exploration:
    def __init__(
        self,
        actions: Actions,
        shape: tuple[int, int],
        correlation: float,
        device: torch.device,
        generator: torch.Generator,
    ) -> None:
        self.actions, self.generator = actions, generator
        self.noise = torch.zeros(*shape, actions.output_size, device=device)
        self._ahead = self.noise.new_zeros(max(1, NUMBERS_AT_ONCE // self.noise.numel()), *self.noise.shape)
        self._unused: list[Any] = []
        # NumPy copies a small array in a fraction of torch's time.
        self._target, self._draws = (x.numpy() if x.is_cpu else x for x in (self.noise, self._ahead))
        self._kept = None
        if correlation:
            continuous = [not options for count, options in actions.heads for _ in range(count * max(options, 1))]
            self._kept = correlation * torch.tensor(continuous, device=device)
            actions.draw_noise(self.noise, generator)

    def draw(self) -> None:
        """Refill `noise`, which is [T, N, output_size]."""
        if not self._unused:
            self.actions.draw_noise(self._ahead, self.generator)
            if self._kept is not None:
                # Each step's noise is still standard normal, but it drifts instead of jittering.
                last = self.noise[-1]
                for row in self._ahead.mul_((1 - self._kept.square()).sqrt()).flatten(0, 1):
                    last = row.addcmul_(last, self._kept)
            self._unused = list(self._draws)[::-1]
        self._target[...] = self._unused.pop()
