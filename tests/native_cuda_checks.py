"""Checks of the CUDA kernels that need no GPU. Run as a script, since Numba picks its simulator on import."""

import sys
from types import SimpleNamespace
from unittest import mock

import numba
import numpy as np
import torch
from numba import cuda

from a2c_runtime.envs import EnvConfig
from a2c_runtime.envs import choose as backends
from a2c_runtime.envs.native import cuda as native_cuda
from a2c_runtime.envs.native.vector import NativeEnvs, advance_one
from a2c_runtime.envs.single import Recipe

NAMES = ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
NAMES.append("examples.puck:Puck-v0")


def physics_of(name):
    return backends._physics(Recipe(EnvConfig(name)))


def assert_matches_the_cpu(name, device, count):
    cpu = NativeEnvs(name, physics_of(name), count, 4)
    gpu = native_cuda.CudaEnvs(name, physics_of(name), count, 4, device)
    np.testing.assert_allclose(gpu.reset(seed=3)[0].cpu(), cpu.reset(seed=3)[0], atol=1e-6)
    cpu.action_space.seed(0)
    for _ in range(11):
        actions = cpu.action_space.sample()
        for ours, expected in zip(gpu.step(torch.tensor(actions, device=device))[:4], cpu.step(actions), strict=False):
            assert ours.device == gpu.device
            np.testing.assert_allclose(ours.cpu().double(), expected, atol=1e-5)


def simulate(name):
    """CudaEnvs itself, on CPU tensors, with three envs over two blocks of two threads."""
    with (
        mock.patch.object(native_cuda, "THREADS_PER_BLOCK", 2),
        mock.patch.object(cuda, "as_cuda_array", lambda tensor, sync: tensor.numpy(), create=True),
        mock.patch.object(cuda, "external_stream", int, create=True),
        mock.patch.object(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=0)),
    ):
        assert_matches_the_cpu(name, "cpu", 3)


def compile_to_ptx(name):
    physics = physics_of(name)
    types = numba.typeof(NativeEnvs(name, physics, 2, 4)._arrays), numba.int64
    h100 = SimpleNamespace(compute_capability=(9, 0))
    with mock.patch("numba.cuda.dispatcher.get_current_device", lambda: h100):
        ptx, _ = cuda.compile_ptx(native_cuda.kernel_source(advance_one(physics)), types, cc=(9, 0))
    assert ".entry" in ptx and ".extern .func" not in ptx


if __name__ == "__main__":
    for name in NAMES:
        globals()[sys.argv[1]](name)
        print(name)
