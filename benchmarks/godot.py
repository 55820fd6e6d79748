"""Training on the stand-in Godot game, beside the godot-rl client with Stable-Baselines3."""

import shlex
import socket
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

from a2c_runtime.errors import UserError
from benchmarks.harness import Contender
from benchmarks.speed import SPEED, THREADS
from benchmarks.suite import OURS, RoundSuite
from benchmarks.workload import Stopwatch, Workload

STAND_IN = ["-S", str(Path(__file__).parents[1] / "tests" / "godot_stand_in.py")]
CLIENT = "godot-rl with Stable-Baselines3"


def godot(quick: bool) -> RoundSuite:
    """The stand-in Godot game with 16 agents, beside the godot-rl client with Stable-Baselines3."""
    seconds, cells = 0.3 if quick else 1.0, {}
    for work in [Workload("godot"), Workload("godot", algo="ppo")][: 1 if quick else None]:
        kwargs = {"workload": work, "seconds": seconds}
        flags = [*STAND_IN, "--actions=continuous", f"--agents={work.num_envs}"]
        game = {"env_id": f"godot:{sys.executable}", "env_kwargs": {"args": flags}}
        cells[str(work)] = [
            Contender(OURS, "ours:speed", kwargs | game),
            Contender(CLIENT, "godot:client_speed", kwargs, THREADS),
        ]
    return RoundSuite(cells, SPEED, [(OURS, CLIENT)], rounds=1 if quick else 5)


def client_options() -> dict[str, Any]:
    """What makes godot-rl start the stand-in. Its other keywords become the game's flags."""
    if sys.platform != "linux":
        raise UserError("godot-rl can start the stand-in game only on Linux: run this there")
    game = Path("stand-in.x86_64")
    game.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, *STAND_IN])} "$@"\n')
    game.chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        return {"env_path": str(game.absolute()), "port": free.getsockname()[1], "wait": 0.3}  # it listens late


def client_speed(workload: Workload, seconds: float, threads: int) -> dict[str, float]:
    from stable_baselines3.common.vec_env import VecMonitor

    from benchmarks.peers import sb3
    from benchmarks.peers.network import tune_torch

    try:
        from godot_rl.wrappers.stable_baselines_wrapper import StableBaselinesGodotEnv
    except ModuleNotFoundError as error:
        raise UserError("godot-rl is not installed: run pip install --no-deps godot-rl==0.8.2") from error

    tune_torch(threads)
    settings = {name: getattr(workload, name) for name in sb3.SHARED_SETTINGS}
    if workload.algo == "ppo":
        minibatch = workload.batch_size // workload.num_minibatches
        settings |= {"n_epochs": workload.update_epochs, "batch_size": minibatch, "normalize_advantage": False}
    else:
        settings["use_rms_prop"] = False
    network = {"net_arch": [workload.width] * 2, "optimizer_kwargs": {"fused": True}}
    game, stopwatch = client_options() | {"actions": "continuous", "agents": workload.num_envs}, Stopwatch(seconds)
    with redirect_stdout(None), closing(VecMonitor(StableBaselinesGodotEnv(**game))) as envs:
        model = sb3.ALGORITHMS[workload.algo](
            "MultiInputPolicy", envs, n_steps=workload.num_steps, policy_kwargs=network, device="cpu", **settings
        )
        model.learn(sys.maxsize, sb3.Hook(stopwatch))
    return {"steps_per_second": stopwatch.steps_per_second}
