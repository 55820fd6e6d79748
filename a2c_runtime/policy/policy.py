"""A trained agent that takes raw observations and gives the env's actions, on the CPU."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, Independent

from a2c_runtime.agent.actions import Choices, greedy
from a2c_runtime.base.devices import torch_settings
from a2c_runtime.base.masks import MASK
from a2c_runtime.base.trees import map_leaves, with_leaves
from a2c_runtime.capture import Capturer
from a2c_runtime.envs.buffers import ObservationBuffer, Stored
from a2c_runtime.errors import UserError
from a2c_runtime.settings.resolving import stored_args
from a2c_runtime.settings.schema import RunArgs
from a2c_runtime.spaces import rebuild
from a2c_runtime.store.checkpoint import load_attributes, load_weights, read_checkpoint

MOMENT_SAMPLES = 1000
_GLOBAL_GENERATOR = threading.Lock()


def greedy_action(agent: Any, obs: Stored) -> tuple[Tensor, ...]:
    return agent.actions.to_env(greedy(agent(obs)[0]))


def sampled_action(agent: Any, obs: Stored) -> tuple[Tensor, ...]:
    return agent.actions.to_env(agent(obs)[0].sample())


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
        self._buffers: dict[tuple[int, bool], ObservationBuffer] = {}

    def act(self, obs: Any, action_mask: Any = None, greedy: bool = True) -> Any:
        """The action for one observation. Pass info["action_mask"] if the env gives one."""
        batch = self._act(self._store(obs, _mask_info(action_mask), None), greedy, np.True_)
        return with_leaves(self.agent.actions.skeleton, (part[0] for part in batch))

    def act_batch(self, obs: Any, info: dict[str, Any], greedy: bool = True, acting: Any = np.True_) -> Any:
        """Actions for what a VectorEnv returned. Envs outside `acting` may have an empty mask."""
        count = len(self.agent.observations.parts[0].pick(obs))
        return with_leaves(self.agent.actions.skeleton, self._act(self._store(obs, info, count), greedy, acting))

    def value(self, obs: Any) -> float:
        """V of one observation, in the env's reward units."""
        return float(self._values(obs, None))

    def value_batch(self, obs: Any) -> np.ndarray:
        return self._values(obs, len(self.agent.observations.parts[0].pick(obs))).numpy()

    def distribution(self, obs: Any, action_mask: Any = None) -> list[dict[str, Any]]:
        """For each element of the action, {"probabilities": [...]} or {"mean": m, "std": s} in the env's units."""
        policy = self.agent(self._store(obs, _mask_info(action_mask), None).stored)[0]
        offsets, gains = self.agent.actions.units()
        elements: list[dict[str, Any]] = []
        for factor in getattr(policy, "factors", [policy]):
            factor = factor.base_dist if isinstance(factor, Independent) else factor
            if isinstance(factor, Choices | Categorical):
                elements += [{"probabilities": row} for row in factor.logits.flatten(0, -2).softmax(1).tolist()]
                continue
            for mean, std in zip(*(x.flatten().tolist() for x in self._moments(factor)), strict=True):
                offset, gain = offsets[len(elements)], gains[len(elements)]
                elements.append({"mean": offset + gain * mean, "std": gain * std})
        return elements

    def follow(self, agent: Any) -> None:
        """Take the weights, and the numbers among the layers' attributes, of an agent like this one's."""
        self.agent.load_state_dict(agent.state_dict())
        for own, theirs in zip(self.agent.modules(), agent.modules(), strict=True):
            for name in theirs._non_persistent_buffers_set:
                if (buffer := getattr(theirs, name)) is not None and not _is_equal(getattr(own, name), buffer):
                    setattr(own, name, buffer.detach().to("cpu", copy=True))
            for name, value in vars(theirs).items():
                if isinstance(value, Tensor):
                    vars(own)[name] = value.detach().to("cpu", copy=True)
                elif isinstance(value, int | float) and name != "training":
                    vars(own)[name] = value

    def _moments(self, factor: Any) -> tuple[Tensor, Tensor]:
        try:
            return factor.mean, factor.stddev
        except (NotImplementedError, AttributeError):  # such as a squashed Gaussian's
            with self._own_generator():
                samples = torch.stack([factor.sample() for _ in range(MOMENT_SAMPLES)])
            return samples.mean(0), samples.std(0)

    def _values(self, obs: Any, count: int | None) -> Tensor:
        if not self.agent.has_critic:
            raise UserError(f"--algo {self.args.algo} trains no critic, so this policy has no values")
        return state_value(self.agent, self._store(obs, {}, count).stored)

    def _store(self, obs: Any, info: dict[str, Any], count: int | None) -> ObservationBuffer:
        key = count or 1, MASK in info
        if key not in self._buffers:
            if len(self._buffers) > 8:
                self._buffers.clear()
            spaces = self.observation_space, self.action_space
            self._buffers[key] = ObservationBuffer(spaces, *key, torch.device("cpu"))
        self._buffers[key].write(obs, info)
        return self._buffers[key]

    def _act(self, buffer: ObservationBuffer, greedy: bool, acting: Any) -> list[np.ndarray]:
        if buffer.mask and (buffer.without_actions() & acting).any():
            raise UserError("the action mask allows no action")
        if greedy:
            return [part.numpy().copy() for part in self._greedy(buffer.stored)]
        with self._own_generator():
            return [part.numpy().copy() for part in self._sampled(buffer.stored)]

    @contextmanager
    def _own_generator(self) -> Iterator[None]:
        """Distributions draw from torch's global generator, which training must find as it left it."""
        with _GLOBAL_GENERATOR:
            outer = torch.get_rng_state()
            torch.set_rng_state(self.generator.get_state())
            try:
                yield
            finally:
                self.generator.set_state(torch.get_rng_state())
                torch.set_rng_state(outer)


def _is_equal(own: Tensor | None, theirs: Tensor) -> bool:
    return own is not None and torch.equal(own, theirs.cpu())


def _mask_info(action_mask: Any) -> dict[str, Any]:
    if action_mask is None:
        return {}
    return {MASK: map_leaves(np.asarray, action_mask)}


def load_policy(source: str | PathLike, args_class: type[RunArgs], make_agent: Callable[..., Any]) -> Policy:
    """`make_agent(observation_space, action_space, args)` builds the agent that the weights belong to."""
    checkpoint = read_checkpoint(source)
    args = stored_args(args_class, checkpoint)
    with torch.random.fork_rng(devices=[]), torch_settings(tf32=False):
        agent = make_agent(rebuild(checkpoint["observation_space"]), rebuild(checkpoint["action_space"]), args)
    load_weights(agent, checkpoint)
    load_attributes(agent, checkpoint)
    policy = Policy(agent.cpu(), args, checkpoint["env_from_python"])
    policy.was_masked = checkpoint["masked"]
    return policy
