"""From a network's outputs to a distribution over actions, and from its samples to the env's space.

An action is one float32 row: an index for each choice, and for each continuous element a value that
is ±1 at the Box's bounds. If it has only one, 0 is still inside it.
"""

import math
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, distributions, nn

from a2c_runtime.errors import UserError
from a2c_runtime.spaces import action_groups, choices, is_continuous, parts_of, skeleton, torch_dtype

MASKED_LOGIT = -1e9  # finite, since -inf * 0 is NaN
MOST_LOGITS = 100_000
OPEN_BOUND = 1e15  # one this far out only stands for "any number"
FORMAT_1_OPEN_BOUND = 1e6


class Distribution(Protocol):
    """What is used of torch.distributions' interface. `log_prob` and `entropy` give one number for each row."""

    def sample(self, *args: Any, **kwargs: Any) -> Tensor: ...

    def log_prob(self, value: Tensor) -> Tensor: ...

    def entropy(self) -> Tensor: ...


def greedy(policy: Any) -> Tensor:
    """The mode; for a transformed distribution, its base's, transformed; for one that has no mode, the mean."""
    if isinstance(policy, distributions.Independent):
        return greedy(policy.base_dist)
    if isinstance(policy, distributions.Beta):  # its mode is NaN, or at a bound, while it is still wide
        return policy.mean
    if isinstance(policy, distributions.TransformedDistribution):
        return distributions.ComposeTransform(policy.transforms)(greedy(policy.base_dist))
    for name in ("mode", "mean"):
        if getattr(type(policy), name, None) is not getattr(distributions.Distribution, name) and hasattr(policy, name):
            value = getattr(policy, name)
            return value() if callable(value) else value
    raise UserError(f"the policy's {type(policy).__name__} has neither a mode nor a mean to act on: give it a mode")


class Choices:
    """Independent categorical choices of one size. Logits are [B, choices, options]."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    def sample(self, _: Tensor | None = None) -> Tensor:
        gumbel = -torch.empty_like(self.logits).exponential_().log()
        return (self.logits + gumbel).argmax(2).float()

    @property
    def mode(self) -> Tensor:
        return self.logits.argmax(2).float()

    def log_prob(self, action: Tensor) -> Tensor:
        options = torch.arange(self.logits.shape[2], dtype=action.dtype, device=action.device)
        return torch.where(action.T[:, None] == options[:, None], self._log_probs, 0).sum((0, 1))

    def entropy(self) -> Tensor:
        return -(self._log_probs.exp() * self._log_probs).sum((0, 1))

    @cached_property
    def _log_probs(self) -> Tensor:
        """[choices, options, B], as torch's kernels are slow over a short last dimension."""
        return self.logits.permute(1, 2, 0).log_softmax(1)


