"""train() as a whole: reproducibility, the Python interface, devices, and bad values from envs."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from tiny_envs import Corridor, Cue, InTensors
from torch import nn
from training import PINNED, metric, train, weights

import a2c_vec
from a2c_runtime.errors import UserError


@pytest.mark.parametrize("algo", ["a2c", "ppo"])
def test_the_default_command_solves_cartpole(algo):
    summary = a2c_vec.train(a2c_vec.Args(algo=algo, quiet=True)).summary
    assert summary["return_mean_100"] >= 475 and summary["eval_return_mean"] >= 475
    assert (summary["vector"], summary["runner"], summary["eager_functions"]) == ("native", "onnx", [])


def test_reinforce_learns_cartpole_and_stops_at_the_target():
    summary = a2c_vec.train(a2c_vec.Args(algo="reinforce", quiet=True, target_return=150)).summary
    assert summary["stopped_by"] == "target-return" and 150 <= summary["return_mean_100"] < 200


def test_a_seed_gives_the_same_bits_on_any_backend_and_thread_count():
    settings = {"env_id": "Pendulum-v1", "num_envs": 2, "num_steps": 600, "total_timesteps": 2400}
    first = train(**settings)
    for other in ({"vector": "async"}, {"vector": "pool", "threads": 2}):
        again = train(**settings, **other)
        assert torch.equal(weights(again), weights(first))
        assert metric(again, "charts/episodic_return") == metric(first, "charts/episodic_return")
    assert not torch.equal(weights(train(**settings, seed=2)), weights(first))


def test_neighbouring_seeds_and_evaluation_share_no_env_stream():
    seeds = []

    class Spy(Corridor):
        def reset(self, *, seed=None, options=None):
            seeds.extend([seed] if seed is not None else [])
            return super().reset(seed=seed)

    for seed in range(3):
        train(Spy, seed=seed, total_timesteps=1, eval_episodes=4, runner="eager")
    assert len(seeds) == len(set(seeds)) == 3 * (8 + 4)


@pytest.mark.parametrize("algo, env_id", [("a2c", "CartPole-v1"), ("ppo", "Pendulum-v1"), ("reinforce", "CartPole-v1")])
def test_captured_and_eager_runs_take_the_same_steps(algo, env_id):
    settings = {"algo": algo, "env_id": env_id, "total_timesteps": 1500, "learning_rate": 1e-3, "ent_coef": 0.01}
    captured, eager = train(**settings), train(**settings, runner="eager")
    assert captured.summary["eager_functions"] == [] and captured.summary["steps"] == eager.summary["steps"]
    torch.testing.assert_close(weights(captured), weights(eager), atol=2e-4, rtol=0)


def test_an_edited_copy_runs_its_own_loss_captured(tmp_path):
    source = Path(a2c_vec.__file__).read_text()
    line = "total = policy_loss + args.vf_coef * value_loss"
    assert line in source
    results = []
    for term in ("0 * entropy", "100 * (log_probs - entropy.detach()).abs()"):
        (tmp_path / "mine.py").write_text(source.replace(line, f"{line} + {term}"))
        spec = importlib.util.spec_from_file_location("mine", tmp_path / "mine.py")
        mine = importlib.util.module_from_spec(spec)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(importlib.sys.modules, "mine", mine)
            spec.loader.exec_module(mine)
            results.append(mine.train(mine.Args(**PINNED), Cue))
        assert results[-1].summary["eager_functions"] == []
    unedited = weights(train(Cue))
    torch.testing.assert_close(weights(results[0]), unedited, atol=1e-3, rtol=0)
    assert (weights(results[1]) - unedited).abs().max() > 0.1


def test_a_loss_that_broadcasts_is_an_error(monkeypatch):
    loss = a2c_vec.loss
    monkeypatch.setattr(a2c_vec, "loss", lambda *args: (loss(*args)[0][:, None] + loss(*args)[0], {}))
    with pytest.raises(UserError, match=r"\[128, 128\]"):
        train(Cue)


def with_a_plain_mean(monkeypatch):
    loss = a2c_vec.loss
    monkeypatch.setattr(a2c_vec, "loss", lambda *args: (loss(*args)[0].mean(), loss(*args)[1]))


def test_a_scalar_loss_is_accepted(monkeypatch):
    settings = {"env_id": "Pendulum-v1", "total_timesteps": 500, "learning_rate": 1e-3}  # too short for a reset
    by_sample = train(**settings)
    with_a_plain_mean(monkeypatch)
    scalar = train(**settings)
    assert scalar.summary["eager_functions"] == []
    torch.testing.assert_close(weights(scalar), weights(by_sample), atol=1e-5, rtol=0)


@pytest.mark.parametrize("algo", ["a2c", "ppo"])
def test_a_plain_mean_learns_nothing_from_reset_steps(algo, monkeypatch):
    with_a_plain_mean(monkeypatch)
    settings = {"num_steps": 1, "total_timesteps": 32, "log_every": 1, "update_epochs": 2, "num_minibatches": 1}
    moments = []  # the second rollout is all resets
    train(Cue, lambda run: moments.append(run.optimizer.mean.clone()), algo=algo, **settings)
    assert moments[0].abs().max() > 1e-3
    torch.testing.assert_close(moments[1], 0.9**2 * moments[0])  # two of Adam's steps on a gradient of 0


def test_a_second_thread_cannot_train_at_the_same_time():
    def train_in_another_thread(run):
        with ThreadPoolExecutor(1) as pool, pytest.raises(UserError, match="another thread is training"):
            pool.submit(train, Cue, run_dir="second").result()
        return True

    assert train(Cue, train_in_another_thread, runner="eager").summary["stopped_by"] == "callback"
    assert not Path("second").exists()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(train, Cue, total_timesteps=1, runner="eager").result().summary["updates"] == 1


def test_a_callback_can_change_settings_and_envs_log_and_stop():
    def callback(run):
        run.log("mine/update", run.update)
        run.args.ent_coef = 0.0 if run.update < 20 else 50.0
        run.envs.set_attr("score", lambda bit, action: 3.0 * (bit == action))
        return run.update == 60

    result = train(Cue, callback, total_timesteps=10**6, log_every=640)
    entropy = metric(result, "losses/entropy")
    assert entropy[1] < 0.2 and entropy[-1] > 0.3 and metric(result, "charts/episodic_return")[1] > 2.5
    assert metric(result, "mine/update")[:2] == [5.5, 15.5] and result.summary["stopped_by"] == "callback"


def test_target_kl_skips_the_remaining_epochs():
    def optimizer_steps(target_kl):
        result = train(Cue, algo="ppo", update_epochs=8, num_minibatches=3, target_kl=target_kl, total_timesteps=1)
        return torch.load(result.run_dir / "checkpoint.pt")["optimizer"]["steps"]

    assert (optimizer_steps(None), optimizer_steps(1e-9)) == (24, 3)


def test_the_critic_can_have_its_own_learning_rate():
    start, frozen = (
        train(Cue, **rate).policy.agent.network for rate in ({"learning_rate": 0}, {"critic_learning_rate": 0})
    )
    assert torch.equal(frozen.critic[0].weight, start.critic[0].weight)
    assert not torch.equal(frozen.actor[0].weight, start.actor[0].weight)


class Mine(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.embedding, self.body = nn.Embedding(2, 16), nn.Sequential(*layers)
        self.actor, self.critic = nn.Linear(16, 2), nn.Linear(16, 1)

    def forward(self, obs):
        features = self.body(self.embedding(obs.raw))
        return self.actor(features), self.critic(features)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Sequential(nn.LayerNorm(16), nn.SiLU()),
        lambda: nn.Sequential(
            nn.Unflatten(1, (2, 8)), nn.TransformerEncoderLayer(8, 2, 8, 0, batch_first=True), nn.Flatten()
        ),
        lambda: nn.Dropout(0.2),
        lambda: nn.BatchNorm1d(16),
    ],
    ids=["layer norm", "transformer", "dropout", "batch norm"],
)
def test_a_users_own_module_trains_and_loads(layer):
    torch.manual_seed(0)
    result = train(Cue, network=Mine(layer()), total_timesteps=2000)
    assert result.summary["return_mean_100"] > 0.95 and result.summary["eager_functions"] == []
    policy = a2c_vec.load(result.run_dir, Mine(layer()))
    assert [policy.act(0), policy.act(1)] == [0, 1] and policy.value(1) == result.policy.value(1)
    if isinstance(policy.agent.network.body[0], nn.BatchNorm1d):
        assert policy.agent.network.body[0].num_batches_tracked == result.summary["updates"]


def test_a_vector_env_of_tensors_gives_the_run_that_its_numpy_twin_does():
    make = partial(gym.make_vec, "CartPole-v1", 4, "sync")
    tensors, arrays = (train(envs, eval_episodes=3) for envs in (InTensors(make(), "cpu"), make()))
    assert torch.equal(weights(tensors), weights(arrays))
    for name in ("return_mean_100", "eval_return_mean"):
        assert tensors.summary[name] == arrays.summary[name]


class GoesBad(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, action_space, obs=0.0, reward=0.0):
        self.action_space, self.bad, self.steps = action_space, (obs, reward), 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        obs, reward = self.bad if self.steps == 40 else (0.5, 1.0)
        return np.full(2, obs, np.float32), reward, False, False, {}


@pytest.mark.parametrize("actions", [gym.spaces.Discrete(2), gym.spaces.Box(-1, 1)])
@pytest.mark.parametrize("bad, name", [({"obs": np.nan}, "observation"), ({"reward": -np.inf}, "reward")])
def test_a_bad_value_from_an_env_ends_the_run_before_it_reaches_the_weights(actions, bad, name):
    envs = SyncVectorEnv([partial(GoesBad, actions), partial(GoesBad, actions, **bad)])
    with pytest.raises(UserError, match=rf"Bad-v0 \(env 1\) gave a NaN or infinite {name}"):
        train(envs, env_id="Bad-v0", run_dir="run")
    checkpoint = torch.load("run/checkpoint.pt")
    assert checkpoint["counters"]["step"] == 64 and all(t.isfinite().all() for t in checkpoint["agent"].values())


def test_memory_stays_flat_over_a_long_run():
    import psutil

    used = {}

    def measure(run):
        if run.update in (1100, 9000):
            used[run.update] = psutil.Process().memory_info().rss

    a2c_vec.train(
        a2c_vec.Args(total_timesteps=5_000_000, quiet=True, eval_episodes=0, num_envs=16, num_steps=32),
        callback=measure,
    )
    assert used[9000] - used[1100] < 8 * 2**20


def test_more_minibatches_than_steps_is_refused_before_a_folder_is_made():
    with pytest.raises(UserError, match="--num-minibatches 129"):
        train(Cue, num_minibatches=129, run_dir="run")
    assert not Path("run").exists()


def test_a_network_too_large_for_memory_gets_one_line():
    with pytest.raises(UserError, match="out of memory"):
        train(Cue, network=lambda *_: nn.Linear(2**25, 2**25))


@pytest.mark.parametrize("algo", ["a2c", "ppo"])
def test_values_from_acting_are_those_of_a_pass_of_their_own(algo, monkeypatch):
    def run():
        stored = []
        result = train(None, lambda run: stored.append(run.rollout.judged), shared_backbone=True, **settings)
        return weights(result), stored[-1] is not None

    settings = dict(algo=algo, total_timesteps=400, update_epochs=1, learning_rate=1e-3, runner="eager")
    from_acting, was_stored = run()
    monkeypatch.setattr(a2c_vec.Agent, "shares_trunk", property(lambda _: False, lambda *_: None), raising=False)
    apart, was_stored_again = run()
    assert was_stored and not was_stored_again
    torch.testing.assert_close(from_acting, apart, rtol=0, atol=1e-5)


@pytest.mark.parametrize("tf32", [False, True])
def test_either_way_of_asking_torch_for_tf32_is_left_as_it_was(tf32):
    matmul, during = torch.backends.cuda.matmul, []
    for before in ("tf32", "none"):  # the second is torch's default
        matmul.fp32_precision = before
        result = train(
            None, lambda run: during.append(matmul.fp32_precision), tf32=tf32, total_timesteps=1, runner="eager"
        )
        a2c_vec.load(result.run_dir)
        assert matmul.fp32_precision == before
    assert during == ["tf32", "tf32" if tf32 else "none"]
