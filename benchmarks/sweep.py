"""A local sweep beside as many Stable-Baselines3 runs of the same length."""

import itertools
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from a2c_runtime.base import machine
from benchmarks.harness import Contender, Sample
from benchmarks.suite import OURS, SeedSuite
from benchmarks.workload import Workload

ROOT = Path(__file__).parents[1]
NUM_STEPS = (8, 16, 24, 32)  # those that the sweep file draws from
IN_TURN, SIDE_BY_SIDE = "Stable-Baselines3 in turn", "Stable-Baselines3 side by side"


def sweep(quick: bool) -> SeedSuite:
    """sweeps/cartpole.yaml, start-up included, beside as many Stable-Baselines3 runs on the same batch sizes."""
    cells = {
        f"{trials} CartPole runs of {steps:,} steps": [
            Contender(OURS, "sweep:our_sweep", size),
            Contender(IN_TURN, "sweep:peer_runs", size | {"jobs": 1}),
            Contender(SIDE_BY_SIDE, "sweep:peer_runs", size | {"jobs": machine.cores()}),
        ]
        for trials, steps in ([(2, 2000)] if quick else [(20, 100_000), (20, 500_000)])
        for size in [{"trials": trials, "steps": steps}]
    }
    ratios = [(OURS, IN_TURN), (OURS, SIDE_BY_SIDE)]
    return SeedSuite(cells, ["seconds"], ratios, seeds=range(1), timed=True, resumable=False)


def our_sweep(trials: int, steps: int, seed: int) -> Sample:
    command = [sys.executable, "-m", "a2c_tools", "sweep", str(ROOT / "sweeps" / "cartpole.yaml")]
    command += [f"--count={trials}", f"--total-timesteps={steps}", f"--seed={seed}"]
    subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"PYTHONPATH": str(ROOT)})
    if (finished := len(list(Path("runs").rglob("summary.json")))) != trials:
        raise RuntimeError(f"only {finished} of {trials} trials finished")
    return {}


def peer_runs(trials: int, steps: int, jobs: int, seed: int) -> Sample:
    """In processes that are kept, as the sweep's are, and without its logs, checkpoints and evaluations."""
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as processes:
        list(processes.map(peer_run, [steps] * trials, itertools.cycle(NUM_STEPS)))
    return {}


def peer_run(steps: int, num_steps: int) -> None:
    from benchmarks.peers import sb3

    sb3.train(Workload(num_steps=num_steps), lambda step: step < steps)
