"""Run folders written by each released format still open, whole. Never regenerate these files."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from commands import SCRIPT, lines_of
from gymnasium import spaces
from tiny_envs import Cue, Doors

import a2c_vec
from a2c_runtime.errors import UserError
from a2c_runtime.store.checkpoint import read_checkpoint
from a2c_tools.script import load_script

STORED = Path(__file__).parent / "stored"


def test_format_1_acts_as_it_did_and_resumes():
    shutil.copytree(STORED / "format-1", "run")
    policy, obs = a2c_vec.load("run"), [0.6, 0.8, -2.0]
    assert (*policy.act(obs), policy.value(obs)) == pytest.approx((-0.14262259, -47.676773), rel=1e-4)

    summary = a2c_vec.train(a2c_vec.Args(resume="run", total_timesteps=5000)).summary
    assert summary["updates"] == 3
    assert [json.loads(line)["update"] for line in Path("run/metrics.jsonl").read_text().splitlines()] == [1, 2, 3]
    assert a2c_vec.train(a2c_vec.Args(config=str(STORED / "format-1"))).policy.args.hidden_sizes == (8,)


def test_format_2_with_memory_acts_as_it_did_and_resumes():
    shutil.copytree(STORED / "format-2", "run")
    episode = a2c_vec.load("run").episode()
    found = [x for obs in ([0.6, 0.8, -2.0], [0.8, 0.6, -1.0]) for x in (*episode.act(obs), episode.value(obs))]
    assert found == pytest.approx([0.09522193, -33.902317, 0.13156612, -43.740566], rel=1e-4)
    assert a2c_vec.load("run/best.pt").memory_size == 16

    a2c_vec.train(a2c_vec.Args(resume="run", total_timesteps=5000))
    assert [line["update"] for line in lines_of("run") if "update" in line][-2:] == [2, 3]


def unpacked(name):
    shutil.unpack_archive(STORED / f"{name}.zip", "run")
    return "run"


def opinion(policy, obs, mask=None):
    """The greedy action, the probability of action 1, and the value."""
    return policy.act(obs, mask), policy.distribution(obs, mask)[0]["probabilities"][1], policy.value(obs)


def assert_resumes(script, env=None):
    """One more update, from the moments that were saved: RMSprop's can shrink by only 1% in it."""
    before, lines = read_checkpoint("run"), lines_of("run")
    args = script.Args(resume="run", total_timesteps=before["counters"]["step"] + 1)
    summary = script.train(args, env).summary
    assert summary["updates"] == before["counters"]["update"] + 1 and summary["eager_functions"] == []
    assert lines_of("run")[:-1] == lines
    assert (read_checkpoint("run")["optimizer"]["square"] >= 0.989 * before["optimizer"]["square"]).all()


def half_lit(bit):
    image = np.zeros((16, 16), np.uint8)
    image[8 * bit : 8 * bit + 8] = 255
    return image


def test_format_1_with_images():
    """All but 12 of the CNN's 512 last units are 0, so that the file packs small."""
    policy = a2c_vec.load(unpacked("format-1-images"))
    assert opinion(policy, half_lit(0)) == pytest.approx((0, 0.1892535, 1.0978714), rel=1e-4)
    assert opinion(policy, half_lit(1)) == pytest.approx((1, 0.9361729, 0.9863914), rel=1e-4)
    assert_resumes(a2c_vec, partial(Cue, spaces.Box(0, 255, (16, 16), np.uint8), half_lit))


def test_format_1_with_masks():
    policy = a2c_vec.load(unpacked("format-1-masks"))
    assert policy.was_masked
    assert opinion(policy, 0, [1, 1, 0, 1, 0, 0]) == pytest.approx((3, 0.13863486, 2.8904886), rel=1e-4)
    assert opinion(policy, 2, [0, 1, 1, 0, 1, 1]) == pytest.approx((5, 0.00227895, 0.9110071), rel=1e-4)
    assert_resumes(a2c_vec, Doors)


def test_format_1_from_an_edited_copy_goes_on_once_the_edit_is_made_to_todays_script(monkeypatch):
    with pytest.raises(UserError, match="'value_penalty'.*mine.py"):
        a2c_vec.load(unpacked("format-1-value-penalty"))
    field = "    value_penalty: Weight = 0.01\n"
    term = '    terms["penalty"] = values.square()\n    total = total + args.value_penalty * terms["penalty"]\n'
    source = SCRIPT.read_text(encoding="utf-8")
    for addition, place in (field, "    vf_coef:"), (term, "    return total, {"):
        source = source.replace(place, addition + place)
    Path("mine.py").write_text(source, encoding="utf-8")
    monkeypatch.syspath_prepend(".")  # so that what load_script adds is taken back
    mine = load_script("mine.py")
    policy = mine.load("run")
    assert policy.args.value_penalty == 0.1
    assert opinion(policy, [0.1, -0.5, 0.05, 0.8]) == pytest.approx((1, 0.5345155, -2.1385365), rel=1e-4)
    assert opinion(policy, [0.0, 0.5, -0.05, -0.8]) == pytest.approx((1, 0.5466142, 2.6576004), rel=1e-4)
    assert_resumes(mine)
    assert lines_of("run")[-1]["losses/penalty"] > 0
