"""Installed outside the checkout, the commands work. These download packages, so they are marked slow."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_wheel_and_a_git_url_each_train(tmp_path):
    venv.create("env", with_pip=True)
    commands = tmp_path / "env" / ("Scripts" if sys.platform == "win32" else "bin")
    pip = [commands / "python", "-m", "pip", "--quiet"]
    (torch,) = (line for line in (ROOT / "requirements.txt").read_text().splitlines() if line.startswith("torch"))
    subprocess.run(["git", "clone", "--quiet", ROOT, "clone"], check=True)
    subprocess.run([*pip, "wheel", "--no-deps", "./clone"], check=True)
    for name, source in {"wheel": next(tmp_path.glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}.items():
        subprocess.run([*pip, "install", "--no-compile", torch, source], check=True)
        subprocess.run([commands / "a2c-vec", "--run-dir", name], check=True)
        subprocess.run([commands / "a2c-tools", "evaluate", name], check=True)
        assert json.loads(Path(name, "summary.json").read_text())["eval_return_mean"] >= 475
        subprocess.run([*pip, "uninstall", "--yes", "a2c-vec"], check=True)
