"""A2C, PPO and REINFORCE on a batch of Gymnasium envs. The whole algorithm is in this file, in the order that it runs.

Edit it as you would any PyTorch script. `train` captures the functions above it: their tensor operations are recorded
and replayed as machine code, with the results that PyTorch would give. Pass --runner eager to debug them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from os import PathLike
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor, nn

import a2c_runtime as rt
import gae
from a2c_runtime import Actions, Distribution, Observations, Ranks, Stored, map_leaves
from a2c_runtime.settings.schema import Count, Fraction, Positive, Range, RunArgs, Weight

Estimator = Literal["gae", "n-step", "td", "monte-carlo"]
Memory = Tensor | None
Metrics = dict[str, Tensor]


@dataclass(kw_only=True)
class Args(RunArgs):
    """Train an agent with A2C, PPO or REINFORCE."""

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
    layer_norm: bool = False
    """normalise the hidden layers, and give them SiLU in place of tanh"""
    shared_backbone: bool = False
    """give actor and critic the same hidden layers; they always share a CNN"""
    memory: Literal["none", "gru", "lstm"] = "none"
    """a recurrent layer after the hidden layers"""
    memory_size: Count = 64
    """its width"""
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
    final_ent_coef: Weight | None = None
    """move ent_coef linearly to this by the end of the run"""
    vf_coef: Weight = 0.5
    """weight of the critic's squared error"""
    clip_coef: Positive = 0.2
    """PPO: how far the probability ratio may move from 1"""
    final_clip_coef: Weight | None = None
    """PPO: move clip_coef linearly to this by the end of the run"""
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
    weight_decay: Weight = 0.0
    """shrink weight matrices by this times the learning rate at each step, as AdamW does"""
    anneal_lr: bool = True
    """lower the learning rates linearly to 0"""
    max_grad_norm: Positive = 0.5
    """clip the gradient to this length"""

    algo_defaults: ClassVar = {
        "ppo": dict(optimizer="adam", learning_rate=5e-4, num_steps=128, update_epochs=10, num_minibatches=8),
        "reinforce": dict(optimizer="adam", learning_rate=3e-3, advantage="monte-carlo"),
    }
    image_defaults: ClassVar = {"learning_rate": 3e-4}  # a CNN diverges at the rate that suits a small network

    def derived_defaults(self, env: rt.EnvFacts) -> dict[str, Any]:
        """What takes the place of those defaults once the env is known, unless there is a preset."""
        size, few = env.continuous_actions, env.continuous_actions < 4  # many noisy actions need steadier gradients
        ppo, batch = self.algo == "ppo", 2 ** round(math.log2(4 * math.sqrt(self.total_timesteps)))
        rate = round((min(1, 24 / env.observation_size) ** (1 / 3) if size else 1) / 1000, 5)
        own: dict[str, Any] = {} if size else dict(ent_coef=0.01 if ppo else 0.03)
        own |= dict(optimizer="adam", learning_rate=rate, weight_decay=0.3, layer_norm=True) if ppo or size else {}
        own |= dict(num_steps=max(16, min(2048 if few else 4096, batch) // self.num_envs)) if ppo else {}
        own |= dict(learning_rate=round(0.3 * rate, 5)) if ppo and size == 1 and batch > 2048 else {}
        if size and not ppo:  # one step for each rollout leaves the critic behind, unless it is quick or they are long
            longer = dict(learning_rate=2 * rate, num_steps=64 if batch > 2048 else 32)
            own |= longer if few else dict(critic_learning_rate=4 * rate, weight_decay=0.1)
        if size:
            own |= dict(hidden_sizes=(128, 128), gae_lambda=0.95 if few else 0.9)
            own |= dict(gamma=round(min(0.99, max(0.95, 1 - 2 / (env.time_limit or math.inf))), 3))
            own |= dict(log_std=-round(min(1.3, max(0.8, size * min(1, env.action_half_width) ** 2 / 6)), 1))
        return {} if env.has_images or self.memory != "none" or self.algo == "reinforce" else own


# The agent


def initialised(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2), bias_std: float = 0.0) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.normal_(layer.bias, std=bias_std)  # type: ignore[arg-type]
    return layer


def mlp(size: int, hidden_sizes: tuple[int, ...], layer_norm: bool = False) -> nn.Sequential:
    layers = []
    for before, after in pairwise((size, *hidden_sizes)):
        # With few inputs, the usual gain leaves tanh nearly linear, and with no bias the network is an odd function,
        # which values seldom are. Either one slows the critic enough to mislead the actor.
        layers.append(initialised(nn.Linear(before, after), gain=math.sqrt(max(2, after / before)), bias_std=0.5))
        layers += [nn.LayerNorm(after, elementwise_affine=False), nn.SiLU()] if layer_norm else [nn.Tanh()]
    return nn.Sequential(*layers)


def cnn(channels: int, height: int, width: int) -> nn.Sequential:
    """The DQN paper's network, with smaller kernels for images that it would shrink to nothing."""
    large, layers = min(height, width) >= 36, []
    for filters, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(16, 4, 2), (32, 3, 2)]:
        layers += [initialised(nn.Conv2d(channels, filters, kernel, stride)), nn.ReLU()]
        channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
    return nn.Sequential(*layers, nn.Flatten(), initialised(nn.Linear(channels * height * width, 512)), nn.ReLU())


