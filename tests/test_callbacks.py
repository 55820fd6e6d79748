"""What a callback can ask of a run, and what a run shows meanwhile."""

import re
import time

import pytest
import torch
from commands import lines_of
from scored_envs import Pays
from training import train

import a2c_vec
from a2c_runtime.errors import UserError

TEN_A_ROLLOUT = {"num_envs": 2, "num_steps": 5, "env_kwargs": {"length": 999}, "runner": "eager"}


def test_every_callback_of_a_list_is_called_and_any_can_stop_the_run():
    seen = []
    result = train(Pays, [lambda run: run.update == 3, lambda run: seen.append(run.update)], **TEN_A_ROLLOUT)
    assert seen == [1, 2, 3] and result.summary["stopped_by"] == "callback"
    with pytest.raises(UserError, match="callback must be"):
        train(Pays, [print, "stop"])


def test_saved_and_kept_checkpoints_hold_the_weights_of_their_step():
    biases = {}

    def save(run):
        biases[run.step] = run.agent.network.actor[0].bias.clone()
        if run.step == 20:
            assert run.save("stage-1") == run.run_dir / "stage-1.pt"
            with pytest.raises(UserError, match="plain file name"):
                run.save("../elsewhere")

    folder = train(Pays, save, total_timesteps=70, keep_every=25, **TEN_A_ROLLOUT).run_dir
    steps = {"stage-1": 20, "step-30": 30, "step-50": 50, "checkpoint": 70}
    assert {path.stem for path in folder.glob("*.pt")} == steps.keys()
    for name, step in steps.items():
        assert torch.equal(a2c_vec.load(folder / f"{name}.pt").agent.network.actor[0].bias, biases[step])


def test_occasional_values_and_evaluations_are_kept_and_constant_ones_averaged():
    def log(run):
        run.log("always", run.update), run.log("eval/mine", run.update)
        if run.update % 2 == 0:
            run.log("held_out", run.update)

    lines = lines_of(train(Pays, log, total_timesteps=160, log_every=80, **TEN_A_ROLLOUT).run_dir)
    points = {name: [(x["step"], x[name]) for x in lines if name in x] for name in ("always", "eval/mine", "held_out")}
    assert points["always"] == [(80, 4.5), (160, 12.5)]
    assert points["eval/mine"] == [(10 * n, n) for n in range(1, 17)]
    assert points["held_out"] == [(10 * n, n) for n in range(2, 17, 2)]


def test_a_slow_envs_first_rollout_shows_progress(monkeypatch, capsys):
    clock = [100.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    class Slow(Pays):
        def step(self, action):
            clock[0] += 0.5
            return super().step(action)

    train(Slow, total_timesteps=10, quiet=False, **TEN_A_ROLLOUT)
    assert re.findall(r"step (\d+)/10: 2 steps/s", capsys.readouterr().out)[:2] == ["4", "8"]
