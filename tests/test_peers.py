"""Given the same weights and batch, we take the steps that Stable-Baselines3 and torch.optim take."""

import copy
import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from torch.nn.utils import parameters_to_vector as flatten

import a2c_vec
from a2c_runtime.base.trees import map_leaves
from a2c_runtime.capture import Capturer
from a2c_runtime.envs.buffers import Stored
from a2c_runtime.run.ranks import Ranks


def pairs(agent, policy):
    ours = [*agent.network.actor.parameters(), *agent.network.critic.parameters(), *agent.actions.log_stds]
    modules = policy.mlp_extractor.policy_net, policy.action_net, policy.mlp_extractor.value_net, policy.value_net
    theirs = [p for module in modules for p in module.parameters()]
    return dict(zip(ours, [*theirs, *([policy.log_std] if agent.actions.log_stds else [])], strict=True))


def as_steps(obs, actions, valid):
    blank = a2c_vec.Step._make([None] * len(a2c_vec.Step._fields))
    return blank._replace(obs=Stored((obs,)), action=actions, valid=valid)


def learn(agent, args, optimizer, runner):
    """The script's `learn`, as a function of a flat batch and the run's step count."""
    done = torch.zeros((), dtype=torch.float64)
    captured = Capturer(runner, say=pytest.fail)(a2c_vec.learn, agent, args, optimizer, Ranks(), done)

    def step(batch, steps=0):
        done.fill_(steps)
        return captured(map_leaves(lambda tensor: tensor[None], batch), None)

    return step


def our_gradient(agent, args, batch, runner):
    """Read from Adam's first moment, after a call that is recorded and one that is replayed."""
    args = dataclasses.replace(args, optimizer="adam", learning_rate=0.0, max_grad_norm=1e9)
    optimizer = a2c_vec.Optimizer(agent)
    step = learn(agent, args, optimizer, runner)
    step(batch)
    optimizer.mean.zero_()
    terms = step(batch)
    return 10 * optimizer.mean, {name.removeprefix("losses/"): float(value) for name, value in terms.items()}


@pytest.mark.parametrize("runner", ["eager", "onnx"])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("algo", ["a2c", "ppo"])
def test_the_gradient_matches_stable_baselines3(algo, env_id, runner):
    shared = {"n_steps": 150, "ent_coef": 0.03, "max_grad_norm": 1e9, "normalize_advantage": True, "seed": 0}
    envs = make_vec_env(env_id, 4)
    if algo == "ppo":
        model = PPO("MlpPolicy", envs, n_epochs=1, batch_size=600, learning_rate=0, **shared)
    else:
        model = A2C("MlpPolicy", envs, learning_rate=0, **shared)
    model.set_logger(Logger(None, []))
    model.collect_rollouts(envs, model._setup_learn(600)[1], model.rollout_buffer, 150)
    with torch.no_grad():
        for parameter in model.policy.parameters():  # so that PPO's ratios move, and some are clipped
            parameter += 0.2 * torch.randn_like(parameter)
    data = next(model.rollout_buffer.get())
    model.train()

    args = a2c_vec.Args(algo=algo, ent_coef=0.03, vf_coef=0.5, norm_obs=False, hidden_sizes=(64, 64))
    agent = a2c_vec.Agent(envs.observation_space, envs.action_space, args, a2c_vec.Network)
    matching = pairs(agent, model.policy)
    for ours, theirs in matching.items():
        ours.detach().copy_(theirs.detach())
    valid = torch.ones(600, dtype=torch.bool)
    advantages = a2c_vec.standardise(data.advantages, valid, Ranks())
    targets = a2c_vec.Targets(advantages, data.returns, data.old_values, data.old_log_prob if algo == "ppo" else None)
    gradient, terms = our_gradient(agent, args, (as_steps(data.observations, data.actions, valid), targets), runner)

    expected = flatten([matching[parameter].grad for parameter in agent.parameters()])
    torch.testing.assert_close(gradient, expected, rtol=1e-3, atol=2e-5)
    logged = model.logger.name_to_value
    assert terms["value_loss"] == pytest.approx(logged["train/value_loss"], rel=1e-4)
    if algo == "ppo":
        assert terms["clipfrac"] == pytest.approx(logged["train/clip_fraction"]) and terms["clipfrac"] > 0.05
        assert terms["approx_kl"] == pytest.approx(logged["train/approx_kl"], rel=1e-3)


