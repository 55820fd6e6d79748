"""The two signatures that a policy is exported with. Each is a thin module around the agent that was trained."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.distributions import Categorical

from a2c_runtime.agent.actions import Choices, greedy
from a2c_runtime.envs.buffers import Stored
from a2c_runtime.errors import UserError
from a2c_runtime.policy.policy import Memory, greedy_action, memory_size, state_value
from a2c_runtime.spaces import Part, storage_dtype, torch_dtype


class Input(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of one row
    dtype: torch.dtype


class Signature(nn.Module):
    """`forward` takes a batch for each of `inputs`, the observation's parts first, and returns `outputs`."""

    inputs: list[Input]
    outputs: list[str]

    def __init__(self, agent: Any, value: bool) -> None:
        super().__init__()
        if value and not agent.has_critic:
            raise UserError("this policy was trained without a critic, so it has no value to export: leave out --value")
        self.agent, self.value = agent, value
        self.parts: list[Part] = agent.observations.parts

    def stored(self, batches: tuple[Tensor, ...], mask: Tensor | None = None) -> Stored:
        parts = tuple(
            batch.reshape(batch.shape[0], *part.space.shape).to(torch_dtype(storage_dtype(part.space)))
            for part, batch in zip(self.parts, batches, strict=False)
        )
        if self.agent.actions.mask_size and (observed := self.observed_mask()):
            mask = torch.cat([parts[n].reshape(-1, math.prod(self.parts[n].space.shape)) != 0 for n in observed], 1)
        return Stored(parts, mask)

    def observed_mask(self) -> list[int]:
        return [n for n, part in enumerate(self.parts) if part.path[:1] == ("action_mask",)]

    def values(self, obs: Stored, memory: Memory = None) -> tuple[Tensor, ...]:
        return (state_value(self.agent, obs, memory),) if self.value else ()


class PlainSignature(Signature):
    """Observations as the env gives them, and greedy actions as it takes them."""

    def __init__(self, agent: Any, value: bool, action_mask: bool) -> None:
        super().__init__(agent, value)
        self.inputs = [Input(_dotted("obs", *p.path), p.space.shape, torch_dtype(p.space.dtype)) for p in self.parts]
        self.outputs = [_dotted("action", *part.path) for part in agent.actions.parts] + ["value"] * value
        self.takes_mask = action_mask and not self.observed_mask()
        if self.takes_mask:
            if not agent.actions.mask_size:
                raise UserError("continuous actions cannot be masked: leave out --action-mask")
            self.inputs.append(Input("action_mask", (agent.actions.mask_size,), torch.bool))
        if size := memory_size(agent):
            self.inputs.append(Input("state", (size,), torch.float32))
            self.outputs.append("next_state")

    def forward(self, *batches: Tensor) -> tuple[Tensor, ...]:
        obs = self.stored(batches, batches[len(self.parts)] if self.takes_mask else None)
        memory = batches[-1] if memory_size(self.agent) else None
        actions, next_memory = greedy_action(self.agent, obs, memory)
        return *actions, *self.values(obs, memory), *(() if next_memory is None else (next_memory,))


class GodotSignature(Signature):
    """What the Godot RL Agents plugin loads: a flat float32 input for each key, and every head in one output."""

    def __init__(self, agent: Any, value: bool, action_mask: bool) -> None:
        super().__init__(agent, value)
        if memory_size(agent):
            raise UserError("--format godot cannot carry this policy's memory between steps: export with --format onnx")
        if action_mask:
            raise UserError("the Godot plugin passes only observations: put the mask in get_obs() as 'action_mask'")
        for part in agent.actions.parts:
            if not _plugin_can_give(part.space):
                raise UserError(
                    f"the Godot plugin gives choices counted from 0 and numbers from -1 to 1, not {part.space}: "
                    "train with such an action space, or export with --format onnx"
                )
        self.inputs = [Input(_godot_key(part), (math.prod(part.space.shape),), torch.float32) for part in self.parts]
        self.inputs.append(Input("state_ins", (), torch.float32))
        self.outputs = ["output", "state_outs"] + ["value"] * value

    def forward(self, *batches: Tensor) -> tuple[Tensor, ...]:
        obs, slots = self.stored(batches), []
        policy = self.agent(obs)[0]
        for factor in getattr(policy, "factors", [policy]):
            if isinstance(factor, Choices | Categorical):
                # Older plugins choose 0 when every logit is negative. A shift changes neither argmax nor softmax.
                slots.append((factor.logits - factor.logits.amax(-1, keepdim=True) + 1).flatten(1))
                continue
            slots.append(greedy(factor).clamp(-1.0, 1.0))
            if self.agent.actions.mask_size:  # beside a discrete head, the plugin steps over a log-std for each mean
                slots.append(factor.stddev.log())
        return torch.cat(slots, 1), batches[-1].clone(), *self.values(obs)


FORMATS = {"onnx": PlainSignature, "godot": GodotSignature}


def _dotted(*path: str | int) -> str:
    return ".".join(map(str, path))


def _godot_key(part: Part) -> str:
    return _dotted(*part.path) if part.path and isinstance(part.path[0], str) else _dotted("obs", *part.path)


def _plugin_can_give(space: Any) -> bool:
    if isinstance(space, spaces.Box):
        return space.dtype.kind == "f" and bool((space.low == -1).all() and (space.high == 1).all())
    return not np.any(getattr(space, "start", 0))
