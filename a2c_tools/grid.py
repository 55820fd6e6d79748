"""Train each algorithm on each env with several seeds, and compare them. Run it again to go on where it stopped."""

import re
from pathlib import Path

from a2c_tools.options import Parser
from a2c_tools.sweep import add_run_options, run_sweep
from a2c_tools.sweep_file import Parameter, SweepFile
from a2c_tools.sweep_workers import begin_importing


def main(argv: list[str]) -> None:
    parser = Parser("grid", __doc__, "Any other flag, such as --total-timesteps 1e5, goes to every run.")
    add = parser.add_argument
    add("--env-id", "--env_id", nargs="+", action="extend", metavar="ID", help="one or more (default: the script's)")
    add("--algo", nargs="+", action="extend", help="one or more (default: the script's)")
    add("--metric", default="eval_return_mean", help="of summary.json, or a logged name (default: eval_return_mean)")
    add_run_options(parser, seeds=5, folder="runs/grid")
    options, flags = parser.parse_known_args(argv)
    if re.search(r"(^| )--seeds \d+ \d", " ".join(argv)):
        parser.error("--seeds takes how many, and --seed the first of them")
    options.file, options.count = Path("grid"), None
    axes = {name: list(dict.fromkeys(given)) for name in ("env_id", "algo") if (given := getattr(options, name))}
    parameters = {name: Parameter(values, grid=values) for name, values in axes.items()}
    begin_importing()
    from a2c_tools.grid_table import Grid

    file = SweepFile(None, "grid", options.metric, 1, None, None, parameters, [], {"parameters": axes})
    run_sweep(Grid(file, options, flags, "grid"))