def random_batch(rows, valid=None):
    valid = torch.ones(rows, dtype=torch.bool) if valid is None else valid
    steps = as_steps(torch.randn(rows, 4), torch.randint(2, (rows, 1)).float(), valid)
    return steps, a2c_vec.Targets(*(torch.randn(rows) for _ in range(3)), None)


@torch.no_grad()
def assess(agent, steps):
    policy, values, _ = agent(steps.obs)
    return values, policy.log_prob(steps.action)


def cartpole_agent(args):
    torch.manual_seed(0)
    return a2c_vec.Agent(gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2), args, a2c_vec.Network)


def test_ppo_on_its_first_step_gives_the_a2c_gradient():
    a2c, ppo = a2c_vec.Args(algo="a2c"), a2c_vec.Args(algo="ppo")
    agent, batch = cartpole_agent(a2c), random_batch(100)
    values, log_probs = assess(agent, batch[0])
    on_policy = batch[0], batch[1]._replace(values=values, log_probs=log_probs)
    torch.testing.assert_close(
        our_gradient(agent, ppo, on_policy, "onnx")[0], our_gradient(agent, a2c, batch, "onnx")[0]
    )


def test_resets_add_nothing_to_the_gradient():
    args = a2c_vec.Args(ent_coef=0.1)
    agent, batch = cartpole_agent(args), random_batch(100, torch.arange(100) % 3 > 0)
    without = map_leaves(lambda tensor: tensor[batch[0].valid], batch)
    (gradient, terms), expected = (our_gradient(agent, args, rows, "eager") for rows in (batch, without))
    torch.testing.assert_close(gradient, expected[0])
    assert terms == pytest.approx(expected[1], rel=1e-5)


def test_value_clipping_stops_the_critic_at_the_clip():
    args = a2c_vec.Args(algo="ppo", clip_vloss=True, clip_coef=0.2)
    agent, batch = cartpole_agent(args), random_batch(2)
    values, log_probs = assess(agent, batch[0])
    targets = batch[1]._replace(values=values - torch.tensor([0.1, 0.5]), returns=values + 1, log_probs=log_probs)
    _, terms = a2c_vec.loss(agent, args, batch[0], targets, torch.zeros(()))
    assert terms["value_loss"].tolist() == pytest.approx([1, 1.3**2])


@pytest.mark.parametrize("runner", ["eager", "onnx"])
@pytest.mark.parametrize("kind", ["adam", "rmsprop"])
def test_clipping_annealing_and_optimizer_steps_match_torch(kind, runner, monkeypatch):
    args = a2c_vec.Args(total_timesteps=40, learning_rate=0.01, max_grad_norm=0.5, anneal_lr=True)
    args.optimizer, args.critic_learning_rate = kind, 0.03
    agent = cartpole_agent(args)
    twin = copy.deepcopy(agent)
    gradient = torch.zeros(len(flatten(agent.parameters())))
    monkeypatch.setattr(a2c_vec, "loss", lambda agent, *_: (flatten(agent.parameters()) @ gradient, {}))
    groups = [{"params": twin.network.actor.parameters()}, {"params": twin.network.critic.parameters(), "lr": 0.03}]
    theirs = {"adam": torch.optim.Adam, "rmsprop": torch.optim.RMSprop}[kind](groups, lr=0.01, eps=1e-5)
    schedule = torch.optim.lr_scheduler.LambdaLR(theirs, lambda done: 1 - done / 40)
    step, batch = learn(agent, args, a2c_vec.Optimizer(agent), runner), random_batch(2)
    for done, size in enumerate(np.geomspace(1e-5, 1, 30)):
        for parameter in twin.parameters():
            parameter.grad = size * torch.randn_like(parameter)
        gradient.copy_(flatten([p.grad for p in twin.parameters()]))
        metrics = step(batch, done)
        norm, rate = metrics["losses/grad_norm"], metrics["charts/learning_rate"]
        assert float(norm) == pytest.approx(float(torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5)), rel=1e-4)
        assert float(rate) == pytest.approx(schedule.get_last_lr()[0])
        theirs.step()
        schedule.step()
    torch.testing.assert_close(agent.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
