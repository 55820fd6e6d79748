"""The real wandb client, against a stand-in server on loopback."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import wandb
import yaml
from commands import ROOT, SCRIPT, flags, launch, lines_of, output_of
from training import train
from wandb_stand_in import StandIn

import a2c_vec
from a2c_runtime.store.checkpoint import read_checkpoint


@pytest.fixture
def server(monkeypatch, tmp_path):
    with StandIn() as server:
        for name in ("HOME", "USERPROFILE", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            monkeypatch.setenv(name, str(tmp_path))
        settings = {"BASE_URL": server.url, "API_KEY": "a" * 40, "MODE": "online", "X_DISABLE_META": "true"}
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        wandb.teardown()


def sync(*argv):
    wandb.teardown()
    output_of(launch("-m", "wandb", "sync", *argv, env=os.environ | {"WANDB_API_KEY": "a" * 40}))


def assert_has_the_runs_lines(server, folder):
    history = [row for row in server.history(read_checkpoint(folder)["wandb_id"]) if "step" in row]
    assert [row["_step"] for row in history] == [line["step"] for line in lines_of(folder)]
    assert all(row.items() >= line.items() for row, line in zip(history, lines_of(folder), strict=True))


def test_a_tracked_run_sends_everything_and_goes_on_in_the_same_wandb_run(server):
    pytest.importorskip("imageio_ffmpeg")
    settings = {"wandb_project_name": "mine", "capture_video": True, "eval_episodes": 2, "eval_max_steps": 5}
    train(track=True, run_dir="run", log_every=1000, **settings)
    result = a2c_vec.train(a2c_vec.Args(resume="run", total_timesteps=5000))
    (run_id,) = server.runs
    assert_has_the_runs_lines(server, "run")
    assert (server.runs[run_id]["project"], server.runs[run_id]["exitcode"]) == ("mine", 0)
    assert server.config(run_id).items() >= {"learning_rate": 0.02, "total_timesteps": 5000}.items()
    assert server.summary(run_id)["eval_return_mean"] == result.summary["eval_return_mean"]
    assert server.uploads[f"{run_id}/checkpoint.pt"] == Path("run/checkpoint.pt").read_bytes()
    videos = {content for name, content in server.uploads.items() if name.endswith(".mp4")}
    assert videos == {path.read_bytes() for path in Path("run/videos").iterdir()} and videos


def test_with_no_login_the_run_is_kept_and_syncs_after_a_resume_and_a_move(server, monkeypatch, capsys):
    monkeypatch.delenv("WANDB_API_KEY")
    train(track=True, run_dir="run", log_every=1000, quiet=False)
    a2c_vec.train(a2c_vec.Args(resume="run", total_timesteps=5000))
    assert f"wandb sync {Path('run/wandb')}" in capsys.readouterr().out and not server.runs
    wandb.teardown()
    shutil.move("run", "moved")
    sync("moved/wandb")
    (run_id,) = server.runs
    assert_has_the_runs_lines(server, "moved")
    assert server.config(run_id)["hidden_sizes"] == [32]
    assert server.uploads[f"{run_id}/checkpoint.pt"] == Path("moved/checkpoint.pt").read_bytes()


def test_a_server_that_is_down_at_the_start_or_goes_down_later_loses_nothing(server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "0.3")
    train(callback=lambda run: setattr(server, "down", True), track=True, run_dir="later", quiet=False)
    assert f"wandb sync --include-online {Path('later/wandb')}" in capsys.readouterr().out
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "0.3")
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "3")
    train(track=True, run_dir="start", quiet=False)
    assert "logged offline" in capsys.readouterr().out
    server.down = False
    monkeypatch.delenv("WANDB_INIT_TIMEOUT")
    monkeypatch.delenv("WANDB_FINISH_TIMEOUT")
    sync("--include-online", "later/wandb", "start/wandb")
    assert_has_the_runs_lines(server, "start")
    assert_has_the_runs_lines(server, "later")


def test_a_wandb_run_that_the_caller_opened_is_used_and_left_open(server):
    with wandb.init(project="mine", config={"gamma": "theirs"}) as theirs:
        result = train(track=True)
        assert wandb.run is theirs
    assert server.history(theirs.id)[-1]["global_step"] == result.summary["steps"]
    assert server.config(theirs.id).items() >= {"gamma": "theirs", "learning_rate": 0.02}.items()


def test_wandb_agent_runs_a_trial_and_tracking_turns_itself_on(server):
    sweep = yaml.safe_load((ROOT / "sweeps/cartpole.yaml").read_text())
    command = [sys.executable, "${program}", *flags(run_dir="run"), "${args_no_boolean_flags}"]
    values = {"hidden_sizes": [16, 16], "norm_adv": False, "num_steps": 8.0, "target_kl": None}
    trial = {"type": "run", "run_id": "trial", "program": str(SCRIPT)}
    server.sweep = json.dumps(sweep | {"command": command})
    server.trials = [trial | {"args": {name: {"value": value} for name, value in values.items()}}]
    output_of(launch("-m", "wandb", "agent", "team/project/sweep", "--count", "1"))
    assert server.runs["trial"].items() >= {"sweep": "sweep", "project": "project", "exitcode": 0}.items()
    assert_has_the_runs_lines(server, "run")
    assert server.summary("trial")[sweep["metric"]["name"]] > 0
    saved = read_checkpoint("run")["settings"]
    assert saved.items() >= (values | {"hidden_sizes": (16, 16), "wandb_project_name": "project"}).items()


def test_wandbs_own_off_switch_is_obeyed(server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    train(track=True, run_dir="run", quiet=False, total_timesteps=1)
    assert not server.runs and not Path("run/wandb").exists() and "W&B" not in capsys.readouterr().out
