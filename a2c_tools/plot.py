"""Draw the curves of one run or many, or a critic's values."""

from pathlib import Path

from a2c_tools.figures import FORMATS
from a2c_tools.options import ENV_FLAGS, Parser, count, whole


def main(argv: list[str]) -> None:
    parser = Parser("plot", __doc__, f"With --value: {ENV_FLAGS}")
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, or a folder with runs at any depth")
    add("--output", "-o", type=Path, help=f"{', '.join(FORMATS)} (default: curves.png or value.png, in a lone RUN)")
    add("--x", choices=("steps", "seconds"), default="steps", help="the horizontal axis (default: steps)")
    add("--metrics", nargs="+", metavar="NAME", help="default: return, the losses, entropy and explained variance")
    add("--group-by", nargs="+", metavar="SETTING", help="default: every setting that differs, but for the seed")
    add("--smooth", type=count, default=1, metavar="LINES", help="average each run over this many log lines")
    add("--value", type=whole, nargs="+", metavar="DIM", help="draw V over one or two observation dimensions")
    add("--episodes", type=count, default=30, help="with --value: how many to play (default: 30)")
    add("--seed", type=whole, default=0, help="with --value: the first episode's seed (default: 0)")
    options, env_flags = parser.parse_known_args(argv)
    if env_flags and not options.value:
        parser.error(f"unknown argument {env_flags[0]}")
    if options.value and (len(options.runs) > 1 or not len(options.value) == len(set(options.value)) <= 2):
        parser.error("--value takes one run, and one dimension or two different ones")
    folder = options.runs[0] if len(options.runs) == 1 and options.runs[0].is_dir() else Path()
    output = options.output or folder / ("value.png" if options.value else "curves.png")
    if output.suffix.lower() not in FORMATS:
        parser.error(f"--output must end in one of {', '.join(FORMATS)}")

    if options.value:  # only this needs torch
        from a2c_tools.plot_value import plot_value
        from a2c_tools.replay import env_of
        from a2c_tools.script import load_trained

        policy = load_trained(str(options.runs[0]), options.script)
        plot_value(policy, env_of(policy, env_flags), options.value, options.episodes, options.seed, output)
    else:
        from a2c_tools.plot_curves import plot_curves

        plot_curves(options.runs, options.metrics, options.group_by, options.x, options.smooth, output)
    print(f"wrote {output}")
