"""Any of torch.distributions will do as the policy: in training, loading, evaluation and export."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from tiny_envs import Cue
from torch import distributions as d
from torch.nn.functional import softplus
from training import train

import a2c_vec
from a2c_tools.export import export


class Transformed(d.TransformedDistribution):
    def entropy(self):
        return self.base_dist.entropy()  # a stand-in, as torch has none


def normal(outputs, log_std):
    return d.Independent(d.Normal(outputs, log_std.exp()), 1)


def squashed(outputs, log_std):
    return Transformed(normal(outputs, log_std), [d.TanhTransform()])


def beta(outputs, log_std):
    return d.Independent(d.Beta(1 + softplus(4 * outputs), 1 + softplus(-4 * outputs)), 1)


POLICIES = {"categorical": lambda outputs: d.Categorical(logits=outputs), "normal": normal}
POLICIES |= {"squashed": squashed, "beta": beta}
STICK = partial(Cue, None, int, spaces.Box(-1, 1, (1,)), lambda bit, action: 1 - abs(action[0] - (0.2 + 0.4 * bit)))


@pytest.mark.parametrize("name", POLICIES)
def test_a_torch_distribution_trains_loads_and_exports(name, monkeypatch):
    def forward(agent, obs, memory=None, clears=None):
        outputs, values = agent.network(agent.observations(obs))
        return POLICIES[name](outputs, *agent.actions.log_stds), values[:, 0], None

    monkeypatch.setattr(a2c_vec.Agent, "forward", forward)
    env, best = (Cue, [0, 1]) if name == "categorical" else (STICK, [0.2, 0.6])
    result = train(env, total_timesteps=6000, learning_rate=0.01, log_std=-1.0, eval_episodes=8)
    assert result.summary["eval_return_mean"] > 0.9 and result.summary["eager_functions"] == []

    policy = a2c_vec.load(result.run_dir)
    actions = np.array([policy.act(bit) for bit in (0, 1)])
    assert actions.ravel() == pytest.approx(best, abs=0.1)
    (told,) = policy.distribution(1)
    samples = policy.act_batch(np.ones(2000, int), {}, greedy=False)
    if name == "categorical":
        assert told["probabilities"][1] == pytest.approx(samples.mean(), abs=0.02)
    else:
        clipped = np.random.default_rng(0).normal(told["mean"], told["std"], 2000).clip(-1, 1)
        expected = (clipped.mean(), clipped.std()) if name == "normal" else (told["mean"], told["std"])
        assert (samples.mean(), samples.std()) == pytest.approx(expected, abs=0.02)

    session = onnxruntime.InferenceSession(export(policy, "policy.onnx"))
    np.testing.assert_allclose(session.run(None, {"obs": np.arange(2)})[0], actions, atol=1e-5)
    with pytest.raises(ValueError):  # export has turned validation on again
        d.Normal(torch.zeros(1), -torch.ones(1))
