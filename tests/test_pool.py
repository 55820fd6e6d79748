"""The two backends that use worker processes."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from numpy.testing import assert_equal
from untidy_envs import Walk, env_id, rollout

from a2c_runtime.envs import EnvConfig, make_envs
from a2c_runtime.envs import choose as backends
from a2c_runtime.errors import UserError

both = pytest.mark.parametrize("backend", ["pool", "async"])
posix = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
TESTS = Path(__file__).parent


@pytest.fixture(autouse=True)
def three_cores_and_no_worker_left(monkeypatch):
    monkeypatch.setattr(backends, "cores", lambda: 3)
    before = multiprocessing.active_children()
    yield
    assert set(multiprocessing.active_children()) <= set(before)


def script(code):
    """Run code from a file with no main guard, in a process group of its own."""
    header = "from a2c_runtime.envs import *\nfrom a2c_runtime.envs import choose\n"
    header += "from a2c_runtime.envs.python import workers\nchoose.cores = lambda: 2\n"
    Path("script.py").write_text(header + code)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "script.py"], env=env, start_new_session=True, **pipes)


def hanging(backend, seed):
    return script(f"""
workers.HANG_SECONDS, workers.CLOSE_SECONDS = 0.5, 0.2
config = EnvConfig({env_id("Walk")!r}, dict(fault="hang", faulty_seed={seed}))
envs = make_envs(config, 2, {backend!r}).vector_env
try:
    envs.reset(seed=0)
    while True:
        envs.step(envs.action_space.sample())
except KeyboardInterrupt:
    envs.close()
""")


def assert_all_end(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while (left := list(filter(running, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in left:
        process.kill()
    assert processes and not left


@pytest.mark.parametrize(
    ("backend", "name", "num_envs"),
    [("pool", env_id("Nested"), 7), ("async", env_id("Nested"), 2), ("pool", "Taxi", 4), ("pool", "CartPole-v1", 1)],
)
def test_results_equal_syncs_bit_for_bit(backend, name, num_envs):
    ours, sync = (rollout(make_envs(EnvConfig(name), num_envs, each).vector_env, 60) for each in (backend, "sync"))
    assert_equal(ours, sync)


def test_nested_masks_arrive_flat_for_the_envs_that_gave_one():
    infos = [step[-1] for step in rollout(make_envs(EnvConfig(env_id("Nested")), 3, "pool").vector_env) if step[-1]]
    assert {tuple(row) for info in infos for row in info["action_mask"]} == {(1, 0, 1, 0, 1, 1, 1, 0, 1, 1, 1, 1)}
    assert {info["_action_mask"].sum() for info in infos} == {1, 2, 3}


def test_a_callback_reaches_the_envs_in_every_process():
    envs = make_envs(EnvConfig("mine", factory=lambda: Walk()), 5, "pool").vector_env
    pids = envs.call("pid")
    assert pids[0] == os.getpid() and len(set(pids)) == 3
    with pytest.raises(AttributeError):
        envs.get_attr("missing")
    envs.set_attr("gain", [0, 1, 2, 3, 4])
    start = envs.reset(seed=0)[0].copy()
    assert (envs.step(np.ones((5, 2), np.float32))[0] - start)[:, 0].tolist() == [0, 1, 2, 3, 4]
    envs.close()


@pytest.mark.parametrize(("backend", "index"), [("sync", 1), ("pool", 0), ("pool", 1), ("async", 1)])
def test_an_env_that_raises_is_named_with_its_traceback(backend, index):
    envs = make_envs(EnvConfig(env_id("Walk"), {"fault": "raise", "faulty_seed": 1 + index}), 2, backend).vector_env
    with pytest.raises(UserError, match=rf"Walk-v0 \(env {index}\) failed in step\(\): ZeroDivisionError") as caught:
        rollout(envs)
    envs.close()
    assert isinstance(caught.value.__cause__, ZeroDivisionError) or "1 / 0" in caught.value.__notes__[0]


@posix
@both
def test_a_killed_worker_is_named(backend):
    envs = make_envs(EnvConfig(env_id("Walk"), {"fault": "kill", "faulty_seed": 2}), 2, backend).vector_env
    with pytest.raises(UserError, match=r"Walk-v0 \(env 1\).*killed by signal 15"):
        rollout(envs)
    envs.close()


@both
def test_failing_to_start_is_explained_and_leaves_no_worker(backend):
    lock, trainer = threading.Lock(), os.getpid()
    with pytest.raises(UserError, match="needs --vector sync"):
        make_envs(EnvConfig("mine", factory=lambda: lock and Walk()), 2, backend)
    with pytest.raises(UserError, match="could not be created: ZeroDivisionError"):
        make_envs(EnvConfig("mine", factory=lambda: Walk(1 / (os.getpid() == trainer))), 2, backend)


def test_an_idle_worker_sleeps():
    envs = make_envs(EnvConfig(env_id("Walk")), 2, "pool").vector_env
    worker = psutil.Process(envs.call("pid")[1])
    time.sleep(0.05)
    before = sum(worker.cpu_times()[:2])
    time.sleep(0.4)
    assert sum(worker.cpu_times()[:2]) - before < 0.03
    envs.close()


@both
def test_a_script_needs_no_main_guard_and_workers_do_not_run_it_again(backend):
    process = script(f"""
