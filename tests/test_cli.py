import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pytest
import torch
import yaml
from commands import ROOT, SCRIPT, flags, read, refusal, trainer
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb.sdk.lib.config_util import save_config_file_from_dict

from a2c_runtime.settings.flags import as_flags, errors_as_one_line, parse
from a2c_vec import Args


@pytest.mark.parametrize(
    "argv, expected",
    [
        (["--cuda"], {"cuda": True}),
        (["--cuda=false", "--norm-obs", "True"], {"cuda": False, "norm_obs": True}),
        (["--no-anneal-lr", "--no_preset"], {"anneal_lr": False, "preset": False}),
        (["--total-timesteps", "1e6", "--num_envs=16.0"], {"total_timesteps": 10**6, "num_envs": 16}),
        (["--total-timesteps", "2_000"], {"total_timesteps": 2000}),
        (["--seed", "9007199254740993"], {"seed": 2**53 + 1}),
        (["--target-return", "-1e2", "--target_kl=None"], {"target_return": -100.0, "target_kl": None}),
        (["--hidden-sizes", "32", "8"], {"hidden_sizes": (32, 8)}),
        (["--hidden-sizes=32,8"], {"hidden_sizes": (32, 8)}),
        (["--hidden-sizes", "[32,", "8]"], {"hidden_sizes": (32, 8)}),
        (["--hidden-sizes"], {"hidden_sizes": ()}),
        (["--obs-keys", "arm angle", "goal"], {"obs_keys": ("arm angle", "goal")}),
        (["--exp-name", "007", "--run-dir", "seed=3"], {"exp_name": "007", "run_dir": "seed=3"}),
        (["--exp-name", "+a=b", "--config", "a.json"], {"exp_name": "+a=b", "config": "a.json"}),
        (["--env-kwargs", "g=9.8", "seed=2", "map=4x4"], {"env_kwargs": {"g": 9.8, "seed": 2, "map": "4x4"}}),
        (["--env-kwargs", '{"a": true}', "--env-kwargs.b=False"], {"env_kwargs": {"a": True, "b": False}}),
        (["--quiet", "gamma=0.5", "++seed=3"], {"quiet": True, "gamma": 0.5, "seed": 3}),
        (["--exp-name=--x", "--device=", "--cuda", "yes"], {"exp_name": "--x", "device": "", "cuda": True}),
        (["--seed", "1", "--seed", "2"], {"seed": 2}),
    ],
)
def test_what_people_type_is_read_and_can_be_written_back(argv, expected):
    chosen = parse(Args, argv).chosen()
    assert chosen == expected
    assert all(type(chosen[name]) is type(value) for name, value in expected.items())
    assert parse(Args, as_flags(expected)).chosen() == expected


def agent_forms(values, monkeypatch):
    """Every command line that wandb's own code builds for a trial, in the environment that its agent sets."""
    trial = {name: {"value": value} for name, value in values.items()}
    save_config_file_from_dict("wandb/trial.yaml", trial)
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", "wandb/trial.yaml")
    forms = create_sweep_command_args({"args": trial})
    Path("trial.json").write_text(json.dumps(forms.pop("args_dict")))
    assert len(forms) >= 7
    return [*forms.values(), ["trial.json"]]


def test_every_argument_form_of_wandb_agent_gives_the_same_settings(monkeypatch):
    same = {"anneal_lr": False, "cuda": True, "target_kl": None, "learning_rate": 1e-05, "exp_name": "two words"}
    same |= {"advantage": "n-step", "target_return": -90.5}
    values = same | {"env_kwargs": {"a": True, "b": "x y"}, "env_kwargs.g": 9.8, "num_envs": 16.0, "ent_coef": "1e-4"}
    values |= {"hidden_sizes": [32, 32], "wrappers": ["a:b"], "total-timesteps": 1e6}
    expected = same | {"env_kwargs": {"a": True, "b": "x y", "g": 9.8}, "num_envs": 16, "ent_coef": 1e-4}
    expected |= {"hidden_sizes": (32, 32), "wrappers": ("a:b",), "total_timesteps": 10**6}
    for argv in agent_forms(values, monkeypatch):
        assert parse(Args, argv).chosen() == expected, argv
        assert parse(Args, ["--seed", "2", *argv]).chosen() == expected | {"seed": 2}, argv


