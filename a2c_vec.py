"""A2C, PPO and REINFORCE on a batch of Gymnasium envs. The whole algorithm is in this file.

Edit it as you would any PyTorch script. `train` captures the functions above it, which means that their
tensor operations are recorded once and replayed without Python. Pass --runner eager to debug them.

The estimators are in gae.py. In a2c_runtime are the loop that steps the envs (rollout.py), the action
distributions (actions.py), the running statistics (normalisers.py), and Adam and RMSprop (optimizer.py).
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from os import PathLike
from typing import Annotated, ClassVar, Literal, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor, nn

import gae
from a2c_runtime.agent.actions import Actions, Distribution
from a2c_runtime.agent.normalisers import ReturnScale, weighted_sums
from a2c_runtime.agent.observations import Features, Observations, Stored
from a2c_runtime.base.trees import map_leaves
from a2c_runtime.errors import UserError
from a2c_runtime.optimizer import Optimizer
from a2c_runtime.policy.policy import Policy, load_policy
from a2c_runtime.rollout import Outcomes
from a2c_runtime.run.run import Callback, EnvSource, Result, Run
from a2c_runtime.settings.flags import run_command
from a2c_runtime.settings.schema import Count, Fraction, Positive, Range, RunArgs, Weight

Estimator = Literal["gae", "n-step", "td", "monte-carlo"]


@dataclass(kw_only=True)
class Args(RunArgs):
    """Train an agent with A2C, PPO or REINFORCE. The defaults shown are A2C's; presets change them for some envs."""

    env_id: str = "CartPole-v1"
    """a Gymnasium id, or module:Env-v0 to import the module that registers it"""
    algo: Literal["a2c", "ppo", "reinforce"] = "a2c"
    """the algorithm"""
    total_timesteps: Count = 500_000
    """how many env steps to train for"""
    num_envs: Count = 16
    """envs stepped side by side"""
    num_steps: Count = 32
    """steps of each env in a rollout; whole episodes take the env's time limit instead"""

    hidden_sizes: tuple[Count, ...] = (64, 64)
    """widths of the hidden layers"""
    shared_backbone: bool = False
    """give actor and critic the same hidden layers; they always share a CNN"""
    log_std: Annotated[float, Range(-20, 20, "between -20 and 20")] = 0.0
    """log of the first standard deviation of continuous actions, in half-widths of the Box"""
    noise_correlation: Fraction = 0.0
    """how much of a continuous action's exploration noise carries over to the next step"""
    norm_obs: bool = True
    """standardise Box observations by their running mean and deviation"""
    norm_reward: bool = True
    """divide rewards by the running size of the return"""

    gamma: Fraction = 0.99
    """the discount"""
    advantage: Estimator = "gae"
    """how advantages are estimated"""
    value_target: Estimator | None = None
    """how the critic's targets are estimated; by default, as advantages are"""
    gae_lambda: Fraction = 0.95
    """GAE's lambda: 0 is one-step TD and 1 is the bootstrapped return"""
    n_step: Count = 5
    """the n of the n-step estimator"""
    norm_adv: bool = True
    """standardise each rollout's advantages"""

    ent_coef: Weight = 0.0
    """weight of the entropy bonus"""
    vf_coef: Weight = 0.5
    """weight of the critic's squared error"""
    clip_coef: Positive = 0.2
    """PPO: how far the probability ratio may move from 1"""
    clip_vloss: bool = False
    """PPO: also clip the change in value, by clip_coef"""
    target_kl: Positive | None = None
    """PPO: skip the remaining epochs once the approximate KL passes this"""
    update_epochs: Count = 1
    """passes over each rollout"""
    num_minibatches: Count = 1
    """optimizer steps in each pass"""

    optimizer: Literal["adam", "rmsprop"] = "rmsprop"
    """the optimizer"""
    learning_rate: Weight = 2e-3
    """the learning rate"""
    critic_learning_rate: Weight | None = None
    """the learning rate of the layers that only the critic uses; by default, learning_rate"""
    anneal_lr: bool = True
    """lower the learning rates linearly to 0"""
    max_grad_norm: Positive = 0.5
    """clip the gradient to this length"""

    algo_defaults: ClassVar = {
        "ppo": {
            "optimizer": "adam",
            "learning_rate": 5e-4,
            "num_steps": 128,
            "update_epochs": 10,
            "num_minibatches": 8,
        },
        "reinforce": {"optimizer": "adam", "learning_rate": 3e-3, "advantage": "monte-carlo"},
    }
    image_defaults: ClassVar = {"learning_rate": 3e-4}  # a CNN diverges at the rate that suits a small network


