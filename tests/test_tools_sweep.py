import math
import os
import shlex
import signal
import statistics
import time
from pathlib import Path

import pytest
import yaml
from commands import ROOT, contents, flags, launch, output_of, read, refusal, tool, trainer

pytest.importorskip("optuna")

from a2c_tools.sweep_file import read_sweep_file  # noqa: E402
from a2c_tools.sweep_search import search_for  # noqa: E402


def write_sweep(parameters, **entries):
    metric = {"name": "return_mean_100", "goal": "maximize"}
    content = {"program": "a2c_vec.py", "method": "grid", "metric": metric, "parameters": parameters} | entries
    Path("sweep.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    return Path("sweep.yaml")


def trials():
    return read("runs/sweep-sweep", "sweep.json")["trials"]


def draws(parameters, count, score=lambda values: 0.0, **entries):
    search, drawn = search_for(read_sweep_file(write_sweep(parameters, **entries)), 0), []
    for number in range(count):
        drawn.append(search.values(search.ask()))
        search.tell(number, score(drawn[-1]))
    return drawn


@pytest.mark.parametrize(
    "entry, quartiles",
    [
        ({"min": 0.0, "max": 8}, [2.0, 4.0, 6.0]),
        ({"min": 1, "max": 5}, [2, 3, 4]),
        ({"distribution": "log_uniform_values", "min": "1e-4", "max": 1}, [1e-3, 1e-2, 1e-1]),
        ({"distribution": "log_uniform", "min": 0, "max": 4}, [math.e, math.e**2, math.e**3]),
        ({"distribution": "inv_log_uniform", "min": 0, "max": 4}, [math.e**-3, math.e**-2, math.e**-1]),
        ({"distribution": "q_uniform", "min": 0, "max": 100, "q": 8}, [24, 48, 72]),
        ({"distribution": "q_log_uniform_values", "min": 16, "max": 256, "q": 8}, [32, 64, 128]),
        ({"distribution": "normal", "mu": 1, "sigma": 2}, [1 - 1.34898, 1.0, 1 + 1.34898]),
        ({"distribution": "log_normal"}, [math.exp(-0.67449), 1.0, math.exp(0.67449)]),
        ({"values": [1, 2, 3], "probabilities": [0.6, 0, 0.4]}, [1, 1, 3]),
    ],
)
def test_each_distribution_has_the_quartiles_that_wandb_defines(entry, quartiles):
    parameter = read_sweep_file(write_sweep({"x": entry}, method="random")).parameters["x"]
    values = sorted(parameter.at(share) for share in (0.25, 0.5, 0.75))
    assert values == pytest.approx(quartiles, rel=1e-4) and list(map(type, values)) == list(map(type, quartiles))


def test_a_grid_takes_each_combination_once():
    parameters = {"a": {"values": [[1], None]}, "b": {"parameters": {"c": {"min": 2, "max": 4}}}, "d": {"value": 0}}
    assert draws(parameters, 6) == [{"a": a, "b.c": c, "d": 0} for a in ([1], None) for c in (2, 3, 4)]


@pytest.mark.parametrize("goal, sign", [("maximize", -1), ("minimize", 1)])
def test_a_bayesian_search_closes_in_where_a_random_one_does_not(goal, sign):
    def score(values):
        return None if values["x"] > 0.7 else sign * abs(values["x"] - 0.2)

    distances = {}
    for method in ("bayes", "random"):
        drawn = draws({"x": {"min": 0.0, "max": 1.0}}, 40, score, method=method, metric={"name": "m", "goal": goal})
        distances[method] = statistics.median(abs(values["x"] - 0.2) for values in drawn[20:])
    assert distances["bayes"] < distances["random"] / 2


def test_a_sweep_ranks_over_seeds_survives_failures_and_its_best_command_repeats_the_best_run(capsys):
    parameters = {"wrappers": {"values": [["math:sqrt"], []]}, "learning_rate": {"values": [0, "2e-2"]}}
    pinned = [word for word in flags() if word not in ("--learning-rate", "0.02")]
    command = ["${env}", "python", "${program}", "--log-every=1000", "${args}"]
    write_sweep(parameters, command=command)
    tool("sweep", "sweep.yaml", "--seeds", "2", "--jobs", "2", *pinned)
    printed = capsys.readouterr().out.splitlines()

    runs = [[Path(f"runs/sweep-sweep/trial-00{n}/seed-{seed}") for seed in (1, 2)] for n in (1, 3, 4)]
    assert "TypeError" in (runs[0][0] / "error.txt").read_text() and "2 of 4 trials failed" in "".join(printed)
    scores = [[read(run, "summary.json")["return_mean_100"] for run in trial] for trial in runs[1:]]
    header = next(index for index, line in enumerate(printed) if line.startswith("rank"))
    ranked = [line.split()[:3] for line in printed[header + 1 : header + 3]]
    assert ranked == [["1", "4", f"{statistics.mean(scores[1]):.5g}"], ["2", "3", f"{statistics.mean(scores[0]):.5g}"]]
    assert read(runs[2][0], "config.json")["log_every"] == 1000

    assert printed[-1].startswith("python -m a2c_vec ")
    trainer(*shlex.split(printed[-1])[3:], "--run-dir", "again")
    assert read("again", "summary.json")["return_mean_100"] == scores[1][0]

    before = contents("runs/sweep-sweep")
    tool("sweep", "sweep.yaml", "--seeds", "2", *pinned)
    assert contents("runs/sweep-sweep") == before and capsys.readouterr().out.splitlines()[-1] == printed[-1]
    changed = "sweep", "sweep.yaml", *pinned, "--env-id", "Absent-v0", "--count", "1"
    assert "differs in its flags" in refusal(tool, *changed, "--sweep-dir", "runs/sweep-sweep")
    assert "no trial finished; the first failed: unknown env id" in refusal(tool, *changed)
    assert contents("runs/sweep-sweep") == before and Path("runs/sweep-sweep-2/sweep.json").exists()


def test_a_trial_that_kills_its_process_is_recorded_and_a_target_ends_the_sweep():
    Path("trouble.py").write_text("import os\ncrash = lambda env: os._exit(7)")
    parameters = {"wrappers": {"values": [["trouble:crash"], [], []]}}
    write_sweep(parameters, metric={"name": "losses/entropy", "goal": "minimize", "target": 1})
    tool("sweep", "sweep.yaml", "--jobs", "1", *flags(total_timesteps=1))
    crashed, finished = (trial["runs"]["1"] for trial in trials())
    assert "exit code 7" in crashed["error"] and finished["metrics"]["losses/entropy"] == pytest.approx(0.69, abs=0.01)

    write_sweep(parameters, metric={"name": "return_mean", "goal": "maximize", "target": 1})
    assert "did you mean return_mean_100?" in refusal(tool, "sweep", "sweep.yaml", *flags(total_timesteps=1))


@pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM")
def test_a_sweep_that_is_stopped_goes_on_with_the_same_trials():
    parameters = {"gamma": {"min": 0.9, "max": 1.0}}
    expected = search_for(read_sweep_file(write_sweep(parameters, method="random")), 1)
    argv = "sweep", "sweep.yaml", "--count", "3", "--jobs", "1", *flags(total_timesteps=30_000, log_every=500)
    process, log = launch("-m", "a2c_tools", *argv), Path("runs/sweep-sweep/trial-002/seed-1/metrics.jsonl")
    while not (log.exists() and log.stat().st_size):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.005)
    process.terminate()
    assert "Traceback" not in output_of(process, 128 + signal.SIGTERM)
    first, begun = contents("runs/sweep-sweep/trial-001"), log.read_text()
    tool(*argv)
    assert [trial["values"] for trial in trials()] == [expected.values(expected.ask()) for _ in range(3)]
    assert all(trial["runs"]["1"]["metrics"]["steps"] >= 30_000 for trial in trials())
    assert contents("runs/sweep-sweep/trial-001") == first and log.read_text().startswith(begun)


