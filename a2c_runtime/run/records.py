"""What a run leaves behind: its folder, logs, checkpoints, evaluations, videos and W&B run. Rank 0 keeps these."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from a2c_runtime.base.devices import derived_seed
from a2c_runtime.errors import UserError
from a2c_runtime.policy import video
from a2c_runtime.policy.evaluation import evaluate, evaluate_on
from a2c_runtime.run.diagnosis import Diagnosis
from a2c_runtime.run.setup import EVALUATION
from a2c_runtime.run.state import State
from a2c_runtime.settings.resolving import plain
from a2c_runtime.store.checkpoint import BEST, CHECKPOINT, read_checkpoint, write_checkpoint
from a2c_runtime.store.metrics import Logs
from a2c_runtime.store.run_folder import CONFIG, SUMMARY, open_folder, provenance, write_json

if TYPE_CHECKING:
    from a2c_runtime.run.tracking import Tracker


class Records:
    def __init__(self, state: State, stack: ExitStack, say: Callable[[str], None]) -> None:
        args, resumed, copies = state.setup.args, state.setup.resumed, state.setup.copies
        self._state, self._args, self._say, self._copies = state, args, say, copies
        self._eval_seed, earlier, step = derived_seed(args.seed, EVALUATION), resumed or {}, state.schedule.step
        if args.capture_video and copies:
            video.refuse_unfilmable(copies)
        self.folder = stack.enter_context(open_folder(args, resuming=bool(resumed)))
        args.run_dir = str(self.folder)
        self._wandb_id, self._filmed = earlier.get("wandb_id"), -1
        self._tracker: Tracker | None = None
        self.diagnosis = Diagnosis(args, state.agent.actions.groups, _goal(args), earlier.get("first_returns"), say)
        if not resumed:
            self._write(CHECKPOINT, {})  # first of all, so that a folder which holds anything can be resumed
        elif read_checkpoint(self.folder)["counters"]["step"] != step:
            raise UserError(f"another process has trained in {self.folder} since this one started: start it again")
        # best.pt may be newer than the checkpoint, so its score is read from itself.
        self._best = read_checkpoint(self.folder / BEST)["eval_return"] if (self.folder / BEST).exists() else None
        config = {**plain(args.settings()), "provenance": provenance(state.script)}
        write_json(self.folder / CONFIG, config)
        self.logs = stack.enter_context(closing(Logs(self.folder, step)))
        (self.folder / SUMMARY).unlink(missing_ok=True)  # it tells of an end, and the run now goes on
        self.logs.follow(self.diagnosis.read)
        if args.track:
            self._tracker = self._track(stack, config)

    def save(self, name: str = CHECKPOINT, **entries: Any) -> None:
        self.logs.flush()  # so that a resumed run finds every line up to its checkpoint
        self._write(name, entries)

    def evaluate(self) -> tuple[float, float]:
        """The mean and deviation of the greedy policy's returns."""
        state, args = self._state, self._args
        settings = args.eval_episodes, self._eval_seed, args.eval_max_steps
        if self._copies:
            returns = evaluate(self._state.policy(), self._copies, *settings).returns
        else:
            returns = evaluate_on(self._state.policy(), state.envs.vector_env, *settings).returns
        mean = float(returns.mean())
        if args.eval_every and (self._best is None or mean >= self._best):
            self._best = mean
            self.save(BEST, eval_return=mean)
        return mean, float(returns.std())

    def film(self) -> None:
        step = self._state.schedule.step
        path = self.folder / "videos" / f"step-{step}.mp4"
        if self._args.capture_video and self._copies and self._filmed != step:
            self._filmed = step
            video.film(self._state.policy(), self._copies, path, self._eval_seed, self._args.eval_max_steps)
            if self._tracker:
                self._tracker.add_video(path, step)

    def summarise(self, summary: dict[str, Any], evaluating: bool) -> None:
        """Write the summary at once, and again with the final evaluation, which may be long or fail."""
        write_json(self.folder / SUMMARY, summary)
        if evaluating and (episodes := self._args.eval_episodes):
            mean, deviation = self.evaluate()
            summary.update(eval_return_mean=mean, eval_return_std=deviation, best_eval_return=self._best)
            write_json(self.folder / SUMMARY, summary)
            self._say(f"evaluation: {mean:.4g} ± {deviation:.3g} over {episodes} episodes")
        if evaluating:
            self.film()
        if self._tracker:
            paths = [self.folder / name for name in (CHECKPOINT, BEST)]
            self._tracker.add_results(summary, [path for path in paths if path.exists()])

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


def _goal(args: Any) -> float | None:
    """The return that counts as solved, if the user or the env's registration gives one."""
    if args.target_return is not None:
        return args.target_return
    spec = gym.registry.get(args.env_id.rpartition(":")[2])
    is_stock = not (args.env_kwargs or args.wrappers or args.max_episode_steps)
    return spec.reward_threshold if spec and is_stock else None
