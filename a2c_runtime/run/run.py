"""One training run, as the script and a callback see it."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from gymnasium.vector import VectorEnv

from a2c_runtime.agent.precision import train_convolutions_in_bf16
from a2c_runtime.base.devices import seed_everything
from a2c_runtime.envs.tensors import TensorEnvs
from a2c_runtime.errors import UserError
from a2c_runtime.policy.policy import Policy, memory_size, saved_statistics
from a2c_runtime.policy.statistics import Normalisers
from a2c_runtime.run.env_sources import EnvSource
from a2c_runtime.run.keeping import Kept
from a2c_runtime.run.placement import host_can_act
from a2c_runtime.run.progress import Progress
from a2c_runtime.run.schedule import Schedule
from a2c_runtime.run.setup import (
    ENVS,
    GLOBAL,
    open_setup,
    refuse_oversized,
    refuse_unusable_memory,
    rollout_length,
)
from a2c_runtime.run.state import State
from a2c_runtime.run.supervisor import Supervisor
from a2c_runtime.settings.schema import RunArgs
from a2c_runtime.store.checkpoint import BEST, KEPT_AGENT, KEPT_OPTIMIZER, read_checkpoint
from a2c_runtime.store.run_folder import checkpoint_name

Callback = Callable[["Run"], bool | None] | Sequence[Callable[["Run"], bool | None]]
_ONE_AT_A_TIME = threading.RLock()


@dataclass
class Result:
    run_dir: Path
    summary: dict[str, Any]
    policy: Policy


class Run:
    """docs/python.md says what a callback may use."""

    result: Result
    rollout: Any = None  # the last one's steps

    def __init__(
        self, args: RunArgs, env: EnvSource = None, callback: Callback | None = None, eval_env: EnvSource = None
    ) -> None:
        self._request = args, env, eval_env
        self._callbacks: list[Any] = (
            [*callback] if isinstance(callback, Sequence) else [callback] * (callback is not None)
        )
        for given in self._callbacks:
            if not callable(given):
                raise UserError(f"callback must be a function of the run, or a list of them, not {given!r:.60}")
        self._supervisor: Supervisor | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if not _ONE_AT_A_TIME.acquire(blocking=False):
                raise UserError("another thread is training, and runs share torch's generator: use a process for each")
            stack.callback(_ONE_AT_A_TIME.release)
            self._progress = Progress()
            self._setup = setup = open_setup(*self._request, bool(self._callbacks), self._progress, stack)
            self._stack = stack.pop_all()
        self.args, self.device, self.ranks, self.capture = setup.args, setup.device, setup.ranks, setup.capture
        self.observation_space, self.action_space = setup.observation_space, setup.action_space
        self.say = self._progress.say
        counters = setup.resumed["counters"] if setup.resumed else {}
        self._schedule = Schedule(self.args, counters)
        self._kept = Kept(dict(setup.resumed["kept"]) if setup.resumed and counters["update"] else None, self.say)
        self._kept.ignored += [self.args, self.ranks, self]
        return self

    def start(self, agent: Any, optimizer: Any, whole_episodes: bool = False) -> TensorEnvs:
        """Restore what was saved, open the run folder, and return the envs to step."""
        args, setup = self.args, self._setup
        self.agent, self.optimizer = agent.eval(), optimizer
        refuse_unusable_memory(args, agent)
        self.num_steps = rollout_length(setup, whole_episodes)
        refuse_oversized(setup, self.num_steps, agent)
        if args.bf16:
            train_convolutions_in_bf16(agent)
        earlier = setup.resumed or (read_checkpoint(args.init_from) if args.init_from else None)
        normalisers, statistics = Normalisers(setup.envs.vector_env), saved_statistics(earlier or {})
        normalisers.write(statistics, frozen=False)  # before the first reset
        seed_everything(setup.seed(GLOBAL))
        options = whole_episodes, args.log_info, host_can_act(agent, args.num_envs)
        envs = TensorEnvs(setup.envs, args.env_id, self.device, setup.seed(ENVS), *options)
        self._kept.transient += envs.own_tensors()
        self._state = state = State(setup, self._schedule, envs, agent, optimizer, self._kept, normalisers, statistics)
        if setup.resumed:
            state.restore(setup.resumed, self.say)
        elif earlier:
            state.initialise_from(earlier)
        self.ranks.copy_from_first(agent)
        self._kept.saved_apart += [agent, optimizer]
        self._kept.ignored.append(envs)
        for name, module in (KEPT_AGENT, agent), (KEPT_OPTIMIZER, optimizer):
            if isinstance(module, torch.nn.Module):  # for its plain attributes
                self._kept.keep(name, module)
        self.capture.hand_contexts_to(self._kept.keep_context)
        self._share_threads_with_torch()
        callback = self._call_back if self._callbacks else None
        self._supervisor = Supervisor(state, self.num_steps, callback, self._progress, self._stack)
        self.steps = self._supervisor.steps
        self._kept.ignored.append(self.steps)
        return envs

    def keep(self, **things: Any) -> Any:
        """Save these with the run, and restore them if it is a resumed one. Returns the thing, or a tuple of them.

        A number cannot be changed in place: take it from what is returned, and keep it again when it changes.
        """
        kept = tuple(self._kept.keep(name, thing) for name, thing in things.items())
        return kept[0] if len(kept) == 1 else kept

    def going(self) -> bool:
        assert self._supervisor, "call run.start first"
        return self._supervisor.going()

    def end_update(self, rollout: Any, *metrics: dict[str, Any]) -> None:
        """Count the update; then log, evaluate, save or stop, as each falls due."""
        assert self._supervisor
        self.rollout = rollout
        self._supervisor.end_update(metrics)

    def log(self, name: str, value: float) -> None:
        """Add a metric. One that comes at every update is averaged between log lines, unless it is named eval..."""
        assert self._supervisor, "call run.start first"
        self._supervisor.own_metrics.note(name, float(value))

    def save(self, name: str) -> Path:
        """Write the run as it is now to NAME.pt in its folder, and return that path."""
        assert self._supervisor, "call run.start first"
        file = checkpoint_name(name)
        if file.lower() == BEST and self.args.eval_every:
            raise UserError(f"--eval-every keeps {BEST} itself: give run.save another name")
        self._supervisor.save(file)
        return self.run_dir / file

    def policy(self) -> Policy:
        return self._state.policy()

    @property
    def envs(self) -> VectorEnv:
        return self._setup.envs.vector_env

    @property
    def step(self) -> int:
        return self._schedule.step

    @property
    def update(self) -> int:
        return self._schedule.update

    @property
    def seconds(self) -> float:
        return self._schedule.seconds

    @property
    def return_mean_100(self) -> float | None:
        return self._state.envs.episodes.mean_100()

    @property
    def run_dir(self) -> Path:
        return Path(self.args.run_dir or "")

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._stack:
            if self._supervisor and (summary := self._supervisor.finish(error)):
                self.result = Result(self.run_dir, summary, self.policy())
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                raise UserError("out of memory: lower --hidden-sizes, --num-envs or --num-steps") from error
            if error is not None:
                raise error  # so that the stack's exits see it
        if self._supervisor:
            self._supervisor.raise_if_interrupted()

    def _call_back(self) -> bool:
        stop = False
        for callback in self._callbacks:
            stop |= bool(callback(self))
        return stop

    def _share_threads_with_torch(self) -> None:
        """Idle torch threads spin, so they are only for large work that runs in torch's kernels."""
        weights, threads = sum(parameter.numel() for parameter in self.agent.parameters()), self._setup.threads
        rows = self.args.num_envs * (1 if memory_size(self.agent) else self.num_steps)
        if self.agent.observations.image_shapes or rows * weights > 3e7:
            self.capture.on_torch_work = lambda: torch.set_num_threads(threads)
            if self.capture.runner == "eager":
                self.capture.on_torch_work()