GAMMAS = {"gamma": {"values": [0.9, 0.99]}}


@pytest.mark.parametrize(
    "parameters, entries, argv, words",
    [
        ({"learning_rat": {"values": [1]}}, {}, [], "did you mean learning_rate?"),
        ({"gamma": {"valeus": [1]}}, {}, [], "did you mean values?"),
        ({"gamma": 0.9}, {}, [], "gamma must be a mapping"),
        ({"gamma": {"values": [0.9, 1.1]}}, {}, [], "between 0 and 1"),
        ({"gamma": {"min": 0.5, "max": 0.9}}, {}, [], "a grid cannot cover"),
        ({"gamma": {"min": 0.9, "max": 0.5}}, {"method": "random"}, [], "at most its max"),
        ({"gamma": {"distribution": "loguniform", "min": 1, "max": 2}}, {}, [], "did you mean log_uniform?"),
        ({"num_envs": {"min": 1.0, "max": 64}}, {"method": "random"}, [], "whole number"),
        ({"run_dir": {"value": "x"}}, {}, [], "sets --run-dir itself"),
        ({"seed": {"values": [1, 2]}}, {}, ["--seeds", "2"], "varies the seed"),
        (GAMMAS, {}, ["--gamma", "0.5"], "varies gamma"),
        (GAMMAS, {}, ["--total-timestep", "5"], "did you mean --total-timesteps?"),
        (GAMMAS, {"method": "bayesian"}, [], "one of grid, random, bayes"),
        (GAMMAS, {"metrics": {}}, [], "did you mean metric?"),
        (GAMMAS, {"metric": {"name": "steps", "goal": "max"}}, [], "maximize or minimize"),
        (GAMMAS, {"program": "absent.py"}, [], "absent.py, is not there"),
        ({}, {}, [], "at least one setting"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(parameters, entries, argv, words):
    assert words in refusal(tool, "sweep", write_sweep(parameters, **entries), *argv)
    assert os.listdir() == ["sweep.yaml"]


def test_a_parameter_that_is_listed_twice_is_refused():
    Path("twice.yaml").write_text("method: grid\nparameters:\n  gamma: {value: 1}\n  gamma: {value: 0}\n")
    assert "sets gamma twice" in refusal(tool, "sweep", "twice.yaml")


@pytest.mark.parametrize("path", sorted((ROOT / "sweeps").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_sweep_passes_the_checks_before_the_first_trial(path):
    Path("file").touch()
    assert "cannot write to" in refusal(tool, "sweep", path, "--sweep-dir", "file")


def test_a_program_may_be_a_module_and_the_evaluation_env_decides_the_ranking(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "tests")]))
    parameters = {"env_kwargs.wage": {"value": 9}, "eval_env_kwargs.wage": {"values": [1, 2]}}
    command = ["${env}", "python", "-m", "${program}", "${args}"]
    metric = {"name": "eval_return_mean", "goal": "maximize"}
    path = write_sweep(parameters, program="a2c_vec", command=command, metric=metric)
    tool("sweep", path, "--jobs", 1, *flags(env_id="scored_envs:Pays-v0", total_timesteps=1, eval_episodes=1))
    assert [trial["runs"]["1"]["metrics"]["eval_return_mean"] for trial in trials()] == [6, 12]
