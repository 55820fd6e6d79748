import os
import random
import signal
import statistics
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import SCRIPT, contents, flags, launch, lines_of, output_of, read, refusal, tool, trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_envs import Corridor
from training import train, weights

import a2c_vec
from a2c_runtime.errors import UserError
from a2c_runtime.store.checkpoint import read_checkpoint
from a2c_runtime.store.metrics import read_metrics

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


def saved_step(folder):
    return read_checkpoint(folder)["counters"]["step"]


def assert_logs_are_whole(folder, every):
    """One line in each interval, in the JSON and in TensorBoard alike."""
    steps = [line["step"] for line in lines_of(folder)]
    assert steps == sorted(set(steps))
    assert {step // every for step in steps} >= set(range(1, read(folder, "summary.json")["steps"] // every + 1))
    assert [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("charts/SPS")] == steps


class Ramp(Corridor):
    """A reward that depends on the action and a Box observation. Three steps and a reset fit a rollout exactly."""

    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Box(0, 3, (1,))

    def step(self, action):
        position, _, *rest = super().step(action)
        return position, float(action == position % 2), *rest


@pytest.mark.parametrize("settings", [{}, {"algo": "ppo", "update_epochs": 2, "num_minibatches": 2}])
def test_where_the_env_has_no_state_to_lose_a_resumed_run_is_the_unbroken_one(settings):
    settings = settings | {"num_envs": 128, "num_steps": 64, "total_timesteps": 24_000, "log_every": 10_000}
    whole = train(Ramp, **settings)
    train(Ramp, lambda run: run.update == 2, run_dir="broken", **settings)
    resumed = a2c_vec.train(a2c_vec.Args(resume="broken"), Ramp)
    for name, tensor in whole.policy.agent.state_dict().items():
        assert torch.equal(resumed.policy.agent.state_dict()[name], tensor), name
    assert all(resumed.summary[name] == whole.summary[name] for name in ("steps", "updates", "episodes"))
    assert_logs_are_whole("broken", 10_000)


def test_total_timesteps_extends_a_run_and_its_schedule():
    train(run_dir="run", total_timesteps=1000, log_every=500, anneal_lr=True)
    before = lines_of("run")
    trainer("--resume", "run", "--total-timesteps", "4000")
    after = lines_of("run")
    assert after[: len(before)] == before and read("run", "config.json")["total_timesteps"] == 4000
    for line in after[len(before) :]:
        assert line["charts/learning_rate"] == pytest.approx(0.02 * (1 - line["step"] / 4000), abs=0.02 * 128 / 4000)
    assert [line["seconds"] for line in after] == sorted(line["seconds"] for line in after)
    assert_logs_are_whole("run", 500)


@pytest.mark.parametrize("end", [{"total_timesteps": 500}, {"target_return": 5.0, "total_timesteps": 10**6}])
def test_auto_resume_starts_a_run_and_leaves_a_finished_one_as_it_is(end):
    first = train(run_dir="run", auto_resume=True, **end)
    logs = lines_of("run")
    again = train(run_dir="run", auto_resume=True, **end)
    assert torch.equal(weights(again), weights(first)) and lines_of("run") == logs
    assert again.summary["stopped_by"] == first.summary["stopped_by"]


def test_a_setting_that_conflicts_is_refused_by_name_and_one_that_agrees_is_not():
    train(run_dir="run", total_timesteps=1, gamma=0.9)
    before = contents("run")
    for name, value in ("--gamma", "0.99"), ("--hidden-sizes", "8"), ("--env-id", "Acrobot-v1"), ("--init-from", "x"):
        assert refusal(trainer, "--resume", "run", name, value).startswith(f"error: {name} is ")
    assert "--run-dir" in refusal(trainer, "--resume", "run", "--run-dir", "elsewhere")
    assert contents("run") == before
    trainer("--resume", "run", "--gamma", "0.9", "--hidden-sizes", "32", "--total-timesteps", "300")
    assert saved_step("run") >= 300


def test_what_a_checkpoint_cannot_hold_must_be_passed_again():
    train(Corridor, run_dir="factory", total_timesteps=1)
    assert "came from Python" in refusal(trainer, "--resume", "factory")
    with pytest.raises(UserError, match=r"observation_space is Discrete\(4\) but the env's is Discrete\(6\)"):
        a2c_vec.train(a2c_vec.Args(resume="factory"), lambda: Corridor(5))
    kwargs = {"reward": np.array(2.0), "length": np.int64(3)}
    train(Corridor, run_dir="array", total_timesteps=1, env_kwargs=kwargs)
    with pytest.raises(UserError, match="--env-kwargs held an object"):
        a2c_vec.train(a2c_vec.Args(resume="array"), Corridor)
    resumed = a2c_vec.train(a2c_vec.Args(resume="array", total_timesteps=300, env_kwargs=kwargs), Corridor)
    assert resumed.summary["return_mean_100"] == 6


def test_init_from_takes_weights_and_normalisers_and_nothing_else():
    source = train(norm_obs=True, norm_reward=True)
    tuned = train(init_from=source.run_dir, norm_obs=True, norm_reward=False, learning_rate=0, total_timesteps=1)
    old, new = (read_checkpoint(result.run_dir) for result in (source, tuned))
    assert torch.equal(weights(tuned), weights(source))
    count = "observations.standardiser.count"
    assert new["agent"][count] == old["agent"][count] + new["counters"]["step"]
    assert new["counters"]["update"] == 1 and new["agent"]["return_scale.scale"] == 1
    assert "another network" in refusal(trainer, *flags(init_from=source.run_dir, hidden_sizes=(8,)))
    assert "observation_space" in refusal(trainer, *flags(init_from=source.run_dir, env_id="Acrobot-v1"))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("code-ran",)


def edit(path, **entries):
    torch.save(torch.load(path) | entries, path)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(read_checkpoint(path)["agent"]["network.actor.0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:-200]), "truncated"),
    "empty": (lambda path: path.write_bytes(b""), "truncated"),
    "one bit": (flip_a_bit, "damaged"),
    "another program's": (lambda path: torch.save({"weights": torch.ones(1)}, path), "not an a2c-vec checkpoint"),
    "with code": (lambda path: edit(path, extra=MakesAFolder()), "not an a2c-vec checkpoint"),
    "newer": (lambda path: edit(path, format=99), "has format 99"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_checkpoint_gets_one_line_and_nothing_is_touched(kind):
    train(run_dir="run", total_timesteps=1)
    damage, words = DAMAGE[kind]
    damage(Path("run/checkpoint.pt"))
    before = contents("run")
    assert words in refusal(trainer, "--resume", "run")
    assert words in refusal(trainer, *flags(run_dir="run", auto_resume=True))
    assert words in refusal(tool, "evaluate", "run")
    assert contents("run") == before and os.listdir() == ["run"]


@pytest.mark.parametrize("name, value", [("env_id", "noisy:CartPole-v1"), ("wrappers", ["noisy:wrap"])])
def test_a_module_that_only_a_checkpoint_names_is_not_imported(name, value, monkeypatch):
    train(run_dir="run", total_timesteps=1)
    Path("noisy.py").write_text("wrap = lambda env: env")
    monkeypatch.syspath_prepend(os.getcwd())
    edit("run/checkpoint.pt", settings=read_checkpoint("run")["settings"] | {name: value})
    a2c_vec.load("run").act(np.zeros(4))
    for command in (trainer, "--resume", "run"), (tool, "evaluate", "run"), (tool, "plot", "run", "--value", "0"):
        assert "names code to run" in refusal(*command)
    assert "noisy" not in sys.modules
    trainer("--resume", "run", f"--{name}={value}")
    assert sys.modules.pop("noisy")


@posix_only
@pytest.mark.parametrize("checkpoint_seconds, log_every", [(0, 500), (1e6, 1)], ids=["while saving", "while logging"])
def test_a_full_disk_gets_one_line_and_the_run_resumes(checkpoint_seconds, log_every):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(run):
        if run.update == 10:  # writes past this size fail, some of them half way
            resource.setrlimit(resource.RLIMIT_FSIZE, (Path("run/metrics.jsonl").stat().st_size + 1000, limits[1]))

    with pytest.raises(UserError, match="cannot write .*intact"):
        try:
            train(callback=fill_the_disk, run_dir="run", checkpoint_seconds=checkpoint_seconds, log_every=log_every)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_checkpoint("run")["counters"]["update"] == (0 if checkpoint_seconds else 9)
    assert not list(Path("run").glob("*.tmp"))
    trainer("--resume", "run")
    assert_logs_are_whole("run", 500)


@pytest.mark.parametrize("checkpoint_seconds, last_good", [(0, 4), (1e6, 0)])
@pytest.mark.parametrize("env_id, head", [("CartPole-v1", "critic"), ("Pendulum-v1", "actor")])
def test_weights_that_are_not_finite_stop_the_run_and_are_never_saved(env_id, head, checkpoint_seconds, last_good):
    def poison(run):
        if run.update == 5:
            getattr(run.agent.network, head)[-1].bias.detach()[-1] = float("nan")

    with pytest.raises(UserError, match="NaN or infinite.*last good"):
        train(callback=poison, env_id=env_id, run_dir="run", checkpoint_seconds=checkpoint_seconds)
    saved = read_checkpoint("run")
    assert saved["counters"]["update"] == last_good
    assert all(tensor.isfinite().all() for tensor in saved["agent"].values())


class Failing(Corridor):
    steps, trouble = 0, None

    def step(self, action):
        self.steps += 1
        if self.steps == 30:  # in the third rollout
            self.trouble()
        return super().step(action)


@pytest.mark.parametrize(
    "trouble, error, reason",
    [
        (lambda: 1 / 0, UserError, "error"),
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, "interrupted"),
    ],
)
def test_a_stop_in_the_middle_of_a_rollout_keeps_the_updates_before_it(trouble, error, reason, monkeypatch):
    monkeypatch.setattr(Failing, "trouble", staticmethod(trouble))
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(error):
        train(Failing, run_dir="run")
    assert saved_step("run") == 2 * 8 * 12 and read("run", "summary.json")["stopped_by"] == reason
    assert signal.getsignal(signal.SIGINT) is handler


def test_ctrl_c_during_an_update_stops_after_it():
    with pytest.raises(KeyboardInterrupt):
        train(callback=lambda run: run.update == 3 and signal.raise_signal(signal.SIGINT), run_dir="run")
    assert read_checkpoint("run")["counters"]["update"] == 3 == lines_of("run")[-1]["update"]


def wait_until(process, is_ready):
    while not is_ready():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.002)


def logged_step(folder):
    return max((line["step"] for line in read_metrics(Path(folder))), default=0)


@posix_only
def test_sigterm_saves_and_exits_as_the_signal_asks():
    process = launch(SCRIPT, *flags(run_dir="run", total_timesteps=10**9, log_every=500, quiet=False))
    wait_until(process, lambda: logged_step("run"))
    process.terminate()
    output = output_of(process, 128 + signal.SIGTERM)
    assert saved_step("run") >= logged_step("run") > 0 and output.endswith("go on with --resume run\n")


def kill_and_resume(folder, kills, settings, dice):
    """Kill the same command soon after each of `kills` random steps, then let it finish. Returns its summary."""
    command = flags(run_dir=folder, auto_resume=True, checkpoint_seconds=0.003, log_every=2000, **settings)
    reached = 0
    for step in sorted(dice.sample(range(settings["total_timesteps"] // 2), kills)):
        process = launch(SCRIPT, *command)
        wait_until(process, lambda: logged_step(folder) > step and saved_step(folder) > reached)  # noqa: B023
        time.sleep(dice.uniform(0, 0.01))
        process.kill()
        output_of(process, -signal.SIGKILL)
        reached = saved_step(folder)
    trainer(*command)
    assert_logs_are_whole(folder, 2000)
    assert not list(Path(folder).glob("*.tmp"))
    return read(folder, "summary.json")


@posix_only
def test_a_run_that_is_killed_resumes_with_no_step_logged_twice():
    assert kill_and_resume("run", 3, {"total_timesteps": 60_000}, random.Random(0))["steps"] >= 60_000


@posix_only
@pytest.mark.slow
def test_runs_killed_fifty_times_end_as_well_as_unbroken_ones():
    settings = {"total_timesteps": 600_000, "vector": "native", "num_envs": 16, "num_steps": 32, "eval_episodes": 20}
    settings |= {"learning_rate": 3e-3, "hidden_sizes": (64, 64), "norm_adv": False, "anneal_lr": True}
    dice = random.Random(0)
    killed = [kill_and_resume(f"run{seed}", 5, settings | {"seed": seed}, dice) for seed in range(10)]
    unbroken = [train(seed=seed, **settings).summary for seed in range(10)]
    scores = [[summary["eval_return_mean"] for summary in runs] for runs in (killed, unbroken)]
    print(f"killed: {scores[0]}\nunbroken: {scores[1]}")
    assert statistics.median(scores[0]) >= max(475, 0.95 * statistics.median(scores[1]))
