"""Many short runs: as a grid on this machine, and as a process each, which is how `wandb agent` runs them."""

import json
import os
import statistics
import subprocess
import sys
import time

from a2c_runtime.base.machine import cores
from a2c_runtime.settings.flags import as_flags
from benchmarks.harness import Contender, Sample
from benchmarks.speed import JAX
from benchmarks.suite import OURS, RoundSuite, SeedSuite
from benchmarks.sweep import ROOT
from benchmarks.workload import Workload

UNEVALUATED = f"{OURS} --eval-episodes 0"


def seeds(quick: bool) -> RoundSuite:
    """A grid of 32 CartPole runs of 200k steps beside the same seeds under vmap in JAX, both without start-up."""
    size = {"workload": Workload(), "seeds": 4 if quick else 32, "steps": 20_000 if quick else 200_000}
    contenders = [
        Contender(OURS, "seeds:grid_speed", size | {"episodes": 10}),
        Contender(UNEVALUATED, "seeds:grid_speed", size | {"episodes": 0}),
        Contender(JAX, "peers.jax_seeds:speed", size, [{"threads": cores()}, {"shards": cores()}]),
    ]
    cells = {f"{size['seeds']} runs of {size['steps']:,} steps": contenders}
    ratios = [(OURS, JAX), (UNEVALUATED, JAX)]
    return RoundSuite(cells, ["steps_per_second", "share_of_training_rate"], ratios, rounds=1 if quick else 3)


def agent(quick: bool) -> SeedSuite:
    """The default run as a whole process, with and without the tracking that `wandb agent` turns on, offline."""
    flags = {f"{OURS} first": [], OURS: [], f"{OURS} --track": ["--track"]}  # the first fills the cache
    cells = {"CartPole-v1": [Contender(name, "seeds:one_process", {"flags": own}) for name, own in flags.items()]}
    return SeedSuite(cells, ["process_seconds"], seeds=range(1 if quick else 3), timed=True, resumable=False)


def grid_speed(workload: Workload, seeds: int, steps: int, episodes: int) -> Sample:
    """Each worker's first run is its start-up, so there is one more for each core, and the clock starts after those."""
    from benchmarks.ours import as_args, new_run_dir

    folder, settings = new_run_dir(), as_args(workload) | {"total_timesteps": steps, "eval_episodes": episodes}
    command = [sys.executable, "-m", "a2c_tools", "grid", f"--seeds={seeds + cores()}", f"--sweep-dir={folder}"]
    command += ["--metric=return_mean_100", *as_flags(settings)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"PYTHONPATH": str(ROOT)})
    paths = sorted(folder.rglob("summary.json"), key=os.path.getmtime)
    ends, summaries = [*map(os.path.getmtime, paths)], [json.loads(path.read_text()) for path in paths[cores() :]]
    seconds = statistics.fmean(ends[-cores() :]) - statistics.fmean(ends[: cores()])
    speed = sum(summary["steps"] for summary in summaries) / seconds
    training = cores() * statistics.median(summary["steps_per_second"] for summary in summaries)
    return {"steps_per_second": speed, "share_of_training_rate": speed / training}


def one_process(flags: list[str], seed: int) -> Sample:
    command = [sys.executable, str(ROOT / "a2c_vec.py"), f"--seed={seed}", "--quiet", *flags]
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"WANDB_MODE": "offline"})
    return {"process_seconds": time.perf_counter() - started}