@pytest.mark.parametrize("path", sorted((ROOT / "sweeps").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_arguments_for_every_shipped_sweep_parse(path, monkeypatch):
    sweep = yaml.safe_load(path.read_text())
    assert (ROOT / sweep["program"]).exists()
    options = {}
    for name, entry in sweep["parameters"].items():
        ends = [float(entry[end]) if "distribution" in entry else entry[end] for end in ("min", "max") if end in entry]
        options[name] = ends or entry.get("values") or [entry["value"]]
    for turn in range(max(map(len, options.values()))):
        values = {name: choices[turn % len(choices)] for name, choices in options.items()}
        for argv in agent_forms(values, monkeypatch):
            assert json.loads(json.dumps(parse(Args, argv).chosen())) == values


def test_a_copy_can_add_settings_of_other_types():
    @dataclass(kw_only=True)
    class Mine(Args):
        betas: list[float] = field(default_factory=list)
        data: Path | None = None
        warm_up: tuple[int, float] = (1, 1.0)
        rate: float | Literal["auto"] = 0.1

    chosen = parse(Mine, ["--betas", "0.5", "1", "--data", "12", "--warm-up", "3", "0.5", "--rate", "auto"]).chosen()
    assert chosen == {"betas": [0.5, 1.0], "data": Path("12"), "warm_up": (3, 0.5), "rate": "auto"}


@pytest.mark.parametrize(
    "argv, words",
    [
        (["--learning-rat", "1"], "did you mean --learning-rate?"),
        (["--no-norm-ob"], "did you mean --no-norm-obs?"),
        (["CartPole-v1"], "--vector takes one value"),
        (["--num-envs", "1.5"], "--num-envs must be a whole number"),
        (["--hidden-sizes", "64x64"], "--hidden-sizes"),
        (["--gamma", "1.5"], "--gamma must be between 0 and 1"),
        (["--gamma", "nan"], "--gamma must be a number"),
        (["--gamma"], "--gamma takes one value"),
        (["--num-envs", "0"], "--num-envs must be at least 1"),
        (["--num-envs", "2.5"], "--num-envs must be a whole number"),
        (["--cuda=maybe"], "true or false"),
        (["--algo", "dqn"], "one of a2c, ppo, reinforce"),
        (["--env-kwargs", "fast"], "NAME=VALUE"),
        (["--seed.x=1"], "--seed must be a whole number"),
        (["--env-id", "CartPol-v1"], "unknown env id"),
        (["--num-envs", "1e7", "--num-steps", "1e6"], "lower --num-envs or --num-steps"),
        (["--n-steps", "2048"], "here it is --num-steps"),
        (["--batch_size=64"], "here it is --num-minibatches (that is num_envs * num_steps /"),
        (["--lr", "1e-3"], "here it is --learning-rate"),
        (["--no-normalize-advantage"], "here it is --norm-adv"),
        (["--hidden-sizes", "64", "1e18"], "--hidden-sizes must be at most 65,536"),
        (["--hidden-sizes", *["65536"] * 99], "GiB are free: lower --hidden-sizes"),
        (["--hidden-sizes", "64", "wide"], "--hidden-sizes must be a whole number, not 'wide'"),
        (["--threads", "1e12"], "--threads must be at most"),
        (["--frame-stack", "1e6"], "--frame-stack must be at most"),
        (["--eval-episodes", "1e12"], "--eval-episodes must be at most"),
        (["--update-epochs", "1e12"], "--update-epochs must be at most"),
        (["--seed", "9" * 400], "--seed is too large"),
        (["--run-dir", "é" * 150, "--auto-resume"], "--run-dir is too long"),
        (["--exp-name", "x" * 300], "--exp-name is too long"),
        (["--auto-resume"], "needs --run-dir"),
        (["--resume", "nowhere"], "is not one"),
        (["--init-from", "nowhere"], "cannot read nowhere"),
        (["--config", "nowhere.json"], "cannot read nowhere.json"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_run(argv, words, capsys):
    assert words in refusal(trainer, "--vector", "sync", *argv)
    assert not capsys.readouterr().err
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "module, argv, extra",
    [("Box2D", ["--env-id", "LunarLander-v3"], "box2d"), ("imageio_ffmpeg", ["--capture-video"], "video")],
)
def test_a_missing_extra_is_named_before_training(module, argv, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"[{extra}] extra" in refusal(trainer, *flags(), *argv)
    assert not list(Path().iterdir())


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_trains_on_the_cpu_but_device_cuda_is_an_error(capsys):
    trainer(*flags(quiet=False, total_timesteps=100, run_dir="run"), "--cuda")
    assert capsys.readouterr().out.count("so training on the CPU") == 1
    assert read("run", "summary.json")["device"] == "cpu"
    assert "use --device cpu" in refusal(trainer, "--device", "cuda")


def test_help_lists_every_setting(capsys):
    with pytest.raises(SystemExit) as stop:
        trainer("--help")
    shown = capsys.readouterr().out
    assert stop.value.code == 0 and "--given" not in shown
    assert all(f"--{name.replace('_', '-')}" in shown for name in Args().settings())


@pytest.mark.parametrize("argv, algo", [(["--help"], "a2c"), (["-h", "--algo=ppo", "--gama", "1"], "ppo")])
def test_help_begins_with_the_env_and_shows_the_defaults_of_the_algorithm(argv, algo, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "110")
    with pytest.raises(SystemExit):
        parse(Args, argv)
    shown = capsys.readouterr().out
    shown = shown[shown.index("main options") :]
    assert re.findall(r" (--[a-z][a-z-]+)", shown)[:2] == ["--env-id", "--algo"]
    epochs = Args.algo_defaults.get(algo, {}).get("update_epochs", Args.update_epochs)
    assert re.search(r"--update-epochs.*?default: (\d+)", shown, re.DOTALL)[1] == str(epochs)
    assert "the same seed gives the same run" in shown


def test_help_is_quiet_when_its_reader_has_left():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, SCRIPT, "--help"], stdout=writer, stderr=subprocess.PIPE, timeout=120)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_run_whose_reader_has_left_stops_quietly_and_is_saved():
    argv = [sys.executable, SCRIPT, *flags(total_timesteps=10**9, runner="eager", run_dir="run", quiet=False)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        next(line for line in process.stdout if line.startswith(b"step"))
        process.stdout.close()
        assert (process.stderr.read(), process.wait(120)) == (b"", 141)
    assert read("run", "summary.json")["steps"] == torch.load("run/checkpoint.pt")["counters"]["step"] > 0


def test_another_broken_pipe_is_not_hidden():
    with pytest.raises(BrokenPipeError), errors_as_one_line():
        raise BrokenPipeError
