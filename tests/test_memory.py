"""Training with memory, against plain loops and tasks that only memory can solve."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tiny_envs import Doors
from training import metric, train, weights

import a2c_vec
from a2c_runtime import Features
from a2c_runtime.base.trees import leaves, map_leaves, with_leaves

MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]
PPO = {"algo": "ppo", "update_epochs": 2, "num_minibatches": 2}


def assert_compiled(result):
    engines = {name: about["engine"] for name, about in result.summary["functions"].items()}
    assert "eager" not in engines.values() and "learn" in engines, engines


class Wander(gym.Env):
    """Shows the time and a random number, and ends at random, either way."""

    observation_space, action_space = spaces.Box(-99, 99, (2,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0, self.np_random.normal()]), {}

    def step(self, action):
        self.time += 1
        reward, seen, (terminated, truncated) = *self.np_random.normal(size=2), self.np_random.random(2) < 0.12
        return np.float32([self.time, seen]), reward + action, terminated, truncated, {}


class MinimalGate(torch.nn.Module):
    memory_size = 6

    def __init__(self, observations, actions, args):
        super().__init__()
        self.gate, self.new = (torch.nn.Linear(observations.vector_size + 6, 6) for _ in range(2))
        self.head = torch.nn.Linear(6, actions.output_size + 1)

    def forward(self, obs, memory):
        gate = self.gate(torch.cat([obs.vector, memory], 1)).sigmoid()
        memory = (1 - gate) * memory + gate * self.new(torch.cat([obs.vector, gate * memory], 1)).tanh()
        return self.head(memory)[:, 1:], self.head(memory)[:, 0], memory


def plain_gradient(network, steps, last_obs, first, gamma):
    """A2C's with TD advantages, over the steps from `first` on: one env and one step at a time."""
    (obs,), total = steps.obs.parts, 0
    after = steps.final_obs.parts[0] if steps.final_obs else torch.cat([obs[1:], last_obs[None]])
    for env in range(obs.shape[1]):
        for t in range(len(obs)):
            if obs[t, env, 0] == 0:
                memory = torch.zeros(1, network.memory_size)
            logits, value, memory = network(
                Features(obs[t, env][None], [], None), memory.detach() if t == first else memory
            )
            if t >= first and steps.valid[t, env]:
                future = 0 if steps.terminated[t, env] else network(Features(after[t, env][None], [], None), memory)[1]
                error = steps.reward[t, env] + gamma * torch.as_tensor(future).detach() - value
                total += (0.5 * error**2 - error.detach() * logits.log_softmax(1)[0, steps.action[t, env].long()]).sum()
    gradients = torch.autograd.grad(total / steps.valid[first:].sum(), list(network.parameters()))
    return torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize(
    ("cell", "mode"), [("gru", MODES[0]), ("lstm", MODES[1]), (MinimalGate, MODES[0]), (MinimalGate, MODES[1])]
)
def test_the_gradient_is_that_of_a_plain_loop(cell, mode):
    rollouts, means = [], []

    def note(run):
        rollouts.append(map_leaves(torch.clone, run.rollout))
        means.append(run.optimizer.mean.clone())
        return run.update == 3

    unscaled = dict(norm_obs=False, norm_reward=False, norm_adv=False, max_grad_norm=1e9, learning_rate=0)
    kind = {"memory": cell, "memory_size": 8} if isinstance(cell, str) else {"network": cell}
    envs = SyncVectorEnv([Wander] * 5, autoreset_mode=mode)
    result = train(envs, note, num_envs=5, num_steps=9, advantage="td", gamma=0.9, **unscaled, **kind)
    assert_compiled(result)
    steps = with_leaves(rollouts[0], map(torch.cat, zip(*map(leaves, rollouts[:2]), strict=True)))
    assert (steps.truncated & ~steps.terminated)[9:].any() and steps.terminated[9:].any()
    expected = plain_gradient(result.policy.agent.network.requires_grad_(), steps, rollouts[2].obs.parts[0][0], 9, 0.9)
    torch.testing.assert_close((means[1] - 0.9 * means[0]) / 0.1, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("memory", "mode"), [("lstm", MODES[0]), ("gru", MODES[1])])
