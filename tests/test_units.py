"""What is learned does not depend on units, offsets, declared bounds or a stray value."""

import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tiny_envs import Cue
from training import metric, train, weights

import a2c_vec
from a2c_runtime import Actions, Observations, ReturnScale, Stored
from a2c_runtime.agent.normalisers import Standardiser
from a2c_runtime.run.ranks import Ranks

ADD_UP = Ranks().add_up


class Follow(gym.Env):
    """One step: see a number from -1 to 1 and repeat it, each in units of its own."""

    def __init__(self, dtype, units, offsets):
        (self.obs_unit, self.reward_unit, self.action_unit), (self.obs_offset, self.action_offset) = units, offsets
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), dtype)
        self.action_space = spaces.Box(self.as_action(-1), self.as_action(1), dtype=dtype)

    def as_action(self, number):
        return np.array([(number + self.action_offset) * self.action_unit], self.observation_space.dtype)

    def show(self, number):
        return np.array([(number + self.obs_offset) * self.obs_unit], self.observation_space.dtype)

    def miss(self, number, action):
        return abs(float(action[0]) / self.action_unit - self.action_offset - number)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = self.np_random.uniform(-1, 1)
        return self.show(self.number), {}

    def step(self, action):
        return self.show(self.number), -self.miss(self.number, action) * self.reward_unit, True, False, {}


def assert_follows(dtype, powers, shares):
    furthest = 1e-3 / np.finfo(dtype).eps  # which keeps three digits of the signal
    make = partial(Follow, dtype, [10.0**power for power in powers], [share * furthest for share in shares])
    result = train(make, optimizer="rmsprop", learning_rate=0.004, total_timesteps=4000, log_std=-1.0)
    env, policy = make(), a2c_vec.load(result.run_dir)
    misses = [env.miss(number, policy.act(env.show(number))) for number in np.linspace(-0.9, 0.9, 19)]
    assert np.mean(misses) < 0.1  # a blind policy misses by 0.47
    assert result.summary["eager_functions"] == []


UNITS = (
    st.sampled_from([np.float32, np.float64]),
    st.tuples(*[st.floats(-6, 6)] * 3),
    st.tuples(*[st.sampled_from([0, 1e-3, 1, -1])] * 2),
)


@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(*UNITS)
@example(np.float32, (-6, 6, -6), (1, -1))
@example(np.float64, (6, -6, 6), (-1, 1))
def test_the_score_holds_in_any_units(dtype, powers, shares):
    assert_follows(dtype, powers, shares)


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(*UNITS)
def test_the_score_holds_in_many_units(dtype, powers, shares):
    assert_follows(dtype, powers, shares)


def square(dtype, ground, mark, high):
    def show(bit):
        image = np.full((16, 16, 1), ground, dtype)
        image[2 + 8 * bit : 6 + 8 * bit, 4:8] = mark
        return image

    return spaces.Box(0, high, (16, 16, 1), dtype), show


def prices(bit, rng):
    """The signal is in a column of small change, beside volumes in the millions."""
    table = rng.normal(1, 0.01, (20, 16, 2)) * np.geomspace(1e-2, 1e7, 16)[:, None]
    table[:, :4] *= 1 + 0.05 * bit
    return table.astype(np.float32)


def pair(dtype, first, second):
    return spaces.Box(0, 1, (1,), dtype), lambda bit: np.array([second if bit else first], dtype)


OBSERVATIONS = {
    "int64 nanoseconds": lambda: pair(np.int64, 2**62, 2**62 + 1),
    "small codes": lambda: square(np.uint8, 201, 202, 255),
    "prices": lambda: (spaces.Box(0, np.inf, (20, 16, 2)), partial(prices, rng=np.random.default_rng(0))),
}
MORE_OBSERVATIONS = {
    "int32": lambda: pair(np.int32, 2**30, 2**30 + 1),
    "tiny": lambda: pair(np.float32, 1e-20, 2e-20),
    "huge": lambda: pair(np.float64, 1e60, 2e60),
    "faint image": lambda: square(np.float32, 0, 1e-6, 1),
    "image beyond its bounds": lambda: square(np.float32, 1e6, 2e6, 1),
    "float64 image with an offset": lambda: square(np.float64, 1e9, 1e9 + 1, np.inf),
    "int64 image with an offset": lambda: square(np.int64, 2**60, 2**60 + 1, 2**62),
    "depth image": lambda: square(np.uint16, 30_000, 30_010, 65_535),
    "bool image": lambda: square(np.bool_, 0, 1, 1),
}


@pytest.mark.parametrize(
    "name", [*OBSERVATIONS, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE_OBSERVATIONS)]
)
def test_a_cue_is_learned_whatever_its_dtype_and_bounds(name):
    space, show = (OBSERVATIONS | MORE_OBSERVATIONS)[name]()
    rate = 3e-4 if len(space.shape) > 1 else 0.02
    result = train(partial(Cue, space, show), num_steps=8, total_timesteps=2000, learning_rate=rate, anneal_lr=False)
    policy = a2c_vec.load(result.run_dir)
    assert all(policy.distribution(show(bit))[0]["probabilities"][bit] > 0.75 for bit in (0, 1))
    assert result.summary["eager_functions"] == []


class Glitch(Cue):
    def __init__(self, counter, at, size):
        super().__init__(*pair(np.float32, 0, 1))
        self.counter, self.at, self.size = counter, at, size

    def reset(self, **options):
        obs, info = super().reset(**options)
        self.is_bad = next(self.counter) == self.at
        return obs + np.float32(self.size * self.is_bad), info

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, self.size if self.is_bad else reward, *rest


