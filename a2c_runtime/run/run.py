"""One training run: it opens what training needs, counts the updates, and says when to log, save and stop."""

import copy
import inspect
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from a2c_runtime.agent.observations import image_layout
from a2c_runtime.base import machine
from a2c_runtime.base.devices import choose_device, choose_runner, derived_seed, seed_everything, torch_settings
from a2c_runtime.capture import Capturer
from a2c_runtime.envs import EnvConfig, Envs, make_envs
from a2c_runtime.envs.buffers import all_finite
from a2c_runtime.errors import UserError
from a2c_runtime.minibatches import Minibatches
from a2c_runtime.optimizer import Optimizer
from a2c_runtime.policy.policy import Policy
from a2c_runtime.rollout import Rollout, refuse_oversized
from a2c_runtime.run import state as run_state
from a2c_runtime.run.envs import EnvSource, env_config, ready_envs
from a2c_runtime.run.progress import Progress
from a2c_runtime.run.ranks import Ranks
from a2c_runtime.run.records import Records
from a2c_runtime.run.signals import Interrupted, Signals
from a2c_runtime.settings.resolving import resolve
from a2c_runtime.settings.schema import RunArgs
from a2c_runtime.spaces import parts_of
from a2c_runtime.store.checkpoint import CHECKPOINT, read_checkpoint
from a2c_runtime.store.metrics import COUNTERS

__all__ = ["Callback", "EnvSource", "Result", "Run"]

Callback = Callable[["Run"], bool | None]
Metrics = Callable[[], dict[str, Any]]
_WEIGHTS, _ENVS, _NOISE, _GLOBAL, _EVALUATION = range(5)  # the streams that a seed is split into


@dataclass
class Result:
    run_dir: Path
    summary: dict[str, Any]
    policy: Policy


