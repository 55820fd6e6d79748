"""sb3-contrib's RecurrentPPO, which has only LSTMs."""

import functools
import sys
from contextlib import closing

import gymnasium as gym
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from benchmarks.peers.network import tune_torch
from benchmarks.peers.sb3 import SHARED_SETTINGS, Hook
from benchmarks.workload import KeepGoing, Workload


class TanhLayer(BaseFeaturesExtractor):
    """The layers of `net_arch` would come after the LSTM."""

    def __init__(self, space: gym.spaces.Box, width: int) -> None:
        super().__init__(space, width)
        self.layer = nn.Linear(space.shape[0], width)

    def forward(self, obs: Tensor) -> Tensor:
        return self.layer(obs).tanh()


def train(workload: Workload, keep_going: KeepGoing, threads: int = 1) -> RecurrentPPO:
    assert workload.memory == "lstm"
    tune_torch(threads)
    network = {
        "features_extractor_class": TanhLayer,
        "features_extractor_kwargs": {"width": workload.width},
        "share_features_extractor": False,
        "lstm_hidden_size": workload.width,
        "net_arch": [],
        "optimizer_kwargs": {"fused": True},
    }
    with closing(make_vec_env(functools.partial(gym.make, workload.env_id), workload.num_envs, 0)) as envs:
        model = RecurrentPPO(
            "MlpLstmPolicy",
            envs,
            n_steps=workload.num_steps,
            batch_size=workload.batch_size // workload.num_minibatches,
            n_epochs=workload.update_epochs,
            clip_range=workload.clip_coef,
            normalize_advantage=False,
            policy_kwargs=network,
            seed=0,
            device="cpu",
            **{name: getattr(workload, name) for name in SHARED_SETTINGS},
        )
        return model.learn(sys.maxsize, Hook(keep_going))
