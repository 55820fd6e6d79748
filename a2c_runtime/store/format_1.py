"""Bring the agent of a format 1 checkpoint up to date, so that it acts as it did."""

import math
from typing import Any

import torch
from torch import Tensor, nn

VARIANCE_FLOOR = 1e-8  # that format 1 added before dividing


def upgraded(checkpoint: dict[str, Any], agent: nn.Module) -> tuple[dict[str, Tensor], list[str]]:
    """Its state and architecture. What format 1 lacks is as in `agent`, which must be untrained, or is set here."""
    state, layers, fresh = dict(checkpoint["agent"]), list(checkpoint["architecture"]), agent.state_dict()
    for path, layer in agent.named_modules():
        kind = type(layer).__name__
        if not type(layer).__module__.startswith("a2c_runtime.agent."):
            continue
        if kind == "Standardiser" and f"{path}.variance" in state:
            variance = state[f"{path}.variance"] = state[f"{path}.variance"] + VARIANCE_FLOOR
            state[f"{path}.weight"] = state[f"{path}.count"].expand_as(variance)
        elif kind == "Observations":
            state[f"{path}.keeps_digits"] = torch.tensor(False)
            layers += [f"{name}: {type(x).__name__}" for name, x in layer.named_modules(prefix=path) if "image" in name]
        elif kind == "ImageScale":  # divided by the Box's bound for good
            state |= {f"{path}.adapts": torch.tensor(False), f"{path}.limit": torch.tensor(math.inf)}
        elif kind == "Actions":
            state[f"{path}.fits_any_box"] = torch.tensor(False)
        state = {f"{path}.{name}": fresh[f"{path}.{name}"] for name in layer.state_dict()} | state
    return state, layers
