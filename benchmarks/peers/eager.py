"""A plain vectorised A2C loop in eager PyTorch, in CleanRL's style. The critic runs once a batch, not once a step."""

from contextlib import closing

import numpy as np
import torch

from benchmarks.peers.estimators import torch_loop
from benchmarks.peers.network import ActorCritic, tune_torch
from benchmarks.peers.stepping import make_envs
from benchmarks.workload import KeepGoing, Policy, Workload


def train(
    workload: Workload, keep_going: KeepGoing, vector: str = "gymnasium", device: str = "cpu", threads: int = 1
) -> Policy:
    tune_torch(threads)
    with closing(make_envs(workload, vector)) as envs:
        space = envs.single_action_space
        agent = ActorCritic(workload, envs.single_observation_space, space).to(device)
        optimizer = torch.optim.Adam(agent.parameters(), workload.learning_rate, fused=True)
        T, N = workload.num_steps, workload.num_envs
        first, _ = envs.reset(seed=0)
        obs = torch.zeros(T + 1, *first.shape, dtype=torch.uint8 if workload.atari_game else torch.float, device=device)
        obs[T] = torch.from_numpy(first)
        outcomes = np.zeros((4, T, N), np.float32)
        done, steps = np.zeros(N, bool), 0
        while True:
            obs[0], actions = obs[T], []
            for t in range(T):
                with torch.no_grad():
                    actions.append(agent.policy(agent.trunk(obs[t])).sample())
                action = actions[-1].cpu().numpy()
                next_obs, *outcome, _ = envs.step(action if agent.discrete else action.clip(space.low, space.high))
                obs[t + 1] = torch.from_numpy(next_obs)
                outcomes[:, t] = *outcome, ~done  # the step after an episode's end only resets it
                done = outcome[1] | outcome[2]
            rewards, terminated, truncated, valid = torch.from_numpy(outcomes).to(device)

            policy, values = agent(obs[:T].flatten(0, 1))
            with torch.no_grad():
                known = torch.cat([values, agent.critic(agent.trunk(obs[T]))[:, 0]]).view(T + 1, N)
                ends = terminated.bool(), truncated.bool()
                returns = known[:T] + torch_loop(
                    rewards, known[:T], known[1:], *ends, workload.gamma, workload.gae_lambda
                )
            losses = agent.losses(policy.log_prob(torch.cat(actions)), policy.entropy(), returns.flatten() - values)
            agent.descend(optimizer, (losses * valid.flatten()).sum() / valid.sum())
            steps += int(valid.sum())
            if not keep_going(steps):
                return agent.greedy
