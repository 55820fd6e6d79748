"""A renamed copy of a2c_vec.py, with another network and a setting of its own."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import SCRIPT, flags, read, refusal, tool, trainer

from a2c_tools.script import load_script


def edited(text, old, new):
    assert text.count(old) == 1
    return text.replace(old, new)


@pytest.fixture
def run_copy(monkeypatch):
    text = edited(SCRIPT.read_text(encoding="utf-8"), "nn.Tanh()", "nn.LayerNorm(after), nn.ReLU()")
    text = edited(text, "    shared_backbone: bool", "    flavour: int = 0\n    shared_backbone: bool")
    Path("lab").mkdir()
    Path("lab/mine.py").write_text(text, encoding="utf-8")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    sys.modules.pop("mine", None)  # another test's

    def run_copy(*argv):
        monkeypatch.setattr(sys, "argv", ["lab/mine.py", *argv])
        runpy.run_path("lab/mine.py", run_name="__main__")

    run_copy(*flags(run_dir="run", total_timesteps=500), "--flavour", "3")
    yield run_copy
    sys.modules.pop("mine", None)


def test_a_copy_resumes_and_is_evaluated_and_plotted_only_when_it_is_named(run_copy, capsys):
    run_copy("--resume", "run", "--total-timesteps", "1000")
    assert read("run", "summary.json")["steps"] >= 1000 and read("run", "config.json")["flavour"] == 3
    assert "use mine.py" in refusal(trainer, "--resume", "run")
    for argv in ("evaluate", "run"), ("plot", "run", "--value", "0"):
        assert "trained by mine.py: name that file with --script" in refusal(tool, *argv)
    assert "mine" not in sys.modules

    tool("evaluate", "run", "--script", "lab/mine.py", "--state", "0,0,0.1,0", "--json")
    policy = load_script("lab/mine.py").load("run")
    assert "LayerNorm" in str(policy.agent)
    assert json.loads(capsys.readouterr().out)["value"] == policy.value(np.array([0, 0, 0.1, 0]))
    tool("plot", "run", "--script", "lab/mine.py", "--value", "0", "--episodes", "2", "-o", "value.csv")
    tool("plot", "run", "--script", "lab/mine.py", "-o", "curves.csv")
    assert all(len(Path(name).read_text().splitlines()) > 2 for name in ("value.csv", "curves.csv"))


def test_a_copy_is_exported(run_copy):
    pytest.importorskip("onnxscript")
    tool("export", "run", "--script", "lab/mine.py")
    assert list(Path("run").glob("*.onnx"))


def test_a_sweep_runs_the_copy_that_its_program_names(run_copy, capsys):
    pytest.importorskip("optuna")
    Path("lab/sweep.yaml").write_text("program: mine.py\nmethod: grid\nparameters:\n  flavour:\n    values: [5, 6]\n")
    tool("sweep", "lab/sweep.yaml", "--jobs", "1", "--sweep-dir", "sweep", *flags(total_timesteps=1, eval_episodes=1))
    config = read("sweep/trial-002/seed-1", "config.json")
    assert (config["flavour"], config["provenance"]["script"]) == (6, "mine.py")
    assert capsys.readouterr().out.splitlines()[-1].startswith(f"python {Path('lab/mine.py')} --flavour 5")