import gymnasium, sys, untidy_envs
print("ran", flush=True)
class Mine(untidy_envs.Walk):
    def heavy(self):
        return "torch" in sys.modules or "numba" in sys.modules
gymnasium.register("Mine-v0", "__main__:Mine")
print(make_envs(EnvConfig("Mine-v0"), 2, {backend!r}).vector_env.call("heavy"))
""")
    assert process.communicate(timeout=60) == ("ran\n(False, False)\n", "")


@both
def test_workers_use_torch_after_the_trainer_has(backend):
    import torch

    class Learned(Walk):
        def step(self, action):
            return super().step(action * torch.ones(300, 300).matmul(torch.ones(300, 300)).mean().item() / 300)

    config = EnvConfig("mine", factory=Learned)
    count = 2 if backend == "pool" else 1
    expected = rollout(make_envs(config, count, "sync").vector_env, 3)
    assert_equal(rollout(make_envs(config, count, backend).vector_env, 3), expected)


@posix
@pytest.mark.parametrize(("backend", "index"), [("pool", 0), ("pool", 1), ("async", 1)])
def test_a_hang_is_reported_and_ctrl_c_ends_it(backend, index):
    process = hanging(backend, index)
    assert process.stdout.readline() == "hanging\n"
    children = psutil.Process(process.pid).children()
    while f"(env {index}) has not answered" not in (line := process.stderr.readline()):
        assert "has not answered" in line  # a busy machine can make a worker slow to start
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=20)[1]
    assert_all_end(children)


@posix
@both
def test_nothing_outlives_a_killed_trainer(backend):
    process = hanging(backend, 1)
    assert process.stdout.readline() == "hanging\n"
    trainer = psutil.Process(process.pid)
    children = trainer.children()
    mapped = trainer.memory_maps() if sys.platform == "linux" else []
    shared = [Path(region.path) for region in mapped if region.path.startswith("/dev/shm")]
    process.kill()
    assert_all_end(children)
    process.communicate(timeout=20)
    assert not [path for path in shared if path.exists()]


@pytest.mark.parametrize("backend", ["sync", "pool", "async"])
def test_a_key_of_info_is_forwarded_on_demand(backend):
    class Costly(gym.Env):
        observation_space = action_space = gym.spaces.Discrete(4)

        def reset(self, seed=None, options=None):
            return 0, {"level": seed}

        def step(self, action):
            return 0, 0.0, False, False, {"grid": np.eye(2)} | ({"cost": action / 2} if action else {})

    with closing(make_envs(EnvConfig("Costly", factory=Costly), 2, backend).vector_env) as envs:
        assert envs.reset(seed=5)[1] == {}
        assert_equal(envs.forward_info("level"), {"level": [5, 6], "_level": [True, True]})
        assert envs.step(np.array([0, 3]))[-1] == {} and envs.info_keys() == ["cost", "grid"]
        assert envs.forward_info("absent") == {}
        for _ in range(2):
            assert_equal(envs.forward_info("cost"), {"cost": [0, 1.5], "_cost": [False, True]})
        info = envs.step(np.array([1, 0]))[-1]
        assert (info["cost"][0], info["_cost"].tolist()) == (0.5, [True, False])
        with pytest.raises(UserError, match=r"info\['grid'\] must be one number") as refused:
            envs.forward_info("grid")
        assert "\n" not in str(refused.value)


@pytest.mark.parametrize("threads, workers", [(1, 0), (2, 1)])
def test_a_pool_uses_no_more_cores_than_threads_allows(threads, workers):
    before = len(multiprocessing.active_children())
    with closing(make_envs(EnvConfig("CartPole-v1"), 4, "pool", threads=threads).vector_env):
        assert len(multiprocessing.active_children()) - before == workers


def test_more_processes_than_memory_holds_are_refused(monkeypatch):
    monkeypatch.setattr(backends, "memory_bytes", lambda: backends.WORKER_BYTES)
    with pytest.raises(UserError, match="a process for each of 2 envs"):
        make_envs(EnvConfig("CartPole-v1"), 2, "async")