class Run:
    """A callback gets this after each update: see docs/python.md for what it may use."""

    result: Result
    rollout: Rollout

    def __init__(self, args: RunArgs, env: EnvSource = None, callback: Callback | None = None) -> None:
        self._created = time.perf_counter()
        if not (env is None or isinstance(env, VectorEnv) or callable(env)):
            raise UserError("env must be a VectorEnv, or a function that makes one env, such as lambda: MyEnv()")
        named = env is None or "env_id" in args.chosen()
        self.args, self._preset, self._resumed, self._for_images = resolve(args, use_presets=named)
        if self._resumed and self._resumed["env_from_python"] and env is None:
            raise UserError("this run's env came from Python: resume it with train(Args(resume=...), env=...)")
        if not named and not self._resumed:
            self.args.env_id = type(env.unwrapped).__name__ if isinstance(env, VectorEnv) else "custom-env"
        self.env_source, self._callback = env, callback
        self.ranks = Ranks()
        self._progress = Progress(self.args.quiet or self.ranks.rank > 0)
        self.say = self._progress.say
        counters = self._resumed["counters"] if self._resumed else {}
        self.step, self.update = counters.get("step", 0), counters.get("update", 0)
        self._first_step, self._earlier_seconds = self.step, counters.get("seconds", 0.0)
        self._started: float | None = None
        self._stop_reason = self._wish = ""
        self._policy: Policy | None = None
        self._records: Records | None = None
        self._settled = False  # whether the weights are between updates, and so fit to save

    def __enter__(self) -> Self:
        args = self.args
        with ExitStack() as stack:
            self.device = choose_device(args, self.say)
            self.threads = args.threads or machine.cores()
            self.capture = Capturer(choose_runner(args.runner, self.device), self.threads, self.say)
            stack.callback(self.capture.workers.close)
            stack.enter_context(torch_settings(args.tf32))
            stack.enter_context(self.ranks.joined(self.device))
            seed_everything(self._seed(_GLOBAL))
            self._envs, self._copies = self._open_envs(stack)
            self.envs = self._envs.vector_env
            args.num_envs = self.envs.num_envs
            self.observation_space = self.envs.single_observation_space
            self.action_space = self.envs.single_action_space
            if any(image_layout(part.space) for part in parts_of(self.observation_space, "observation")):
                vars(args).update(self._for_images)
                self._preset |= self._for_images
            torch.default_generator.manual_seed(derived_seed(args.seed, _WEIGHTS))
            self._stack = stack.pop_all()
        return self

    def start(self, agent: Any, optimizer: Optimizer, whole_episodes: bool, noise_correlation: float) -> Rollout:
        """Restore what was saved, open the run folder, and return the rollout to collect."""
        args = self.args
        self.agent, self.optimizer = agent.eval(), optimizer
        self.script = Path(inspect.getfile(inspect.unwrap(type(agent).forward)))
        seed_everything(self._seed(_GLOBAL))
        self.rollout = Rollout(
            self._envs,
            agent.observations,
            agent.actions,
            args.num_steps,
            name=args.env_id,
            device=self.device,
            seeds=(self._seed(_ENVS), self._seed(_NOISE)),
            whole_episodes=whole_episodes,
            noise_correlation=noise_correlation,
            log_info=args.log_info,
        )
        self.minibatches = Minibatches(self.rollout, args.num_minibatches)
        if self._resumed:
            run_state.restore(self, self._resumed)
        elif args.init_from:
            run_state.initialise_from(self, read_checkpoint(args.init_from))
        self.ranks.copy_from_first(agent)
        self.steps = torch.tensor(float(self.step), dtype=torch.float64, device=self.device)
        # On a CPU, NumPy's views of these cost a fraction as much to use at each update.
        self._steps, self._weights = (x.numpy() if x.is_cpu else None for x in (self.steps, optimizer.weights))
        self._batch = self.rollout.num_steps * self.rollout.num_envs * self.ranks.size
        # Idle torch threads spin, so they are only for large work that runs eagerly.
        large = self.capture.runner == "eager" and self._batch * len(optimizer.weights) > 3e7
        torch.set_num_threads(self.threads if large or agent.observations.image_shapes else 1)
        self._log_every = args.log_every or max(10_000, args.total_timesteps // 200)
        self._most_steps, self._next_log = self.step, self._next_multiple(self._log_every)
        self._next_eval = self._next_multiple(args.eval_every) if args.eval_every and args.eval_episodes else math.inf
        self._next_peek, self._stop_reason = self.update + 1, self._goal_reached()

        self._open_records()
        self._signals = Signals(lambda: self.rollout.collecting and self.ranks.size == 1)
        self._stack.enter_context(self._signals.handled())
        self._stack.callback(self._progress.close)
        self._started, self._settled = time.perf_counter(), True
        self._next_save = self._started + args.checkpoint_seconds
        self._progress.due = self._started + 0.5
        self._metrics: Metrics = dict
        return self.rollout

    def going(self) -> bool:
        self._settled = bool(self._stop_reason)
        return not self._stop_reason

    def end_update(self, valid_steps: Tensor, metrics: Metrics) -> None:
        """Count the update; then log, evaluate, save or stop, as each falls due."""
        if not self.capture.updates:  # functions are captured on first use, which is start-up and not training
            metrics()
            self._started = (self._started or 0.0) + self.capture.seconds
            self._progress.due += self.capture.seconds
        self.update += 1
        if self._steps is None:
            self.steps += valid_steps
        else:
            self._steps[()] = self._steps.item() + valid_steps.item()
        self._most_steps += self._batch
        self._metrics = metrics
        due = min(self._next_log, self._next_eval, self.args.total_timesteps)
        watched = self._callback or self._signals.received or time.perf_counter() >= self._next_save
        # With envs on the GPU, reading the count would wait for it, so that is put off while nothing can be due.
        if self._most_steps >= due or watched or not self.rollout.on_gpu:
            self._attend(due)
        self.capture.updates += 1

    @property
    def return_mean_100(self) -> float | None:
        return self.rollout.episodes.mean_100()

    @property
    def seconds(self) -> float:
        return self._earlier_seconds + (time.perf_counter() - self._started if self._started else 0.0)

    def log(self, name: str, value: float) -> None:
        """Add a metric. The next log line gives the mean of the values since the last."""
        if name in COUNTERS:
            raise UserError(f"every log line has {name!r} already: give the metric another name")
        self.rollout.episodes.note(name, float(value))

    def policy(self) -> Policy:
        """The agent as it is now, on the CPU. The next call updates the same Policy."""
        if self._policy is None:
            self._policy = Policy(copy.deepcopy(self.agent).cpu(), self.args, self.env_source is not None)
        self._policy.was_masked = self.rollout.seen.mask is not None
        self._policy.agent.load_state_dict(self.agent.state_dict())
        return self._policy

    def check_weights(self) -> None:
        if not (self.optimizer.weights.isfinite().all() if self._weights is None else all_finite(self._weights)):
            self._settled = self.rollout.collecting = False
            self.rollout.check_finite(0, self.rollout.num_steps)
            kept = f". {Path(self.args.run_dir or '', CHECKPOINT)} holds the last good ones" if self._started else ""
            raise UserError(f"the weights became NaN or infinite by step {self.step:,}: lower --learning-rate{kept}")

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._stack:
            if self._started is not None and (error is None or self._settled or self.rollout.collecting):
                self.rollout.collecting, self.step = False, int(self.steps)
                if error is not None:  # what was learned before an env failed or the user stopped the run is kept
                    self._stop_reason = "interrupted" if isinstance(error, KeyboardInterrupt) else "error"
                self._finish()
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                raise UserError("out of memory: lower --hidden-sizes, --num-envs or --num-steps") from error
            if error is not None:
                raise error  # so that the stack's exits see it
        if self._stop_reason == "interrupted":
            raise Interrupted(self._signals.received or 2)

    def _seed(self, stream: int) -> int:
        return derived_seed(self.args.seed, stream, self.ranks.rank, self.step)

    def _next_multiple(self, interval: int) -> int:
        return (self.step // interval + 1) * interval

    def _open_envs(self, stack: ExitStack) -> tuple[Envs, EnvConfig | None]:
        """The envs to train on, and how to make more like them, if that can be done."""
        args = self.args
        if isinstance(self.env_source, VectorEnv):
            return ready_envs(args, self.env_source), None
        refuse_oversized(args.num_steps + 1, args.num_envs, 0, self.device)  # before making that many envs
        config, seed = env_config(args, self.env_source), self._seed(_ENVS)
        envs = make_envs(config, args.num_envs, args.vector, seed, str(self.device), in_process=bool(self._callback))
        stack.enter_context(closing(envs.vector_env))
        if envs.backend == "godot" and (args.eval_every or args.capture_video):
            raise UserError("a Godot game has no spare envs for --eval-every or --capture-video: leave them out")
        return envs, None if envs.backend == "godot" else config

    def _open_records(self) -> None:
        args = self.args
        if self.ranks.rank == 0:
            eval_seed = derived_seed(args.seed, _EVALUATION)
            self._records = Records(self, self._stack, self._resumed, self._copies, eval_seed)
        self.run_dir = Path(self.ranks.gather(args.run_dir)[0])
        args.run_dir = str(self.run_dir)
        ranks = f" on each of {self.ranks.size} ranks" if self.ranks.size > 1 else ""
        envs, start = f"{args.num_envs} {self._envs.backend} envs{ranks}", f"from step {self.step:,} " * bool(self.step)
        runner = f"{self.capture.runner} runner on {self.device}"
        self.say(f"{args.algo} on {args.env_id}: {envs}, {runner}, {start}in {self.run_dir}")
        if self._preset:
            self.say("preset: " + ", ".join(f"{name}={value}" for name, value in self._preset.items()))

    def _attend(self, due: float) -> None:
        self.step = self._most_steps = int(self.steps.item())
        self.check_weights()
        self._settled, records = True, self._records
        wish = "callback" if self._callback and self._callback(self) else ""
        wish = "interrupted" if self._signals.received else wish
        if self.ranks.size > 1:  # ranks compare wishes at the next log line, which a launcher may not wait for
            self._next_save = 0 if wish and not self._wish else self._next_save
            self._wish = wish or self._wish
        elif wish or self.step >= due or not self.rollout.on_gpu or self._callback:  # never by the clock
            self._stop_reason = wish or self._goal_reached()
        if self.update >= self._next_peek and records and not records.diagnosis.first_returns:
            self._next_peek = self.update + 1 + self.update // 4
            records.diagnosis.note_first_returns(self.rollout.episodes)
        if self.step >= due or self._stop_reason:
            self._log()
        now = time.perf_counter()
        if now >= self._progress.due and not self._stop_reason:
            self._show()
        if now >= self._next_save:
            if records:
                records.save()
            self._next_save = time.perf_counter() + self.args.checkpoint_seconds

    def _goal_reached(self) -> str:
        target, episodes = self.args.target_return, self.rollout.episodes
        if target is not None and (episodes.mean_100() or 0) >= target and len(episodes.recent) == 100:
            return "target-return"
        return "total-timesteps" if self.step >= self.args.total_timesteps else ""

    def _log(self) -> None:
        if not self.optimizer.holds_the_parameters():
            raise UserError("a parameter's .data was replaced, so it no longer trains: change it in place, with copy_")
        episodes, records = self.rollout.episodes, self._records
        if self.ranks.size > 1:
            reports = self.ranks.gather((self._wish, episodes.report()))
            episodes.merge([report for _, report in reports])
            self._stop_reason = max(wish for wish, _ in reports) or self._goal_reached()
        self._next_log = self._next_multiple(self._log_every)
        if evaluating := self.step >= self._next_eval:
            self._next_eval = self._next_multiple(self.args.eval_every)
        means = episodes.take_means()
        if records and self.step > records.logs.last_step:
            line = {"step": self.step, "update": self.update, "seconds": self.seconds, **means, **self._latest()}
            if evaluating and self._stop_reason != "interrupted":
                line["eval/return_mean"] = records.evaluate()[0]
                records.film()
            records.logs.write(line)

    def _latest(self) -> dict[str, Any]:
        speed = (self.step - self._first_step) / max(self.seconds - self._earlier_seconds, 1e-9)
        losses = {name: float(value) for name, value in self._metrics().items()}
        return {**losses, "charts/return_mean_100": self.return_mean_100, "charts/SPS": speed}

    def _show(self) -> None:
        self._progress.show(self.step, self.args.total_timesteps, self._latest)

    def _finish(self) -> None:
        assert self._started is not None
        seconds, whole = self.seconds, self._stop_reason not in ("interrupted", "error")
        summary = {
            "steps": self.step,
            "updates": self.update,
            "return_mean_100": self.return_mean_100,
            "episodes": self.rollout.episodes.count,
            "train_seconds": seconds,
            "steps_per_second": self.step / seconds,
            "startup_seconds": self._started - self._created,
            "eval_return_mean": None,
            "stopped_by": self._stop_reason,
            "vector": self._envs.backend,
            "runner": self.capture.runner,
            "eager_functions": self.capture.eager_functions(),
            "device": str(self.device),
            "ranks": self.ranks.size,
        }
        if self._records:
            self._records.save()  # before anything is printed, as the terminal may be gone
            if whole and self.step > self._first_step:
                self._show()
            self._progress.close()
            if not whole:
                self.say(f"stopped at step {self.step:,} and saved: go on with --resume {self.run_dir}")
            self._signals.can_stop_now = lambda: whole
            self._records.summarise(summary, evaluating=whole)
        self.result = Result(self.run_dir, summary, self.policy())
