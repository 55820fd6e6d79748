from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_envs import Corridor
from training import metric, train

from a2c_runtime.agent.normalisers import ReturnScale, Standardiser
from a2c_runtime.envs.episodes import Episodes
from a2c_runtime.errors import UserError
from a2c_runtime.run.ranks import Ranks

ENDS_THERE = [1.75, 1.5, 1.0]  # with gamma 0.5
GOES_ON = [2.0, 2.0, 2.0]


def values(result):
    return [result.policy.value(position) for position in range(3)]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize(
    "terminates, truncates, expected", [(True, False, ENDS_THERE), (False, True, GOES_ON), (True, True, ENDS_THERE)]
)
def test_the_critic_learns_the_true_value(mode, terminates, truncates, expected):
    envs = SyncVectorEnv([partial(Corridor, 3, terminates, truncates, loops=True)] * 4, autoreset_mode=mode)
    result = train(envs, gamma=0.5, num_steps=5, total_timesteps=4000)
    assert values(result) == pytest.approx(expected, abs=0.02)
    assert set(metric(result, "charts/episodic_length")) == set(metric(result, "charts/episodic_return")) == {3}


class Fading(Corridor):
    """Truncated after two steps, on an observation that is worth less than a first one."""

    def step(self, action):
        self.position += 1
        return 1, float(self.position == 1), False, self.position == 2, {}


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_truncation_bootstraps_from_the_final_observation_and_not_the_next_first_one(mode):
    result = train(SyncVectorEnv([Fading] * 4, autoreset_mode=mode), gamma=0.5, num_steps=5, total_timesteps=4000)
    assert values(result)[:2] == pytest.approx([1, 0], abs=0.02)


@pytest.mark.parametrize("reward", [1e-4, 1e5])
def test_values_are_in_the_envs_units(reward):
    result = train(partial(Corridor, reward=reward), gamma=0.5, num_steps=4, total_timesteps=6000)
    assert values(result) == pytest.approx(np.multiply(ENDS_THERE, reward), rel=0.03)


@pytest.mark.parametrize(
    "estimator", [{"advantage": "td"}, {"advantage": "n-step", "n_step": 2}, {"advantage": "monte-carlo"}]
)
def test_every_estimator_finds_the_same_value(estimator):
    result = train(Corridor, gamma=0.5, num_steps=2, max_episode_steps=5, **estimator)
    assert values(result) == pytest.approx(ENDS_THERE, abs=0.02)


@pytest.mark.parametrize("value_target, expected", [("monte-carlo", 8), ("n-step", 2), ("td", 1)])
def test_the_value_target_is_chosen_apart_from_the_advantage(value_target, expected):
    """One tiny gradient step from V = 0, whose value loss is then the squared target."""

    def silence_the_critic(observations, actions, args):
        import a2c_vec

        network = a2c_vec.Network(observations, actions, args)
        torch.nn.init.zeros_(network.critic[-1].weight)
        return network

    settings = {"gamma": 1, "norm_reward": False, "n_step": 2, "num_steps": 8, "max_episode_steps": 8}
    result = train(
        partial(Corridor, 8), None, silence_the_critic, value_target=value_target, total_timesteps=1, **settings
    )
    targets = np.minimum(expected, np.arange(8, 0, -1))
    assert metric(result, "losses/value_loss") == pytest.approx([np.mean(targets**2)])


def test_resets_are_not_counted_as_steps():
    steps = []
    result = train(Corridor, lambda run: steps.append(run.step), num_envs=2, num_steps=1, total_timesteps=12)
    assert steps == [2, 4, 6, 6, 8, 10, 12]  # the fourth batch is all resets
    assert result.summary["episodes"] == 4 and np.isfinite(values(result)).all()


def test_a_batch_of_one_sample_stays_finite():
    result = train(env_id="Pendulum-v1", num_envs=1, num_steps=1, total_timesteps=300, learning_rate=1e-3)
    assert np.isfinite(metric(result, "losses/grad_norm")).all() and result.summary["eager_functions"] == []