@pytest.mark.parametrize("at, size", [(0, 1e30), (300, -1e30), (300, 1e6)])
def test_a_run_outlives_one_glitch_in_both_observation_and_reward(at, size):
    result = train(partial(Glitch, itertools.count(), at, size), algo="ppo", update_epochs=2, num_minibatches=1)
    assert [result.policy.act([bit]) for bit in (0, 1)] == [0, 1]
    assert result.policy.value([1]) == pytest.approx(1, abs=0.3)
    assert weights(result).isfinite().all() and np.isfinite(metric(result, "losses/value_loss")).all()


def fitted(*batches):
    standardiser = Standardiser(1, torch.float64)
    for batch in batches:
        standardiser.update(torch.tensor(batch)[:, None], torch.ones(len(batch), dtype=torch.bool), ADD_UP)
    return standardiser


def noise(batches, size=512):
    return np.random.default_rng(0).normal(size=(batches, size))


@pytest.mark.parametrize("batch, rows", [(0, 1), (0, 16), (3, 1), (3, 16)])
def test_one_bad_step_barely_moves_a_standardiser(batch, rows):
    """Of one env, or of all 16."""
    data = 1e9 + noise(40)
    data[batch, :rows] = 1e30
    standardiser = fitted(*data)
    assert standardiser.shift.item() == pytest.approx(1e9, abs=0.1) and 0.8 < standardiser.gain.item() < 1.05


def test_batches_of_one_row_are_fitted_and_guarded():
    data = noise(1000, 1)
    data[500] = 1e30
    assert 0.75 < fitted(*data).gain.item() < 1.05


@pytest.mark.parametrize("unit, offset", [(1e6, 0), (1e-6, 0), (1, 1e6)])
def test_a_standardiser_follows_a_real_change(unit, offset):
    standardiser = fitted(*noise(40), *(noise(20) * unit + offset))
    outputs = standardiser(torch.tensor(noise(1).T * unit + offset))
    assert 0.9 < outputs.std() < 2 and abs(outputs.mean()) < 0.2


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_feature_that_was_constant_is_seen_once_it_moves_however_seldom(unit):
    data = np.zeros((60, 512))
    assert fitted(*data)(torch.tensor([[unit]])).item() == 0
    data[10::5, 7] = unit
    assert fitted(*data)(torch.tensor([[0], [unit]])).flatten().tolist() == pytest.approx([0, 10], abs=0.1)


def scale_after(rewards):
    """Of one endless episode."""
    scale, sums = ReturnScale(), list(itertools.accumulate(rewards, lambda so_far, reward: 0.99 * so_far + reward))
    for batch in zip(*(torch.tensor(np.float32(x)).view(-1, 128, 1) for x in (rewards, sums)), strict=True):
        scale.update(*batch, torch.ones(128, 1, dtype=torch.bool), 0.99, ADD_UP)
    return scale


@pytest.mark.parametrize("at, size", [(0, 1e30), (5000, 1e30), (5000, 1e6), (5000, -1e3)])
def test_one_reward_barely_moves_the_scale(at, size):
    rewards = np.ones(128 * 100)
    rewards[at] = size
    assert scale_after(rewards).scale.item() == pytest.approx(100, rel=0.2)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_reward_scale_follows_a_real_change(unit):
    assert scale_after(np.repeat([1, unit], 128 * 100)).scale.item() == pytest.approx(100 * unit, rel=0.4)


def test_rewards_keep_their_proportions():
    scaled = scale_after(np.ones(128))(torch.tensor([1.0, -2.0, 1e30]))
    assert (scaled / scaled[0]).tolist() == pytest.approx([1, -2, 1e30]) and scaled.square().isfinite().all()


@pytest.mark.parametrize(
    "low, high",
    [(0, np.inf), (50, np.inf), (1e9, np.inf), (-np.inf, -3), (0, 3e38), (0, 2e6), (1e-9, 3e-9), (1e18, 2e18)],
)
def test_exploration_starts_inside_any_box(low, high):
    torch.manual_seed(0)
    space, actions = (box := spaces.Box(low, high, (1,))), Actions(box)
    taken = actions.to_env(actions(torch.zeros(1000, 1)).sample())[0].numpy()
    assert ((taken > space.low) & (taken < space.high)).mean() > 0.6 and len(np.unique(taken)) > 500
    assert high != 3e38 or taken.max() < 10


def test_images_keep_to_their_bounds_without_norm_obs():
    observations = Observations(spaces.Box(0, 255, (16, 16), np.uint8), normalise=False)
    obs = Stored((torch.arange(256, dtype=torch.uint8).view(1, 16, 16) // 2,))
    observations.update(obs, torch.ones(1, dtype=torch.bool), ADD_UP)
    torch.testing.assert_close(observations(obs).images[0][:, 0], obs.parts[0] / 255)


def test_each_encoding_is_described():
    parts = {"camera": spaces.Box(0, 255, (20, 16, 3), np.uint8), "gear": spaces.Discrete(3), "x": spaces.Box(0, 1)}
    assert Observations(spaces.Dict(parts), True).describe() == [
        "obs.camera uint8[20, 16, 3]: 20x16 image with 3 channels, scaled to the range seen",
        "obs.gear Discrete(3): one-hot",
        "obs.x float32[1]: vector, standardised",
    ]
    many = spaces.Tuple([spaces.Box(0, 1)] * 50 + [spaces.MultiBinary(2)])
    assert Observations(many, False).describe() == ["obs.0, obs.1, obs.2 and 47 more: vector, as it is", "obs.50: bits"]
