"""Run the product's commands, in this process or in another, and read what they leave."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from training import PINNED

import a2c_vec
from a2c_runtime.settings.flags import as_flags
from a2c_tools.__main__ import main as tools_main

ROOT = Path(__file__).parent.parent
SCRIPT = ROOT / "a2c_vec.py"


def flags(**settings):
    return as_flags({**PINNED, **settings})


def trainer(*argv):
    with mock.patch.object(sys, "argv", ["a2c-vec", *map(str, argv)]):
        a2c_vec.main()


def tool(*argv):
    with mock.patch.object(sys, "argv", ["a2c-tools", *map(str, argv)]):
        tools_main()


def refusal(command, *argv):
    """The one line that a command fails with. Python prints an exit code that is text, and exits with 1."""
    with pytest.raises(SystemExit) as stop:
        command(*argv)
    message = stop.value.code
    assert message.startswith("error: ") and "\n" not in message
    return message


def launch(*argv, env=None, **options):
    env = (env or os.environ) | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    return subprocess.Popen([sys.executable, *map(str, argv)], env=env, **pipes, **options)


def output_of(process, code=0):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == code, output
    return output


def read(folder, name):
    return json.loads(Path(folder, name).read_text())


def lines_of(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
