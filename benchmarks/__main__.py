"""Measure a2c-vec beside its peers, store the samples, and print them as Markdown tables."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from a2c_runtime.errors import UserError
from benchmarks import defaults, edits, godot, learning, memory, native, pages, real_work, seeds, speed, sweep
from benchmarks.results import Results
from benchmarks.suite import RoundSuite, SeedSuite
from benchmarks.tables import tables

HERE = Path(__file__).parent
BUILDERS: list[Callable[[bool], RoundSuite | SeedSuite]] = [
    *(speed.core, speed.envs, speed.jax, speed.gae, speed.ranks, speed.startup, speed.growth, speed.cuda),
    *(learning.default, learning.scores, learning.solve, learning.studies),
    *(real_work.work, real_work.products, edits.edits, native.native, memory.memory, memory.recall),
    *(defaults.mujoco, defaults.short, defaults.sparse, learning.pixels, learning.graphs),
    *(godot.godot, sweep.sweep, seeds.seeds, seeds.agent),
]
SUITES = {build.__name__: build for build in BUILDERS}
GPU_SUITES = ["cuda", "graphs"]


def parse(argv: list[str] | None) -> argparse.Namespace:
    listing = "suites:\n" + "\n".join(f"  {name:9}{build.__doc__}" for name, build in SUITES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks", None, __doc__, listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="default: core, or with --tables all that are stored")
    add("--cuda", action="store_true", help=f"add the GPU suites: {' and '.join(GPU_SUITES)}")
    add("--quick", action="store_true", help="a rough look: fewer cells and rounds, stored apart in runs/benchmarks")
    add("--only", nargs="+", default=[], metavar="WORD", help="only cells whose names hold all these words")
    add("--seeds", type=int, help="at most this many seeds")
    add("--jobs", type=int, default=2, help="untimed learning runs side by side (default: 2)")
    add("--redo", action="store_true", help="take a2c-vec's stored learning runs again; the peers' are kept")
    add("--no-peers", action="store_true", help="leave out the peers' learning runs")
    add("--tables", action="store_true", help="measure nothing; print the stored results")
    add("--plots", action="store_true", help="measure nothing; draw the stored results")
    add("--docs", action="store_true", help="measure nothing; write the stored results into the manual's tables")
    add("--results", type=Path, help="results file, with plots beside it (default: benchmarks/results.json and docs/)")
    options = parser.parse_args(argv)
    if unknown := set(options.suites) - set(SUITES):
        raise UserError(f"no suite named {', '.join(sorted(unknown))}: choose from {', '.join(SUITES)}")
    if options.jobs < 1 or (options.seeds is not None and options.seeds < 1):
        raise UserError("--jobs and --seeds must be at least 1")
    return options


def measure(name: str, options: argparse.Namespace, results: Results) -> None:
    if name in GPU_SUITES:
        import torch

        if not torch.cuda.is_available():
            raise UserError("PyTorch sees no GPU: run the CPU suites, or install a CUDA build of torch")
    suite = SUITES[name](options.quick)
    cells = [cell for cell in suite.cells if all(word.lower() in cell.lower() for word in options.only)]
    if not cells:
        raise UserError(f"--only matches no cell of {name}; its cells are {', '.join(suite.cells)}")
    if isinstance(suite, RoundSuite):
        suite.run(name, cells, results)
    else:
        suite.seeds = suite.seeds[: options.seeds or (1 if options.quick else None)]
        cells = cells[:2] if options.quick else cells
        suite.run(name, cells, results, options.jobs, options.redo or options.quick, not options.no_peers)


def report(name: str, results: Results) -> str:
    suite, rows, setups = SUITES[name](False), results.rows(name), results.read()[0]
    order = {cell: index for index, cell in enumerate(suite.cells)}
    rows.sort(key=lambda row: order.get(row.cell, len(order)))
    used = sorted({f"{setups[row.setup]['machine']}, at commit {setups[row.setup]['commit']}" for row in rows})
    body = tables(rows, suite.metrics, suite.ratios, suite.notes)
    return f"## {name}\n\n{SUITES[name].__doc__}\n\n{body}\nMeasured on {'; '.join(used)}.\n"


def run(options: argparse.Namespace) -> None:
    path = options.results or (Path("runs/benchmarks/results.json") if options.quick else None)
    results, plot_folder = Results(path or HERE / "results.json"), path.parent if path else HERE.parent / "docs"
    if options.docs:
        for page in pages.pages():
            page.write_text(pages.filled(page.read_text(encoding="utf-8"), results, SUITES), encoding="utf-8")
        return
    names = options.suites + GPU_SUITES * options.cuda
    if options.tables or options.plots:
        names = [name for name in names or SUITES if results.rows(name)]
        if not names:
            raise UserError(f"{results.path} holds no such results: run a suite first")
    for name in names or ["core"]:
        if not (options.tables or options.plots):
            measure(name, options, results)
        if options.tables or not options.plots:
            print(report(name, results), flush=True)
    if options.plots or ("studies" in names and not options.tables):
        from benchmarks import plots

        for drawn in plots.draw_studies(results, plot_folder) + (
            plots.draw_speed(results, plot_folder) if options.plots else []
        ):
            print(f"drew {drawn}", file=sys.stderr)


def main(argv: list[str] | None = None) -> None:
    try:
        run(parse(argv))
    except UserError as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}: run pip install -r benchmarks/requirements.txt")


if __name__ == "__main__":
    main()