def test_whole_episodes_are_one_an_env_and_ignore_the_rollout_length():
    lengths = iter([2, 5, 9] * 2)
    envs = SyncVectorEnv([lambda: gym.wrappers.TimeLimit(Registered(next(lengths)), 7)] * 3)
    result = train(envs, algo="reinforce", num_steps=2, total_timesteps=28)
    assert (result.summary["steps"], result.summary["updates"], result.summary["episodes"]) == (28, 2, 6)
    assert metric(result, "charts/episodic_length") == pytest.approx([14 / 3])
    assert not any("critic" in name for name, _ in result.policy.agent.named_parameters())


class Registered(Corridor):
    spec = gym.envs.registration.EnvSpec("Corridor-v0")

    def __init__(self, length):
        super().__init__(length)
        self.observation_space = gym.spaces.Discrete(10)


def test_whole_episodes_need_a_time_limit():
    with pytest.raises(UserError, match="--max-episode-steps"):
        train(Corridor, algo="reinforce")


def test_episodes_that_never_end():
    result = train(lambda: Endless(terminates=False), gamma=0.5, num_steps=4, eval_episodes=2, eval_max_steps=50)
    assert result.policy.value(0) == pytest.approx(2, abs=0.02)
    assert result.summary["return_mean_100"] is None and result.summary["eval_return_mean"] == 50


class Endless(Corridor):
    def step(self, action):
        return 0, 1.0, False, False, {}


def test_info_is_logged_over_steps_and_at_episode_ends():
    result = train(Corridor, log_info=("position",), total_timesteps=96)
    assert (metric(result, "info/position"), metric(result, "info/position_at_end")) == ([2], [3])


def test_autoreset_must_be_on():
    with pytest.raises(UserError, match="autoreset disabled"):
        train(SyncVectorEnv([Corridor], autoreset_mode=AutoresetMode.DISABLED))


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 1000), st.integers(1, 6), st.integers(1, 4))
def test_returns_lengths_and_their_scale_match_a_step_by_step_count(seed, steps, envs):
    rng = np.random.default_rng(seed)
    rewards, ended = rng.integers(-3, 9, (5 * steps, envs)).astype(np.float32), rng.random((5 * steps, envs)) < 0.3
    valid, finished, running, squares = np.ones_like(ended), [], np.zeros((3, envs)), []
    earned = np.zeros_like(rewards) + 99  # which a reset step must not count
    for t, env in np.ndindex(rewards.shape):
        if t and ended[t - 1, env]:
            valid[t, env] = ended[t, env] = False
            continue
        running[:, env] = running[:, env] * [1, 1, 0.9] + [rewards[t, env], 1, rewards[t, env]]
        earned[t, env] = running[2, env]
        squares.append(running[2, env] ** 2)
        if ended[t, env]:
            finished.append(running[:2, env].copy())
            running[:, env] = 0

    episodes, scale = Episodes(envs), ReturnScale()
    for *part, so_far in zip(*(np.split(array, 5) for array in (rewards, ended, valid, earned)), strict=True):
        episodes.add(*part)
        if rng.random() < 0.5:
            episodes.mean_100()
        scale.update(*map(torch.from_numpy, (part[0], so_far, part[2])), 0.9, Ranks().add_up)
    means = episodes.take_means()
    assert list(episodes.recent) == [total for total, _ in finished]
    assert means.get("charts/episodic_length") == (np.mean(finished, 0)[1] if finished else None)
    assert scale.scale.item() == pytest.approx(np.sqrt(np.mean(squares)) or 1, rel=1e-4)


def test_the_standardiser_skips_resets_and_copes_with_a_large_offset():
    torch.manual_seed(0)
    rows, valid = torch.randn(4, 50, 2) + torch.tensor([0, 1e5]), (torch.rand(4, 50) < 0.8).float()
    rows[valid == 0] = 1e9
    standardiser = Standardiser(2)
    for batch, weights in zip(rows, valid, strict=True):
        standardiser.update(batch, weights.bool(), Ranks().add_up)
    kept = rows[valid == 1].double()
    torch.testing.assert_close(standardiser.mean, kept.mean(0))
    torch.testing.assert_close(standardiser.variance, kept.var(0, correction=0), rtol=1e-4, atol=0)