class Network(nn.Module):
    """From a batch of observations to the policy's logits and means, and the values."""

    def __init__(self, observations: Observations, actions: Actions, args: Args) -> None:
        super().__init__()
        self.cnns = nn.ModuleList(cnn(*shape) for shape in observations.image_shapes)
        size = observations.vector_size + 512 * len(self.cnns)
        hidden = args.hidden_sizes if observations.vector_size else ()  # a CNN has its own hidden layer
        shared, separate = (hidden, ()) if args.shared_backbone else ((), hidden)
        middle, last = (size, *shared)[-1], (size, *hidden)[-1]
        self.backbone = mlp(size, shared, args.layer_norm)
        layers = partial(mlp, middle, separate, args.layer_norm)
        self.actor = layers().append(initialised(nn.Linear(last, actions.output_size), gain=0.01))
        self.critic = None if args.algo == "reinforce" else layers().append(initialised(nn.Linear(last, 1), gain=1.0))

    def forward(self, obs: rt.Features) -> tuple[Tensor, Tensor | None]:
        seen = [network(image) for network, image in zip(self.cnns, obs.images, strict=True)]
        features = self.backbone(torch.cat([obs.vector, *seen], 1) if seen else obs.vector)
        return self.actor(features), None if self.critic is None else self.critic(features)