class Gaussians:
    """Independent normal distributions. Means are [B, size]."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mode = self.mean = mean
        self.log_std = log_std

    def sample(self, noise: Tensor | None = None) -> Tensor:
        return self.mean + self.log_std.exp() * (torch.randn_like(self.mean) if noise is None else noise)

    def log_prob(self, action: Tensor) -> Tensor:
        distance = ((action - self.mean).T * (-self.log_std).exp()[:, None]).square().sum(0)
        return -0.5 * distance - self._log_normaliser()

    def entropy(self) -> Tensor:
        return (self._log_normaliser() + len(self.log_std) / 2).expand(len(self.mean))

    @property
    def stddev(self) -> Tensor:
        return self.log_std.exp().expand_as(self.mean)

    def _log_normaliser(self) -> Tensor:
        return self.log_std.sum() + len(self.log_std) / 2 * math.log(2 * math.pi)


class Joint:
    """The groups of one action space, as one distribution over [B, action_size] actions."""

    def __init__(self, factors: list[Choices | Gaussians], widths: list[int]) -> None:
        self.factors, self._widths = factors, widths

    def sample(self, noise: Tensor | None = None) -> Tensor:
        """`noise`, shaped like the action, stands in for the standard normal draws of continuous elements."""
        pieces = [None] * len(self.factors) if noise is None else _split(noise, self._widths)
        return _join([factor.sample(piece) for factor, piece in zip(self.factors, pieces, strict=True)]).detach()

    @property
    def mode(self) -> Tensor:
        return _join([factor.mode for factor in self.factors])

    def log_prob(self, value: Tensor) -> Tensor:
        first, *others = (f.log_prob(piece) for f, piece in zip(self.factors, _split(value, self._widths), strict=True))
        return sum(others, first)

    def entropy(self) -> Tensor:
        first, *others = (factor.entropy() for factor in self.factors)
        return sum(others, first)


class Actions(nn.Module):
    def __init__(self, space: spaces.Space, log_std: float = 0.0) -> None:
        super().__init__()
        self.space, self.parts, self.skeleton = space, parts_of(space, "action"), skeleton(space)
        self.decoders = nn.ModuleList(_Decoder(part.space) for part in self.parts)
        self.groups = action_groups(space)
        self.output_widths = [count * max(options, 1) for count, options in self.groups]
        self.output_size, self.action_size = sum(self.output_widths), sum(count for count, _ in self.groups)
        self.mask_size = sum(count * options for count, options in self.groups)
        if self.mask_size > MOST_LOGITS:
            raise UserError(
                f"the action space has {self.mask_size:,} choices and the limit is {MOST_LOGITS:,}: "
                "wrap the env to split it into a MultiDiscrete"
            )
        self.log_stds = nn.ParameterList(torch.full((n,), float(log_std)) for n, options in self.groups if not options)
        self.fits_any_box = nn.Buffer(torch.tensor(True))  # format 1 left wide and one-sided Boxes unscaled
        self.register_load_state_dict_post_hook(_follow_saved_units)

    def forward(self, outputs: Tensor, mask: Tensor | None = None) -> Joint:
        if outputs.shape[1:] != (self.output_size,):
            raise UserError(f"the network's policy output is {list(outputs.shape)}: it must be [B, {self.output_size}]")
        log_stds = iter(self.log_stds)
        masks = None if mask is None else iter(_split(mask, [n * options for n, options in self.groups if options]))
        factors: list[Choices | Gaussians] = []
        for (count, options), output in zip(self.groups, _split(outputs, self.output_widths), strict=True):
            if options:
                logits = torch.where(next(masks), output, MASKED_LOGIT) if masks else output
                factors.append(Choices(logits.reshape(-1, count, options)))
            else:
                factors.append(Gaussians(output, next(log_stds)))
        return Joint(factors, [count for count, _ in self.groups])

    def to_env(self, action: Tensor) -> tuple[Tensor, ...]:
        """A tensor for each part of the space, within its bounds and of its dtype."""
        pieces = _split(action.reshape(-1, self.action_size), [math.prod(part.space.shape) for part in self.parts])
        return tuple(decode(piece) for decode, piece in zip(self.decoders, pieces, strict=True))

    def units(self) -> tuple[list[float], list[float]]:
        """For each element of an action, the offset and the gain that take it to the env's units."""
        offsets, gains = zip(*(_units(part.space, bool(self.fits_any_box)) for part in self.parts), strict=True)
        return np.concatenate(offsets).tolist(), np.concatenate(gains).tolist()


def _follow_saved_units(actions: Any, _: Any) -> None:
    for decoder, part in zip(actions.decoders, actions.parts, strict=True):
        if decoder.fits_any_box != bool(actions.fits_any_box):
            decoder.set_units(part.space, not decoder.fits_any_box, actions.fits_any_box.device)


def _units(space: Any, fits_any_box: bool) -> tuple[np.ndarray, np.ndarray]:
    if not is_continuous(space):
        return choices(space)[0], np.ones(math.prod(space.shape))
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    if fits_any_box:
        low, high = _explored_range(low, high, space.dtype)
    else:
        bounded = np.maximum(abs(low), abs(high)) <= FORMAT_1_OPEN_BOUND
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
    return low / 2 + high / 2, high / 2 - low / 2


def _explored_range(low: np.ndarray, high: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The bounds. If one is open: -1 to 1 where the Box holds that, and otherwise a stretch next to the other."""
    is_long_integer = dtype.kind in "iu" and dtype.itemsize >= 4  # Gymnasium turns inf into the largest integer
    far = min(OPEN_BOUND, np.iinfo(dtype).max - 2) if is_long_integer else OPEN_BOUND
    is_open = ((low <= -far) | (high >= far)) & (high / 2 - low / 2 >= far / 4)
    width = np.maximum(2, np.maximum(low, -high) / 5)  # a bound far from 0 hints at the unit
    start = np.where(low > -1, low, np.where(high < 1, high - width, -1))
    return np.where(is_open, start, low), np.where(is_open, np.minimum(start + width, high), high)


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
        self.set_units(space, True)

    def set_units(self, space: Any, fits_any_box: bool, device: torch.device | None = None) -> None:
        self.fits_any_box = fits_any_box
        offset, gain = _units(space, fits_any_box)
        tables = {"offset": offset if offset.any() else None, "gain": gain if (gain != 1).any() else None}
        if self.continuous:
            tables.update(low=space.low.ravel().astype(float), high=space.high.ravel().astype(float))
        for name, table in tables.items():
            self.register_buffer(
                name, None if table is None else torch.tensor(table, dtype=self.exact, device=device), persistent=False
            )

    def forward(self, action: Tensor) -> Tensor:
        action = action if self.gain is None else action * self.gain
        action = action if self.offset is None else action + self.offset
        if self.continuous:
            action = action if self.dtype.is_floating_point else action.round()
            action = action.to(self.exact).clamp(self.low, self.high)
        return action.to(self.dtype).reshape(action.shape[0], *self.shape)


def _split(rows: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
    return (rows,) if len(widths) == 1 else rows.split(widths, -1)


def _join(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
