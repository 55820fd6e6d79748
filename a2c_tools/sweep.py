"""Run a W&B sweep file on this machine, with no account or server. Run it again to go on where it stopped."""

from pathlib import Path
from typing import TYPE_CHECKING

from a2c_runtime.base import machine
from a2c_runtime.run.signals import Signals
from a2c_runtime.store.run_folder import locked
from a2c_tools.options import Parser, count, few
from a2c_tools.sweep_file import USUAL_COUNT, read_sweep_file
from a2c_tools.sweep_workers import begin_importing

if TYPE_CHECKING:
    from a2c_tools.sweep_trials import Sweep


def main(argv: list[str]) -> None:
    parser = Parser("sweep", __doc__, "Any other flag, such as --total-timesteps 1e5, goes to every trial.")
    add = parser.add_argument
    add("file", type=Path, help="a W&B sweep file; a2c-tools grid needs none")
    add("--count", type=count, help=f"trials in all (default: the file's run_cap, a whole grid, or {USUAL_COUNT})")
    add_run_options(parser, seeds=1, folder="runs/sweep-NAME, after the file")
    options, flags = parser.parse_known_args(argv)
    file = read_sweep_file(options.file)
    begin_importing()
    from a2c_tools.sweep_trials import Sweep  # only now, so that torch loads here and for the workers at once

    run_sweep(Sweep(file, options, flags, f"sweep-{options.file.stem}"))


def add_run_options(parser: Parser, seeds: int, folder: str) -> None:
    add = parser.add_argument
    add("--seeds", type=few, default=seeds, help=f"how many seeds each trial is run on (default: {seeds})")
    add("--jobs", type=few, default=machine.cores(), help="runs side by side (default: one for each core)")
    add("--sweep-dir", type=Path, help=f"where the runs are kept (default: {folder})")
    add("--retry-failed", action="store_true", help="run the trials that failed earlier again")


def run_sweep(sweep: "Sweep") -> None:
    with locked(sweep.folder, "--sweep-dir"), Signals(lambda: True).handled():
        sweep.run()
    sweep.report()
