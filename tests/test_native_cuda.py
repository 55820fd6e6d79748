import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from a2c_runtime.envs import EnvConfig, make_envs
from a2c_runtime.errors import UserError

TESTS = Path(__file__).parent
has_numba_cuda = importlib.util.find_spec("numba_cuda") is not None
needs_numba_cuda = pytest.mark.skipif(not has_numba_cuda, reason="needs the cuda extra")


def envs_that_pass(check, **variables):
    env = os.environ | {"PYTHONPATH": str(TESTS.parent)} | variables
    return subprocess.check_output([sys.executable, TESTS / "native_cuda_checks.py", check], env=env).split()


def test_kernels_match_the_cpu_in_the_simulator():
    assert len(envs_that_pass("simulate", NUMBA_ENABLE_CUDASIM="1")) == 7


@needs_numba_cuda
def test_kernels_compile_to_ptx():
    assert len(envs_that_pass("compile_to_ptx")) == 7


def test_the_missing_extra_is_named_and_auto_stays_on_the_cpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    with pytest.raises(UserError, match=r"\[cuda\]"):
        make_envs(EnvConfig("CartPole-v1"), 2, "native", device="cuda")
    assert not hasattr(make_envs(EnvConfig("CartPole-v1"), 2, device="cuda").vector_env, "device")


@pytest.mark.gpu(only="real")
@needs_numba_cuda
def test_kernels_match_the_cpu_on_a_gpu():
    from native_cuda_checks import NAMES, assert_matches_the_cpu

    for name in NAMES:
        assert_matches_the_cpu(name, "cuda", 300)


@pytest.mark.gpu(only="real")
@needs_numba_cuda
def test_a_cuda_graph_replays_steps():
    graphed, eager = (make_envs(EnvConfig("CartPole-v1"), 300, "native", device="cuda").vector_env for _ in range(2))
    actions = torch.arange(300, device="cuda") % 2
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        obs = graphed.step(actions)[0]
    graphed.reset(seed=0)
    eager.reset(seed=0)
    for _ in range(40):
        graph.replay()
        assert torch.equal(obs, eager.step(actions)[0])
