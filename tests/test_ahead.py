"""A pool's processes take a rollout's steps ahead of the trainer, where that is proved to change nothing."""

import numpy as np
import pytest
import torch
from training import metric, train, weights
from untidy_envs import Walk, env_id

from a2c_runtime.capture import Capturer
from a2c_runtime.envs import EnvConfig, make_envs, scout
from a2c_runtime.envs.tensors import TensorEnvs
from a2c_runtime.errors import UserError

ROWS, LENGTH = 4, 6
GAIN = 1.0


@pytest.fixture(autouse=True)
def whatever_the_clock_says(monkeypatch):
    monkeypatch.setattr(scout, "MARGIN", np.inf)


@pytest.mark.parametrize(
    "settings",
    [
        dict(env_id=env_id("Walk"), num_envs=5, threads=3, log_info=("success",), noise_correlation=0.5, memory="gru"),
        dict(env_id=env_id("Nested"), num_envs=3, threads=2),
        dict(env_id="Taxi-v4", num_envs=40, threads=3, max_episode_steps=10),
    ],
    ids=["memory and drifting noise", "nested spaces", "masks and tiles"],
)
def test_a_run_keeps_its_bits(settings):
    settings = settings | {"total_timesteps": 5 * 16 * settings["num_envs"], "log_every": 1}
    ahead, sync = (train(vector=vector, **settings) for vector in ("pool", "sync"))
    assert ahead.summary["rollouts_ahead"] == ahead.summary["updates"] - 1 >= 4
    assert torch.equal(weights(ahead), weights(sync))
    for name in ("charts/episodic_return", "charts/episodic_length", "info/success"):
        assert metric(ahead, name) == metric(sync, name)


def own_row(envs, x):
    out = envs.step([(x[:, :2] * GAIN + torch.randn(ROWS, 2)).tanh()])
    twice = out.info.get("success", 3.0).mul_(2) + out.info.get("success", 3.0)
    return out.obs.parts[0] + twice[:, None], out.reward - out.reward.mean()


def mean_in_action(envs, x):
    out = envs.step([(x - x.mean(0))[:, :2].tanh()])
    return out.obs.parts[0], out.reward


def neighbour_in_carry(envs, x):
    out = envs.step([x[:, :2].tanh()])
    return out.obs.parts[0].flip(0), out.reward


def rows_as_columns(envs, x):
    out = envs.step([x[:, :2].tanh()])
    return out.obs.parts[0].T.reshape(ROWS, 3), out.reward


def branching(envs, x):
    out = envs.step([x[:, :2].tanh() if (x < 100).all() else x[:, 1:].tanh()])
    return out.obs.parts[0], out.reward


def stale_rows_fail_a_check(envs, x):
    out = envs.step([x[:, :2].tanh()])
    count = torch.where(
        out.first, 0, x[:, 2] + 1
    )  # an episode has 5 steps at most, but a row that stands still has more
    if not (count < 7)._is_all_true():
        raise AssertionError
    return torch.cat([out.obs.parts[0][:, :2], count[:, None]], 1), out.reward


@pytest.fixture(scope="module")
def backends():
    opened = [make_envs(EnvConfig(env_id("Walk")), ROWS, vector, threads=2) for vector in ("pool", "sync")]
    yield opened
    opened[0].vector_env.close()


def rollouts(backend, step, runner="onnx"):
    torch.manual_seed(0)
    envs = TensorEnvs(backend, "Walk", torch.device("cpu"), 0, False)
    collect, carry = Capturer(runner).scan(step, envs, length=LENGTH), envs.reset().parts[0] * 0
    records = []
    for _ in range(4):
        carry, record = collect(carry)
        records += [carry, record]
    return records, envs.scout and envs.scout.rollouts


@pytest.mark.parametrize(
    ("step", "runs_ahead"),
    [(own_row, True), (stale_rows_fail_a_check, True)]
    + [(step, False) for step in (mean_in_action, neighbour_in_carry, rows_as_columns, branching)],
)
def test_only_a_step_that_keeps_envs_apart_runs_ahead(backends, step, runs_ahead):
    (pooled, ahead), (in_turn, _) = (rollouts(backend, step) for backend in backends)
    assert ahead == (3 if runs_ahead else 0)
    torch.testing.assert_close(pooled, in_turn, rtol=0, atol=0)
    torch.testing.assert_close(pooled, rollouts(backends[1], step, "eager")[0], rtol=1e-4, atol=1e-4)


def test_a_bad_number_from_a_worker_is_named_as_in_lockstep():
    class Late(Walk):
        total = 0

        def step(self, action):
            obs, reward, *rest = super().step(action)
            self.total += 1
            return obs, np.nan if self.total == 30 and self.np_random_seed == self.first + 3 else reward, *rest

    def note_first_seed(run):
        run.envs.set_attr("first", run.envs.get_attr("np_random_seed")[0])

    Late.first = -9
    with pytest.raises(UserError, match=r"env 3\).* NaN or infinite reward"):
        train(Late, note_first_seed, vector="pool", num_envs=4, threads=2)


def test_an_env_that_changes_what_the_step_reads_is_an_error_and_not_a_wrong_result(monkeypatch):
    backend = make_envs(EnvConfig(env_id("Walk")), ROWS, "pool", threads=2)
    first, steps = backend.vector_env._own.envs.envs[0], iter(range(99))
    plain_step = first.step

    def step(action):
        monkeypatch.setitem(globals(), "GAIN", 1.0 if next(steps) < LENGTH else 5.0)
        return plain_step(action)

    first.step = step
    with pytest.raises(UserError, match="running ahead"):
        rollouts(backend, own_row)
    backend.vector_env.close()


def test_a_pool_that_loses_by_it_goes_back_to_lockstep(monkeypatch):
    monkeypatch.setattr(scout, "MARGIN", 0)
    result = train(env_id=env_id("Walk"), vector="pool", threads=2, num_envs=2, total_timesteps=12 * 32)
    assert result.summary["rollouts_ahead"] == scout.TRIES < result.summary["updates"] - 1
