"""One training run: its settings, envs, folder, logs, checkpoints and when it stops."""

import copy
import inspect
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from a2c_runtime import machine
from a2c_runtime.capture import Capturer
from a2c_runtime.checkpoint import BEST, CHECKPOINT, architecture, load_weights, read_checkpoint, write_checkpoint
from a2c_runtime.devices import choose_device, choose_runner, derived_seed, seed_everything, torch_settings
from a2c_runtime.envs import Envs, make_envs
from a2c_runtime.errors import UserError
from a2c_runtime.evaluation import env_config, evaluate, evaluate_on
from a2c_runtime.logs import Logs
from a2c_runtime.optimizer import Optimizer
from a2c_runtime.policy import Policy
from a2c_runtime.progress import Progress
from a2c_runtime.ranks import Ranks
from a2c_runtime.resolve import plain, resolve
from a2c_runtime.rollout import Rollout, refuse_oversized
from a2c_runtime.run_folder import open_folder, provenance, write_json
from a2c_runtime.settings import RunArgs, flag
from a2c_runtime.signals import Interrupted, Signals
from a2c_runtime.spaces import describe, rebuild

EnvSource = Callable[[], gym.Env] | VectorEnv | None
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
        self.args, self._preset, self._resumed = resolve(args, use_presets=env is None or "env_id" in args.given)
        if self._resumed and self._resumed["env_from_python"] and env is None:
            raise UserError("this run's env came from Python: resume it with train(Args(resume=...), env=...)")
        if env is not None and "env_id" not in args.given and not self._resumed:
            self.args.env_id = type(env.unwrapped).__name__ if isinstance(env, VectorEnv) else "custom-env"
        self._source, self._callback, self._script = env, callback, Path(inspect.getfile(type(args)))
        self.ranks = Ranks()
        self._progress = Progress(self.args.quiet or self.ranks.rank > 0)
        self.say = self._progress.say
        counters = self._resumed["counters"] if self._resumed else {}
        self.step, self.update = counters.get("step", 0), counters.get("update", 0)
        self._earlier_seconds, self._best = counters.get("seconds", 0.0), counters.get("best_eval_return")
        self._started: float | None = None
        self._stop_reason = "total-timesteps" if self.step >= self.args.total_timesteps else ""
        self._wish = ""
        self._policy: Policy | None = None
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
            self._envs = self._open_envs(stack)
            self.envs = self._envs.vector_env
            self.observation_space, self.action_space = (
                self.envs.single_observation_space,
                self.envs.single_action_space,
            )
            torch.default_generator.manual_seed(derived_seed(args.seed, _WEIGHTS))
            self._stack = stack.pop_all()
        return self

    def start(self, agent: Any, optimizer: Optimizer, whole_episodes: bool, noise_correlation: float) -> Rollout:
        """Restore what was saved, open the run folder, and return the rollout to collect."""
        args = self.args
        self.agent, self.optimizer = agent.eval(), optimizer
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
        self._restore()
        self.steps = torch.tensor(float(self.step), dtype=torch.float64, device=self.device)
        self._batch = self.rollout.num_steps * self.rollout.num_envs * self.ranks.size
        if agent.observations.image_shapes or self._batch * len(optimizer.weights) > 3e7:
            torch.set_num_threads(self.threads)  # for whatever runs eagerly; on small work threads only cost
        self._log_every = args.log_every or max(10_000, args.total_timesteps // 200)
        self._most_steps, self._next_log = self.step, self._next_multiple(self._log_every)
        self._next_eval = self._next_multiple(args.eval_every) if args.eval_every and args.eval_episodes else math.inf
        self._signals = Signals(lambda: self.rollout.collecting and self.ranks.size == 1)
        self._stack.enter_context(self._signals.handled())
        self._stack.callback(self._progress.close)
        self._open_folder()
        self._started, self._first_step, self._settled = time.perf_counter(), self.step, True
        self._next_save = self._started + args.checkpoint_seconds
        self._progress.due = self._started + 0.5
        self._line: dict[str, Any] = {}
        return self.rollout

    def going(self) -> bool:
        self._settled = bool(self._stop_reason)
        return not self._stop_reason

    def end_update(self, valid_steps: Tensor, metrics: Metrics) -> None:
        """Count the update; then log, evaluate, save or stop, as each falls due."""
        if not self.capture.updates:  # functions are captured on first use, which is start-up and not training
            self._started = (self._started or 0.0) + self.capture.seconds
            self._progress.due += self.capture.seconds
        self.update += 1
        self.steps += valid_steps
        self._most_steps += self._batch
        due = min(self._next_log, self._next_eval, self.args.total_timesteps)
        # With envs on the GPU, reading the count would wait for it, so that is put off while nothing can be due.
        if self.rollout.on_gpu and self._most_steps < due and not (self._callback or self._signals.received):
            self.capture.next_update()
            return
        self.step = self._most_steps = int(self.steps)
        self._check_weights()
        self._settled = True
        wish = "callback" if self._callback and self._callback(self) else ""
        wish = "interrupted" if self._signals.received else wish
        if self.ranks.size == 1:
            self._stop_reason = wish or self._goal_reached()
        else:
            self._wish = wish or self._wish  # ranks compare these at the next log line
        if self.step >= due or self._stop_reason:
            self._log(metrics)
        now = time.perf_counter()
        if now >= self._progress.due:
            self._show(self._line or metrics())
        if now >= self._next_save and self.ranks.rank == 0:
            self._save(CHECKPOINT)
            self._next_save = time.perf_counter() + self.args.checkpoint_seconds
        self.capture.next_update()

    @property
    def return_mean_100(self) -> float | None:
        return self.rollout.episodes.mean_100()

    @property
    def seconds(self) -> float:
        return self._earlier_seconds + time.perf_counter() - (self._started or time.perf_counter())

    def log(self, name: str, value: float) -> None:
        """Add a metric. The next log line gives the mean of the values since the last."""
        self.rollout.episodes.note(name, float(value))

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._stack:
            if self._started is None:
                return
            if error is None:
                self._finish()
            elif (self._settled or self.rollout.collecting) and self.ranks.rank == 0:
                self.rollout.collecting = False
                self._save_after(error)
        if error is None and self._stop_reason == "interrupted":
            raise Interrupted(self._signals.received or 2)

    def _seed(self, stream: int) -> int:
        return derived_seed(self.args.seed, stream, self.ranks.rank, self.step)

    def _next_multiple(self, interval: int) -> int:
        return (self.step // interval + 1) * interval

    def _open_envs(self, stack: ExitStack) -> Envs:
        args, source = self.args, self._source
        if isinstance(source, VectorEnv):
            for name in ("env_kwargs", "wrappers", "frame_stack", "obs_keys", "vector", "eval_every", "capture_video"):
                if getattr(args, name) not in ({}, (), getattr(type(args), name, {})):
                    raise UserError(
                        f"{flag(name)} cannot apply to a ready VectorEnv: pass a function that makes one env"
                    )
            if args.max_episode_steps and args.max_episode_steps != _time_limit(source):
                raise UserError("--max-episode-steps cannot apply to a ready VectorEnv: give its envs a TimeLimit")
            envs = Envs(source, "given", _time_limit(source))
        else:
            refuse_oversized(args.num_steps + 1, args.num_envs, 0, self.device)  # before making that many envs
            self._env_config = env_config(args, source)
            envs = make_envs(
                self._env_config,
                args.num_envs,
                args.vector,
                self._seed(_ENVS),
                str(self.device),
                in_process=bool(self._callback),
            )
            stack.enter_context(closing(envs.vector_env))
        args.num_envs = envs.vector_env.num_envs
        return envs

    def _restore(self) -> None:
        saved = self._resumed or (read_checkpoint(self.args.init_from) if self.args.init_from else None)
        if saved:
            for name in ("observation_space", "action_space"):
                if rebuild(saved[name]) != rebuild(describe(getattr(self, name))):
                    raise UserError(
                        f"the checkpoint's {name} is {rebuild(saved[name])} but the env's is {getattr(self, name)}".replace(
                            "\n", ""
                        )
                    )
            load_weights(self.agent, saved)
        if self._resumed:
            self.optimizer.load_state_dict(self._resumed["optimizer"])
            counters = self._resumed["counters"]
            self.rollout.episodes.restore(counters["episodes"], counters["recent_returns"])
            state = self._resumed["random"]
            if self.ranks.rank == 0 and state["device"] == self.device.type:  # other ranks are seeded by the step
                self.rollout.generator.set_state(state["noise"])
                torch.set_rng_state(state["torch"])
        self.ranks.copy_from_first(self.agent)

    def _open_folder(self) -> None:
        args, folder = self.args, None
        if self.ranks.rank == 0:
            self.run_dir = folder = self._stack.enter_context(open_folder(args, resuming=bool(self._resumed)))
            args.run_dir = str(folder)
            if not self._resumed:
                self._save(CHECKPOINT)  # first of all, so that a folder which holds anything can be resumed
            write_json(folder / "config.json", {**args.settings(), "provenance": provenance(self._script)})
            self._logs = self._stack.enter_context(closing(Logs(folder, self.step)))
        self.run_dir = self.ranks.gather(folder)[0]
        ranks = f" on each of {self.ranks.size} ranks" if self.ranks.size > 1 else ""
        self.say(
            f"{args.algo} on {args.env_id}: {args.num_envs} {self._envs.backend} envs{ranks}, {self.capture.runner} runner "
            f"on {self.device}, {f'from step {self.step:,} ' if self._resumed else ''}in {self.run_dir}"
        )
        if self._preset:
            self.say("preset: " + ", ".join(f"{name}={value}" for name, value in self._preset.items()))

    def _goal_reached(self) -> str:
        target, episodes = self.args.target_return, self.rollout.episodes
        if (
            target is not None
            and (mean := episodes.mean_100()) is not None
            and len(episodes.recent) == 100
            and mean >= target
        ):
            return "target-return"
        return "total-timesteps" if self.step >= self.args.total_timesteps else ""

    def _check_weights(self) -> None:
        weights = self.optimizer.weights
        if not (np.isfinite(weights.numpy()).all() if weights.is_cpu else weights.isfinite().all()):
            self.rollout.check_finite(0, self.rollout.num_steps)
            raise UserError(
                f"the weights became NaN or infinite by step {self.step:,}: lower --learning-rate. "
                f"{self.run_dir / CHECKPOINT} holds the last good ones"
            )

    def _log(self, metrics: Metrics) -> None:
        if not self.optimizer.holds_the_parameters():
            raise UserError("a parameter's .data was replaced, so it no longer trains: change it in place, with copy_")
        episodes = self.rollout.episodes
        if self.ranks.size > 1:
            reports = self.ranks.gather((self._wish, episodes.report()))
            episodes.merge([report for _, report in reports])
            self._stop_reason = max(wish for wish, _ in reports) or self._goal_reached()
        self._next_log = self._next_multiple(self._log_every)
        line = {"step": self.step, "update": self.update, "seconds": self.seconds, **episodes.take_means()}
        line.update({name: float(value) for name, value in metrics().items()})
        line.update({"charts/return_mean_100": self.return_mean_100, "charts/SPS": self._speed()})
        if self.step >= self._next_eval:
            self._next_eval = self._next_multiple(self.args.eval_every)
            if self.ranks.rank == 0:
                line["eval/return_mean"] = self._evaluate()["eval_return_mean"]
        self._line = line
        if self.ranks.rank == 0 and self.step > self._logs.last_step:
            self._logs.write(line)

    def _speed(self) -> float:
        return (self.step - self._first_step) / max(self.seconds - self._earlier_seconds, 1e-9)

    def _show(self, metrics: dict[str, Any]) -> None:
        metrics = {**metrics, "charts/return_mean_100": self.return_mean_100}
        self._progress.show(self.step, self.args.total_timesteps, self._speed(), metrics)

    def _current_policy(self) -> Policy:
        if self._policy is None:
            self._policy = Policy(copy.deepcopy(self.agent).cpu(), self.args)
        self._policy.agent.load_state_dict(self.agent.state_dict())
        return self._policy

    def _evaluate(self) -> dict[str, Any]:
        args, policy = self.args, self._current_policy()
        settings = args.eval_episodes, derived_seed(args.seed, _EVALUATION), args.eval_max_steps
        if self._envs.backend in ("given", "godot"):
            returns = evaluate_on(policy, self.envs, *settings).returns
        else:
            returns = evaluate(policy, self._env_config, *settings).returns
        if args.eval_every and (self._best is None or returns.mean() > self._best):
            self._best = float(returns.mean())
            self._save(BEST)
        return {"eval_return_mean": float(returns.mean()), "eval_return_std": float(returns.std())}

    def _save(self, name: str) -> None:
        episodes = self.rollout.episodes
        episodes.mean_100()
        counters = {"step": self.step, "update": self.update, "seconds": self.seconds, "best_eval_return": self._best}
        content = {
            "script": self._script.name,
            "settings": plain(self.args.settings()),
            "env_from_python": self._source is not None,
            "observation_space": describe(self.observation_space),
            "action_space": describe(self.action_space),
            "architecture": architecture(self.agent),
            "agent": dict(self.agent.state_dict()),
            "optimizer": dict(self.optimizer.state_dict()),
            "counters": {**counters, "episodes": episodes.count, "recent_returns": list(episodes.recent)},
            "random": {
                "device": self.device.type,
                "noise": self.rollout.generator.get_state(),
                "torch": torch.get_rng_state(),
            },
        }
        write_checkpoint(self.run_dir / name, content)

    def _save_after(self, error: BaseException) -> None:
        """Keep what was learned before an env failed or the user stopped the run."""
        self.step = int(self.steps)
        if self.optimizer.weights.isfinite().all():
            self._save(CHECKPOINT)
            self.say(f"stopped at step {self.step:,} and saved: go on with --resume {self.run_dir}")

    def _finish(self) -> None:
        assert self._started is not None
        seconds, speed = self.seconds, self._speed()
        self._show(self._line)
        self._progress.close()
        summary = {
            "steps": self.step,
            "updates": self.update,
            "episodes": self.rollout.episodes.count,
            "train_seconds": seconds,
            "steps_per_second": self.step / seconds if self._resumed else speed,
            "startup_seconds": self._started - self._created,
            "return_mean_100": self.return_mean_100,
            "eval_return_mean": None,
            "stopped_by": self._stop_reason,
            "vector": self._envs.backend,
            "runner": self.capture.runner,
            "eager_functions": self.capture.eager_functions(),
            "device": str(self.device),
            "ranks": self.ranks.size,
        }
        if self.ranks.rank == 0:
            self._save(CHECKPOINT)
            self._signals.can_stop_now = lambda: True
            write_json(self.run_dir / "summary.json", summary)
            if self._stop_reason == "interrupted":
                self.say(f"stopped at step {self.step:,} and saved: go on with --resume {self.run_dir}")
            elif self.args.eval_episodes:
                summary.update(self._evaluate())
                write_json(self.run_dir / "summary.json", summary)
                self.say(
                    f"evaluation: {summary['eval_return_mean']:.4g} ± {summary['eval_return_std']:.3g} over {self.args.eval_episodes} episodes"
                )
        self.result = Result(self.run_dir, summary, self._current_policy())


def _time_limit(envs: VectorEnv) -> int | None:
    specs = [env.spec for env in getattr(envs.unwrapped, "envs", [])] or [envs.spec]
    limits = [spec and spec.max_episode_steps for spec in specs]
    return max(limits) if all(limits) else None  # type: ignore[type-var, return-value]
