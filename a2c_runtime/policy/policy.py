"""A trained agent that takes raw observations and gives the env's actions, on the CPU."""

from collections.abc import Callable
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c_runtime.agent.actions import Choices
from a2c_runtime.agent.observations import Stored
from a2c_runtime.base.devices import torch_settings
from a2c_runtime.base.trees import map_leaves, with_leaves
from a2c_runtime.capture import Capturer
from a2c_runtime.envs.buffers import ObservationBuffer
from a2c_runtime.errors import UserError
from a2c_runtime.settings.resolving import stored_args
from a2c_runtime.settings.schema import RunArgs
from a2c_runtime.spaces import rebuild
from a2c_runtime.store.checkpoint import load_weights, read_checkpoint


def greedy_action(agent: Any, obs: Stored) -> tuple[Tensor, ...]:
    return agent.actions.to_env(agent(obs)[0].mode())


def sampled_action(agent: Any, obs: Stored, noise: Tensor) -> tuple[Tensor, ...]:
    return agent.actions.to_env(agent(obs)[0].sample(noise))


def state_value(agent: Any, obs: Stored) -> Tensor:
    return agent(obs)[1] * agent.return_scale.scale


class Policy:
    """Calls share buffers, so give each thread its own Policy."""

    def __init__(self, agent: Any, args: Any, env_from_python: bool = False) -> None:
        self.agent, self.args = agent.eval().requires_grad_(False), args
        self.env_from_python = env_from_python  # then args.env_id is only a name
        self.was_masked = False  # whether training saw action masks
        self.observation_space, self.action_space = agent.observations.space, agent.actions.space
        self.generator = torch.Generator().manual_seed(args.seed)
        capture = Capturer("eager" if args.runner == "eager" else "onnx", say=lambda message: None)
        self._greedy, self._sampled = capture(greedy_action, agent), capture(sampled_action, agent)
        self._buffers: dict[tuple[int, bool], tuple[ObservationBuffer, Stored, Tensor]] = {}

    def act(self, obs: Any, action_mask: Any = None, greedy: bool = True) -> Any:
        """The action for one observation. Pass info["action_mask"] if the env gives one."""
        batch = self._act(*self._store(obs, _mask_info(action_mask), None), greedy, np.True_)
        return with_leaves(self.agent.actions.skeleton, (part[0] for part in batch))

    def act_batch(self, obs: Any, info: dict[str, Any], greedy: bool = True, acting: Any = np.True_) -> Any:
        """Actions for what a VectorEnv returned. Envs outside `acting` may have an empty mask."""
        count = len(self.agent.observations.parts[0].pick(obs))
        return with_leaves(self.agent.actions.skeleton, self._act(*self._store(obs, info, count), greedy, acting))

    def value(self, obs: Any) -> float:
        """V of one observation, in the env's reward units."""
        return float(self._values(obs, None))

    def value_batch(self, obs: Any) -> np.ndarray:
        return self._values(obs, len(self.agent.observations.parts[0].pick(obs))).numpy()

    def distribution(self, obs: Any, action_mask: Any = None) -> list[dict[str, Any]]:
        """For each element of the action, {"probabilities": [...]} or {"mean": m, "std": s} in the env's units."""
        actions = self.agent.actions
        policy = self.agent(self._store(obs, _mask_info(action_mask), None)[1])[0]
        offsets, gains = actions.units()
        elements: list[dict[str, Any]] = []
        for head in policy.heads:
            if isinstance(head, Choices):
                elements += [{"probabilities": row} for row in head.logits[0].softmax(1).tolist()]
                continue
            for mean, std in zip(head.mean[0].tolist(), head.log_std.exp().tolist(), strict=True):
                offset, gain = offsets[len(elements)], gains[len(elements)]
                elements.append({"mean": offset + gain * mean, "std": gain * std})
        return elements

    def _values(self, obs: Any, count: int | None) -> Tensor:
        if not self.agent.has_critic:
            raise UserError(f"--algo {self.args.algo} trains no critic, so this policy has no values")
        return state_value(self.agent, self._store(obs, {}, count)[1])

    def _store(self, obs: Any, info: dict[str, Any], count: int | None) -> tuple[ObservationBuffer, Stored, Tensor]:
        key = count or 1, "action_mask" in info
        if key not in self._buffers:
            if len(self._buffers) > 8:
                self._buffers.clear()
            buffer = ObservationBuffer(self.agent.observations, self.agent.actions, (1, key[0]), torch.device("cpu"))
            buffer.write(0, obs, info)
            self._buffers[key] = buffer, buffer.stored(0), torch.empty(key[0], self.agent.actions.output_size)
        self._buffers[key][0].write(0, obs, info)
        return self._buffers[key]

    def _act(
        self, buffer: ObservationBuffer, obs: Stored, noise: Tensor, greedy: bool, acting: Any
    ) -> list[np.ndarray]:
        if buffer.mask and (buffer.without_actions(0) & acting).any():
            raise UserError("the action mask allows no action")
        if not greedy:
            self.agent.actions.draw_noise(noise, self.generator)
        return [part.numpy().copy() for part in (self._greedy(obs) if greedy else self._sampled(obs, noise))]


def _mask_info(action_mask: Any) -> dict[str, Any]:
    if action_mask is None:
        return {}
    return {"action_mask": map_leaves(np.asarray, action_mask)}


def load_policy(source: str | PathLike, args_class: type[RunArgs], make_agent: Callable[..., Any]) -> Policy:
    """`make_agent(observation_space, action_space, args)` builds the agent that the weights belong to."""
    checkpoint = read_checkpoint(source)
    args = stored_args(args_class, checkpoint)
    with torch.random.fork_rng(devices=[]), torch_settings(tf32=False):
        agent = make_agent(rebuild(checkpoint["observation_space"]), rebuild(checkpoint["action_space"]), args)
    load_weights(agent, checkpoint)
    policy = Policy(agent.cpu(), args, checkpoint["env_from_python"])
    policy.was_masked = checkpoint["masked"]
    return policy
