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
