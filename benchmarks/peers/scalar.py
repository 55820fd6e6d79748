"""The textbook A2C loop: one env, batch-of-one passes, returns in a Python list."""

import gymnasium as gym
import torch

from benchmarks.peers.network import ActorCritic, tune_torch
from benchmarks.workload import KeepGoing, Policy, Workload

ROLLOUT_STEPS = 128


def train(workload: Workload, keep_going: KeepGoing, threads: int = 1) -> Policy:
    tune_torch(threads)
    env = gym.make(workload.env_id)
    agent = ActorCritic(workload, env.observation_space, env.action_space)
    optimizer = torch.optim.Adam(agent.parameters(), workload.learning_rate, fused=True)

    @torch.no_grad()
    def bootstrap(obs: object) -> float:
        return agent.critic(torch.as_tensor(obs)[None]).item()

    obs, _ = env.reset(seed=0)
    steps = 0
    while True:
        log_probs, entropies, values, rewards, dones = [], [], [], [], []
        for _ in range(ROLLOUT_STEPS):
            policy, value = agent(torch.as_tensor(obs)[None])
            action = policy.sample()
            obs, reward, terminated, truncated, _ = env.step(action.item())
            log_probs.append(policy.log_prob(action))
            entropies.append(policy.entropy())
            values.append(value)
            rewards.append(float(reward) + (workload.gamma * bootstrap(obs) if truncated and not terminated else 0))
            dones.append(terminated or truncated)
            if dones[-1]:
                obs, _ = env.reset()

        returns, future = [], bootstrap(obs)
        for reward, done in zip(reversed(rewards), reversed(dones), strict=True):
            future = reward + (0 if done else workload.gamma * future)
            returns.append(future)
        errors = torch.tensor(returns[::-1]) - torch.cat(values)
        agent.descend(optimizer, agent.losses(torch.cat(log_probs), torch.cat(entropies), errors).mean())
        steps += ROLLOUT_STEPS
        if not keep_going(steps):
            return agent.greedy
