"""Wrappers with arguments or from Python, and resuming with objects that a checkpoint cannot hold."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.wrappers import TimeLimit
from training import metric, train

import a2c_vec
from a2c_runtime.envs import EnvConfig, make_env
from a2c_runtime.errors import UserError
from a2c_runtime.settings.fingerprints import fingerprint
from a2c_runtime.settings.flags import as_flags, read_flags, read_settings

SHORT = {"total_timesteps": 128, "runner": "eager"}
CALL = "m:A(1, size=(2, 3), keys=['a) b', \"c\"])"


@pytest.mark.parametrize("words", [[CALL, "m:B"], [f"{CALL},m:B"], [repr([CALL, "m:B"])]])
def test_arguments_survive_every_form_of_the_flag(words):
    settings = read_flags(a2c_vec.Args, ["--wrappers", *words])
    assert settings == {"wrappers": (CALL, "m:B")} == read_flags(a2c_vec.Args, as_flags(settings))


def test_a_file_may_give_arguments_as_the_zoo_does():
    settings = read_settings(a2c_vec.Args, {"wrappers": [{"m:A": {"size": [2, 3]}}, CALL]}, "the file")
    assert settings == {"wrappers": ("m:A(size=[2, 3])", CALL)}


@pytest.mark.parametrize("text", ["os:getcwd(open('made', 'w'))", "os:getcwd(1", "os:getcwd(1)(2)", "os:getcwd(**{})"])
def test_arguments_are_only_literals(text):
    with pytest.raises(UserError, match="cannot read"):
        make_env(EnvConfig("CartPole-v1", wrappers=(text,)))
    assert not Path("made").exists()


def limit(steps):
    return lambda env: TimeLimit(env, steps)


@pytest.mark.parametrize(
    "make, refusal",
    [
        (lambda steps: f"gymnasium.wrappers:TimeLimit({steps})", r"add --wrappers .*TimeLimit\(3\)"),
        (lambda steps: partial(TimeLimit, max_episode_steps=steps), r"add --wrappers .*\(max_episode_steps=3\)"),
        (limit, "pass it again"),
    ],
)
def test_a_run_resumes_with_the_same_wrapper_only(make, refusal):
    result = train(wrappers=[make(3)], **SHORT)
    assert set(metric(result, "charts/episodic_length")) == {3}
    a2c_vec.load(result.run_dir)
    again = SHORT | {"resume": result.run_dir, "total_timesteps": 256}
    with pytest.raises(UserError, match=refusal):
        train(**again)
    with pytest.raises(UserError, match="--wrappers is"):
        train(wrappers=[make(4)], **again)
    assert train(wrappers=[make(3)], **again).summary["steps"] >= 256


class Holder:
    def __init__(self, value):
        self.value, self.itself, self.calls = value, self, 0


OBJECTS = [
    lambda x: pd.DataFrame({"price": [1.0, x], "name": ["a", "b"]}),
    lambda x: pd.DataFrame({"name": ["a", f"b{x}"]}, pd.date_range("2020", periods=2)),
    lambda x: pd.Series([1, 2], [0, x]),
    lambda x: np.where(np.arange(5000) == 2500, x, 0),
    lambda x: torch.tensor([x]),
    lambda x: Holder({"a", "b", "c", x}),
    lambda x: partial(max, x),
    np.random.default_rng,
    limit,
]


def test_a_fingerprint_follows_contents_in_any_process():
    ours = [fingerprint(make(2)) for make in OBJECTS]
    assert len({*ours, *(fingerprint(make(3)) for make in OBJECTS)}) == 2 * len(OBJECTS)
    code = "from test_wrappers import *; print(*(fingerprint(make(2)) for make in OBJECTS))"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[:2])), "PYTHONHASHSEED": "7"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split() == ours


def test_a_run_resumes_with_the_same_data_only_even_if_the_env_changes_it():
    def make(data):
        data.calls += 1
        return gym.make("CartPole-v1")

    def run(price, **settings):
        return train(make, env_kwargs={"data": Holder(OBJECTS[0](price))}, **SHORT | settings)

    folder = run(2).run_dir
    with pytest.raises(UserError, match="--env-kwargs is"):
        run(3, resume=folder, total_timesteps=256)
    assert run(2, resume=folder, total_timesteps=256).summary["steps"] >= 256


def test_a_later_wrapper_may_have_keyword_arguments():
    words = "m:A", "m:B(-1, high=1)", "m:C(size=2)"
    assert read_flags(a2c_vec.Args, ["--wrappers", *words, "seed=3"]) == {"wrappers": words, "seed": 3}
