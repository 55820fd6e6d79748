"""Installed outside the checkout, the commands work. These download packages, so they are marked slow."""

import json
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BIN = "Scripts" if sys.platform == "win32" else "bin"
UV = [sys.executable, "-m", "uv", "--quiet"]


@pytest.mark.slow
def test_a_wheel_and_a_git_url_each_train(tmp_path):
    venv.create("env", with_pip=True)
    commands = tmp_path / "env" / BIN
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


@pytest.mark.slow
@pytest.mark.parametrize("resolution", ["lowest-direct", "highest"])
@pytest.mark.parametrize("python", ["3.11", "3.14"])
def test_the_lowest_and_the_newest_versions_train_load_and_export(python, resolution, tmp_path):
    def run(*command):
        subprocess.run(command, check=True)

    commands = tmp_path / "env" / BIN
    install = [*UV, "pip", "install", "--python", commands / "python"]
    run(*UV, "venv", "--python", python, "env")
    wanted = "--requirements", ROOT / "pyproject.toml", "--extra", "export"
    run(*install, *wanted, "--resolution", resolution, "--only-binary", ":all:")
    run(*install, "--editable", ROOT, "pytest")
    run(commands / "a2c-vec", "--run-dir", "run")
    run(commands / "a2c-vec", "--resume", "run", "--total-timesteps", "210000")
    run(commands / "a2c-tools", "evaluate", "run")
    run(commands / "a2c-tools", "export", "run", "--output", "policy.onnx")
    summary = json.loads(Path("run", "summary.json").read_text())
    assert summary["eval_return_mean"] >= 475 and summary["eager_functions"] == []
    assert Path("policy.onnx").stat().st_size > 10_000
    run(commands / "python", "-m", "pytest", "-q", ROOT / "tests" / "test_platforms.py")


@pytest.mark.slow
def test_the_cuda_extra_brings_its_own_toolkit_for_the_cuda_of_torch():
    command = [*UV[:-1], "pip", "compile", ROOT / "pyproject.toml", "--extra", "cuda", "--python-platform", "linux"]
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", subprocess.check_output(command, text=True), re.MULTILINE))
    assert tuple(map(int, pins["numba-cuda"].split(".")[:2])) >= (0, 30)
    assert {pins[name].split(".")[0] for name in ("nvidia-nvvm", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime")} == {"13"}
