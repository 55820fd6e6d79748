"""From an env's observations, as they are stored, to what a network takes."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from a2c_runtime.agent.normalisers import AddUp, Standardiser
from a2c_runtime.base.trees import with_leaves
from a2c_runtime.envs.buffers import Stored
from a2c_runtime.errors import UserError
from a2c_runtime.spaces import choices, parts_of, skeleton

SMALLEST_IMAGE_SIDE = 16  # a smaller grid learns better, and far faster, as a vector
MOST_CATEGORIES = 100_000


class Features(NamedTuple):
    """What a network is given."""

    vector: Tensor  # [B, vector_size]: Box parts flattened and normalised, then the other parts as scaled one-hots
    images: list[Tensor]  # each [B, C, H, W], in 0..1 where the space has bounds
    raw: Any  # the observation nested as the env nests it, with integers as int64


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
        self.images = [(n, *layout, _brightest(s)) for n, s in enumerate(kinds) if (layout := image_layout(s))]
        self.boxes = [n for n, s in enumerate(kinds) if isinstance(s, spaces.Box) and not image_layout(s)]
        self.bits = [n for n, s in enumerate(kinds) if isinstance(s, spaces.MultiBinary)]
        self.discrete = [n for n, s in enumerate(kinds) if isinstance(s, spaces.Discrete | spaces.MultiDiscrete)]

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
        self.standardiser = Standardiser(box_size) if normalise and box_size else None
        self.vector_size = box_size + bit_size + one_hot_size
        self.image_shapes = [shape for _, shape, _, _ in self.images]

    def forward(self, obs: Stored) -> Features:
        pieces = []
        if self.boxes:
            pieces.append(self.standardiser(self.box_rows(obs)) if self.standardiser else self.box_rows(obs))
        if self.bits:
            pieces.append(_side_by_side(obs, self.bits, torch.float32))
        if self.discrete:
            values = _side_by_side(obs, self.discrete, torch.int64)
            values = values if values.shape[1] == 1 else values.index_select(1, self.columns)
            pieces.append((values == self.categories) * self.heights)
        vector = _joined(pieces) if pieces else torch.zeros(obs.parts[0].shape[0], 0, device=obs.parts[0].device)
        images = []
        for n, shape, channels_last, brightest in self.images:
            pixels = (obs.parts[n].movedim(-1, -3) if channels_last else obs.parts[n]).reshape(-1, *shape)
            # The shape is [B, C, H, W] either way, but convolutions are quicker with channels last in memory.
            floats = pixels.movedim(1, 3).contiguous().to(torch.float32, copy=True)
            images.append(floats.mul_(1 / brightest).movedim(3, 1))
        return Features(vector, images, with_leaves(self.skeleton, obs.parts))

    def box_rows(self, obs: Stored) -> Tensor:
        return _side_by_side(obs, self.boxes, torch.float32)

    def update(self, obs: Stored, valid: Tensor, add_up: AddUp) -> None:
        if self.standardiser:
            self.standardiser.update(self.box_rows(obs), valid, add_up)


def _brightest(space: Any) -> float:
    largest = float(max(abs(float(space.low.min())), abs(float(space.high.max()))))
    return largest if 0 < largest <= 65535 else 1.0


def _side_by_side(obs: Stored, indices: list[int], dtype: torch.dtype) -> Tensor:
    return _joined([obs.parts[n].reshape(-1, max(1, math.prod(obs.parts[n].shape[1:]))).to(dtype) for n in indices])


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
