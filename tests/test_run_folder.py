import os
import re
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
import torch
from commands import ROOT, SCRIPT, contents, flags, launch, lines_of, output_of, read, refusal, trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_envs import Corridor
from training import train

from a2c_runtime.errors import UserError
from a2c_runtime.store.run_folder import open_folder
from a2c_vec import Args

CHARTS = ("episodic_return", "episodic_length", "learning_rate", "SPS")
LOSSES = ("policy_loss", "value_loss", "entropy", "explained_variance", "grad_norm")


def test_a_run_folder_holds_the_settings_the_metrics_and_a_summary():
    result = train(eval_episodes=2, log_every=1000)
    folder, config, summary = result.run_dir, read(result.run_dir, "config.json"), read(result.run_dir, "summary.json")
    assert folder.parent == Path("runs") and (folder / "checkpoint.pt").exists()
    assert config.keys() == {*Args().settings(), "provenance"} and config["learning_rate"] == 0.02
    assert config["provenance"]["versions"]["gymnasium"] == gymnasium.__version__
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    assert (config["provenance"]["commit"] or "")[:40] == (head.stdout.strip() if head.returncode == 0 else "")
    assert summary == result.summary
    assert (summary["vector"], summary["runner"], summary["device"]) == ("sync", "onnx", "cpu")
    assert summary["steps_per_second"] == pytest.approx(summary["steps"] / summary["train_seconds"])
    assert min(summary[name] for name in ("startup_seconds", "return_mean_100", "eval_return_mean")) > 0

    lines, events = lines_of(folder), EventAccumulator(str(folder)).Reload()
    assert lines[-1]["step"] == summary["steps"]
    for name in [f"charts/{name}" for name in CHARTS] + [f"losses/{name}" for name in LOSSES]:
        assert [event.step for event in events.Scalars(name)] == [line["step"] for line in lines]
        assert [event.value for event in events.Scalars(name)] == pytest.approx([line[name] for line in lines])


def test_lines_fall_at_the_first_update_past_each_multiple_and_hold_means_since_the_last():
    steps = []

    def count_updates(run):
        steps.append(run.step)
        run.log("mine/update", run.update)

    lines = lines_of(train(Corridor, count_updates, log_every=700).run_dir)
    due = [next(step for step in steps if step >= mark) for mark in (700, 1400, 2100, 2800, 3000)]
    assert [line["step"] for line in lines] == due
    assert lines[1]["mine/update"] == (lines[0]["update"] + 1 + lines[1]["update"]) / 2


def test_a_metric_cannot_take_a_counters_name():
    with pytest.raises(UserError, match="another name"):
        train(callback=lambda run: run.log("step", 1))


def test_a_run_is_never_overwritten_or_shared():
    first, second = (train(total_timesteps=1, exp_name="../a b") for _ in range(2))
    assert first.run_dir != second.run_dir and first.run_dir.parent == Path("runs")
    before = contents(first.run_dir)
    assert "go on with --resume" in refusal(trainer, *flags(run_dir=first.run_dir))
    assert contents(first.run_dir) == before

    refusals = []
    train(callback=lambda run: not refusals.append(refusal(trainer, "--resume", run.run_dir)))
    assert "another process is training" in refusals[0]


def test_a_folder_that_cannot_be_made_is_one_line():
    Path("runs").write_text("a file")
    assert "cannot write to" in refusal(trainer, *flags())
    assert "cannot write to" in refusal(trainer, *flags(run_dir="runs"))


PROGRESS = r"[\d,]+ steps/s, return [\d.]+, policy \S+, value \S+, entropy \S+, \d:\d\d:\d\d left"


def test_progress_is_plain_lines_in_a_file_a_bar_on_a_terminal_and_nothing_when_quiet(capsys, monkeypatch):
    train(quiet=False)
    out, err = capsys.readouterr()
    assert re.search(rf"^step 3,\d+/3,000: {PROGRESS}$", out, re.MULTILINE) and "\r" not in out and not err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "200")
    train(quiet=False)
    out, err = capsys.readouterr()
    assert re.search(rf"\r100%\|.{{10}}\| 3.00k steps, {PROGRESS}", err) and "steps/s" not in out
    monkeypatch.setenv("COLUMNS", "80")
    train(quiet=False)
    bar = capsys.readouterr().err.split("\r")[-1].strip()
    assert len(bar) < 80 and re.search(r"/s 00:00 left return \S+ pg \S+ vf \S+ ent \S+$", bar)
    train()
    assert tuple(capsys.readouterr()) == ("", "")


WATCHED_DEFAULT_RUN = """
import runpy, socket, sys, psutil

def refuse_network(event, args):
    if event in ("socket.getaddrinfo", "socket.gethostbyname") or (event == "socket.__new__" and args[1] != 1):
        print("NETWORK", event)
        raise OSError(event)

sys.addaudithook(refuse_network)
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
print("open:", psutil.Process().net_connections("inet"), "wandb" in sys.modules)
"""


def test_a_default_run_opens_no_internet_socket_and_writes_no_device_id(tmp_path):
    (home := tmp_path / "home").mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "WANDB_", "XDG_"))}
    env |= dict.fromkeys(["HOME", "USERPROFILE", "LOCALAPPDATA", "APPDATA"], str(home))
    output = output_of(launch("-c", WATCHED_DEFAULT_RUN, SCRIPT, "--total-timesteps", "2000", env=env))
    assert "NETWORK" not in output and "evaluation: " in output and output.endswith("open: [] False\n")
    assert not contents(home) and sorted(os.listdir()) == ["home", "runs"]


def test_a_run_leaves_torch_as_it_found_it():
    threads = torch.get_num_threads()
    with pytest.raises(ZeroDivisionError):
        train(callback=lambda run: 1 / 0)
    assert torch.get_num_threads() == threads


@pytest.mark.skipif(os.name != "posix", reason="makes a symbolic link")
@pytest.mark.parametrize("run_dir", [None, "runs", "runs/mine"])
def test_a_dangling_link_gets_one_line(run_dir):
    Path("runs").symlink_to("unmounted")
    with (
        pytest.raises(UserError, match="runs is a link to unmounted, which is not there"),
        open_folder(Args(run_dir=run_dir), resuming=False),
    ):
        pass


def test_a_long_name_in_wide_characters_is_cut_to_fit():
    with open_folder(Args(env_id="語" * 80, exp_name="語" * 80), resuming=False) as folder:
        assert folder.is_dir()
