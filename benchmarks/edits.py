"""Edits that researchers make to a2c_vec.py, each as replacements in its text, and the suite that times them."""

import hashlib
import importlib.util
import sys
import uuid
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from a2c_runtime.settings.flags import read_flags
from benchmarks.harness import Contender, Sample
from benchmarks.suite import OURS, RoundSuite
from benchmarks.workload import Stopwatch
from examples import edits as examples

SCRIPT = Path(__file__).parents[1] / "a2c_vec.py"
WARM_UP = 3  # updates
PLAIN = {"hidden_sizes": (64, 64), "layer_norm": False, "num_steps": 128, "ent_coef": 0.0, "weight_decay": 0.0}


class Edit(NamedTuple):
    replacements: dict[str, str]
    env_id: str = "CartPole-v1"
    settings: dict[str, Any] = {}


POLICY = "        return self.actions(outputs, obs.mask), values"
ACTOR_OUTPUT = "nn.Linear(last, actions.output_size)"
HIDDEN_LAYER = "else [nn.Tanh()]"
BACKBONE = "        self.backbone = mlp(size, shared, args.layer_norm)\n"
MIDDLE = "middle, last = (size, *shared)[-1], (size, *hidden)[-1]"
FEATURES = "features = self.backbone(torch.cat([obs.vector, *seen], 1) if seen else obs.vector)"
TOTAL = "    total = policy_loss + args.vf_coef * value_loss\n"
NEXT_ROLLOUT = "            carry, steps, metrics = collect_and_update("
END_OF_UPDATE = "            run.end_update("
AGENT = "class Agent(nn.Module):"

SQUASHED = """
class Squashed:
    def __init__(self, mean, log_std):
        self.normal, self.mode = torch.distributions.Normal(mean, log_std.exp()), mean.tanh()

    def sample(self):
        return self.normal.sample().tanh()

    def log_prob(self, action):
        action = action.clamp(-0.999999, 0.999999)
        return (self.normal.log_prob(action.atanh()) - torch.log(1 - action.square() + 1e-6)).sum(1)

    def entropy(self):
        return self.normal.entropy().sum(1)
"""
BETA = """
class ScaledBeta:
    def __init__(self, outputs):
        self.beta = torch.distributions.Beta(*(nn.functional.softplus(outputs) + 1).chunk(2, 1))
        self.mode = 2 * self.beta.mean - 1

    def sample(self):
        return 2 * self.beta.sample() - 1

    def log_prob(self, action):
        return self.beta.log_prob(((action + 1) / 2).clamp(1e-6, 1 - 1e-6)).sum(1)

    def entropy(self):
        return self.beta.entropy().sum(1)
"""
TWO_HOT_LOSS = """    position = (returns.detach().clamp(-5, 4.999) + 5) * 2
    below, log_bins = position.floor().long()[:, None], bins.log_softmax(1)
    above_share = position - position.floor()
    chosen = (1 - above_share) * log_bins.gather(1, below)[:, 0] + above_share * log_bins.gather(1, below + 1)[:, 0]
    value_loss = -chosen
"""
RESNET = """
class Residual(nn.Sequential):
    def __init__(self, channels):
        super().__init__(*(m for _ in range(2) for m in (nn.ReLU(), nn.Conv2d(channels, channels, 3, padding=1))))

    def forward(self, x):
        return x + super().forward(x)


def cnn(channels, height, width):
    layers = []
    for filters in (16, 32, 32):
        layers += [nn.Conv2d(channels, filters, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
        layers += [Residual(filters), Residual(filters)]
        channels, height, width = filters, (height + 1) // 2, (width + 1) // 2
    return nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(channels * height * width, 512), nn.ReLU())
"""


def defining(code: str, before: str = AGENT) -> dict[str, str]:
    return {before: f"{code}\n\n{before}"}


def with_features(layers: str, features: str, size: int) -> dict[str, str]:
    """`features` are computed by `layers` before the actor's and the critic's own."""
    return {BACKBONE: f"        {layers}\n", FEATURES: f"features = {features}", MIDDLE: f"middle, last = {size}, 64"}


