"""Two Gloo ranks under torchrun train one agent."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import a2c_vec

ROOT = Path(__file__).parents[1]
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]

# Envs that ignore their seed and action, so that two ranks of 3 see exactly what one process of 6 does, and a
# policy that always takes action 0, so that their different noise does not matter.
JOINED = """
import json, os, sys
import gymnasium as gym, numpy as np, torch
import a2c_vec
from a2c_runtime.agent.actions import Joint

class Script(gym.Env):
    observation_space, action_space = gym.spaces.Box(-99, 99, (3,)), gym.spaces.Discrete(2)
    def __init__(self, index):
        self.rng, self.index = np.random.default_rng(index), index
    def reset(self, *, seed=None, options=None):
        return self.rng.normal(self.index, 2, 3).astype("f"), {}
    def step(self, action):
        return self.reset()[0], self.rng.normal(self.index), *(self.rng.random(2) < 0.05 * self.index), {}

Joint.sample = lambda self: 0 * self.mode
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
indices = range(6 * rank // size, 6 * (rank + 1) // size)
envs = gym.vector.SyncVectorEnv([lambda index=index: Script(index) for index in indices])
moments = []
args = a2c_vec.Args(preset=False, optimizer="adam", num_steps=16, total_timesteps=500, eval_episodes=0)
args.run_dir = f"run{size}"
result = a2c_vec.train(args, envs, lambda run: moments.append(run.optimizer.mean.clone()))
torch.save((moments[0], result.policy.agent.state_dict(), result.summary), f"{size}-{rank}.pt")

seeds = []
class Spy(Script):
    def reset(self, *, seed=None, options=None):
        seeds.extend([] if seed is None else [seed])
        return super().reset()
a2c_vec.train(a2c_vec.Args(num_envs=4, total_timesteps=1, eval_episodes=0, runner="eager", quiet=True), lambda: Spy(1))
json.dump(seeds, open(f"seeds{size}-{rank}.json", "w"))
"""


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def test_two_ranks_take_the_steps_of_one_process_on_the_joined_batch():
    Path("joined.py").write_text(JOINED)
    subprocess.run([sys.executable, "joined.py"], check=True)
    subprocess.run([*TORCHRUN, "joined.py"], check=True, timeout=200)
    alone, first, second = (torch.load(name) for name in ("1-0.pt", "2-0.pt", "2-1.pt"))
    assert alone[0].abs().max() > 1e-4  # Adam's first moment after one step is a tenth of the gradient
    torch.testing.assert_close(first[0], alone[0], rtol=1e-3, atol=1e-7)
    torch.testing.assert_close(first[1], alone[1], rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(first[1], second[1], rtol=0, atol=0)
    assert first[2]["return_mean_100"] == second[2]["return_mean_100"]
    for name in ("steps", "updates", "episodes"):
        assert first[2][name] == second[2][name] == alone[2][name]
    seeds = [seed for rank in "01" for seed in json.loads(Path(f"seeds2-{rank}.json").read_text())]
    assert len(set(seeds)) == 8 and len(list(Path("runs").iterdir())) == 2


def test_two_ranks_solve_cartpole_and_stop_together_at_the_target():
    flags = ["--num-envs", "8", "--target-return", "475", "--run-dir", "run"]
    subprocess.run([*TORCHRUN, ROOT / "a2c_vec.py", *flags], check=True, timeout=200)
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["ranks"], summary["stopped_by"]) == (2, "target-return") and summary["eval_return_mean"] >= 475


def test_a_killed_rank_ends_the_job_and_the_run_resumes_with_one_process():
    flags = ["--total-timesteps", "1e9", "--checkpoint-seconds", "0.1", "--run-dir", "run", "--eval-episodes", "0"]
    job = psutil.Popen([*TORCHRUN, ROOT / "a2c_vec.py", *flags])
    try:
        deadline, metrics = time.monotonic() + 120, Path("run/metrics.jsonl")
        while not (metrics.exists() and torch.load("run/checkpoint.pt")["counters"]["step"]):
            assert job.poll() is None and time.monotonic() < deadline
            time.sleep(0.2)
        ranks = job.children()
        next(rank for rank in ranks if rank.environ().get("RANK") == "1").kill()
        assert job.wait(60) != 0 and not psutil.wait_procs(ranks, 10)[1]
    finally:
        job.terminate() if job.poll() is None else None
    step = torch.load("run/checkpoint.pt")["counters"]["step"]
    summary = a2c_vec.train(a2c_vec.Args(resume="run", total_timesteps=step + 2000, quiet=True)).summary
    assert summary["ranks"] == 1 and step + 2000 <= summary["steps"] < step + 3000
