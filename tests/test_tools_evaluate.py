import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from commands import refusal, tool
from tiny_envs import Corridor, Doors
from training import train

import a2c_vec

gym.register("ToolsDoors-v0", Doors)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate") / "run"
    return train(run_dir=folder, norm_obs=True, eval_every=1000, eval_episodes=2, eval_max_steps=60).run_dir


def report(capsys, *argv):
    tool("evaluate", *argv, "--json")
    return json.loads(capsys.readouterr().out)


def test_the_scores_are_those_of_a_plain_gymnasium_loop(run, capsys):
    policy, env, expected = a2c_vec.load(run), gym.make("CartPole-v1"), []
    for seed in range(5, 25):
        obs, total, done = env.reset(seed=seed)[0], 0, False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(policy.act(obs))
            total, done = total + reward, terminated or truncated
        expected.append(total)
    scores = report(capsys, run, "--episodes", "20", "--seed", "5", "--max-steps", "1e3")
    assert scores["returns"] == expected and len(set(expected)) > 1
    assert (scores["return_mean"], scores["return_std"]) == pytest.approx((np.mean(expected), np.std(expected)))
    sampled = [report(capsys, run, "--episodes", "20", "--seed", "5", "--max-steps", "1e3", "--sample") for _ in "ab"]
    assert sampled[0] == sampled[1] != scores


def test_env_flags_change_the_env_and_cut_episodes_are_told(run, capsys):
    assert report(capsys, run, "--episodes", "2", "--max-episode-steps", "3")["lengths"] == [3, 3]
    tool("evaluate", run, "--best", "--episodes", "2", "--max-steps", "4")
    printed = capsys.readouterr().out
    assert "return 4 ± 0 over 2 greedy episodes" in printed and "2 of 2 episodes were cut" in printed


def test_a_window_and_a_video_show_the_episodes_that_are_scored(run, capsys):
    pytest.importorskip("pygame")
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    scores = report(capsys, run, "--episodes", "1", "--max-steps", "12", "--render", "--video", "a b/-$x.mp4")
    assert scores == report(capsys, run, "--episodes", "1", "--max-steps", "12")
    assert len(list(ffmpeg.read_frames("a b/-$x.mp4"))[1:]) == scores["lengths"][0]


def test_a_state_gets_its_distribution_and_its_value_in_reward_units(capsys):
    result = train(lambda: Corridor(reward=10.0), gamma=0.5, norm_reward=True, total_timesteps=15_000)
    answer = report(capsys, result.run_dir, "--state", "1")
    probabilities = answer["distribution"][0]["probabilities"]
    assert answer["value"] == pytest.approx(10 + 0.5 * 10, abs=0.3)
    assert sum(probabilities) == pytest.approx(1) and answer["action"] == np.argmax(probabilities)
    assert "is not in Discrete(4)" in refusal(tool, "evaluate", result.run_dir, "--state", "4")
    assert "came from Python" in refusal(tool, "evaluate", result.run_dir)


def test_a_continuous_policy_is_told_in_the_envs_units(capsys):
    folder = train(env_id="Pendulum-v1", total_timesteps=1, learning_rate=0, log_std=-1, runner="eager").run_dir
    answer = report(capsys, folder, "--state", "[1, 0, -1e-3]")
    assert answer == report(capsys, folder, "--state", "1", "0", "-1e-3")
    assert answer["distribution"] == [pytest.approx({"mean": answer["action"][0], "std": 2 * np.exp(-1)}, abs=1e-6)]
    tool("evaluate", folder, "--state", "1", "0", "-0.5")
    assert "std 0.7358" in capsys.readouterr().out


def test_action_masks_are_obeyed(capsys):
    folder = train(env_id="ToolsDoors-v0", total_timesteps=1, runner="eager").run_dir
    assert report(capsys, folder, "--episodes", "20", "--sample")["lengths"] == [3] * 20  # Doors asserts on its mask
    answer = report(capsys, folder, "--state", "0", "--action-mask", "0,0,0,1,0,0")
    assert answer["action"] == 3 and answer["distribution"][0]["probabilities"] == [0, 0, 0, 1, 0, 0]


@pytest.mark.parametrize(
    "argv, words",
    [
        (["--episodes", "0"], "at least 1"),
        (["--episodse", "3"], "unknown flag"),
        (["--gamma", "0.5"], "flag of the trainer"),
        (["--env-id", "Acrobot-v1"], "observation_space"),
        (["--state", "1", "2"], "is 4 finite numbers"),
        (["--state", "a"], "not a list of numbers"),
        (["--video", "film.gif"], ".mp4"),
        (["--script", "absent.py"], "not a Python file"),
    ],
)
def test_a_mistake_gets_one_line(run, argv, words):
    assert words in refusal(tool, "evaluate", run, *argv)
    assert not list(Path().iterdir())
