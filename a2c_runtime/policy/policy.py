"""A trained agent that takes raw observations and gives the env's actions, on the CPU."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from os import PathLike
from typing import Any, NamedTuple, TypeVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor
from torch.distributions import Categorical, Independent

from a2c_runtime.agent.actions import Choices, greedy
from a2c_runtime.base.devices import torch_settings
from a2c_runtime.base.masks import MASK
from a2c_runtime.base.trees import leaves, map_leaves, with_leaves
from a2c_runtime.capture import Capturer
from a2c_runtime.envs.buffers import ObservationBuffer, Stored
from a2c_runtime.errors import UserError
from a2c_runtime.policy.inputs import Inputs
from a2c_runtime.policy.statistics import Normalisers, Statistics
from a2c_runtime.settings.resolving import stored_args
from a2c_runtime.settings.schema import RunArgs
from a2c_runtime.spaces import rebuild
from a2c_runtime.store.checkpoint import load_attributes, load_weights, read_checkpoint
from a2c_runtime.store.states import set_attributes

MOMENT_SAMPLES = 1000
_GLOBAL_GENERATOR = threading.Lock()


Memory = Tensor | None
Env = TypeVar("Env", bound=gym.Env | VectorEnv)


def memory_size(agent: Any) -> int:
    return getattr(agent, "memory_size", 0)


def think(agent: Any, obs: Stored, memory: Memory) -> tuple[Any, Tensor, Memory]:
    """The policy, the values and the next memory. A script's agent need not know of memory."""
    if memory is not None:
        return agent(obs, memory)
    policy, values, *_ = agent(obs)
    return policy, values, None


def greedy_action(agent: Any, obs: Stored, memory: Memory) -> tuple[tuple[Tensor, ...], Memory]:
    policy, _, memory = think(agent, obs, memory)
    return agent.actions.to_env(greedy(policy)), memory


def sampled_action(agent: Any, obs: Stored, memory: Memory) -> tuple[tuple[Tensor, ...], Memory]:
    policy, _, memory = think(agent, obs, memory)
    return agent.actions.to_env(policy.sample()), memory


def state_value(agent: Any, obs: Stored, memory: Memory) -> Tensor:
    return think(agent, obs, memory)[1] * agent.return_scale.scale


class Policy:
    """Calls share buffers, so give each thread its own Policy."""

    def __init__(self, agent: Any, args: Any, env_from_python: bool = False) -> None:
        self.agent, self.args = agent.eval().requires_grad_(False), args
        self.env_from_python = env_from_python  # then args.env_id is only a name
        self.was_masked = False  # whether training saw action masks
        self.observation_space, self.action_space = agent.observations.space, agent.actions.space
        self.observation_statistics: Statistics | None = None  # of training's NormalizeObservation wrapper
        self._inputs, self._batches_have_masks = Inputs(self.observation_space, self.action_space), False
        self.memory_size = memory_size(agent)
        self.generator = torch.Generator().manual_seed(args.seed)
        capture = Capturer("eager" if args.runner == "eager" else "onnx", say=lambda message: None)
        self._greedy, self._sampled = capture(greedy_action, agent), capture(sampled_action, agent)
        self._buffers: dict[tuple[int, bool], ObservationBuffer] = {}

    @property
    def needs_mask(self) -> bool:
        return self.was_masked and not self._inputs.mask_is_observed

    def episode(self) -> "Episode":
        """For playing one episode from its start, with the memory of a recurrent policy."""
        return Episode(self)

    def act(self, obs: Any, action_mask: Any = None, greedy: bool = True) -> Any:
        """The action for one observation. Pass info["action_mask"] if the env gives one."""
        self._refuse_if_recurrent("act")
        return self._act_on_one(obs, action_mask, greedy, None)[0]

    def act_batch(self, obs: Any, info: dict[str, Any], greedy: bool = True, acting: Any = np.True_) -> Any:
        """Actions for what a VectorEnv returned. Envs outside `acting` may have an empty mask."""
        self._refuse_if_recurrent("act_batch")
        return self._act_on_batch(obs, info, greedy, acting, None)[0]

    def value(self, obs: Any) -> float:
        """V of one observation, in the env's reward units."""
        self._refuse_if_recurrent("value")
        return float(self._values(self._inputs.one(obs), None, None))

    def value_batch(self, obs: Any) -> np.ndarray:
        self._refuse_if_recurrent("value")
        return self._values(obs, self._count(obs), None).numpy()

    def distribution(self, obs: Any, action_mask: Any = None) -> list[dict[str, Any]]:
        """For each element of the action, {"probabilities": [...]} or {"mean": m, "std": s} in the env's units."""
        self._refuse_if_recurrent("distribution")
        return self._distribution(obs, action_mask, None)

    def freeze_statistics(self, env: Env) -> Env:
        """Give the env's NormalizeObservation the statistics that training's had, for good. Returns the env."""
        if self.observation_statistics:
            Normalisers(env).write(self.observation_statistics, frozen=True)
        return env

    def follow(self, agent: Any, attributes: dict[str, Any]) -> None:
        """Take the weights of an agent like this one's, and the states of its layers' plain attributes."""
        self.agent.load_state_dict(agent.state_dict())
        set_attributes(self.agent, map_leaves(lambda x: x.cpu() if isinstance(x, Tensor) else x, attributes))

    def _refuse_if_recurrent(self, method: str) -> None:
        if self.memory_size:
            raise UserError(
                f"this policy has memory: take episode = policy.episode() at each reset, and call episode.{method}(...)"
            )

    def _count(self, obs: Any) -> int:
        return self._inputs.count(obs)

    def _store_one(self, obs: Any, action_mask: Any) -> ObservationBuffer:
        if action_mask is None:
            self._refuse_if_masked("action_mask")
        return self._store(self._inputs.one(obs), self._inputs.mask_info(action_mask), None)

    def _refuse_if_masked(self, argument: str) -> None:
        if self.needs_mask:
            raise UserError(
                f"this policy was trained with action masks, and without one it may choose a forbidden action: pass "
                f"{argument}, with {self._inputs.mask_size} ones if every action is allowed"
            )

    def _act_on_one(self, obs: Any, action_mask: Any, greedy: bool, memory: Memory) -> tuple[Any, Memory]:
        batch, memory = self._act(self._store_one(obs, action_mask), greedy, np.True_, memory)
        return with_leaves(self.agent.actions.skeleton, (part[0] for part in batch)), memory

    def _act_on_batch(
        self, obs: Any, info: dict[str, Any], greedy: bool, acting: Any, memory: Memory
    ) -> tuple[Any, Memory]:
        self._batches_have_masks |= MASK in info
        if not self._batches_have_masks:  # later ones may lack it, as when every env has just ended
            self._refuse_if_masked("info['action_mask']")
        batch, memory = self._act(self._store(obs, info, self._count(obs)), greedy, acting, memory)
        return with_leaves(self.agent.actions.skeleton, batch), memory

    def _distribution(self, obs: Any, action_mask: Any, memory: Memory) -> list[dict[str, Any]]:
        policy = think(self.agent, self._store_one(obs, action_mask).stored, memory)[0]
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

    def _moments(self, factor: Any) -> tuple[Tensor, Tensor]:
        try:
            return factor.mean, factor.stddev
        except (NotImplementedError, AttributeError):  # such as a squashed Gaussian's
            with self._own_generator():
                samples = torch.stack([factor.sample() for _ in range(MOMENT_SAMPLES)])
            return samples.mean(0), samples.std(0)

    def _values(self, obs: Any, count: int | None, memory: Memory) -> Tensor:
        if not self.agent.has_critic:
            raise UserError(f"--algo {self.args.algo} trains no critic, so this policy has no values")
        return state_value(self.agent, self._store(obs, {}, count).stored, memory)

    def _store(self, obs: Any, info: dict[str, Any], count: int | None) -> ObservationBuffer:
        key = count or 1, MASK in info
        if key not in self._buffers:
            if len(self._buffers) > 8:
                self._buffers.clear()
            spaces = self.observation_space, self.action_space
            self._buffers[key] = ObservationBuffer(spaces, *key, torch.device("cpu"))
        self._buffers[key].write(obs, info)
        return self._buffers[key]

    def _act(
        self, buffer: ObservationBuffer, greedy: bool, acting: Any, memory: Memory
    ) -> tuple[list[np.ndarray], Memory]:
        if buffer.mask and (buffer.without_actions() & acting).any():
            raise UserError("the action mask allows no action")
        with nullcontext() if greedy else self._own_generator():
            parts, memory = (self._greedy if greedy else self._sampled)(buffer.stored, memory)
        return [part.numpy().copy() for part in parts], None if memory is None else memory.clone()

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


