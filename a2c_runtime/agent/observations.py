"""From an env's observations, as they are stored, to what a network takes."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from a2c_runtime.agent.moments import AddUp
from a2c_runtime.agent.normalisers import ImageScale, Standardiser
from a2c_runtime.base.trees import with_leaves
from a2c_runtime.envs.buffers import Stored
from a2c_runtime.errors import UserError
from a2c_runtime.spaces import Part, choices, parts_of, skeleton

SMALLEST_IMAGE_SIDE = 16  # a smaller grid learns better, and far faster, as a vector
MOST_CATEGORIES = 100_000
FITTED_PIXELS, FEWEST_FITTED_IMAGES = 2**18, 32  # of a rollout, which an image's scale is fitted to
MOST_LINES = 6  # that describe one part each


class Features(NamedTuple):
    """What a network is given."""

    vector: Tensor  # [B, vector_size]: Box parts flattened and normalised, then the other parts as scaled one-hots
    images: list[Tensor]  # each [B, C, H, W], normalised
    raw: Any  # the observation nested as the env nests it, with floats as float32 and integers as int64


def image_layout(space: Any) -> tuple[tuple[int, int, int], bool] | None:
    """((C, H, W), whether channels come last) if `space` holds an image or a stack of them."""
    shape = space.shape
    if not isinstance(space, spaces.Box) or len(shape) not in ((2, 3, 4) if space.dtype == np.uint8 else (3, 4)):
        return None
    last = len(shape) > 2 and shape[-1] < shape[-3]
    height, width = shape[-3:-1] if last else shape[-2:]
    if min(height, width) < SMALLEST_IMAGE_SIDE:
        return None
    return (math.prod(shape) // (height * width), height, width), last


class Observations(nn.Module):
    columns: Tensor
    categories: Tensor
    heights: Tensor

    def __init__(self, space: spaces.Space, normalise: bool) -> None:
        super().__init__()
        self.space, self.parts, self.skeleton = space, parts_of(space, "observation"), skeleton(space)
        kinds = [part.space for part in self.parts]
        filled = [(n, s) for n, s in enumerate(kinds) if math.prod(s.shape)]
        self.images = [(n, *layout) for n, s in filled if (layout := image_layout(s))]
        self.boxes = [n for n, s in filled if isinstance(s, spaces.Box) and not image_layout(s)]
        self.bits = [n for n, s in filled if isinstance(s, spaces.MultiBinary)]
        self.discrete = [n for n, s in filled if isinstance(s, spaces.Discrete | spaces.MultiDiscrete)]

        elements = [pair for n in self.discrete for pair in zip(*choices(kinds[n]), strict=True)]
        one_hot_size = sum(int(count) for _, count in elements)
        if one_hot_size > MOST_CATEGORIES:
            raise UserError(
                f"the observation space has {one_hot_size:,} discrete values and the limit is {MOST_CATEGORIES:,}: "
                "drop that part with --obs-keys, or wrap the env to give it as a Box"
            )
        columns = [column for column, (_, count) in enumerate(elements) for _ in range(count)]
        categories = [value for first, count in elements for value in range(first, first + count)]
        self.register_buffer("columns", torch.tensor(columns, dtype=torch.int64), persistent=False)
        self.register_buffer("categories", torch.tensor(categories, dtype=torch.int64), persistent=False)
        # With a mean square of 1, like the standardised parts, or one among hundreds would be lost in the first layer.
        heights = [math.sqrt(count) for _, count in elements for _ in range(count)]
        self.register_buffer("heights", torch.tensor(heights), persistent=False)

        box_size, bit_size = (sum(math.prod(kinds[n].shape) for n in group) for group in (self.boxes, self.bits))
        self.box_dtype = _exact_dtype([kinds[n] for n in self.boxes])
        self.standardiser = Standardiser(box_size, self.box_dtype) if normalise and box_size else None
        self.vector_size = box_size + bit_size + one_hot_size
        self.image_shapes = [shape for _, shape, _ in self.images]
        self.image_scales = nn.ModuleList(
            ImageScale((h, w, c), _exact_dtype([kinds[n]]), _brightest(kinds[n]), kinds[n].dtype != np.uint8, normalise)
            for n, (c, h, w), _ in self.images
        )
        self.keeps_digits = nn.Buffer(torch.tensor(True))  # or Boxes are rounded to float32, as format 1 had them

        # Even float64 drops the last digits of a large int64, such as a time in nanoseconds.
        self.long_integers = [n for n, s in filled if normalise and _has_long_integers(s)]
        for n in self.long_integers:
            self.register_buffer(f"origin_{n}", torch.zeros(kinds[n].shape, dtype=torch.int64))
        self.has_origins = nn.Buffer(torch.tensor(False)) if self.long_integers else None

    def forward(self, obs: Stored) -> Features:
        pieces = []
        if self.boxes:
            pieces.append(self.standardiser(self.box_rows(obs)) if self.standardiser else self.box_rows(obs).float())
        if self.bits:
            pieces.append(_side_by_side([obs.parts[n] for n in self.bits], torch.float32))
        if self.discrete:
            values = _side_by_side([obs.parts[n] for n in self.discrete], torch.int64)
            values = values if values.shape[1] == 1 else values.index_select(1, self.columns)
            pieces.append((values == self.categories) * self.heights)
        vector = _joined(pieces) if pieces else torch.zeros(obs.parts[0].shape[0], 0, device=obs.parts[0].device)
        # The shape is [B, C, H, W] either way, but convolutions are quicker with channels last in memory.
        images = [
            scale(self._pixels(obs.parts[n], n, *layout).contiguous()).movedim(3, 1)
            for scale, (n, *layout) in zip(self.image_scales, self.images, strict=True)
        ]
        raw = [part.float() if part.dtype == torch.float64 else part for part in obs.parts]
        return Features(vector, images, with_leaves(self.skeleton, raw))

    def box_rows(self, obs: Stored) -> Tensor:
        return _side_by_side([self._numbers(obs.parts[n], n) for n in self.boxes], self.box_dtype)

    def update(self, obs: Stored, valid: Tensor, add_up: AddUp) -> None:
        if self.has_origins is not None:
            self._choose_origins(obs, self.has_origins, add_up)
        if self.standardiser:
            self.standardiser.update(self.box_rows(obs), valid, add_up)
        for scale, (n, shape, channels_last) in zip(self.image_scales, self.images, strict=True):
            wanted = max(FEWEST_FITTED_IMAGES, FITTED_PIXELS // math.prod(shape))
            stride = len(valid) // wanted | 1  # odd, so as not to pick one env's rows only
            pixels = self._pixels(obs.parts[n][::stride], n, shape, channels_last)
            scale.update(pixels, valid[::stride], add_up)  # type: ignore[operator]

    def describe(self) -> list[str]:
        """A line on how each part is encoded; or, if there are many parts, on each encoding."""
        encodings = [self._encoding(n) for n in range(len(self.parts))]
        if len(self.parts) <= MOST_LINES:
            return [f"{_name(p)} {_kind(p.space)}: {how}" for p, how in zip(self.parts, encodings, strict=True)]
        lines = []
        for encoding in dict.fromkeys(encodings):
            names = [_name(part) for part, how in zip(self.parts, encodings, strict=True) if how == encoding]
            lines.append(", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "") + f": {encoding}")
        return lines

    def _encoding(self, n: int) -> str:
        for scale, (index, (channels, height, width), _) in zip(self.image_scales, self.images, strict=True):
            if index == n:
                fitted = "standardised" if scale.by_cell else "scaled to the range seen"
                how = fitted if scale.adapts else f"divided by {_brightest(self.parts[n].space):g}"
                return f"{height}x{width} image with {channels} channel{'s' * (channels > 1)}, {how}"
        if n in self.boxes:
            return "vector, standardised" if self.standardiser else "vector, as it is"
        return "bits" if n in self.bits else "one-hot" if n in self.discrete else "empty"

    def _numbers(self, batch: Tensor, n: int) -> Tensor:
        """Part `n` in a dtype that holds its signal."""
        if _exact_dtype([self.parts[n].space]) == torch.float32:
            return batch
        batch = batch - self.get_buffer(f"origin_{n}") if n in self.long_integers else batch
        return torch.where(self.keeps_digits, batch.double(), batch.float().double())

    def _pixels(self, batch: Tensor, n: int, shape: Any, channels_last: Any) -> Tensor:
        """As [B, H, W, C]."""
        batch = self._numbers(batch, n)
        return (batch.movedim(-1, -3) if channels_last else batch).reshape(-1, *shape).movedim(1, 3)

    def _choose_origins(self, obs: Stored, has_origins: Tensor, add_up: AddUp) -> None:
        """Once, near the first observations: the middle one of three, in case one is stray."""
        for n in self.long_integers:
            origin, batch = self.get_buffer(f"origin_{n}"), obs.parts[n]
            a, b, c = (batch[row].double() for row in (0, len(batch) // 2, -1))
            middle = torch.maximum(torch.minimum(a, b), torch.minimum(torch.maximum(a, b), c))
            total, ranks = add_up(middle, middle.new_ones(()))
            near = (total / ranks).clamp(-(2.0**63), 2.0**63 - 1024)
            is_needed = ~has_origins & self.keeps_digits & (near.abs() > 2.0**52)
            origin.copy_(torch.where(is_needed, near.long(), origin))
        has_origins.fill_(True)


def _name(part: Part) -> str:
    return ".".join(map(str, ("obs", *part.path)))


def _kind(space: Any) -> str:
    if isinstance(space, spaces.Discrete):
        return f"Discrete({space.n})"
    return f"{space.dtype if isinstance(space, spaces.Box) else type(space).__name__}{list(space.shape)}"


def _exact_dtype(boxes: list[Any]) -> torch.dtype:
    return torch.float32 if all(np.can_cast(box.dtype, np.float32) for box in boxes) else torch.float64


def _has_long_integers(space: Any) -> bool:
    return isinstance(space, spaces.Box) and space.dtype.kind in "iu" and space.dtype.itemsize == 8


def _brightest(space: Any) -> float:
    largest = float(max(abs(float(space.low.min())), abs(float(space.high.max()))))
    return largest if 0 < largest <= 65535 else 1.0


def _side_by_side(batches: list[Tensor], dtype: torch.dtype) -> Tensor:
    return _joined([batch.reshape(-1, math.prod(batch.shape[1:])).to(dtype) for batch in batches])


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
