"""Run folders written by each released format still open, whole. Never regenerate these files."""

import json
import shutil
from pathlib import Path

import pytest

import a2c_vec

STORED = Path(__file__).parent / "stored"


def test_format_1_acts_as_it_did_and_resumes():
    shutil.copytree(STORED / "format-1", "run")
    policy, obs = a2c_vec.load("run"), [0.6, 0.8, -2.0]
    assert (*policy.act(obs), policy.value(obs)) == pytest.approx((-0.14262259, -47.676773), rel=1e-4)

    summary = a2c_vec.train(a2c_vec.Args(resume="run", total_timesteps=5000)).summary
    assert summary["updates"] == 3
    assert [json.loads(line)["update"] for line in Path("run/metrics.jsonl").read_text().splitlines()] == [1, 2, 3]
    assert a2c_vec.train(a2c_vec.Args(config=str(STORED / "format-1"))).policy.args.hidden_sizes == (8,)