def test_ppos_ratio_is_1_on_the_first_minibatch(memory, mode):
    envs = SyncVectorEnv([Wander] * 8, autoreset_mode=mode)
    result = train(envs, algo="ppo", memory=memory, update_epochs=1, num_minibatches=1, clip_coef=1e-5, log_every=1)
    assert_compiled(result)
    assert len(clipped := metric(result, "losses/clipfrac")) > 20 and max(clipped) == 0


class Recall(gym.Env):
    """Shows a bit, and three steps later pays 1 for that bit: this episode's, or the one before's."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def __init__(self, asks_for_previous):
        self.asks_for_previous, self.bit = asks_for_previous, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.previous, self.bit, self.time = self.bit, int(self.np_random.integers(2)), 0
        return self.bit, {}

    def step(self, action):
        self.time += 1
        answer = self.previous if self.asks_for_previous else self.bit
        return 2 + (self.time >= 3), float(self.time == 4 and action == answer), self.time == 4, False, {}


@pytest.mark.parametrize(("mode", "settings"), [(MODES[0], {"memory": "gru"}), (MODES[1], {"memory": "lstm", **PPO})])
@pytest.mark.parametrize(("asks_for_previous", "score"), [(False, 1.0), (True, 0.5)])
def test_a_cue_is_recalled_within_its_episode_and_no_later(mode, settings, asks_for_previous, score):
    envs = SyncVectorEnv([lambda: Recall(asks_for_previous)] * 8, autoreset_mode=mode)
    result = train(envs, num_steps=7, memory_size=16, total_timesteps=12_000, log_every=500, **settings)
    assert np.mean(metric(result, "charts/episodic_return")[-8:]) == pytest.approx(score, abs=0.07)


def test_reinforce_recalls_a_cue():
    result = train(lambda: Recall(False), algo="reinforce", memory="gru", max_episode_steps=4, total_timesteps=8000)
    assert result.summary["return_mean_100"] > 0.9


def pictured_doors():
    space = spaces.Dict(time=spaces.Discrete(4), view=spaces.Box(0, 255, (12, 12, 3), np.uint8))
    show = lambda time: {"time": time, "view": np.full((12, 12, 3), 60 * time, np.uint8)}  # noqa: E731
    return gym.wrappers.TransformObservation(Doors(), show, space)


@pytest.mark.parametrize(
    "settings",
    [
        {"env": pictured_doors, "memory": "gru", "learning_rate": 1e-4},
        {"env_id": "Pendulum-v1", "vector": "native", "memory": "lstm", "shared_backbone": True, **PPO},
        {"vector": "pool", "memory": "gru"},
    ],
    ids=["masks, images and a Dict", "native", "pool"],
)
def test_it_gives_what_eager_gives(settings):
    fast, eager = (
        train(total_timesteps=300, memory_size=8, **settings, **runner) for runner in ({}, {"runner": "eager"})
    )
    assert_compiled(fast)
    torch.testing.assert_close(weights(fast), weights(eager), rtol=1e-2, atol=1e-3)


def test_a_resumed_run_keeps_what_it_learned_and_makes_a_video():
    first = train(lambda: Recall(False), memory="gru", memory_size=16, num_steps=7, total_timesteps=12_000)
    args = a2c_vec.Args(resume=str(first.run_dir), total_timesteps=12_500, eval_episodes=20)
    assert a2c_vec.train(args, lambda: Recall(False)).summary["eval_return_mean"] == 1
    filmed = train(memory="lstm", total_timesteps=100, capture_video=True, eval_episodes=1, runner="eager")
    assert list(Path(filmed.run_dir).rglob("*.mp4"))
