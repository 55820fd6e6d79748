"""Evaluation leaves training alone, sees the env as the agent knew it, and says what its number is."""

import json

import gymnasium as gym
import numpy as np
import pytest
import scored_envs as envs
import torch
from gymnasium import spaces
from training import PINNED, metric, weights

import a2c_vec
from a2c_runtime.errors import UserError
from a2c_runtime.store.checkpoint import read_checkpoint
from a2c_tools import evaluate as tool

SHORT = PINNED | {"num_envs": 2, "num_steps": 6, "total_timesteps": 40, "runner": "eager", "eval_episodes": 4}


def train(env=None, callback=None, eval_env=None, **settings):
    settings |= {"vector": "auto"} if isinstance(env, gym.vector.VectorEnv) else {}
    return a2c_vec.train(a2c_vec.Args(**SHORT | settings), env, callback, eval_env=eval_env)


def score(*args, **settings):
    return train(*args, **settings).summary["eval_return_mean"]


def tool_score(capsys, *words):
    capsys.readouterr()
    tool.main([*map(str, words), "--episodes", "2", "--json"])
    return json.loads(capsys.readouterr().out)["return_mean"]


@pytest.mark.parametrize("watching", [{}, {"capture_video": True}, {"eval_env_kwargs": {"length": 3}}])
def test_no_generator_of_training_is_disturbed(watching):
    if "capture_video" in watching:
        pytest.importorskip("imageio_ffmpeg")
    watched = train(envs.SharesGenerators, eval_every=20, **watching)
    assert torch.equal(weights(watched), weights(train(envs.SharesGenerators)))


@pytest.mark.parametrize("rewinds", [False, True])
def test_an_envs_own_scenarios_are_each_played(rewinds):
    assert score(lambda: envs.Playlist(rewinds), eval_episodes=10) == 4.5


def test_a_simulator_with_one_copy_is_evaluated_last_and_refuses_eval_every():
    assert score(envs.Rig, num_envs=1) == 6
    assert score(envs.Rig, num_envs=1, eval_env_kwargs={"wage": 2.0}) == 12
    with pytest.raises(UserError, match="--eval-every needs a copy .* the rig is in use"):
        train(envs.Rig, lambda run: pytest.fail("it trained"), num_envs=1, eval_every=10)
    assert not envs.Rig.in_use


@pytest.mark.parametrize("vector", ["sync", "pool", "async"])
def test_a_wrappers_statistics_are_saved_and_frozen(vector, capsys):
    flags = "--env-id", "scored_envs:Normalised-v0"
    result = train(env_id=flags[1], vector=vector, threads=2, total_timesteps=200)
    # An episode pays 1, -1, 1, -1, 1 if the mean is 110 and the deviation 10.
    assert result.summary["eval_return_mean"] == pytest.approx(1, abs=0.1)
    assert tool_score(capsys, result.run_dir, *flags) == result.summary["eval_return_mean"]
    env = a2c_vec.load(result.run_dir).freeze_statistics(envs.normalised())
    assert [env.reset()[0][0] for _ in range(9)] == pytest.approx([-1] * 9, abs=0.02)


@pytest.mark.parametrize("level", ["each", "vector"])
def test_a_ready_vector_envs_statistics_are_frozen_and_then_given_back(level):
    if level == "each":
        ready = gym.vector.SyncVectorEnv([envs.normalised] * 2)
    else:
        ready = gym.wrappers.vector.NormalizeObservation(gym.vector.SyncVectorEnv([lambda: envs.Level(length=5)] * 2))
    wrapper, counts = ready.envs[0].env if level == "each" else ready, []
    result = train(ready, lambda run: counts.append(wrapper.obs_rms.count), total_timesteps=200)
    statistics = a2c_vec.load(result.run_dir).observation_statistics
    assert [statistics.mean[0], statistics.var[0]] == pytest.approx([110, 100], rel=0.02)
    assert wrapper.obs_rms.count == counts[-1]
    ready.reset()
    assert wrapper.obs_rms.count > counts[-1]


def test_a_resumed_runs_wrappers_go_on_from_their_statistics():
    train(envs.normalised, run_dir="run", total_timesteps=200)
    before = a2c_vec.load("run").observation_statistics.samples
    resumed = a2c_vec.train(a2c_vec.Args(resume="run", total_timesteps=205), envs.normalised)
    assert resumed.policy.observation_statistics.samples > before > 100


