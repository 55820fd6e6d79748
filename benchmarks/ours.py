"""a2c-vec as a contender, through the interfaces that users have. The harness gives it a scratch folder to run in."""

import dataclasses
import json
import math
import os
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Any

import numpy as np

import a2c_vec
from a2c_runtime.capture.library import keeping_recordings
from a2c_runtime.settings.flags import as_flags
from a2c_runtime.settings.resolving import resolve
from benchmarks import scoring
from benchmarks.harness import Sample
from benchmarks.workload import Stopwatch, Workload

CURVE_POINTS = 30
MIN_UPDATES = 4
last_speeds: dict[str, float] = {}


def new_run_dir() -> Path:
    return Path(f"run-{uuid.uuid4().hex}").resolve()


def train(callback: Any = None, **args: Any) -> Any:
    args = {"eval_episodes": 0, "quiet": True, "run_dir": str(new_run_dir()), **args}
    if args.get("env_id", "").startswith("MiniGrid-"):
        args["obs_keys"] = resolved(**args).obs_keys or ("image",)  # its mission is text
    return a2c_vec.train(a2c_vec.Args(**args), callback=callback)


def use_own_cache() -> None:
    """Empty for the first contender in this folder, and warm for the next."""
    os.environ["A2C_VEC_CACHE"] = str(Path("a2c-vec-cache").resolve())


def as_args(workload: Workload) -> dict[str, Any]:
    args = dataclasses.asdict(workload)
    width, _ = args.pop("width"), args.pop("layers")
    return args | {
        **({} if workload.atari_game else {"hidden_sizes": workload.hidden_sizes, "shared_backbone": False}),
        **({} if workload.memory == "none" else {"hidden_sizes": (width,), "memory_size": width}),
        "update_epochs": workload.update_epochs,
        "num_minibatches": workload.num_minibatches,
        **{"optimizer": "adam", "log_std": 0.0, "weight_decay": 0.0, "layer_norm": False, "final_ent_coef": None},
        **dict.fromkeys(["preset", "norm_obs", "norm_reward", "norm_adv"], False),
        "device": "cpu",
    }


