import re

import numpy as np
import pytest
from commands import read, refusal, tool
from scipy import stats

from a2c_tools.intervals import estimate, interquartile_mean


@pytest.mark.parametrize("count", [1, 3, 4, 7, 10])
def test_the_interquartile_mean_is_scipys(count):
    scores = np.random.default_rng(count).exponential(size=count)
    assert interquartile_mean(scores) == pytest.approx(stats.trim_mean(scores, 0.25))


def test_the_interval_is_scipys_and_draws_within_each_env():
    scores = np.random.default_rng(0).normal([[0], [1], [9]], 1, (3, 12))
    pooled = lambda *envs, axis: stats.trim_mean(np.concatenate(envs, axis), 0.25, axis)  # noqa: E731
    theirs = stats.bootstrap(tuple(scores), pooled, method="percentile", rng=1).confidence_interval
    assert estimate(scores)[1:] == pytest.approx(theirs, abs=0.03)
    assert estimate(np.array([[0.0, 0.0], [1.0, 1.0]])) == (0.5, 0.5, 0.5)


def test_a_grid_from_flags_ends_in_a_table_of_its_runs_and_can_be_extended(capsys):
    words = "grid --env-id CartPole-v1 Acrobot-v1 --algo a2c ppo --total-timesteps 512 --num-steps 32 --runner eager"
    words += " --eval-episodes 1 --max-episode-steps 30 --update-epochs 1 --metric losses/entropy --jobs 1 --seeds"
    tool(*words.split(), "2")
    capsys.readouterr()
    tool(*words.split(), "3")
    output = capsys.readouterr().out
    trials = read("runs/grid", "sweep.json")["trials"]
    assert [tuple(trial["values"].values()) for trial in trials] == [
        (env_id, algo) for env_id in ("CartPole-v1", "Acrobot-v1") for algo in ("a2c", "ppo")
    ]
    scores = np.array([[run["metrics"]["losses/entropy"] for run in trial["runs"].values()] for trial in trials])
    cells = np.array(re.findall(r"(\S+) \[(\S+), (\S+)\]", output), float)
    expected = np.stack([scores.mean(1), scores.min(1), scores.max(1)], 1)  # of three, an extreme has 1 chance in 27
    assert scores.shape == (4, 3) and cells[:4] == pytest.approx(expected, rel=1e-3)
    assert "all envs" in output and len(cells) == 6 and (cells[4:] >= 0).all() and (cells[4:] <= 1).all()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--env-id CartPole-v1 Acrobat-v1", "Acrobat"),
        ("--seeds 1 2 3", "--seeds takes how many"),
        ("--algo a2c sac", "--algo must be one of"),
    ],
)
def test_a_mistake_is_refused_before_any_run(words, message, tmp_path):
    assert message in refusal(tool, "grid", *words.split())
    assert not (tmp_path / "runs").exists()
