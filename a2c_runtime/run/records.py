"""What a run leaves behind: its folder, logs, checkpoints, evaluations, videos and W&B run. Rank 0 keeps these."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from a2c_runtime.base.files import discard
from a2c_runtime.errors import UserError
from a2c_runtime.policy.evaluation import Scores
from a2c_runtime.run.diagnosis import Diagnosis
from a2c_runtime.run.evaluator import ON_TRAINING_ENV, Evaluator
from a2c_runtime.run.state import State
from a2c_runtime.settings.resolving import plain
from a2c_runtime.store.checkpoint import BEST, CHECKPOINT, read_checkpoint, write_checkpoint
from a2c_runtime.store.metrics import Line, Logs
from a2c_runtime.store.run_folder import CONFIG, SUMMARY, open_folder, provenance, write_json

if TYPE_CHECKING:
    from a2c_runtime.run.tracking import Tracker


class Records:
    def __init__(self, state: State, stack: ExitStack, say: Callable[[str], None]) -> None:
        args, resumed = state.setup.args, state.setup.resumed
        self._state, self._args, self._say, self._evaluator = state, args, say, Evaluator(state, say)
        earlier, step, self._has_told_of_cuts = resumed or {}, state.schedule.step, False
        self.folder = stack.enter_context(open_folder(args, resuming=bool(resumed)))
        args.run_dir = str(self.folder)
        self._wandb_id, self._filmed = earlier.get("wandb_id"), -1
        self._tracker: Tracker | None = None
        self.diagnosis = Diagnosis(args, state.agent.actions.groups, _goal(args), earlier.get("first_returns"), say)
        if not resumed:
            self._write(CHECKPOINT, {})  # first of all, so that a folder which holds anything can be resumed
        elif read_checkpoint(self.folder)["counters"]["step"] != step:
            raise UserError(f"another process has trained in {self.folder} since this one started: start it again")
        self._best = self._earlier_best()
        config = {**plain(args.settings()), "provenance": provenance(state.script)}
        write_json(self.folder / CONFIG, config)
        self.logs = stack.enter_context(closing(Logs(self.folder, step)))
        discard(self.folder / SUMMARY)  # it tells of an end, and the run now goes on
        self.logs.follow(self.diagnosis.read)
        if args.track:
            self._tracker = self._track(stack, config)

    def save(self, name: str = CHECKPOINT, **entries: Any) -> None:
        self.logs.flush()  # so that a resumed run finds every line up to its checkpoint
        self._write(name, entries)

    def evaluate(self) -> Line:
        """During training: the metrics for the log line."""
        scores = self._score()
        if scores.cut and not self._has_told_of_cuts:
            self._has_told_of_cuts = True
            for remark in self._evaluator.remarks(scores):
                self._say(f"evaluation at step {self._state.schedule.step:,}: {remark}")
        self._film()
        return {"eval/return_mean": float(scores.returns.mean()), "eval/episodes_cut": scores.cut}

    def summarise(self, summary: dict[str, Any], evaluating: bool) -> None:
        """Write the summary at once, and again with the final evaluation, which may be long or fail."""
        write_json(self.folder / SUMMARY, summary)
        if evaluating:
            self._evaluator.end_training()
            if self._args.eval_episodes:
                self._evaluate_finally(summary)
            self._film()
        if self._tracker:
            paths = [self.folder / name for name in (CHECKPOINT, BEST)]
            self._tracker.add_results(summary, [path for path in paths if path.exists()])

    def _score(self) -> Scores:
        scores = self._evaluator.score()
        mean = float(scores.returns.mean())
        if self._args.eval_every and (self._best is None or mean >= self._best):
            self._best = mean
            self.save(BEST, eval_return=mean, eval_subject=self._evaluator.subject)
        return scores

    def _evaluate_finally(self, summary: dict[str, Any]) -> None:
        scores = self._score()
        summary.update(eval_return_mean=float(scores.returns.mean()), eval_return_std=float(scores.returns.std()))
        summary.update(best_eval_return=self._best, eval_episodes_cut=scores.cut)
        write_json(self.folder / SUMMARY, summary)
        for line in (_described(scores), *self._evaluator.remarks(scores)):
            self._say(f"evaluation: {line}")
        if scores.cut:  # a greedy policy can be stuck where the one that was trained is not
            sampled = self._evaluator.score(greedy=False)
            summary["eval_sampled_return_mean"] = float(sampled.returns.mean())
            write_json(self.folder / SUMMARY, summary)
            self._say(f"evaluation with sampled actions: {_described(sampled)}, of which {sampled.cut} were cut")

    def _earlier_best(self) -> float | None:
        """best.pt may be newer than the checkpoint, so its score is read from itself."""
        best = read_checkpoint(self.folder / BEST) if (self.folder / BEST).exists() else {}
        is_comparable = best.get("eval_subject", ON_TRAINING_ENV) == self._evaluator.subject
        return best.get("eval_return") if is_comparable else None

    def _film(self) -> None:
        step = self._state.schedule.step
        if self._args.capture_video and self._filmed != step:
            self._filmed, path = step, self.folder / "videos" / f"step-{step}.mp4"
            self._evaluator.film(path)
            if self._tracker:
                self._tracker.add_video(path, step)

    def _write(self, name: str, entries: dict[str, Any]) -> None:
        schedule = self._state.schedule
        self._state.check_weights()
        self._state.setup.capture.audit(schedule.update, schedule.own_seconds)
        entries |= {"wandb_id": self._wandb_id, "first_returns": self.diagnosis.first_returns}
        write_checkpoint(self.folder / name, self._state.snapshot() | entries)

    def _track(self, stack: ExitStack, config: dict[str, Any]) -> "Tracker | None":
        from a2c_runtime.run.tracking import Tracker, is_disabled

        if is_disabled():
            return None
        tracker = Tracker(self._args, self.folder, config, self._wandb_id, self._say)
        stack.push(tracker.close)
        self._wandb_id = tracker.run_id
        self.save()
        self.logs.follow(tracker.write)
        return tracker


def _described(scores: Scores) -> str:
    return f"{scores.returns.mean():.4g} ± {scores.returns.std():.3g} over {len(scores.returns)} episodes"


def _goal(args: Any) -> float | None:
    """The return that counts as solved, if the user or the env's registration gives one."""
    if args.target_return is not None:
        return args.target_return
    spec = gym.registry.get(args.env_id.rpartition(":")[2])
    is_stock = not (args.env_kwargs or args.wrappers or args.max_episode_steps)
    return spec.reward_threshold if spec and is_stock else None
