"""`a2c-tools TOOL ...`: each tool is a module with a `main(argv)`, imported only when it is named."""

import argparse
import importlib
import sys

from a2c_runtime.settings.flags import errors_as_one_line

TOOLS = {
    "evaluate": "score a trained policy, watch it, or ask it about a state",
    "plot": "draw the curves of runs, or a critic's values",
    "export": "write a policy as an ONNX file",
    "sweep": "run a W&B sweep file on this machine",
    "grid": "compare algorithms on envs over several seeds",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "a2c-tools",
        usage="%(prog)s TOOL [--help] ...",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    listing = "\n".join(f"{name:10}{purpose}" for name, purpose in TOOLS.items())
    parser.add_argument("tool", choices=TOOLS, metavar="TOOL", help=listing)
    tool = parser.parse_args(sys.argv[1:2] or ["--help"]).tool
    with errors_as_one_line():
        importlib.import_module(f"a2c_tools.{tool}").main(sys.argv[2:])


if __name__ == "__main__":
    main()
