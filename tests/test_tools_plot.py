import csv
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from commands import refusal, tool
from tiny_envs import Corridor
from training import train

gym.register("PlotCorridor-v0", Corridor)
gym.register("PlotBlackjack-v0", "gymnasium.envs.toy_text.blackjack:BlackjackEnv")


def write_run(name, returns, steps=(100, 200, 300), **settings):
    """A run whose logs were cut off in the middle of a line."""
    Path(name).mkdir(parents=True)
    config = {"env_id": "Env-v0", "algo": "a2c", "gamma": 0.99, "seed": name, "run_dir": name} | settings
    Path(name, "config.json").write_text(json.dumps(config))
    lines = [
        {"step": step, "seconds": step / 50, "charts/episodic_return": value, "losses/entropy": 1.0}
        for step, value in zip(steps, returns, strict=True)
    ]
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 4')


def table(*argv):
    tool("plot", *argv, "--output", "out/table.csv")
    with open("out/table.csv", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(rows, name):
    return [float(row[name]) for row in rows]


def test_seeds_are_averaged_over_the_span_that_they_share():
    write_run("runs/a", [0, 10, 20])
    write_run("runs/deep/b", [15, 25, 35], steps=(50, 150, 250))
    rows = table("runs", "runs/a", "--metrics", "episodic_return")
    assert {(row["group"], row["runs"]) for row in rows} == {("a2c on Env-v0", "2")}
    assert column(rows, "steps") == [100, 175, 250] and column(rows, "mean") == [10, 17.5, 25]
    assert column(rows, "low") == [0, 7.5, 15] and column(rows, "high") == [20, 27.5, 35]
    rows = table("runs/a", "--metrics", "charts/episodic_return", "--x", "seconds", "--smooth", "2")
    assert column(rows, "seconds") == [2, 4, 6] and column(rows, "mean") == [0, 5, 15]


def test_the_interval_is_scipys_percentile_bootstrap():
    stats = pytest.importorskip("scipy.stats")
    finals = np.random.default_rng(0).exponential(10, 12)
    for seed, final in enumerate(finals):
        write_run(f"runs/{seed}", [0, 0, final])
    last = table("runs", "--metrics", "episodic_return")[-1]
    expected = stats.bootstrap((finals,), np.mean, method="percentile", rng=0).confidence_interval
    assert (float(last["low"]), float(last["high"])) == pytest.approx(tuple(expected), rel=0.06)


def test_runs_are_grouped_by_the_settings_that_differ():
    write_run("runs/1", [1, 1, 1], log_every=5)
    write_run("runs/2", [1, 1, 1])
    write_run("runs/3", [1, 1, 1], gamma=0.9)
    write_run("runs/4", [1, 1, 1], algo="ppo", gamma=0.5)
    groups = {row["group"]: row["runs"] for row in table("runs")}
    assert groups == {"algo=a2c, gamma=0.99": "2", "algo=a2c, gamma=0.9": "1", "algo=ppo": "1"}
    assert {row["group"]: row["runs"] for row in table("runs", "--group-by", "algo")} == {
        "algo=a2c": "3",
        "algo=ppo": "1",
    }


@pytest.mark.parametrize("output, start", [("curves.png", b"\x89PNG"), ("curves.PDF", b"%PDF")])
def test_pictures_are_written_and_names_stay_text(output, start):
    pytest.importorskip("matplotlib")
    write_run("a", [1, 2, 3], exp_name=r"$\not{math$")
    write_run("b", [1], steps=[100], exp_name="plain")
    tool("plot", "a", "b", "-o", output)
    assert Path(output).read_bytes().startswith(start)


def test_a_name_is_no_formula_in_a_spreadsheet():
    write_run("a", [1, 2, 3], algo="=1+1")
    assert table("a")[0]["group"] == "'=1+1 on Env-v0"


def test_values_stand_beside_the_discounted_returns_that_were_seen():
    folder = train(env_id="PlotCorridor-v0", gamma=0.5, total_timesteps=15_000).run_dir
    rows = table(folder, "--value", "0", "--episodes", "4")
    assert column(rows, "observation[0]") == [0, 1, 2] and column(rows, "visits") == [4, 4, 4]
    assert column(rows, "return_seen") == [1.75, 1.5, 1]
    for name in ("v_slice", "v_visited"):
        assert column(rows, name) == pytest.approx([1.75, 1.5, 1], abs=0.03)
    cut = table(folder, "--value", "0", "--episodes", "1", "--max-episode-steps", "2")
    assert column(cut, "return_seen") == pytest.approx([1.75, 1.5], abs=0.03)
    assert "dimensions 0 to 0" in refusal(tool, "plot", folder, "--value", "1")


def test_a_heatmap_has_a_cell_for_each_pair_of_whole_numbers():
    pytest.importorskip("matplotlib")
    folder = train(env_id="PlotBlackjack-v0", total_timesteps=1, runner="eager").run_dir
    rows = table(folder, "--value", "1", "2", "--episodes", "200")
    cells = [(float(row["observation[1]"]), float(row["observation[2]"])) for row in rows]
    assert cells == [(card, ace) for card in range(1, 11) for ace in (0, 1)]
    assert all((row["return_seen"] == "") == (row["visits"] == "0") for row in rows)
    tool("plot", folder, "--value", "0", "1")
    assert (folder / "value.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "argv, words",
    [
        (["absent"], "no run in absent"),
        (["a", "--metrics", "entropi"], "did you mean entropy?"),
        (["a", "--group-by", "gama"], "did you mean gamma?"),
        (["a", "-o", "curves.bmp"], "must end in"),
        (["a", "-o", "a/config.json/curves.csv"], "cannot write"),
        (["a", "--value", "0", "0"], "two different"),
        (["a", "--smoth", "3"], "unknown argument --smoth"),
    ],
)
def test_a_mistake_gets_one_line(argv, words):
    write_run("a", [1, 2, 3])
    assert words in refusal(tool, "plot", *argv)


def test_evaluations_are_drawn_and_a_spike_does_not_flatten_its_panel(monkeypatch):
    figure = pytest.importorskip("matplotlib.figure").Figure
    write_run("run", [0, 1, 2])
    lines = [{"step": n, "losses/value_loss": 1e6 if n == 2 else 1 + n % 3} for n in range(1, 21)]
    lines[9]["eval/return_mean"], lines[19]["eval/return_mean"] = 5, 7
    Path("run/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    panels = {}
    monkeypatch.setattr(figure, "savefig", lambda self, *_, **__: panels.update({x.get_title(): x for x in self.axes}))
    tool("plot", "run")
    assert panels["eval/return mean"].lines[0].get_ydata().tolist() == [5, 7]
    assert panels["value loss"].get_ylim() == pytest.approx((0.9, 3.1))
    assert panels["value loss"].texts[0].get_text() == "off the top: 1e+06"
