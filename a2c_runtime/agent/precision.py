"""--bf16: a CNN's gradient in bfloat16."""

from functools import partial

import torch
from torch import Tensor, nn


def train_convolutions_in_bf16(agent: nn.Module) -> None:
    """Applies to each nn.Sequential that holds a convolution, while it is in training mode."""
    for module in agent.modules():
        if isinstance(module, nn.Sequential) and any(isinstance(layer, nn.Conv2d) for layer in module):
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _forward(layers: nn.Sequential, images: Tensor) -> Tensor:
    if not layers.training:
        return type(layers).forward(layers, images)
    with torch.autocast(images.device.type, torch.bfloat16):
        return type(layers).forward(layers, images).float()