@pytest.mark.parametrize("monitor", [gym.wrappers.RecordEpisodeStatistics, envs.OwnMonitor])
@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
def test_the_score_is_the_monitors_under_reward_and_life_wrappers(monitor, mode):
    def make():
        return envs.Lives(monitor(envs.Pays(wage=7.0)))

    ready = mode and gym.vector.SyncVectorEnv([make], autoreset_mode=mode)
    summary = train(make, eval_env=ready).summary
    assert (summary["eval_return_mean"], summary["eval_return_std"]) == (42, 0)


def test_an_episode_that_ends_outside_the_monitor_is_scored_in_its_units():
    def make():
        return gym.wrappers.TransformReward(gym.wrappers.RecordEpisodeStatistics(envs.Pays(7.0)), np.sign)

    assert score(make, max_episode_steps=4) == score(make, eval_max_steps=4) == 28


def test_a_stalled_policy_is_cut_early_and_its_sampled_score_is_given(capsys):
    def prefer_standing_still(run):
        output = run.agent.network.actor[-1]
        output.weight.detach().zero_(), output.bias.detach().copy_(torch.tensor([0.1, 0.0]))
        envs.Puzzle.steps = 0

    summary = train(envs.Puzzle, prefer_standing_still, quiet=False, eval_episodes=2).summary
    assert (summary["eval_return_mean"], summary["eval_episodes_cut"]) == (-30_000, 2) and envs.Puzzle.steps < 3000
    assert -20 < summary["eval_sampled_return_mean"] <= -3
    printed = capsys.readouterr().out
    assert "2 of 2 episodes stalled" in printed and "with sampled actions" in printed


def test_a_long_episode_that_looks_the_same_throughout_is_no_stall():
    class Blank(envs.Pays):
        def look(self):
            return np.float32([0])

    assert score(lambda: Blank(-1.0, 1200), eval_episodes=1, runner="auto") == -1200


def test_the_evaluation_env_decides_the_scores_and_the_best(capsys):
    named = train(env_id="scored_envs:Pays-v0", env_kwargs={"length": 3}, eval_env_kwargs={"wage": 5}, eval_every=20)
    assert set(metric(named, "eval/return_mean")) == {15} and named.summary["return_mean_100"] == 3
    assert tool_score(capsys, named.run_dir, "--best", "--env-id", "scored_envs:Pays-v0") == 15
    again = {"env_id": "scored_envs:Pays-v0", "eval_env_kwargs": {"wage": 2}, "total_timesteps": 80}
    a2c_vec.train(a2c_vec.Args(resume=named.run_dir, **again))
    assert read_checkpoint(named.run_dir / "best.pt")["eval_return"] == 6  # 15 was of another env

    ready = gym.vector.SyncVectorEnv([envs.Pays])
    assert train(ready, eval_env=lambda: envs.Pays(3.0), eval_every=20).summary["best_eval_return"] == 18
    assert score(envs.Pays, env_kwargs={"length": 2}, eval_env_id="scored_envs:Pays-v0") == 6


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"eval_env_id": "CartPole-v1"}, "evaluation env's observation_space"), ({"eval_env_kwargs": {"x": 1}}, "'x'")],
)
def test_an_unusable_evaluation_env_is_refused_before_training(settings, message):
    with pytest.raises(UserError, match=message):
        train(envs.Pays, lambda run: pytest.fail("it trained"), **settings)


def test_a_policy_is_as_strict_as_training():
    class Masked(envs.Pays):
        observation_space = spaces.Box(0, 9, (2, 3))

        def look(self):
            return np.zeros((2, 3), np.float32)

        def reset(self, **options):
            return super().reset(**options)[0], {"action_mask": [0, 1]}  # and none on later steps

    policy, obs = a2c_vec.load(train(Masked).run_dir), np.zeros((2, 3))
    assert [policy.act(obs, mask) for mask in ([0, 1], [1, 0])] == [1, 0]
    for call, message in [
        (lambda: policy.act(obs), "trained with action masks"),
        (lambda: policy.act_batch(obs[None], {}), "trained with action masks"),
        (lambda: policy.act(obs, [1, 1, 1]), "3 entries"),
        (lambda: policy.act(obs.T, [1, 1]), r"shape \(3, 2\)"),
        (lambda: policy.value_batch(obs.T[None]), r"shape \(3, 2\)"),
        (lambda: policy.act(obs * np.nan, [1, 1]), "NaN"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
