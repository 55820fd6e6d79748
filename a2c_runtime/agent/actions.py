"""Action heads: from a network's outputs to a distribution, and from its samples to the env's space.

An action is one float32 row: an index for each choice, and for each continuous element a value that
is ±1 at the Box's bounds. Noise is drawn outside, so sampling is a pure function.
"""

import math
from itertools import groupby
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from a2c_runtime.envs.tidy import MOST_INTEGERS_AS_CHOICES
from a2c_runtime.errors import UserError
from a2c_runtime.spaces import choices, parts_of, skeleton, torch_dtype

MASKED_LOGIT = -1e9  # finite, since -inf * 0 is NaN
MOST_LOGITS = 100_000
WIDEST_RESCALED_BOX = 1e6  # wider bounds only stand for "any number"


class Choices:
    """Independent categorical choices of one size. Logits are [B, choices, options]."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    def sample(self, log_exponential: Tensor) -> Tensor:
        return (self.logits - log_exponential.reshape(self.logits.shape)).argmax(2).float()  # the Gumbel-max trick

    def mode(self) -> Tensor:
        return self.logits.argmax(2).float()

    def log_prob_and_entropy(self, action: Tensor) -> tuple[Tensor, Tensor]:
        # Samples go last: kernels are slow over a short last dimension.
        logits = self.logits.flatten(1).T.reshape(*self.logits.shape[1:], -1)
        logits = logits - logits.detach().amax(1, keepdim=True)
        log_probs = logits - logits.exp().sum(1, keepdim=True).log()
        chosen = action.T[:, None] == torch.arange(logits.shape[1], dtype=action.dtype, device=action.device)[:, None]
        log_probs = log_probs.flatten(0, 1)
        return (log_probs * chosen.flatten(0, 1)).sum(0), -(log_probs.exp() * log_probs).sum(0)


class Gaussians:
    """Independent normal distributions. Means are [B, size]."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def sample(self, normal: Tensor) -> Tensor:
        return self.mean + self.log_std.exp() * normal

    def mode(self) -> Tensor:
        return self.mean

    def log_prob_and_entropy(self, action: Tensor) -> tuple[Tensor, Tensor]:
        size = self.mean.shape[1]
        spread = self.log_std.sum() + size / 2 * math.log(2 * math.pi)
        distance = ((action - self.mean).T * (-self.log_std).exp()[:, None]).square().sum(0)
        return -0.5 * distance - spread, (spread + size / 2).expand(distance.shape)


class Distribution:
    """The heads of one action space, as one distribution over [B, action_size] actions."""

    def __init__(self, heads: list[Choices | Gaussians], actions: "Actions") -> None:
        self.heads, self._actions = heads, actions

    def sample(self, noise: Tensor) -> Tensor:
        pieces = _split(noise, self._actions.output_widths)
        return _join([head.sample(piece) for head, piece in zip(self.heads, pieces, strict=True)])

    def mode(self) -> Tensor:
        return _join([head.mode() for head in self.heads])

    def log_prob_and_entropy(self, action: Tensor) -> tuple[Tensor, Tensor]:
        pieces = _split(action, [count for count, _ in self._actions.heads])
        log_probs, entropies = zip(
            *(h.log_prob_and_entropy(a) for h, a in zip(self.heads, pieces, strict=True)), strict=True
        )
        return sum(log_probs[1:], log_probs[0]), sum(entropies[1:], entropies[0])