# The agent


def initialised(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2), bias_std: float = 0.0) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.normal_(layer.bias, std=bias_std)  # type: ignore[arg-type]
    return layer


def mlp(size: int, hidden_sizes: tuple[int, ...]) -> nn.Sequential:
    layers = []
    for before, after in pairwise((size, *hidden_sizes)):
        # With few inputs, the usual gain leaves tanh nearly linear, and with no bias the network is an odd function,
        # which values seldom are. Either one slows the critic enough to mislead the actor.
        gain = math.sqrt(max(2, after / before))
        layers += [initialised(nn.Linear(before, after), gain, bias_std=0.5), nn.Tanh()]
    return nn.Sequential(*layers)


def cnn(channels: int, height: int, width: int) -> nn.Sequential:
    """The DQN paper's network, with smaller kernels for images that it would shrink to nothing."""
    large = min(height, width) >= 36
    layers = []
    for filters, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(16, 4, 2), (32, 3, 2)]:
        layers += [initialised(nn.Conv2d(channels, filters, kernel, stride)), nn.ReLU()]
        channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
    return nn.Sequential(*layers, nn.Flatten(), initialised(nn.Linear(channels * height * width, 512)), nn.ReLU())


class Network(nn.Module):
    """From a batch of observations to the policy's logits and means, and the values."""

    def __init__(self, observations: Observations, actions: Actions, args: Args) -> None:
        super().__init__()
        self.bf16 = args.bf16
        self.cnns = nn.ModuleList(cnn(*shape) for shape in observations.image_shapes)
        size = observations.vector_size + 512 * len(self.cnns)
        hidden = args.hidden_sizes if observations.vector_size else ()  # a CNN has its own hidden layer
        shared, separate = (hidden, ()) if args.shared_backbone else ((), hidden)
        middle, last = (size, *shared)[-1], (size, *hidden)[-1]
        self.backbone = mlp(size, shared)
        self.actor = mlp(middle, separate).append(initialised(nn.Linear(last, actions.output_size), gain=0.01))
        self.critic = None
        if args.algo != "reinforce":
            self.critic = mlp(middle, separate).append(initialised(nn.Linear(last, 1), gain=1.0))

    def forward(self, obs: Features) -> tuple[Tensor, Tensor | None]:
        with torch.autocast(obs.vector.device.type, torch.bfloat16) if self.bf16 and self.training else nullcontext():
            seen = [network(image).float() for network, image in zip(self.cnns, obs.images, strict=True)]
        features = self.backbone(torch.cat([obs.vector, *seen], 1) if seen else obs.vector)
        return self.actor(features), self.critic(features) if self.critic else None


NetworkSource = Callable[[Observations, Actions, Args], nn.Module] | nn.Module


class Agent(nn.Module):
    """A network between the env's spaces. Its values are in units of `return_scale`."""

    def __init__(self, observation_space: Space, action_space: Space, args: Args, network: NetworkSource) -> None:
        super().__init__()
        self.observations = Observations(observation_space, args.norm_obs)
        self.actions = Actions(action_space, args.log_std)
        self.network = network if isinstance(network, nn.Module) else network(self.observations, self.actions, args)
        self.return_scale = ReturnScale(args.num_envs)
        self.has_critic = args.algo != "reinforce"

    def forward(self, obs: Stored) -> tuple[Distribution, Tensor]:
        outputs, values = self.network(self.observations(obs))
        values = values.reshape(outputs.shape[0]) if self.has_critic else outputs.new_zeros(outputs.shape[0])
        return self.actions(outputs, obs.mask), values


# Acting, and judging a rollout. Capture drops whatever a result does not need, so acting skips the critic.


