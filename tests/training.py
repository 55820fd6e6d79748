"""Short runs with settings that do not move when defaults and presets do."""

import json

import torch

import a2c_vec

PINNED = {
    "preset": False,
    "vector": "sync",
    "quiet": True,
    "eval_episodes": 0,
    "num_envs": 8,
    "num_steps": 16,
    "hidden_sizes": (32,),
    "optimizer": "adam",
    "learning_rate": 0.02,
    "ent_coef": 0.0,
    "total_timesteps": 3000,
    "threads": 1,
}


def train(env=None, callback=None, network=a2c_vec.Network, **settings):
    if env is not None and not callable(env):
        settings["vector"] = "auto"
    return a2c_vec.train(a2c_vec.Args(**{**PINNED, **settings}), env, callback, network)


def metric(result, name):
    lines = map(json.loads, (result.run_dir / "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines if name in line]


def weights(result):
    return torch.nn.utils.parameters_to_vector(result.policy.agent.parameters())


class Plain(torch.nn.Module):
    """A network whose features pass through `edit`."""

    def __init__(self, observations, actions, args):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(observations.vector_size, 16), torch.nn.Tanh())
        self.actor, self.critic = torch.nn.Linear(16, actions.output_size), torch.nn.Linear(16, 1)

    def edit(self, features):
        return features

    def forward(self, obs):
        features = self.edit(self.body(obs.vector))
        return self.actor(features), self.critic(features)