def lasting(steps: int) -> dict[str, int]:
    """A run too short for several log lines at the default interval logs more often."""
    return {"total_timesteps": steps} | ({"log_every": steps // 8} if steps < 80_000 else {})


def rate(run_dir: Path) -> Sample:
    """From the first log line to the last: logging is in, and the first update is out, as it is for the peers."""
    first, *_, last = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    summary = json.loads((run_dir / "summary.json").read_text())
    how = {key: summary[key] for key in ("vector", "runner", "eager_functions")}
    return {"steps_per_second": (last["step"] - first["step"]) / (last["seconds"] - first["seconds"]), **how}


def speed(workload: Workload, seconds: float, **overrides: Any) -> Sample:
    """A whole run of about `seconds`, with no callback. A run stopped by the clock says how many steps that is."""
    args = as_args(workload) | overrides
    if str(args) not in last_speeds:
        stopwatch = Stopwatch(seconds / 2)
        train(lambda progress: not stopwatch(progress.step), total_timesteps=10**10, **args)
        last_speeds[str(args)] = stopwatch.steps_per_second
    steps = max(int(last_speeds[str(args)] * seconds), MIN_UPDATES * workload.batch_size)
    sample = rate(train(**lasting(steps), **args).run_dir)
    last_speeds[str(args)] = sample["steps_per_second"]
    return sample


def command_speed(workload: Workload, updates: int, ranks: int, **overrides: Any) -> Sample:
    run_dir, steps = new_run_dir(), updates * ranks * workload.batch_size
    args = as_args(workload) | overrides | lasting(steps) | {"eval_episodes": 0, "run_dir": run_dir}
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(torchrun if ranks > 1 else []), a2c_vec.__file__, *as_flags(args), "--quiet"]
    subprocess.run(
        command, check=True, stdout=sys.stderr, env=os.environ | {"OMP_NUM_THREADS": "1"} if ranks > 1 else None
    )
    return rate(run_dir)


def first_update(workload: Workload, seed: int) -> Sample:
    """A run of one update, with its checkpoint."""
    use_own_cache()
    train(lambda progress: True, seed=seed, vector="native", **as_args(workload))
    return {}


def scaled_run(steps: int, envs: int, seed: int) -> Sample:
    use_own_cache()
    usual = resolved()
    train(total_timesteps=steps * usual.total_timesteps, num_envs=envs * usual.num_envs, seed=seed)
    return {}


def resolved(**args: Any) -> Any:
    """The settings that a run would have, its preset applied."""
    return resolve(a2c_vec.Args(**args)).args


def scored(result: Any, env_id: str) -> Sample:
    score = scoring.score_with_memory(a2c_vec.load(result.run_dir).episode, env_id)
    return {"score": score, "steps": result.summary["steps"]}


def final_score(env_id: str, **args: Any) -> Sample:
    """On one core, so that several can run side by side."""
    limit = scoring.TIME_LIMITS.get(env_id)
    return scored(train(env_id=env_id, max_episode_steps=limit, threads=1, **args), env_id)


def preset_score(budget: int, **args: Any) -> Sample:
    preset = resolve(a2c_vec.Args(**args)).preset
    steps = min(budget, resolved(**args).total_timesteps) if preset else budget
    return final_score(total_timesteps=steps, **args)


def own_score(env_id: str, episodes: int = 0, **args: Any) -> Sample:
    """The run's own final evaluation, which has its action masks and Atari preprocessing."""
    result = train(env_id=env_id, eval_episodes=episodes or scoring.EPISODES.get(env_id, 100), threads=1, **args)
    return {"score": result.summary["eval_return_mean"], "steps": result.summary["steps"]}


def gains(env_id: str, best: float, seed: int, **args: Any) -> Sample:
    """Of ten seeds from `seed` on, as shares of what the best policy gains over a random one."""
    random = scoring.random_score(env_id, seed)["score"]
    with keeping_recordings():
        scores = [own_score(env_id, seed=seed + n, preset=False, **args)["score"] for n in range(10)]
    shares = (np.array(scores) - random) / (best - random)
    summary = {"seeds_past_80_percent": int((shares >= 0.8).sum()), "median_gain": np.median(shares)}
    return summary | {"worst_gain": shares.min(), "gains": list(shares.round(3))}


def history(**args: Any) -> tuple[Any, np.ndarray, np.ndarray]:
    """A run, with the step and the mean of the last 100 episodes after each update."""
    points: list[tuple[int, float]] = []
    result = train(lambda progress: points.append((progress.step, progress.return_mean_100)), threads=1, **args)
    return result, *np.array(points, float).T


def default_run(seed: int) -> Sample:
    result, steps, means = history(seed=seed)
    passed = np.flatnonzero(means >= 200)
    return scored(result, "CartPole-v1") | {
        "best_mean_of_100": np.nanmax(means),
        "updates_to_200": int(passed[0]) + 1 if passed.size else math.inf,
        "steps_to_200": steps[passed[0]] if passed.size else math.inf,
    }


def curve(total_timesteps: int, **args: Any) -> Sample:
    _, steps, means = history(total_timesteps=total_timesteps, preset=False, **args)
    known = ~np.isnan(means)
    points = np.interp(np.linspace(0, total_timesteps, CURVE_POINTS + 1)[1:], steps[known], means[known]).round(1)
    return {"curve": list(points), "steps": total_timesteps, "mean_over_run": points.mean(), "final_return": points[-1]}


def solve(env_id: str, **args: Any) -> Sample:
    use_own_cache()
    threshold = scoring.threshold(env_id)
    summary = train(env_id=env_id, target_return=threshold, **args).summary
    return {"solved": summary["return_mean_100"] >= threshold, "steps": summary["steps"]}
