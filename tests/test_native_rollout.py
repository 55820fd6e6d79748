"""A rollout made as one call of machine code, against the step-by-step loop."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from training import metric, train, weights

from a2c_runtime.base.trees import leaves
from a2c_runtime.capture import linking, scan
from a2c_runtime.envs import native
from a2c_runtime.errors import UserError


@pytest.fixture
def links(monkeypatch):
    """Whether each linked call went through."""
    outcomes, call = [], linking.Link.__call__

    def noted(link, arguments):
        outcomes.append(call(link, arguments))
        return outcomes[-1]

    monkeypatch.setattr(linking.Link, "__call__", noted)
    return outcomes


def forbid_linking(monkeypatch):
    monkeypatch.setattr(scan, "can_link", lambda runner: False)


def register(step, observation_space):
    def reset(state, obs, rng):
        state[0] = native.integer(rng, 0, 3)
        obs[0] = state[0]

    name = f"{step.__name__}_{observation_space.dtype}-v0"
    native.register(name, native.Physics(reset, step, 2, observation_space, spaces.Discrete(2)), 40)
    return name


def history(callback=lambda run: None, **settings):
    rollouts = []

    def keep(run):
        rollouts.append([x.clone() for x in leaves(run.rollout)])
        callback(run)

    result = train(None, keep, vector="native", **settings)
    return rollouts, weights(result), metric(result, "charts/episodic_length"), result.summary["episodes"]


def assert_same_as_step_by_step(monkeypatch, links, **settings):
    linked = history(threads=3, **settings)
    later_rollouts = len(linked[0]) - 1  # the first is recorded
    assert links == [True] * later_rollouts and links
    torch.testing.assert_close(history(threads=1, **settings), linked, rtol=0, atol=0)
    forbid_linking(monkeypatch)
    torch.testing.assert_close(history(**settings), linked, rtol=0, atol=0)
    assert len(links) == 2 * later_rollouts


@pytest.mark.parametrize(
    "env_id, num_envs, num_steps", [("CartPole-v1", 3, 1), ("CartPole-v1", 600, 3), ("Pendulum-v1", 37, 7)]
)
def test_it_gives_the_same_bits_on_any_thread_count(monkeypatch, links, env_id, num_envs, num_steps):
    sizes = {"num_envs": num_envs, "num_steps": num_steps, "total_timesteps": 40 * num_envs * num_steps}
    assert_same_as_step_by_step(monkeypatch, links, env_id=env_id, max_episode_steps=20, **sizes)


@pytest.mark.parametrize(
    "space", [spaces.Discrete(9), *(spaces.Box(0, 9, (1,), dtype) for dtype in (np.float64, np.int16, np.uint8))]
)
def test_observations_of_any_type_are_stored(monkeypatch, links, space):
    def climb(state, action, obs, rng):
        state[0] += action
        obs[0] = state[0]
        return 0.1, state[0] == 8

    assert_same_as_step_by_step(monkeypatch, links, env_id=register(climb, space), total_timesteps=1000)


def test_a_step_may_make_arrays_on_any_thread(monkeypatch, links):
    def spread(state, action, obs, rng):
        obs[:] = np.ones((2, 3)) * action + native.uniform(rng, 0, 1)
        return obs.sum(), False

    assert_same_as_step_by_step(monkeypatch, links, env_id=register(spread, spaces.Box(0, 9, (2, 3))), num_envs=64)


def test_the_loop_can_take_over_just_before_a_reset(monkeypatch, links):
    def give_up_linking(run):
        if run.update == 10:
            assert run.rollout.truncated[-1].all()
            monkeypatch.setattr(linking.Link, "__call__", lambda link, arguments: False)

    settings = {"num_steps": 2, "max_episode_steps": 2, "total_timesteps": 400}
    expected = history(**settings)
    links.clear()
    torch.testing.assert_close(history(give_up_linking, **settings), expected, rtol=0, atol=0)
    assert links == [True] * 9


def rarely_out_of_range(state, action, obs, rng):
    state[2 * (native.uniform(rng, 0, 1) < 2e-4)] = 1.0
    return 0.0, False


def rarely_nan(state, action, obs, rng):
    obs[0] = np.nan if native.uniform(rng, 0, 1) < 2e-4 else 0.0
    return 0.0, False


def rarely_too_large(state, action, obs, rng):
    return (1e300 if native.uniform(rng, 0, 1) < 2e-4 else 0.0), False


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(
    "step, cause",
    [(rarely_out_of_range, "IndexError"), (rarely_nan, "infinite observation"), (rarely_too_large, "infinite reward")],
)
def test_a_failure_that_depends_on_chance_is_named_as_the_loop_names_it(monkeypatch, links, step, cause):
    def message():
        with pytest.raises(UserError, match=rf"\(env \d+\).*{cause}") as caught:
            train(vector="native", env_id=name, num_envs=64, threads=2, total_timesteps=10**6)
        return str(caught.value)

    name = register(step, spaces.Box(0, 9, (1,)))
    linked = message()
    assert links[-1] is False and all(links[:-1])
    links.clear()
    forbid_linking(monkeypatch)
    assert linked == message() and not links