CATEGORICAL = "torch.distributions.Categorical"
EDITS = {
    "Categorical.log_prob": Edit(
        {
            "    log_probs = policy.log_prob(batch.action)": (
                f"    policy = {CATEGORICAL}(logits=policy.factors[0].logits[:, 0])\n"
                "    log_probs = policy.log_prob(batch.action[:, 0])"
            )
        }
    ),
    "Categorical with sample": Edit({POLICY: f"        return {CATEGORICAL}(logits=outputs), values"}),
    "tanh Gaussian with atanh": Edit(
        defining(SQUASHED) | {POLICY: "        return Squashed(outputs, self.actions.log_stds[0]), values"},
        "Pendulum-v1",
    ),
    "Beta policy": Edit(
        defining(BETA)
        | {
            POLICY: "        return ScaledBeta(outputs), values",
            ACTOR_OUTPUT: "nn.Linear(last, 2 * actions.output_size)",
        },
        "Pendulum-v1",
    ),
    "two-hot critic with gather": Edit(
        {
            "nn.Linear(last, 1)": "nn.Linear(last, 21)",
            "        values = values.reshape(": (
                "        bins, values = values, values.softmax(1) @ torch.linspace(-5, 5, 21)\n"
                "        if self.training:\n"
                "            return self.actions(outputs, obs.mask), values, bins\n"
                "        values = values.reshape("
            ),
            "    policy, values, _ = agent(batch.obs": "    policy, values, bins = agent(batch.obs",
            "    value_loss = (values - returns).square()\n": TWO_HOT_LOSS,
        }
    ),
    "embedding": Edit(
        with_features(
            "self.embedding = nn.Embedding(4 * 32, 4)",
            "self.embedding((obs.vector * 5 + 16).clamp(0, 31).long() + 32 * torch.arange(4)).flatten(1)",
            16,
        )
    ),
    "dropout": Edit({HIDDEN_LAYER: "else [nn.Tanh(), nn.Dropout(0.1)]"}),
    "BatchNorm": Edit({HIDDEN_LAYER: "else [nn.BatchNorm1d(after), nn.Tanh()]"}),
    "torch.optim.AdamW": Edit(
        {
            "Optimizer(agent).to(run.device)": "torch.optim.AdamW(agent.parameters(), args.learning_rate, eps=1e-5)",
            "optimizer.step(agent, args, rate_factor)": "optimizer.step()",
        }
    ),
    "entropy schedule in a float": Edit(
        {NEXT_ROLLOUT: f"            args.ent_coef = 0.01 * 0.999**run.update\n{NEXT_ROLLOUT}"}
    ),
    "adaptive rate in a float": Edit(
        {
            END_OF_UPDATE: (
                '            factor = 1.1 if metrics["losses/approx_kl"] < 0.01 else 1 / 1.1\n'
                "            args.learning_rate = min(max(args.learning_rate * factor, 1e-5), 1e-2) * (1 - 1e-9)\n"
                f"{END_OF_UPDATE}"
            )
        }
    ),
    "a batch mean": Edit({TOTAL: f'{TOTAL}    total = total + 0.5 * terms["approx_kl"].mean()\n'}),
    "GRUCell": Edit(with_features("self.cell = nn.GRUCell(size, 32)", "self.cell(obs.vector)", 32)),
    "nn.LSTM": Edit(with_features("self.lstm = nn.LSTM(size, 32)", "self.lstm(obs.vector[None])[0][0]", 32)),
    "small transformer": Edit(
        with_features(
            "self.tokens = nn.Parameter(torch.randn(2, size, 16))\n"
            "        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)",
            "self.block(obs.vector[..., None] * self.tokens[0] + self.tokens[1]).mean(1)",
            16,
        )
    ),
    "IMPALA's ResNet on small images": Edit(
        defining(RESNET, "class Network(nn.Module):"),
        "benchmarks.edits:Specks-v0",
        {"num_steps": 32, "update_epochs": 2, "num_minibatches": 2, "vector": "sync"},
    ),
}


class Specks(gym.Env):
    """Small images that cost next to nothing to make."""

    observation_space, action_space = gym.spaces.Box(0, 255, (3, 16, 16), np.uint8), gym.spaces.Discrete(4)
    images = np.random.default_rng(0).integers(256, size=(4, 3, 16, 16), dtype=np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.shown = 0
        return self.images[0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward, self.shown = float(action == self.shown), int(self.np_random.integers(4))
        return self.images[self.shown], reward, False, False, {}


gym.register("Specks-v0", f"{__name__}:Specks", max_episode_steps=100)


def edited_source(name: str) -> str:
    if name in examples.FLAGS:
        return examples.edited(name)
    source = SCRIPT.read_text(encoding="utf-8")
    for old, new in EDITS[name].replacements.items():
        if source.count(old) != 1:
            raise ValueError(f"a2c_vec.py has {source.count(old)} places for the edit {name!r} to replace {old!r}")
        source = source.replace(old, new)
    return source


def imported(source: str) -> ModuleType:
    path = Path(f"edited_{hashlib.sha256(source.encode()).hexdigest()[:8]}.py").resolve()
    if path.stem not in sys.modules:
        path.write_text(source, encoding="utf-8")
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec and spec.loader
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[path.stem]


def settings_of(name: str, script: ModuleType) -> dict[str, Any]:
    if name in examples.FLAGS:
        return read_flags(script.Args, examples.FLAGS[name].split())
    return {"algo": "ppo", "preset": False, **PLAIN, "env_id": EDITS[name].env_id, **EDITS[name].settings}


def speed(name: str, seconds: float, edited: bool = True, **overrides: Any) -> Sample:
    """Of whole updates, after the first few, in which a changing number is recorded a second time."""
    script = imported(edited_source(name) if edited else SCRIPT.read_text(encoding="utf-8"))
    settings = settings_of(name, script) | {"total_timesteps": 10**10, "eval_episodes": 0, "quiet": True, "threads": 1}
    stopwatch = Stopwatch(seconds)
    args = script.Args(**settings | overrides, run_dir=f"run-{uuid.uuid4().hex}")
    summary = script.train(args, callback=lambda run: run.update >= WARM_UP and not stopwatch(run.step)).summary
    return {"steps_per_second": stopwatch.steps_per_second, "eager_functions": summary["eager_functions"]}


def edits(quick: bool) -> RoundSuite:
    """Edited copies of the script on one thread, beside the same edit under --runner eager and the unedited file."""
    cells, eager, unedited = {}, "--runner eager", "unedited"
    for name in [*EDITS, *examples.FLAGS][: 2 if quick else None]:
        kwargs = {"name": name, "seconds": 0.2 if quick else 0.5}
        cells[name] = [
            Contender(OURS, "edits:speed", kwargs),
            Contender(eager, "edits:speed", kwargs | {"runner": "eager"}),
        ]
        if name in EDITS and not EDITS[name].settings:
            cells[name].append(Contender(unedited, "edits:speed", kwargs | {"edited": False}))
    return RoundSuite(cells, ["steps_per_second"], [(OURS, eager), (OURS, unedited)], rounds=2 if quick else 3)