class RecurrentNetwork(Network):
    """The same, with a GRU or an LSTM before each output layer. Any network with a `memory_size` is recurrent."""

    def __init__(self, observations: Observations, actions: Actions, args: Args) -> None:
        super().__init__(observations, actions, args)
        widths: Any = [layers.pop(-1).in_features for layers in (self.actor, self.critic) if layers is not None]
        cell, size = nn.GRUCell if args.memory == "gru" else nn.LSTMCell, args.memory_size
        self.actor_cell = cell(widths[0], size)
        self.actor_output = initialised(nn.Linear(size, actions.output_size), gain=0.01)
        self.critic_cell = cell(widths[1], size) if widths[1:] and not args.shared_backbone else None
        self.critic_output = initialised(nn.Linear(size, 1), gain=1.0) if widths[1:] else None
        for layer in filter(None, (self.actor_cell, self.critic_cell)):  # so that memory lasts before it is learned
            nn.init.constant_(layer.bias_hh[size : 2 * size], 2.0)  # the gate that keeps the old state
        self.memory_size = size * (2 if args.memory == "lstm" else 1) * (2 if self.critic_cell else 1)

    def forward(self, obs: rt.Features, memory: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:  # type: ignore[override]
        cells = [self.actor_cell, self.critic_cell] if self.critic_cell else [self.actor_cell]
        states = []  # each cell's output, and with an LSTM its inner state
        for cell, x, own in zip(cells, super().forward(obs), memory.chunk(len(cells), 1), strict=False):
            states.append(cell(x, own.chunk(2, 1)) if isinstance(cell, nn.LSTMCell) else [cell(x, own)])
        values = self.critic_output(states[-1][0]) if self.critic_output else None
        return self.actor_output(states[0][0]), values, torch.cat([part for state in states for part in state], 1)


NetworkSource = Callable[[Observations, Actions, Args], nn.Module] | nn.Module


class Agent(nn.Module):
    """A network between the env's spaces. Its values are in units of `return_scale`."""

    def __init__(self, observation_space: Space, action_space: Space, args: Args, network: NetworkSource) -> None:
        super().__init__()
        self.observations = Observations(observation_space, args.norm_obs)
        self.actions = Actions(action_space, args.log_std)
        network = RecurrentNetwork if network is Network and args.memory != "none" else network
        self.network = network if isinstance(network, nn.Module) else network(self.observations, self.actions, args)
        self.return_scale = rt.ReturnScale()
        self.has_critic, self.memory_size = args.algo != "reinforce", getattr(self.network, "memory_size", 0)
        self.shares_trunk = bool(args.shared_backbone or self.observations.image_shapes) and not self.memory_size

    def forward(self, obs: Stored, memory: Memory = None, clears: Memory = None) -> tuple[Distribution, Tensor, Memory]:
        """With `clears`, `obs` is sequences, step by step. They start from `memory`, cleared after the steps marked."""
        features = self.observations(obs)
        if memory is None:
            outputs, values = self.network(features)
        elif clears is None:
            outputs, values, memory = self.network(features, memory)
        else:
            outputs, values, memory = rt.unroll(self.remember, memory, (features, clears))
        values = values.reshape(outputs.shape[0]) if self.has_critic else outputs.new_zeros(outputs.shape[0])
        return self.actions(outputs, obs.mask), values, memory  # any of torch.distributions will do as the policy

    def remember(self, memory: Tensor, inputs: tuple[rt.Features, Tensor]) -> tuple[Tensor, tuple]:
        outputs, values, memory = self.network(inputs[0], memory)
        return torch.where(inputs[1][:, None], 0, memory), (outputs, values, memory)


# Stepping the envs. Capture drops whatever a result does not need, so acting skips a separate critic.


class Carry(NamedTuple):
    """Passes from step to step, and from rollout to rollout."""

    obs: Stored
    memory: Memory
    noise: Tensor | None  # for exploration that drifts
    earned: Tensor  # the discounted sum of the episode's rewards so far


class Step(NamedTuple):
    """Add a field, and it is stored as [T, N, ...]."""

    obs: Stored
    memory: Memory
    action: Tensor
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor  # False where the step was a reset and not a transition
    first: Tensor  # whether the next observation begins an episode
    final_obs: Stored | None  # only from envs that reset in the same step
    judged: tuple[Tensor, Tensor] | None  # the value and the action's log-probability, if acting all but gave them
    earned: Tensor


def first_carry(agent: Agent, args: Args, envs: rt.TensorEnvs) -> Carry:
    zeros = torch.zeros(envs.count, device=envs.device)
    memory = zeros.new_zeros(envs.count, agent.memory_size) if agent.memory_size else None
    noise = zeros.new_empty(envs.count, agent.actions.action_size).normal_() if args.noise_correlation else None
    return Carry(envs.reset(), memory, noise, zeros)


@torch.no_grad()
def env_step(agent: Agent, args: Args, envs: rt.TensorEnvs, carry: Carry) -> tuple[Carry, Step]:
    policy, value, memory = agent(carry.obs, carry.memory)
    if (noise := carry.noise) is not None:  # still standard normal at each step
        noise = args.noise_correlation * noise + (1 - args.noise_correlation**2) ** 0.5 * torch.randn_like(noise)
    action = policy.sample() if noise is None else rt.sample_with(policy, noise)
    out = envs.step(agent.actions.to_env(action))  # numbers from the env's info are out.info["cost"] and so on
    earned = args.gamma * carry.earned + out.reward
    ends = out.terminated, out.truncated, out.valid, out.first, out.final_obs
    judged = (value, policy.log_prob(action)) if agent.shares_trunk else None
    step = Step(carry.obs, carry.memory, action, out.reward, *ends, judged, earned)
    memory = None if memory is None else torch.where(out.first[:, None], 0, memory)
    return Carry(out.obs, memory, noise, torch.where(out.first, 0, earned)), step


def flat(tree: Any) -> Any:
    """From [T, N, ...] to [T * N, ...]."""
    return map_leaves(lambda tensor: tensor.flatten(0, 1), tree)


# Advantages


class Targets(NamedTuple):
    advantages: Tensor
    returns: Tensor
    values: Tensor
    log_probs: Tensor | None  # of the actions, before the update: for PPO


@torch.no_grad()
def estimate(agent: Agent, args: Args, ranks: Ranks, steps: Step, carry: Carry) -> tuple[Targets, Metrics]:
    valid, judged, memories = steps.valid, steps.judged, None if steps.memory is None else steps.memory[0]
    if judged is None:
        policy, values, memories = agent(flat(steps.obs), memories, flat(steps.first))
        judged = values.view_as(valid), policy.log_prob(flat(steps.action)).view_as(valid)
    values, log_probs = judged[0], judged[1] if args.algo == "ppo" else None
    if steps.final_obs is None:
        next_values = torch.cat([values[1:], agent(carry.obs, carry.memory)[1][None]])
    else:
        next_values = agent(flat(steps.final_obs), memories)[1].view_as(values)
    rewards = agent.return_scale(steps.reward) if args.norm_reward else steps.reward

    def advantages_by(estimator: Estimator) -> Tensor:
        inputs = rewards, values, next_values, steps.terminated, steps.truncated | ~valid, args.gamma
        if estimator == "n-step":
            return gae.n_step(*inputs, args.n_step) * valid
        return gae.gae(*inputs, {"gae": args.gae_lambda, "td": 0.0, "monte-carlo": 1.0}[estimator]) * valid

    advantages = advantages_by(args.advantage)
    returns = values + (advantages_by(args.value_target) if args.value_target else advantages)
    errors, spread = (mean((x - mean(x, valid)).square(), valid) for x in (returns - values, returns))
    metrics = {"losses/explained_variance": 1 - errors / spread} if agent.has_critic else {}
    advantages = standardise(advantages, valid, ranks) if args.norm_adv else advantages
    return Targets(advantages, returns, values, log_probs), metrics


def mean(x: Tensor, valid: Tensor) -> Tensor:
    """Over the valid steps. A scalar is its own mean."""
    if x.ndim and x.shape != valid.shape:
        raise rt.UserError(f"a term has shape {list(x.shape)}, not one entry a sample: it has been broadcast")
    return (x * valid).sum() / valid.sum().clamp(min=1) if x.ndim else x


def standardise(advantages: Tensor, valid: Tensor, ranks: Ranks) -> Tensor:
    """To mean 0 and deviation 1 over the valid steps of all ranks."""
    count, total = ranks.add_up(valid.float().sum(), (advantages * valid).sum())
    centred = (advantages - total / count.clamp(min=1)) * valid
    deviation = (ranks.add_up(centred.square().sum())[0] / (count - 1).clamp(min=1)).sqrt()
    return torch.where(count > 1, centred / (deviation + 1e-8), advantages)


# Learning


def scheduled(first: float, final: float | None, progress: Tensor) -> Any:
    return first if final is None else first + (final - first) * progress


def loss(agent: Agent, args: Args, batch: Step, targets: Targets, progress: Tensor) -> tuple[Tensor, Metrics]:
    """The loss and the terms to log. Each is [B], with an entry for each sample, or a scalar."""
    advantages, returns, old_values, old_log_probs = targets
    policy, values, _ = agent(batch.obs, batch.memory, batch.first)
    log_probs = policy.log_prob(batch.action)
    entropy = rt.entropy_of(policy, log_probs)
    returns = torch.where(batch.valid, returns, values.detach())  # a reset has no value error, and no advantage
    value_loss = (values - returns).square()
    if old_log_probs is None:  # A2C and REINFORCE
        policy_loss, terms = -advantages * log_probs, {}
    else:  # PPO
        log_ratio = (log_probs - old_log_probs).clamp(max=20)  # or a very sure policy's ratio could overflow
        ratio, clip = log_ratio.exp(), scheduled(args.clip_coef, args.final_clip_coef, progress)
        policy_loss = -torch.min(advantages * ratio, advantages * ratio.clamp(1 - clip, 1 + clip))
        if args.clip_vloss:
            clipped = old_values + (values - old_values).clamp(-clip, clip)
            value_loss = torch.max(value_loss, (clipped - returns).square())
        terms = {"approx_kl": ratio - 1 - log_ratio, "clipfrac": ((ratio - 1).abs() > clip).float()}
    total = policy_loss + args.vf_coef * value_loss
    if args.ent_coef or args.final_ent_coef:
        total = total - scheduled(args.ent_coef, args.final_ent_coef, progress) * entropy
    return total, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, **terms}


