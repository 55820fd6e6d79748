"""The work that every contender in a speed cell does, and how its speed is taken."""

import pkgutil
import runpy
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KeepGoing = Callable[[int], bool]
Policy = Callable[[Any], Any]


@dataclass(frozen=True)
class Workload:
    """Separate tanh actor and critic of two hidden layers (a shared Nature CNN for Atari), Adam, no normalisers.

    With `memory`, a GRU or an LSTM takes the place of each second layer.
    """

    env_id: str = "CartPole-v1"
    num_envs: int = 16
    num_steps: int = 32
    width: int = 64
    algo: str = "a2c"
    learning_rate: float = 1e-3
    gamma: float = 0.99
    gae_lambda: float = 0.95
    ent_coef: float = 0.01
    vf_coef: float = 0.5
    max_grad_norm: float = 0.5
    clip_coef: float = 0.2
    memory: str = "none"
    layers: tuple[int, ...] = ()  # in place of two of `width`

    @property
    def hidden_sizes(self) -> tuple[int, ...]:
        return self.layers or (self.width, self.width)

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def update_epochs(self) -> int:
        return 4 if self.algo == "ppo" else 1

    @property
    def num_minibatches(self) -> int:
        return 4 if self.algo == "ppo" else 1

    @property
    def atari_game(self) -> str | None:
        return self.env_id.removeprefix("ALE/").removesuffix("-v5") if self.env_id.startswith("ALE/") else None

    def __str__(self) -> str:
        width = "" if self.width == Workload.width else f" width {self.width}"
        width += f" {'-'.join(map(str, self.layers))}" if self.layers else ""
        memory = "" if self.memory == "none" else f" {self.memory}"
        return f"{self.env_id.rpartition(':')[2]} {self.algo} {self.num_envs}x{self.num_steps}{width}{memory}"


class Stopwatch:
    """A `keep_going` that times whole updates for `seconds`. The first update is warm-up and is left out."""

    def __init__(self, seconds: float, clock: Callable[[], float] = time.perf_counter) -> None:
        self.seconds, self.clock = seconds, clock
        self.start: tuple[float, int] | None = None
        self.steps_per_second = 0.0

    def __call__(self, steps: int) -> bool:
        if self.start is None:
            self.start = self.clock(), steps
            return True
        elapsed = self.clock() - self.start[0]
        if elapsed < self.seconds:
            return True
        self.steps_per_second = (steps - self.start[1]) / elapsed
        return False


def peer_speed(peer: str, workload: Workload, seconds: float, **settings: Any) -> dict[str, float]:
    stopwatch = Stopwatch(seconds)
    pkgutil.resolve_name(f"benchmarks.peers.{peer}:train")(workload, stopwatch, **settings)
    return {"steps_per_second": stopwatch.steps_per_second}


def peer_first_update(peer: str, workload: Workload, seed: int, **settings: Any) -> dict[str, float]:
    pkgutil.resolve_name(f"benchmarks.peers.{peer}:train")(workload, lambda steps: False, **settings)
    return {}


def import_only(module: str, seed: int) -> dict[str, float]:
    pkgutil.resolve_name(module)
    return {}


def tool(name: str, seed: int) -> dict[str, float]:
    """`a2c-tools NAME` on a run that an earlier contender left in this folder."""
    sys.argv = ["a2c-tools", name, str(next(Path().glob("run-*")))]
    with redirect_stdout(sys.stderr):
        runpy.run_module("a2c_tools", run_name="__main__")
    return {}
