"""The network and A2C loss of the two hand-written PyTorch peers."""

from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, distributions, nn

from benchmarks.workload import Workload


def tune_torch(threads: int) -> None:
    torch.set_num_threads(threads)
    distributions.Distribution.set_default_validate_args(False)


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)
    )


class NatureCNN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        shapes = [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]
        layers = [layer for shape in shapes for layer in (nn.Conv2d(*shape), nn.ReLU())]
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU())

    def forward(self, frames: Tensor) -> Tensor:
        return self.layers(frames.contiguous(memory_format=torch.channels_last).float().div_(255))


class ActorCritic(nn.Module):
    def __init__(self, workload: Workload, observations: Any, actions: Any) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.workload = workload
        self.discrete = isinstance(actions, gym.spaces.Discrete)
        outputs = int(actions.n) if self.discrete else actions.shape[0]
        self.log_std = None if self.discrete else nn.Parameter(torch.zeros(outputs))
        if workload.atari_game:
            self.trunk: nn.Module = NatureCNN()
            heads: list[nn.Module] = [nn.Linear(512, size) for size in (outputs, 1)]
        else:
            self.trunk = nn.Identity()
            heads = [mlp(observations.shape[0], workload.width, size) for size in (outputs, 1)]
        self.actor, self.critic = heads

    def policy(self, features: Tensor) -> distributions.Distribution:
        if self.log_std is None:
            return distributions.Categorical(logits=self.actor(features))
        return distributions.Independent(distributions.Normal(self.actor(features), self.log_std.exp()), 1)

    def forward(self, obs: Tensor) -> tuple[distributions.Distribution, Tensor]:
        features = self.trunk(obs)
        return self.policy(features), self.critic(features)[:, 0]

    def losses(self, log_probs: Tensor, entropies: Tensor, errors: Tensor) -> Tensor:
        """One loss a sample, from errors = returns - values."""
        return -log_probs * errors.detach() + self.workload.vf_coef * errors**2 - self.workload.ent_coef * entropies

    def descend(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters(), self.workload.max_grad_norm, foreach=True)
        optimizer.step()

    @torch.no_grad()
    def greedy(self, obs: Any) -> Any:
        device = next(self.parameters()).device
        return self.policy(self.trunk(torch.as_tensor(obs, device=device)[None])).mode[0].cpu().numpy()