class Optimizer(nn.Module):
    """The steps of torch.optim's Adam and RMSprop, without the second that importing them takes."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.first = dict(agent.named_parameters())  # a callback may replace one, but one that it adds is not trained
        size = sum(parameter.numel() for parameter in self.first.values())
        self.mean, self.square = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.zeros(size))
        self.steps = nn.Buffer(torch.zeros((), dtype=torch.float64))

    @torch.no_grad()
    def step(self, agent: Agent, args: Args, rate_factor: Tensor) -> None:
        named = self.first | {name: p for name, p in agent.named_parameters() if name in self.first}
        gradient = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in named.values()])
        if args.optimizer == "adam":
            self.steps.add_(1)
            mean = self.mean.lerp_(gradient, 0.1) * (1 / (1 - 0.9**self.steps))
            square = self.square.lerp_(gradient.square(), 0.001) * (1 / (1 - 0.999**self.steps))
        else:
            mean, square = gradient, self.square.lerp_(gradient.square(), 0.01)
        changes = (mean / (square.sqrt() + 1e-5)).split([p.numel() for p in named.values()])
        critic_rate = args.learning_rate if args.critic_learning_rate is None else args.critic_learning_rate
        for (name, p), change in zip(named.items(), changes, strict=True):
            if p.grad is not None:  # or it is frozen
                change = change.view_as(p) + args.weight_decay * p if args.weight_decay and p.ndim > 1 else change
                p.sub_(change.view_as(p) * (rate_factor * (critic_rate if "critic" in name else args.learning_rate)))


def minibatches(count: int, args: Args, device: torch.device) -> Sequence[Tensor | None]:
    """Shuffled row numbers, or None for all the rows as they lie."""
    return [None] if (parts := args.num_minibatches) == 1 else torch.randperm(count, device=device).tensor_split(parts)


def learn(
    agent: Agent, args: Args, optimizer: Optimizer, ranks: Ranks, done: Tensor, rollout: tuple, rows: Tensor | None
) -> Metrics:
    """One step of the optimizer, on some rows of the rollout or on all. `done` is the run's step count."""
    if agent.memory_size:  # a minibatch is some envs' whole sequences, with the memory that they began with
        steps, targets = map_leaves(lambda tensor: tensor if rows is None else tensor[:, rows], rollout)
        batch, targets = flat(steps)._replace(memory=steps.memory[0]), flat(targets)
    else:
        batch, targets = map_leaves(lambda tensor: tensor if rows is None else tensor[rows], flat(rollout))
    progress = (done / args.total_timesteps).float()
    agent.train()
    total, terms = loss(agent, args, batch, targets, progress)
    agent.eval()
    mean(total, batch.valid).backward()
    metrics = {f"losses/{name}": mean(term.detach(), batch.valid) for name, term in terms.items()}
    metrics = ranks.average(agent, metrics, batch.valid)
    metrics["losses/grad_norm"] = nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    rate_factor = 1 - progress if args.anneal_lr else torch.ones_like(progress)
    optimizer.step(agent, args, rate_factor)
    agent.zero_grad()
    return metrics | {"charts/learning_rate": args.learning_rate * rate_factor}