@torch.no_grad()
def act(agent: Agent, obs: Stored, noise: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    action = agent(obs)[0].sample(noise)
    return action, agent.actions.to_env(action)


@torch.no_grad()
def assess(agent: Agent, args: Args, obs: Stored, actions: Tensor) -> tuple[Tensor, Tensor | None]:
    """Values, and for PPO the actions' log-probabilities, before the update changes them."""
    policy, values = agent(obs)
    return values, policy.log_prob_and_entropy(actions)[0] if args.algo == "ppo" else None


class Targets(NamedTuple):
    """One entry for each of the rollout's T * N steps."""

    advantages: Tensor
    returns: Tensor
    values: Tensor
    log_probs: Tensor | None
    valid: Tensor  # 0 where the step was a reset and not a transition


class Sums(NamedTuple):
    """Sums over a rollout's valid steps, which ranks can add up."""

    steps: Tensor
    advantages: Tensor  # and of their squares
    observations: Tensor | None  # these two are for the normalisers
    returns: Tensor | None


def estimate(
    agent: Agent, args: Args, obs: Stored, outcomes: Outcomes, all_values: Tensor, log_probs: Tensor | None
) -> tuple[Targets, Sums]:
    """Advantages and value targets. `all_values` has the steps' own values first and those they led to last."""
    rewards, terminated, truncated, valid = outcomes
    steps, envs = rewards.shape
    values, next_values = all_values.view(-1, envs)[:steps], all_values.view(-1, envs)[-steps:]
    scaled = rewards / agent.return_scale.scale if args.norm_reward else rewards

    def advantages_by(estimator: Estimator) -> Tensor:
        inputs = scaled, values, next_values, terminated, truncated, args.gamma
        if estimator == "n-step":
            return gae.n_step(*inputs, args.n_step)
        return gae.gae(*inputs, {"gae": args.gae_lambda, "td": 0.0, "monte-carlo": 1.0}[estimator])

    advantages = advantages_by(args.advantage)
    returns = values + (advantages_by(args.value_target) if args.value_target else advantages)
    log_probs = None if log_probs is None else log_probs[: steps * envs]
    targets = Targets(*map_leaves(torch.flatten, (advantages, returns, values, log_probs, valid)))
    return targets, Sums(
        valid.double().sum(),
        weighted_sums(targets.advantages[:, None], targets.valid),
        agent.observations.measure(obs, targets.valid),
        agent.return_scale.measure(rewards, terminated | truncated, valid, args.gamma) if args.norm_reward else None,
    )


def standardise(advantages: Tensor, sums: Sums) -> Tensor:
    """To mean 0 and deviation 1 over the valid steps."""
    mean = sums.advantages[0] / sums.steps.clamp(min=1)
    variance = (sums.advantages[1] - sums.steps * mean.square()).clamp(min=0) / (sums.steps - 1).clamp(min=1)
    return (advantages - mean.float()) / (variance.sqrt().float() + 1e-8)


def update_normalisers(agent: Agent, sums: Sums) -> None:
    """Only after an update, so that it sees observations as the rollout saw them."""
    agent.observations.update(sums.observations, sums.steps)
    if sums.returns is not None:
        agent.return_scale.update(sums.returns, sums.steps)


# Learning


class Batch(NamedTuple):
    obs: Stored
    actions: Tensor
    targets: Targets


def select(batch: Batch, rows: Tensor) -> Batch:
    return map_leaves(lambda tensor: tensor.index_select(0, rows), batch)


def loss(agent: Agent, args: Args, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of each sample, and the terms to log. All are [B]."""
    advantages, returns, old_values, old_log_probs, _ = batch.targets
    policy, values = agent(batch.obs)
    log_probs, entropy = policy.log_prob_and_entropy(batch.actions)
    value_loss = (values - returns).square()
    terms = {}
    if old_log_probs is None:  # A2C and REINFORCE
        policy_loss = -advantages * log_probs
    else:  # PPO
        log_ratio = log_probs - old_log_probs
        ratio = log_ratio.exp()
        policy_loss = -torch.min(advantages * ratio, advantages * ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef))
        if args.clip_vloss:
            clipped = old_values + (values - old_values).clamp(-args.clip_coef, args.clip_coef)
            value_loss = torch.max(value_loss, (clipped - returns).square())
        terms = {"approx_kl": ratio - 1 - log_ratio, "clipfrac": ((ratio - 1).abs() > args.clip_coef).float()}
    total = policy_loss + args.vf_coef * value_loss
    if args.ent_coef:
        total = total - args.ent_coef * entropy
    return total, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, **terms}


class Totals(NamedTuple):
    """Sums over a batch's valid samples, so that tiles of it, and ranks, can be added up."""

    gradient: Tensor
    steps: Tensor
    terms: dict[str, Tensor]


def gradient(agent: Agent, args: Args, optimizer: Optimizer, batch: Batch) -> Totals:
    agent.train()
    try:
        total, terms = loss(agent, args, batch)
    finally:
        agent.eval()
    valid = batch.targets.valid
    if total.shape != valid.shape:
        raise UserError(f"the loss has shape {list(total.shape)}, not one entry a sample: a term has been broadcast")
    terms = {name: (term.detach() * valid).sum() for name, term in terms.items()}
    return Totals(optimizer.gradient((total * valid).sum()), valid.sum(), terms)


def step(args: Args, optimizer: Optimizer, summed: Tensor, count: Tensor, steps_done: Tensor) -> tuple[Tensor, Tensor]:
    """Clip the mean gradient and follow it. Returns its length before clipping, and the learning rate."""
    count = count.clamp(min=1)
    norm = summed.square().sum().sqrt() / count
    rate_factor = (1 - steps_done / args.total_timesteps if args.anneal_lr else torch.ones_like(steps_done)).float()
    optimizer.step(summed * ((args.max_grad_norm / (norm + 1e-6)).clamp(max=1) / count), rate_factor)
    return norm, args.learning_rate * rate_factor


def explained_variance(targets: Targets) -> Tensor:
    def variance(x: Tensor) -> Tensor:
        mean = (x * targets.valid).sum() / targets.valid.sum()
        return ((x - mean).square() * targets.valid).sum()

    return 1 - variance(targets.returns - targets.values) / variance(targets.returns)


def train(
    args: Args, env: EnvSource = None, callback: Callback | None = None, network: NetworkSource = Network
) -> Result:
    """Train on args.env_id, or on `env`: a VectorEnv or a function that makes one env.

    `callback(run)` is called after each update, and stops the run by returning True.
    """
    with Run(args, env, callback) as run:
        args, capture = run.args, run.capture
        if args.algo == "reinforce" and {args.advantage, args.value_target} - {"monte-carlo", None}:
            raise UserError("REINFORCE has no critic to bootstrap from: leave out --advantage and --value-target")
        agent = Agent(run.observation_space, run.action_space, args, network).to(run.device)
        rate = args.learning_rate
        critic_rate = rate if args.critic_learning_rate is None else args.critic_learning_rate
        optimizer = Optimizer(agent, args.optimizer, lambda name: critic_rate if "critic" in name else rate)
        whole_episodes = "monte-carlo" in (args.advantage, args.value_target)
        rollout = run.start(agent, optimizer, whole_episodes, args.noise_correlation)

        fast_act = capture(act, agent)
        fast_assess = capture(assess, agent, args)
        fast_estimate = capture(estimate, agent, args)
        fast_standardise = capture(standardise)
        fast_select = capture(select)
        fast_gradient = capture(gradient, agent, args, optimizer)
        fast_step = capture(step, args, optimizer)
        fast_update_normalisers = capture(update_normalisers, agent)
        fast_explained_variance = capture(explained_variance)

        def metrics() -> dict[str, Tensor | float]:
            count = max(float(totals.steps), 1)
            logged: dict = {f"losses/{name}": float(total) / count for name, total in totals.terms.items()}
            if agent.has_critic:
                logged["losses/explained_variance"] = fast_explained_variance(targets)
            return logged | {"losses/grad_norm": grad_norm, "charts/learning_rate": learning_rate}

        while run.going():
            rollout.collect(fast_act)  # num_steps times: act on the observations, then envs.step
            values, log_probs = fast_assess(rollout.all_obs, rollout.all_actions)
            targets, sums = fast_estimate(rollout.obs, rollout.outcomes, values, log_probs)
            run.ranks.add_up(sums)
            if args.norm_adv:
                targets = targets._replace(advantages=fast_standardise(targets.advantages, sums))
            batch = Batch(rollout.obs, rollout.actions, targets)

            for _ in range(args.update_epochs):
                for rows in run.minibatches:  # shuffled row numbers, or None for the whole batch
                    totals = fast_gradient(batch if rows is None else fast_select(batch, rows))
                    run.ranks.add_up(totals)
                    grad_norm, learning_rate = fast_step(totals.gradient, totals.steps, run.steps)
                if args.algo == "ppo" and args.target_kl and totals.terms["approx_kl"] > args.target_kl * totals.steps:
                    break

            if sums.observations is not None or sums.returns is not None:
                fast_update_normalisers(sums)
            run.end_update(sums.steps, metrics)
    return run.result


def load(run_dir: str | PathLike, network: NetworkSource = Network) -> Policy:
    """The policy in a run folder or checkpoint file. It needs no env, only the network that it was trained with."""
    return load_policy(run_dir, Args, lambda *spaces_and_args: Agent(*spaces_and_args, network))  # type: ignore[call-arg]


def main() -> None:
    run_command(Args, train)


if __name__ == "__main__":
    main()
