"""Send a run to Weights & Biases, or keep it for `wandb sync` when the server is out of reach."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wandb

from a2c_runtime.errors import UserError
from a2c_runtime.settings.schema import RunArgs
from a2c_runtime.store.metrics import Line

INIT_SECONDS, FINISH_SECONDS = 15, 120


def is_disabled() -> bool:
    """By WANDB_MODE=disabled or `wandb disabled`."""
    return wandb.setup().settings.mode == "disabled"


class Tracker:
    def __init__(
        self, args: RunArgs, folder: Path, config: dict[str, Any], run_id: str | None, say: Callable[[str], None]
    ) -> None:
        """`run_id` is that of the W&B run to go on with. A run that the caller's program opened is used as it is."""
        self._folder, self._say, self._working = folder, say, True
        self._is_ours, self._interrupted = wandb.run is None, False
        self._run: Any = wandb.run or self._open(args, config, run_id)
        if not self._is_ours:
            self._run.config.setdefaults(config)
        self.run_id: str = self._run.id
        # A W&B run cannot forget steps, so a resumed one gets only new ones. This file knows them offline too.
        self._sent = folder / "wandb" / f"steps-sent-{self.run_id}.txt"
        sent = re.findall(rb"\d+", self._sent.read_bytes()) if self._sent.exists() else []
        self._next_step = max((int(step) + 1 for step in sent), default=0)
        if self._is_ours:  # a sweep overrides both, and a resumed run must find them again
            args.wandb_project_name = self._run.project or args.wandb_project_name
            args.wandb_entity = self._run.entity or args.wandb_entity

    def write(self, line: Line) -> None:
        if line["step"] >= self._next_step:
            with self._sending():
                self._log(line, line["step"], commit=True)
                self._next_step = line["step"] + 1
                self._sent.parent.mkdir(exist_ok=True)
                with self._sent.open("a") as file:
                    print(line["step"], file=file)

    def add_video(self, path: Path, step: int) -> None:
        with self._sending():
            self._log({"videos": wandb.Video(str(path), format="mp4")}, step, commit=False)

    def add_results(self, summary: dict[str, Any], files: list[Path]) -> None:
        self._interrupted = summary["stopped_by"] == "interrupted"
        with self._sending():
            self._run.summary.update(summary)
            for path in files:
                # A copy, where W&B would make a link that breaks if the folder is moved before it is synced.
                self._run.save(shutil.copy(path, self._run.dir), base_path=self._run.dir, policy="now", glob=False)

    def close(self, error_kind: type | None, *_: Any) -> None:
        if self._is_ours:
            offline = self._run.offline
            with self._sending():
                self._run.finish(exit_code=int(error_kind is not None or self._interrupted))
            if offline:
                self._say(f"the W&B run is kept offline: upload it with wandb sync {self._folder / 'wandb'}")

    def _log(self, entries: dict[str, Any], step: int, commit: bool) -> None:
        own_step = max(step, self._next_step) if self._is_ours else None  # the caller may count steps its own way
        self._run.log({"global_step": step, **entries}, step=own_step, commit=commit)

    def _open(self, args: RunArgs, config: dict[str, Any], run_id: str | None) -> Any:
        settings = wandb.Settings(
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", INIT_SECONDS)),
            finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT", FINISH_SECONDS)),
            finish_timeout_raises=True,
            console="off",  # it would upload every redrawing of the progress bar
            quiet=True,
            silent=args.quiet,
        )
        options: dict[str, Any] = {"dir": self._folder, "config": config, "settings": settings}
        if not os.environ.get("WANDB_SWEEP_ID"):
            options |= {"project": args.wandb_project_name, "entity": args.wandb_entity, "id": run_id}
        options |= {"name": os.environ.get("WANDB_NAME", self._folder.resolve().name), "resume": run_id and "allow"}
        try:
            if wandb.setup().settings.mode not in ("online", "shared") or wandb.login(prompt=False, verify=False):
                return wandb.init(**options)
            reason = "no login"
        except (wandb.Error, TimeoutError) as error:
            reason = str(error).splitlines()[0]
        self._say(f"W&B is out of reach ({reason}), so the run is logged offline")
        try:
            return wandb.init(**options, mode="offline")
        except wandb.Error as error:
            raise UserError(f"W&B cannot start: {str(error).splitlines()[0]}") from error

    @contextmanager
    def _sending(self) -> Iterator[None]:
        """W&B's trouble never stops training, since the run folder has everything."""
        try:
            yield
        except Exception as error:
            if self._working:
                sync = f"wandb sync --include-online {self._folder / 'wandb'}"
                self._say(f"W&B failed ({' '.join(str(error).split())}): upload what is missing with {sync}")
            self._working = False