def update_normalisers(agent: Agent, args: Args, ranks: Ranks, steps: Step) -> None:
    """After an update, so that it sees observations as the rollout saw them; but before the first, in any units."""
    if args.norm_obs:
        agent.observations.update(flat(steps.obs), flat(steps.valid), ranks.add_up)
    if args.norm_reward:
        agent.return_scale.update(steps.reward, steps.earned, steps.valid, args.gamma, ranks.add_up)


def train(
    args: Args,
    env: rt.EnvSource = None,
    callback: rt.Callback | None = None,
    network: NetworkSource = Network,
    eval_env: rt.EnvSource = None,
) -> rt.Result:
    """Train on args.env_id, or on `env`: a VectorEnv or a function that makes one env.
    Each `callback(run)` is called after each update, and stops the run by returning True. Evaluation uses `eval_env`.
    """
    with rt.Run(args, env, callback, eval_env) as run:
        args, capture, ranks = run.args, run.capture, run.ranks
        if args.algo == "reinforce" and {args.advantage, args.value_target} - {"monte-carlo", None}:
            raise rt.UserError("REINFORCE has no critic to bootstrap from: leave out --advantage and --value-target")
        agent = Agent(run.observation_space, run.action_space, args, network).to(run.device)
        optimizer = Optimizer(agent).to(run.device)
        whole_episodes = "monte-carlo" in (args.advantage, args.value_target)
        envs = run.start(agent, optimizer, whole_episodes)

        # What is handed to capture, or to run.keep(name=thing), is saved and resumed with the run.
        until = envs.are_done if whole_episodes else None
        collect = capture.scan(env_step, agent, args, envs, length=run.num_steps, until=until)
        fast_estimate = capture(estimate, agent, args, ranks)
        fast_learn = capture(learn, agent, args, optimizer, ranks, run.steps)
        fast_update_normalisers = capture(update_normalisers, agent, args, ranks)

        def update(steps: Step, carry: Carry, is_first: bool) -> Metrics:
            if is_first and (args.norm_obs or args.norm_reward):  # which outdates what was judged while acting
                fast_update_normalisers(steps)
            targets, scores = fast_estimate(steps._replace(judged=None) if is_first else steps, carry)
            for _ in range(args.update_epochs):
                for rows in minibatches(envs.count * (1 if agent.memory_size else run.num_steps), args, run.device):
                    metrics = fast_learn((steps, targets), rows)
                if args.algo == "ppo" and args.target_kl and metrics["losses/approx_kl"] > args.target_kl:
                    break
            if not is_first and (args.norm_obs or args.norm_reward):
                fast_update_normalisers(steps)
            return metrics | scores

        collect_and_update, carry = capture.join(collect, update), None  # on a GPU, they can be one graph
        while run.going():
            if carry is None or whole_episodes:
                carry = first_carry(agent, args, envs)
            carry, steps, metrics = collect_and_update(carry, run.update == 0)  # env_step num_steps times, then update
            run.end_update(steps, metrics)
    return run.result


def load(run_dir: str | PathLike, network: NetworkSource = Network) -> rt.Policy:
    """The policy in a run folder or checkpoint file. It needs no env, only the network that it was trained with."""
    return rt.load_policy(run_dir, Args, lambda *spaces_and_args: Agent(*spaces_and_args, network))  # type: ignore[call-arg]


def main() -> None:
    rt.run_command(Args, train)


if __name__ == "__main__":
    main()
