"""What a checkpoint holds of a run, and how a run takes it back. docs/runs.md lists the entries."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from a2c_runtime.base.devices import gpu_module
from a2c_runtime.envs.tensors import TensorEnvs
from a2c_runtime.errors import UserError
from a2c_runtime.policy.policy import Policy
from a2c_runtime.policy.statistics import Normalisers, Statistics
from a2c_runtime.run.env_sources import SPACES, refuse_other_space
from a2c_runtime.run.keeping import Kept
from a2c_runtime.run.schedule import Schedule
from a2c_runtime.run.setup import Setup
from a2c_runtime.settings.resolving import plain
from a2c_runtime.spaces import describe, rebuild
from a2c_runtime.store.checkpoint import CHECKPOINT, KEPT_AGENT, architecture, load_weights


class BadWeights(UserError):
    """The run must stop without saving."""


class _CopiesDetached(TorchFunctionMode):
    """A layer may hold on to an activation or a computed weight, which deepcopy refuses."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


@dataclass
class State:
    setup: Setup
    schedule: Schedule
    envs: TensorEnvs
    agent: Any
    optimizer: Any
    kept: Kept
    normalisers: Normalisers
    statistics: Statistics | None  # as they were last read
    envs_can_answer: bool = True  # not once they are closed, or were stopped in the middle of a step
    _policy: Policy | None = field(default=None, init=False)

    @property
    def script(self) -> Path:
        return Path(inspect.getfile(inspect.unwrap(type(self.agent).forward)))

    def policy(self) -> Policy:
        """The agent as it is now, on the CPU. The same Policy is brought up to date for as long as it fits."""
        if self._policy is None or architecture(self._policy.agent) != architecture(self.agent):
            with _CopiesDetached():
                agent = copy.deepcopy(self.agent).cpu()
            self._policy = Policy(agent, self.setup.args, self.setup.env_source is not None)
        self._policy.was_masked = self.envs.seen.was_masked
        self._policy.observation_statistics = self.read_statistics()
        self._policy.follow(self.agent, self.kept.attributes(KEPT_AGENT))
        return self._policy

    def read_statistics(self) -> Statistics | None:
        if self.envs_can_answer or not self.normalisers.are_remote:
            self.statistics = self.normalisers.read()
        return self.statistics

    def check_weights(self) -> None:
        weights = [parameter.detach().reshape(-1) for parameter in self.agent.parameters()]
        if not torch.cat(weights).isfinite().all():
            path = Path(self.setup.args.run_dir or "", CHECKPOINT)
            kept = f". {path} holds the last good ones" if self.schedule.started else ""
            step = self.schedule.step
            raise BadWeights(f"the weights became NaN or infinite by step {step:,}: lower --learning-rate{kept}")

    def snapshot(self) -> dict[str, Any]:
        setup, episodes, gpu = self.setup, self.envs.episodes, gpu_module(self.setup.device)
        episodes.mean_100()  # brings the count and the recent returns up to date
        statistics = self.read_statistics()
        return {
            "script": self.script.name,
            "settings": plain(setup.args.settings()),
            "first_settings": plain(setup.first_settings),
            "env_from_python": setup.env_source is not None,
            "eval_env_from_python": setup.eval_env.from_python,
            "observation_statistics": statistics
            and {
                "mean": torch.tensor(statistics.mean),
                "var": torch.tensor(statistics.var),
                "samples": statistics.samples,
            },
            "masked": self.envs.seen.was_masked,
            **{name: describe(getattr(setup, name)) for name in SPACES},
            "architecture": architecture(self.agent),
            "agent": dict(self.agent.state_dict()),
            "optimizer": dict(self.optimizer.state_dict()),
            "kept": self.kept.state(),
            "counters": {
                "step": self.schedule.step,
                "update": self.schedule.update,
                "seconds": self.schedule.seconds,
                "episodes": episodes.count,
                "recent_returns": list(episodes.recent),
            },
            "random": {"torch": torch.get_rng_state()} | ({"cuda": gpu.get_rng_state()} if gpu else {}),
        }

    def restore(self, saved: dict[str, Any], say: Callable[[str], None]) -> None:
        self._load_agent(saved, exact=True)
        try:
            self.optimizer.load_state_dict(_for_every_parameter(saved["optimizer"], self.agent))
        except (RuntimeError, ValueError, KeyError) as error:
            raise UserError("the checkpoint is of another optimizer than this script's: use --init-from") from error
        self.envs.episodes.restore(saved["counters"]["episodes"], saved["counters"]["recent_returns"])
        if self.setup.ranks.rank == 0:  # other ranks are seeded by the step
            torch.set_rng_state(saved["random"]["torch"])
            if (gpu := gpu_module(self.setup.device)) and "cuda" in saved["random"]:
                gpu.set_rng_state(saved["random"]["cuda"])
        if saved["script"] != self.script.name:
            say(f"this run was trained by {saved['script']}, and goes on with {self.script.name}")

    def initialise_from(self, saved: dict[str, Any]) -> None:
        if not getattr(self.setup.args, "norm_reward", True):  # the critic will learn raw returns: do not scale them
            saved["agent"] |= self.agent.return_scale.state_dict(prefix="return_scale.")
        self._load_agent(saved, exact=False)

    def _load_agent(self, saved: dict[str, Any], exact: bool) -> None:
        for name in SPACES:
            refuse_other_space(name, rebuild(saved[name]), rebuild(describe(getattr(self.setup, name))), exact)
        load_weights(self.agent, saved)


def _for_every_parameter(optimizer: dict[str, Any], agent: torch.nn.Module) -> dict[str, Any]:
    """Format 1 has moments only for the parameters that were not frozen at the start."""
    trained = torch.cat([torch.full((p.numel(),), p.requires_grad, device="cpu") for p in agent.parameters()])
    if "square" not in optimizer or len(optimizer["square"]) != trained.sum():
        return optimizer
    return optimizer | {
        name: torch.zeros(len(trained)).masked_scatter(trained, optimizer[name]) for name in ("mean", "square")
    }