class Actions(nn.Module):
    def __init__(self, space: spaces.Space, log_std: float = 0.0) -> None:
        super().__init__()
        self.space, self.parts, self.skeleton = space, parts_of(space, "action"), skeleton(space)
        self.decoders = nn.ModuleList(_Decoder(part.space) for part in self.parts)
        self.heads: list[tuple[int, int]] = []  # (elements, options each), with 0 options for a continuous head
        for _, kind in self.parts:
            options = [0] * math.prod(kind.shape) if is_continuous(kind) else choices(kind)[1].tolist()
            self.heads += [(len(list(group)), size) for size, group in groupby(options)]
        self.output_widths = [count * max(options, 1) for count, options in self.heads]
        self.output_size, self.action_size = sum(self.output_widths), sum(count for count, _ in self.heads)
        self.mask_size = sum(count * options for count, options in self.heads)
        if self.mask_size > MOST_LOGITS:
            raise UserError(
                f"the action space has {self.mask_size:,} choices and the limit is {MOST_LOGITS:,}: "
                "wrap the env to split it into a MultiDiscrete"
            )
        self.log_stds = nn.ParameterList(torch.full((n,), float(log_std)) for n, options in self.heads if not options)

    def forward(self, outputs: Tensor, mask: Tensor | None = None) -> Distribution:
        if outputs.shape[1:] != (self.output_size,):
            raise UserError(f"the network's policy output is {list(outputs.shape)}: it must be [B, {self.output_size}]")
        log_stds = iter(self.log_stds)
        masks = None if mask is None else iter(_split(mask, [n * options for n, options in self.heads if options]))
        heads: list[Choices | Gaussians] = []
        for (count, options), output in zip(self.heads, _split(outputs, self.output_widths), strict=True):
            if options:
                logits = torch.where(next(masks), output, MASKED_LOGIT) if masks else output
                heads.append(Choices(logits.reshape(-1, count, options)))
            else:
                heads.append(Gaussians(output, next(log_stds)))
        return Distribution(heads, self)

    def to_env(self, action: Tensor) -> tuple[Tensor, ...]:
        """A tensor for each part of the space, within its bounds and of its dtype."""
        pieces = _split(action, [math.prod(part.space.shape) for part in self.parts])
        return tuple(decode(piece) for decode, piece in zip(self.decoders, pieces, strict=True))

    def units(self) -> tuple[list[float], list[float]]:
        """For each element of an action, the offset and the gain that take it to the env's units."""
        offsets, gains = zip(*(_units(part.space) for part in self.parts), strict=True)
        return np.concatenate(offsets).tolist(), np.concatenate(gains).tolist()

    def draw_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        """Fill [..., output_size] with what `sample` needs."""
        for (_, options), piece in zip(self.heads, _split(noise, self.output_widths), strict=True):
            drawn = piece.contiguous()  # or torch would take the numbers one at a time
            if options:
                # Kept off 0, where the noise would be infinite and could outweigh a mask.
                drawn.uniform_(1e-20, 1 - 1e-7, generator=generator).log_().neg_().log_()
            else:
                drawn.normal_(generator=generator)
            piece.copy_(drawn)


def is_continuous(space: Any) -> bool:
    if not isinstance(space, spaces.Box):
        return False
    return (
        space.dtype.kind == "f"
        or (space.high.astype(float) - space.low.astype(float)).max() >= MOST_INTEGERS_AS_CHOICES
    )


def _units(space: Any) -> tuple[np.ndarray, np.ndarray]:
    if not is_continuous(space):
        return choices(space)[0], np.ones(math.prod(space.shape))
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    bounded = np.maximum(abs(low), abs(high)) <= WIDEST_RESCALED_BOX
    low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
    return (low + high) / 2, (high - low) / 2


class _Decoder(nn.Module):
    """One part of an action, from [B, elements] in the policy's units to the env's."""

    offset: Tensor | None
    gain: Tensor | None
    low: Tensor
    high: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.shape, self.dtype, self.continuous = space.shape, torch_dtype(space.dtype), is_continuous(space)
        self.exact = torch.float32 if self.dtype in (torch.float16, torch.float32) else torch.float64
        offset, gain = _units(space)
        tables = {"offset": offset if offset.any() else None, "gain": gain if (gain != 1).any() else None}
        if self.continuous:
            tables.update(low=space.low.ravel().astype(float), high=space.high.ravel().astype(float))
        for name, table in tables.items():
            self.register_buffer(
                name, None if table is None else torch.tensor(table, dtype=self.exact), persistent=False
            )

    def forward(self, action: Tensor) -> Tensor:
        action = action if self.gain is None else action * self.gain
        action = action if self.offset is None else action + self.offset
        if self.continuous:
            action = (
                (action if self.dtype.is_floating_point else action.round()).to(self.exact).clamp(self.low, self.high)
            )
        return action.to(self.dtype).reshape(-1, *self.shape)


def _split(rows: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
    return (rows,) if len(widths) == 1 else rows.split(widths, -1)


def _join(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
