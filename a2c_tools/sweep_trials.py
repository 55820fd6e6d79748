"""The trials of a sweep: which are due, what came of them, and which is best."""

import argparse
import hashlib
import itertools
import math
import os
import shlex
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from a2c_runtime.errors import UserError
from a2c_runtime.settings.files import read_json
from a2c_runtime.settings.flags import as_flags, merged, read_flags, read_settings
from a2c_runtime.settings.resolving import plain
from a2c_runtime.settings.schema import flag, suggestion
from a2c_runtime.store.run_folder import write_json
from a2c_tools.script import load_script
from a2c_tools.sweep_file import USUAL_COUNT, SweepFile
from a2c_tools.sweep_search import Point, search_for
from a2c_tools.sweep_workers import Outcome, Workers

STATE, ROWS_SHOWN = "sweep.json", 20
SHARE_FOR_SAVING = 0.01  # of the time, as the file grows with the sweep


@dataclass
class Trial:
    number: int
    point: Point
    values: dict[str, Any]
    runs: dict[str, Outcome] = field(default_factory=dict)  # by seed


class Sweep:
    def __init__(self, file: SweepFile, options: argparse.Namespace, flags: list[str], name: str) -> None:
        """`name` is for its folder."""
        self.file, self.options = file, options
        self.script_path = options.script or _find_program(file.program, options.file)
        script = load_script(self.script_path)
        if not (hasattr(script, "Args") and hasattr(script, "train")):
            raise UserError(f"{self.script_path} has no Args and train: name your copy of a2c_vec.py with --script")
        self.args_class = script.Args
        self.in_file, self.typed = read_flags(script.Args, file.flags), read_flags(script.Args, flags)
        self._refuse_mistakes()
        self.first_seed = self._settings({key: p.examples()[0] for key, p in file.parameters.items()}).get("seed", 1)
        self.search = search_for(file, 0 if "seed" in self._swept() else self.first_seed)
        usual = self.search.size if file.method == "grid" else USUAL_COUNT
        self.count = min(options.count or file.run_cap or usual, self.search.size)
        self.trials: list[Trial] = []
        self._next_save = 0.0
        # What must stay the same for earlier trials to be comparable with new ones.
        self.definition = {
            "script": hashlib.sha256(Path(script.__file__ or "").read_bytes()).hexdigest(),
            "method": file.method,
            "parameters": repr(file.content["parameters"]),
            "flags": repr(sorted(plain(merged(self.in_file, self.typed)).items())),
        }
        folders = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
        self.folder = options.sweep_dir or next(folder for folder in folders if not self._difference(folder))

    def run(self) -> None:
        self._load()
        print(f"{self.file.method} search for {self.file.metric}: {self.count} trials in {self.folder}", flush=True)
        if done := sum(map(self._is_done, self.trials)):
            print(f"{done} of them were run earlier: for a fresh sweep, choose another --sweep-dir")
        names = {name.partition(".")[0] for name in self._swept()} | self._settings({}).keys()
        if names & {"eval_env_id", "eval_env_kwargs"} and "eval" not in self.file.metric:
            print(f"{self.file.metric} is not measured on the evaluation env: to rank by that, use eval_return_mean")
        if "early_terminate" in self.file.content:
            print("early_terminate needs a W&B server, so every trial runs to its end")
        due, jobs = self._due(), min(self.options.jobs, self.count * self.options.seeds)
        with ExitStack() as stack:
            workers = stack.enter_context(closing(Workers(self.script_path, jobs)))
            stack.callback(self._save)
            while True:
                while workers.has_room() and (job := next(due, None)):
                    trial, seed = job
                    place = {"run_dir": str(self._trial_folder(trial) / f"seed-{seed}"), "auto_resume": True}
                    workers.submit(job, {"quiet": True, **self._settings(trial.values), "seed": int(seed), **place})
                if not workers.busy:
                    return
                (trial, seed), outcome = workers.next_outcome()
                trial.runs[seed] = outcome
                if time.perf_counter() >= self._next_save:  # a run that is not noted is found finished on resuming
                    self._save()
                if self._is_done(trial):
                    self.search.tell(trial.number, self._score(trial))
                    values = ", ".join(f"{name}={trial.values[name]}" for name in self._varied())
                    print(
                        f"trial {trial.number + 1}/{self.count}: {self._result(trial)}{values and f' ({values})'}",
                        flush=True,
                    )

    def report(self) -> None:
        self._refuse_unless_scored()
        scored = [trial for trial in self._done() if self._scores(trial)]
        ranked = sorted(scored, key=lambda trial: -self.file.sign * (self._score(trial) or 0))
        table = [["rank", "trial", self.file.metric, *self._varied()]]
        for rank, trial in enumerate(ranked[:ROWS_SHOWN], 1):
            cells = rank, trial.number + 1, self._result(trial), *(trial.values[name] for name in self._varied())
            table.append([str(cell) for cell in cells])
        print()
        print_table(table)
        self._tell_of_failures()
        program = ["python", self.script_path] if self.script_path else ["python", "-m", "a2c_vec"]
        command = [*program, *as_flags(self._settings(ranked[0].values))]
        quoted = subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command)
        print(f"\nThe best is in {self._trial_folder(ranked[0])}. To train it again:\n{quoted}")

    def _done(self) -> list[Trial]:
        return [trial for trial in self.trials if self._is_done(trial)]

    def _refuse_unless_scored(self) -> None:
        if not any(map(self._scores, done := self._done())):
            raise UserError(f"no trial finished; the first {self._result(done[0])}. Mend that, and add --retry-failed")

    def _tell_of_failures(self) -> None:
        if failed := sum(not self._scores(trial) for trial in self._done()):
            print(f"{failed} of {len(self._done())} trials failed: see {self.folder / STATE}")

    def _settings(self, values: dict[str, Any]) -> dict[str, Any]:
        swept = read_settings(self.args_class, values, str(self.options.file))
        return merged(merged(self.in_file, swept), self.typed)

    def _varied(self) -> list[str]:
        return [name for name, parameter in self.file.parameters.items() if len(parameter.examples()) > 1]

    def _swept(self) -> set[str]:
        return {name.replace("-", "_") for name in self._varied()}

    def _refuse_mistakes(self) -> None:
        for name, parameter in self.file.parameters.items():
            for value in parameter.examples():
                for own in sorted(self._settings({name: value}).keys() & {"run_dir", "resume", "auto_resume"}):
                    raise UserError(f"a sweep sets {flag(own)} itself: leave it out, and choose a --sweep-dir")
        keys = {f"{name}.{key}" for name, value in self.typed.items() if isinstance(value, dict) for key in value}
        for name in sorted(self._swept() & {*self.typed, *keys}):
            raise UserError(f"the sweep varies {name}, so {flag(name)} cannot also be given: leave it out")
        if "seed" in self._swept() and self.options.seeds > 1:
            raise UserError("the sweep varies the seed itself: leave out --seeds, or that parameter")

    def _difference(self, folder: Path) -> str:
        """What sets the sweep in `folder` apart from this one, if it holds one."""
        earlier = read_json(folder / STATE)["definition"] if (folder / STATE).exists() else self.definition
        return next((name for name, value in self.definition.items() if earlier[name] != value), "")

    def _load(self) -> None:
        if name := self._difference(self.folder):
            raise UserError(f"{self.folder} holds a sweep that differs in its {name}: choose another --sweep-dir")
        if (self.folder / STATE).exists():
            self.trials = [Trial(**trial) for trial in read_json(self.folder / STATE)["trials"]]
        self.count = max(self.count, len(self.trials))
        for trial in self.trials:
            self.search.ask(trial.point)
            if self.options.retry_failed:
                trial.runs = {seed: outcome for seed, outcome in trial.runs.items() if "error" not in outcome}
            if self._is_done(trial):
                self.search.tell(trial.number, self._score(trial))

    def _save(self) -> None:
        started = time.perf_counter()
        write_json(self.folder / STATE, {"definition": self.definition, "trials": [*map(vars, self.trials)]})
        self._next_save = started + (time.perf_counter() - started) / SHARE_FOR_SAVING

    def _due(self) -> Iterator[tuple[Trial, str]]:
        """The runs still to do. A new trial is chosen only when a worker is free for it, from all results so far."""
        for number in range(int(self.count)):
            if number == len(self.trials):
                if self._reached_target():
                    return
                point = self.search.ask()
                self.trials.append(Trial(number, point, plain(self.search.values(point))))
                self._save()
            trial = self.trials[number]
            yield from ((trial, seed) for seed in self._seeds(trial) if seed not in trial.runs)

    def _reached_target(self) -> bool:
        if self.file.target is None:
            return False
        scores = (self._score(trial) for trial in self.trials if self._is_done(trial))
        return any(score is not None and self.file.sign * (score - self.file.target) >= 0 for score in scores)

    def _seeds(self, trial: Trial) -> list[str]:
        first = self._settings(trial.values).get("seed", self.first_seed)
        return [str(first + index) for index in range(self.options.seeds)]

    def _trial_folder(self, trial: Trial) -> Path:
        return self.folder / f"trial-{trial.number + 1:03}"

    def _is_done(self, trial: Trial) -> bool:
        return all(seed in trial.runs for seed in self._seeds(trial))

    def _scores(self, trial: Trial) -> list[float]:
        """One for each seed, or none if any of its runs failed."""
        outcomes, name = [trial.runs[seed] for seed in self._seeds(trial)], self.file.metric
        found = [outcome["metrics"][name] for outcome in outcomes if name in outcome.get("metrics", {})]
        return found if len(found) == len(outcomes) and all(map(math.isfinite, found)) else []

    def _score(self, trial: Trial) -> float | None:
        return fmean(scores) if (scores := self._scores(trial)) else None

    def _result(self, trial: Trial) -> str:
        if scores := self._scores(trial):
            return f"{fmean(scores):.5g}" + (f" ± {pstdev(scores):.3g}" if len(scores) > 1 else "")
        if errors := [outcome["error"] for outcome in trial.runs.values() if "error" in outcome]:
            return f"failed: {errors[0]}"
        known = {name for other in self.trials for run in other.runs.values() for name in run.get("metrics", {})}
        if self.file.metric not in known:  # likely misspelt, and every other trial would lack it too
            hint = suggestion(self.file.metric, known) or f"choose from {', '.join(sorted(known))}"
            hint = "it needs --eval-every" if self.file.metric in ("best_eval_return", "eval/return_mean") else hint
            raise UserError(f"the runs give no metric {self.file.metric!r}: {hint}")
        return f"failed: it gave no {self.file.metric}"


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), sep="\n")


def _find_program(program: str | None, sweep_file: Path) -> str | None:
    """As `wandb agent` does, from the current folder; or else beside the sweep file."""
    # `python -m ${program}` names a module.
    names = [program, f"{program.replace('.', '/')}.py"] if program else []
    for path in (folder / name for name in names for folder in (Path(), sweep_file.parent)):
        if path.is_file():
            return str(path)
    if program not in (None, "a2c_vec.py", "a2c_vec", "a2c-vec"):
        raise UserError(f"the program of {sweep_file}, {program}, is not there: mend it, or name it with --script")
    return None