class Episode:
    """A policy within one episode. Only acting moves its memory on."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._memory: Memory = None
        self._last: _Acted | None = None
        self._asked: set[str] = set()  # about the observation that is yet to be acted on

    def act(self, obs: Any, action_mask: Any = None, greedy: bool = True) -> Any:
        before = self._current(1)
        action, self._memory = self._policy._act_on_one(obs, action_mask, greedy, before)
        if before is not None:
            self._last, self._asked = _Acted(obs, self._contents(obs), before, self._asked), set()
        return action

    def act_batch(self, obs: Any, info: dict[str, Any], greedy: bool = True, acting: Any = np.True_) -> Any:
        """For a VectorEnv whose envs were all reset together."""
        before = self._current(self._policy._count(obs)) if self._policy.memory_size else None
        actions, self._memory = self._policy._act_on_batch(obs, info, greedy, acting, before)
        return actions

    def forget(self, row: int) -> None:
        """For an env of the batch that begins another episode."""
        if self._memory is not None:
            self._memory[row] = 0

    def value(self, obs: Any) -> float:
        """V of the observation that was just acted on, or of the next one."""
        return float(self._policy._values(self._policy._inputs.one(obs), None, self._memory_for("value", obs)))

    def distribution(self, obs: Any, action_mask: Any = None) -> list[dict[str, Any]]:
        return self._policy._distribution(obs, action_mask, self._memory_for("distribution", obs))

    def _current(self, count: int) -> Memory:
        if self._memory is None:
            return torch.zeros(count, size) if (size := self._policy.memory_size) else None
        if len(self._memory) != count:
            raise UserError(f"this episode began with {len(self._memory)} envs, not {count}: take a new one")
        return self._memory

    def _memory_for(self, question: str, obs: Any) -> Memory:
        # Envs that need memory repeat observations, so an equal one that was already asked about is the next one.
        last = self._last
        if last and (obs is last.obs or question not in last.asked) and self._contents(obs) == last.contents:
            last.asked.add(question)
            return last.memory
        self._asked.add(question)
        return self._current(1)

    def _contents(self, obs: Any) -> list[bytes]:
        return [leaf.tobytes() for leaf in leaves(self._policy._inputs.one(obs))]


class _Acted(NamedTuple):
    obs: Any
    contents: list[bytes]  # an env may write its next observation into the same array
    memory: Tensor  # from before it
    asked: set[str]


def saved_statistics(checkpoint: dict[str, Any]) -> Statistics | None:
    saved = checkpoint.get("observation_statistics")
    return Statistics(saved["mean"].numpy(), saved["var"].numpy(), saved["samples"]) if saved else None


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
    policy.observation_statistics = saved_statistics(checkpoint)
    return policy
