"""Defaults that follow the env and the budget, and what they must leave alone."""

import dataclasses
import json
import re
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from commands import read
from gymnasium.spaces import Box
from training import train, weights

import a2c_vec
from a2c_vec import Args

QUICK = {"algo": "ppo", "runner": "eager", "vector": "sync", "eval_episodes": 0, "update_epochs": 1, "threads": 1}


class Still(gym.Env):
    def __init__(self, observed=3, actions=1, bound=1.0):
        self.observation_space, self.action_space = Box(-1, 1, (observed,)), Box(-bound, bound, (actions,))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.low * 0, {}

    def step(self, action):
        return self.observation_space.low * 0, 0.0, True, False, {}


class Started(Exception):
    pass


def settings_at_start(env=Still, cls=Args, **settings):
    def network(observations, actions, args):
        raise Started(args)

    with pytest.raises(Started) as started:
        a2c_vec.train(cls(**QUICK | settings), env, network=network)
    return started.value.args[0]


@pytest.mark.parametrize(
    ("env", "steps", "expected"),
    [
        ({}, 20_000, dict(num_steps=32, learning_rate=1e-3, log_std=-0.8, gae_lambda=0.95, ent_coef=0)),
        ({}, 10**6, dict(num_steps=128, learning_rate=3e-4, layer_norm=True, hidden_sizes=(128, 128))),
        (dict(observed=192, actions=8), 10**6, dict(num_steps=256, learning_rate=5e-4, log_std=-1.3, gae_lambda=0.9)),
        (dict(actions=8, bound=0.5), 10**6, dict(log_std=-0.8)),
        (dict(actions=6, bound=float("inf")), 10**6, dict(log_std=-1.0)),
    ],
)
def test_they_follow_the_spaces_and_the_budget(env, steps, expected):
    args = settings_at_start(env_kwargs=env, total_timesteps=steps)
    assert {name: getattr(args, name) for name in expected} == expected


@pytest.mark.parametrize(("limit", "gamma"), [(None, 0.99), (1000, 0.99), (50, 0.96), (5, 0.95)])
def test_a_short_time_limit_shortens_the_discount(limit, gamma):
    assert settings_at_start(max_episode_steps=limit).gamma == gamma


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, dict(optimizer="adam", num_steps=32, learning_rate=2e-3, critic_learning_rate=None)),
        (dict(total_timesteps=10**6), dict(num_steps=64)),
        (dict(env_kwargs={"actions": 6}), dict(num_steps=32, learning_rate=1e-3, critic_learning_rate=4e-3)),
        (dict(env_kwargs={"actions": 6}, learning_rate=5e-4), dict(critic_learning_rate=2e-3)),
        (dict(env_kwargs={"actions": 6}, learning_rate=0), dict(critic_learning_rate=0)),
        (dict(env_kwargs={"actions": 6}, learning_rate=0, critic_learning_rate=0.1), dict(critic_learning_rate=0.1)),
        (dict(env=None, preset=False), dict(optimizer="rmsprop", num_steps=32, ent_coef=0.03, layer_norm=False)),
    ],
)
def test_a2cs_follow_the_actions_and_the_budget(settings, expected):
    args = settings_at_start(algo="a2c", **settings)
    assert {name: getattr(args, name) for name in expected} == expected


def test_a_flag_a_preset_and_a_subclass_each_come_first():
    @dataclasses.dataclass(kw_only=True)
    class Mine(Args):
        hidden_sizes: tuple[int, ...] = (5,)

    assert settings_at_start(layer_norm=False, num_steps=7).num_steps == 7
    assert not settings_at_start(layer_norm=False).layer_norm
    assert settings_at_start(cls=Mine).hidden_sizes == (5,)
    presets = [settings_at_start(None, env_id="Pendulum-v1", preset=preset) for preset in (True, False)]
    assert [args.weight_decay for args in presets] == [0, 0.3]


def test_a_run_prints_them_and_keeps_them_when_its_budget_grows(capsys):
    first = a2c_vec.train(Args(**QUICK, total_timesteps=100), Still)
    assert re.search("derived_defaults chose, for this env and budget: .*num_steps=16,", capsys.readouterr().out)
    resumed = settings_at_start(resume=str(first.run_dir), total_timesteps=10**6)
    assert (resumed.num_steps, resumed.layer_norm) == (16, True)
    assert a2c_vec.load(first.run_dir).act([0, 0, 0]) == first.policy.act([0, 0, 0])


def test_an_earlier_runs_config_and_weights_keep_the_network_that_they_had():
    earlier = train(Still, algo="ppo", total_timesteps=10, runner="eager", layer_norm=False, update_epochs=1).run_dir
    config = {name: x for name, x in read(earlier, "config.json").items() if name not in ("layer_norm", "weight_decay")}
    Path("old.json").write_text(json.dumps(config))
    checkpoint = torch.load(earlier / "checkpoint.pt")
    del checkpoint["settings"]["layer_norm"], checkpoint["settings"]["weight_decay"]
    torch.save(checkpoint, earlier / "checkpoint.pt")
    for args in settings_at_start(config="old.json"), settings_at_start(resume=str(earlier)):
        assert (args.layer_norm, args.weight_decay) == (False, 0)
    tuned = a2c_vec.train(Args(**QUICK, init_from=str(earlier), total_timesteps=10), Still).policy.args
    assert (tuned.layer_norm, tuned.hidden_sizes) == (False, (32,))


def test_weight_decay_is_adamws_on_the_matrices():
    args = Args(optimizer="adam", learning_rate=0.1, weight_decay=0.3)
    ours, theirs = (torch.nn.Linear(3, 2) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    groups = [{"params": [theirs.weight]}, {"params": [theirs.bias], "weight_decay": 0}]
    optimizer, adamw = a2c_vec.Optimizer(ours), torch.optim.AdamW(groups, 0.1, eps=1e-5, weight_decay=0.3)
    for x in torch.randn(3, 3):
        for layer in ours, theirs:
            layer.zero_grad()
            layer(x).square().sum().backward()
        optimizer.step(ours, args, torch.ones(()))
        adamw.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_continuous_defaults_compile_and_learn_as_eager_does():
    settings = {
        "algo": "ppo",
        "env_id": "Pendulum-v1",
        "total_timesteps": 128,
        "update_epochs": 2,
        "learning_rate": 1e-3,
    }
    fast, eager = (train(runner=runner, **settings) for runner in ("auto", "eager"))
    assert fast.policy.args.layer_norm and fast.summary["functions"]["learn"]["torch_operations"] == []
    torch.testing.assert_close(weights(fast), weights(eager), rtol=0, atol=1e-4)
