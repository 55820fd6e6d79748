import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import lines_of
from tiny_envs import Corridor
from training import train, weights

import a2c_vec
from a2c_runtime.envs import EnvConfig
from a2c_runtime.envs.buffers import Stored
from a2c_runtime.errors import UserError
from a2c_runtime.policy.evaluation import evaluate
from a2c_runtime.store.checkpoint import read_checkpoint


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_a_loaded_policy_gives_the_trained_agents_actions_on_raw_observations(env_id):
    trained = []
    result = train(callback=lambda run: trained.append(run.agent), env_id=env_id, norm_obs=True)
    agent, loaded = trained[-1], a2c_vec.load(result.run_dir)
    observations = np.random.default_rng(0).normal(0, 0.3, (200, *loaded.observation_space.shape)).astype(np.float32)
    actions = np.array([loaded.act(obs) for obs in observations])
    assert len(np.unique(actions)) > 1
    assert np.array_equal(actions, [result.policy.act(obs) for obs in observations])
    with torch.no_grad():
        policy, values, _ = agent(Stored((torch.from_numpy(observations),)))
    np.testing.assert_allclose(actions, agent.actions.to_env(policy.mode)[0], atol=1e-5)
    np.testing.assert_allclose(loaded.value_batch(observations), values * agent.return_scale.scale, rtol=1e-5)


def test_a_policy_without_a_critic_has_no_value():
    policy = train(Corridor, algo="reinforce", max_episode_steps=3, total_timesteps=1, runner="eager").policy
    with pytest.raises(UserError, match="no critic"):
        policy.value(0)


class AsLongAsItsSeed(Corridor):
    def __init__(self):
        super().__init__(60)

    def reset(self, *, seed=None, options=None):
        self.length = 1 if seed is None else seed % 60 + 1
        return super().reset(seed=seed)


def test_short_episodes_are_not_favoured_and_long_ones_are_cut():
    policy = train(AsLongAsItsSeed, total_timesteps=1, runner="eager").policy
    scores = evaluate(policy, EnvConfig("custom", factory=AsLongAsItsSeed), 37, 0, 30)
    assert scores.returns.tolist() == scores.lengths.tolist() == [min(seed + 1, 30) for seed in range(37)]


def test_evaluation_during_training_changes_nothing_and_keeps_the_best_even_across_a_resume():
    def ruin(run):
        if run.step > 4500:
            for parameter in run.agent.parameters():
                parameter.detach().zero_()

    settings = {"total_timesteps": 6000, "callback": ruin, "anneal_lr": False}
    result = train(eval_every=1000, eval_episodes=3, eval_max_steps=100, run_dir="run", **settings)
    plain = train(log_every=1000, **settings)
    losses = [[line["losses/value_loss"] for line in lines_of(run.run_dir)] for run in (result, plain)]
    assert losses[0] == losses[1] and torch.equal(weights(result), weights(plain))
    scores = {line["step"]: line["eval/return_mean"] for line in lines_of("run")}
    assert len(scores) == 6 and 100 >= max(scores.values()) > 2 * result.summary["eval_return_mean"]
    resumed = a2c_vec.train(a2c_vec.Args(resume="run", total_timesteps=7000), callback=ruin)
    best = read_checkpoint("run/best.pt")
    assert scores[best["counters"]["step"]] == max(scores.values()) == resumed.summary["best_eval_return"]


def test_a_ready_vector_env_has_no_spare_envs_for_evaluation_during_training():
    with pytest.raises(UserError, match="--eval-every cannot apply"):
        train(gym.vector.SyncVectorEnv([Corridor]), eval_every=100)


def frames(path):
    reader = pytest.importorskip("imageio_ffmpeg").read_frames(str(path))
    width, height = next(reader)["size"]
    return np.array([np.frombuffer(frame, np.uint8).reshape(height, width, 3) for frame in reader])


class Brightening(Corridor):
    render_mode = "rgb_array"

    def render(self):
        return np.full((31, 45, 3), 60 * self.position, np.uint8)


def test_each_evaluation_is_filmed_and_an_env_that_cannot_draw_is_refused_at_once():
    pytest.importorskip("imageio_ffmpeg")
    result = train(Brightening, capture_video=True, eval_every=2000, eval_episodes=1)
    steps = [line["step"] for line in lines_of(result.run_dir)]
    videos = sorted((result.run_dir / "videos").iterdir())
    assert [path.name for path in videos] == [f"step-{step}.mp4" for step in steps] and len(videos) == 2
    assert frames(videos[-1])[:, 10, 10, 0] == pytest.approx([60, 120, 180], abs=4)
    with pytest.raises(UserError, match="render_mode='rgb_array'"):
        train(Corridor, capture_video=True, callback=lambda run: pytest.fail("it trained"))
