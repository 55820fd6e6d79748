"""What happens between updates: the callback, log lines, checkpoints, and the decision to stop."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from statistics import fmean
from typing import Any

import torch

from a2c_runtime.capture.captured import StaleReplay
from a2c_runtime.envs.tensors import NonFiniteAction
from a2c_runtime.errors import Interrupted
from a2c_runtime.run import placement
from a2c_runtime.run.own_metrics import OwnMetrics
from a2c_runtime.run.progress import Progress
from a2c_runtime.run.records import Records
from a2c_runtime.run.signals import Signals
from a2c_runtime.run.state import BadWeights, State
from a2c_runtime.store.metrics import COUNTERS, Line

SLOW_SECONDS = 2.0  # a rollout that takes longer shows its progress
FEW_UPDATES = 10


class Supervisor:
    def __init__(
        self, state: State, length: int, callback: Callable[[], Any] | None, progress: Progress, stack: ExitStack
    ) -> None:
        """`length` is the number of steps in a rollout."""
        self._state, self._callback, self._progress = state, callback, progress
        self._schedule, self._setup, self._episodes = state.schedule, state.setup, state.envs.episodes
        self._ranks, self._capture, self._on_gpu = state.setup.ranks, state.setup.capture, state.envs.on_gpu
        self.steps = torch.tensor(float(self._schedule.step), dtype=torch.float64, device=self._setup.device)
        self._steps = self.steps.numpy() if self.steps.is_cpu else None  # which costs a fraction as much to use
        self._batch, self._most_steps = length * state.envs.count * self._ranks.size, self._schedule.step
        self._stop_reason, self._own_stop_reason = self._goal_reached(), ""
        self._metrics: Sequence[dict[str, Any]] = ()
        self._next_line, self._next_peek = self._schedule.next_line, self._schedule.update + 1
        self._records = Records(state, stack, progress.say) if self._ranks.rank == 0 else None
        self.own_metrics = OwnMetrics(self._schedule, self._episodes.note)
        self._announce()
        self._signals = Signals(lambda: self._is_collecting() and self._ranks.size == 1)
        stack.enter_context(self._signals.handled())
        stack.callback(progress.close)
        self._between_updates = True  # so the weights are fit to save
        self._schedule.start()
        progress.due = time.perf_counter() + 0.5
        self._begin_rollout()
        state.envs.on_step = None if progress.quiet else self._show_within_rollout

    def going(self) -> bool:
        self._between_updates = bool(self._stop_reason)
        if self._state.envs.on_step:
            self._begin_rollout()
        return not self._stop_reason

    def save(self, name: str) -> None:
        self._schedule.step = int(self.steps)
        if self._records:
            self._records.save(name)

    def end_update(self, metrics: Sequence[dict[str, Any]]) -> None:
        schedule, capture = self._schedule, self._capture
        if not capture.updates:  # functions are captured on first use, which is start-up and not training
            schedule.started = (schedule.started or 0.0) + capture.seconds
            self._progress.due += capture.seconds
        if self._state.envs.on_step and self._rollout_seconds() < SLOW_SECONDS / 4:
            self._state.envs.on_step = None  # fast envs do not pay for it
        capture.updates += 1
        schedule.update += 1
        self._metrics = metrics
        steps = self._episodes.take_valid_steps()
        if self._ranks.size > 1:
            (steps,) = self._ranks.add_up(torch.as_tensor(steps, dtype=torch.float64, device=self.steps.device))
        if self._on_gpu:
            # Reading the count would wait for the GPU, so that is put off while nothing can be due.
            self.steps += steps
            self._most_steps += self._batch
            watched = self._callback or self._signals.received or time.perf_counter() >= schedule.next_save
            if self._most_steps < min(self._next_line, schedule.next_keep) and not watched and not capture.writes:
                return
            schedule.step = self._most_steps = int(self.steps)
        else:
            schedule.step += int(steps)
            if self._steps is None:
                self.steps.fill_(schedule.step)
            else:
                self._steps[()] = schedule.step
        self._do_what_is_due()

    def finish(self, error: BaseException | None) -> dict[str, Any] | None:
        """The summary, if the run is in a state to be saved: what was learned before an env failed is kept."""
        self._state.envs_can_answer = error is None
        if isinstance(error, NonFiniteAction):
            self._state.check_weights()
        is_half_updated = error is not None and not self._between_updates and not self._is_collecting()
        if is_half_updated or isinstance(error, BadWeights | StaleReplay):
            return None
        self._signals.can_stop_now = lambda: False
        self._schedule.step = int(self.steps)
        if error is not None:
            self._stop_reason = "interrupted" if isinstance(error, KeyboardInterrupt) else "error"
        summary, whole = self._summary(), self._stop_reason not in ("interrupted", "error")
        if self._records:
            self._write_own_lines()
            self._records.save()  # before anything is printed, as the terminal may be gone
            if whole and self._schedule.step > self._schedule.first_step:
                self._show()
            self._progress.close()
            self._signals.can_stop_now = lambda: whole
            self._records.summarise(summary, evaluating=whole)
            if not whole:
                where = f"go on with --resume {self._records.folder}"
                self._progress.say(f"stopped at step {self._schedule.step:,} and saved: {where}")
        return summary

    def raise_if_interrupted(self) -> None:
        if self._stop_reason == "interrupted":
            raise Interrupted(self._signals.received or 2)

    def _is_collecting(self) -> bool:
        return any(scan.is_running for scan in self._capture.scans)

    def _announce(self) -> None:
        setup, args, step = self._setup, self._setup.args, self._schedule.step
        args.run_dir = self._ranks.gather(args.run_dir)[0]
        ranks = f" on each of {self._ranks.size} ranks" if self._ranks.size > 1 else ""
        envs, start = f"{args.num_envs} {setup.envs.backend} envs{ranks}", f"from step {step:,} " * bool(step)
        runner = f"{self._capture.runner} runner on {setup.device}"
        first = f"{args.algo} on {args.env_id}: {envs}, {runner}, {start}in {args.run_dir}"
        inputs = *self._state.agent.observations.describe(), *self._state.envs.describe_masks()
        remarks = *placement.remarks(args, self._state.agent, self._state.envs), *setup.notes, *self._on_length()
        for line in (first, *remarks, *inputs):
            self._progress.say(line)

    def _on_length(self) -> list[str]:
        if self._stop_reason:
            return [f"there is nothing to train: the run has reached its --{self._stop_reason}"]
        updates = math.ceil(self._setup.args.total_timesteps / self._batch)
        if updates >= FEW_UPDATES or self._state.envs.whole_episodes:
            return []
        advice = "to learn more, raise --total-timesteps, or lower --num-envs or --num-steps"
        return [f"at {self._batch:,} steps a rollout, the run ends at about update {updates}: {advice}"]

    def _do_what_is_due(self) -> None:
        schedule, records = self._schedule, self._records
        self._between_updates = True
        reason = "callback" if self._callback and self._callback() else ""
        reason = "interrupted" if self._signals.received else reason
        if self._capture.writes:
            self._state.kept.refuse_unsaved(self._capture.take_lasting_writes())
        is_due = schedule.step >= self._next_line or bool(self._callback and schedule.step >= schedule.next_line)
        if self._ranks.size > 1:  # ranks compare reasons at the next log line, which a launcher may not wait for
            schedule.next_save = 0 if reason and not self._own_stop_reason else schedule.next_save
            self._own_stop_reason = reason or self._own_stop_reason
        elif reason or is_due or self._callback or (self._setup.args.target_return is not None and not self._on_gpu):
            self._stop_reason = reason or self._goal_reached()  # never by the clock
        if schedule.update >= self._next_peek and records and not records.diagnosis.first_returns:
            self._next_peek = schedule.update + 1 + schedule.update // 4
            own_steps = (schedule.step - schedule.first_step) // self._ranks.size
            records.diagnosis.note_first_returns(self._episodes, own_steps)
        if is_due or self._stop_reason:
            self._log()
        if schedule.step >= schedule.next_keep:
            schedule.kept()
            self.save(f"step-{schedule.step}.pt")
        now = time.perf_counter()
        if now >= self._progress.due and not self._stop_reason:
            self._show()
        if now >= schedule.next_save:
            self._write_own_lines()
            if records:
                records.save()
            schedule.saved()

    def _goal_reached(self) -> str:
        if self._setup.args.target_return is not None:
            self._episodes.mean_100()  # brings the recent returns up to date
        return self._schedule.goal_reached(self._episodes.recent)

    def _log(self) -> None:
        schedule, episodes, records = self._schedule, self._episodes, self._records
        self._state.check_weights()
        self._state.envs.refuse_past_faults()
        self._state.read_statistics()  # for the last checkpoint, should the envs' processes fail
        own = self._write_own_lines(but_for_step=schedule.step)
        if self._ranks.size > 1:
            reports = self._ranks.gather((self._own_stop_reason, episodes.report()))
            episodes.merge([report for _, report in reports])
            self._stop_reason = max(reason for reason, _ in reports) or self._goal_reached()
        evaluating, means = schedule.logged(), episodes.take_means()
        self._next_line = schedule.next_line
        if records and schedule.step > records.logs.last_step:
            line = {"step": schedule.step, "update": schedule.update, "seconds": schedule.seconds}
            line |= means | own | self._latest()
            if evaluating and self._stop_reason != "interrupted":
                line |= records.evaluate()
            records.logs.write(line)

    def _write_own_lines(self, but_for_step: int | None = None) -> Line:
        """Returns the line of the step that is left out."""
        for line in self.own_metrics.take_lines():
            if line["step"] == but_for_step:
                return line
            if self._records and line["step"] > self._records.logs.last_step:
                self._records.logs.write(line)
            else:  # its step has a line already, so it joins the next
                for name in line.keys() - set(COUNTERS):
                    self._episodes.note(name, line[name])
        return {}

    def _latest(self) -> dict[str, Any]:
        speed = (self._schedule.step - self._schedule.first_step) / max(self._schedule.own_seconds, 1e-9)
        values = {name: float(value) for metrics in self._metrics for name, value in metrics.items()}
        return {**values, "charts/return_mean_100": self._episodes.mean_100(), "charts/SPS": speed}

    def _show(self) -> None:
        self._progress.show(self._schedule.step, self._setup.args.total_timesteps, self._latest)

    def _begin_rollout(self) -> None:
        self._rollout_began, self._rollout_steps = time.perf_counter() - self._capture.seconds, 0

    def _rollout_seconds(self) -> float:
        """Less those spent on capturing."""
        return time.perf_counter() - self._capture.seconds - self._rollout_began

    def _show_within_rollout(self) -> None:
        self._rollout_steps += self._state.envs.count * self._ranks.size
        if time.perf_counter() >= self._progress.due and (seconds := self._rollout_seconds()) >= SLOW_SECONDS:
            recent, total = self._episodes.recent, self._setup.args.total_timesteps
            latest = {
                "charts/SPS": self._rollout_steps / seconds,
                "charts/return_mean_100": fmean(recent) if recent else None,
            }
            self._progress.show(min(self._schedule.step + self._rollout_steps, total), total, lambda: latest)

    def _summary(self) -> dict[str, Any]:
        schedule, setup, seconds = self._schedule, self._setup, self._schedule.seconds
        return {
            "steps": schedule.step,
            "updates": schedule.update,
            "return_mean_100": self._episodes.mean_100(),
            "episodes": self._episodes.count,
            "train_seconds": seconds,
            "steps_per_second": schedule.step / seconds,
            "startup_seconds": (schedule.started or 0.0) - setup.created,
            "eval_return_mean": None,
            "stopped_by": self._stop_reason,
            "vector": setup.envs.backend,
            "rollouts_ahead": self._state.envs.scout.rollouts if self._state.envs.scout else 0,
            "runner": self._capture.runner,
            "eager_functions": self._capture.eager_functions(),
            "functions": self._capture.report(),
            "device": str(setup.device),
            "ranks": self._ranks.size,
        }
