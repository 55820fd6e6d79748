"""A recurrent policy outside training: acting, scoring and exporting."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from training import Plain, train

import a2c_vec
from a2c_runtime.envs import EnvConfig
from a2c_runtime.envs.buffers import Stored
from a2c_runtime.errors import UserError
from a2c_runtime.policy.evaluation import evaluate
from a2c_tools import evaluate as evaluate_tool
from a2c_tools import plot
from a2c_tools.export import export

TINY = {"memory_size": 8, "num_envs": 2, "num_steps": 4, "total_timesteps": 8, "runner": "eager"}
OBSERVATIONS = np.random.default_rng(0).normal(0, 0.05, (8, 4)).astype(np.float32)[[0, 1, 1, 1, 2, 3, 3, 4]]


@pytest.fixture(scope="module", params=["gru", "lstm"])
def folder(request, tmp_path_factory):
    return train(memory=request.param, run_dir=str(tmp_path_factory.mktemp("run") / "run"), **TINY).run_dir


def by_hand(agent, obs, memory):
    policy, value, memory = agent(Stored((torch.tensor(obs)[None],)), memory)
    return int(policy.mode), float(value * agent.return_scale.scale), memory


def answers(agent):
    memory, found = torch.zeros(1, agent.memory_size), []
    for obs in OBSERVATIONS:
        *answer, memory = by_hand(agent, obs, memory)
        found.append(answer)
    return np.array(found)


@pytest.mark.parametrize("order", ["av", "va", "vav", "vvavv"])
def test_an_episode_carries_memory_whenever_values_are_asked_for(folder, order):
    policy = a2c_vec.load(folder)
    episode = policy.episode()
    for obs, (action, value) in zip(OBSERVATIONS, answers(policy.agent), strict=True):
        for call in order:
            got, expected = (episode.act(obs), action) if call == "a" else (episode.value(obs), value)
            assert got == pytest.approx(expected, rel=1e-4)


def test_evaluation_carries_each_episodes_own_memory(folder):
    loaded, env, lengths = a2c_vec.load(folder), gym.make("CartPole-v1"), []
    loaded.args.runner = "auto"
    policy = type(loaded)(loaded.agent, loaded.args)
    for seed in range(18):
        obs, memory, steps, ended = env.reset(seed=seed)[0], torch.zeros(1, policy.memory_size), 0, False
        while not ended and steps < 40:
            action, _, memory = by_hand(policy.agent, obs, memory)
            obs, _, ended, *_ = env.step(action)
            steps += 1
        lengths.append(steps)
    assert evaluate(policy, EnvConfig("CartPole-v1"), 18, 0, 40).lengths.tolist() == lengths


def test_the_export_takes_and_returns_the_state(folder, tmp_path):
    pytest.importorskip("onnxscript")
    policy = a2c_vec.load(folder)
    session = pytest.importorskip("onnxruntime").InferenceSession(export(policy, tmp_path / "p.onnx", value=True))
    state = np.zeros((1, policy.memory_size), np.float32)
    for obs, expected in zip(OBSERVATIONS, answers(policy.agent), strict=True):
        action, value, state = session.run(["action", "value", "next_state"], {"obs": obs[None], "state": state})
        assert [action[0], value[0]] == pytest.approx(expected, rel=1e-3, abs=1e-5)
    with pytest.raises(UserError, match="--format godot cannot carry"):
        export(policy, tmp_path / "p.onnx", format="godot")


def test_what_cannot_carry_memory_refuses(folder):
    policy, obs = a2c_vec.load(folder), OBSERVATIONS[0]
    for call in (lambda: policy.act(obs), lambda: policy.value(obs), lambda: policy.act_batch(OBSERVATIONS, {})):
        with pytest.raises(UserError, match=r"policy\.episode\(\)"):
            call()
    with pytest.raises(UserError, match="--state .* memory"):
        evaluate_tool.main([str(folder), "--state", "0 0 0 0"])
    with pytest.raises(UserError, match="--value .* memory"):
        plot.main([str(folder), "--value", "0"])


def test_settings_that_memory_cannot_follow_are_refused():
    with pytest.raises(UserError, match="--num-minibatches 3 is more than --num-envs 2"):
        train(memory="gru", num_minibatches=3, **TINY)
    with pytest.raises(UserError, match="--memory gru cannot add a layer"):
        train(network=Plain, memory="gru", **TINY)
