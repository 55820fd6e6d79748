"""Checks of the CUDA kernels that need no GPU. Run as a script, since Numba picks its simulator on import."""

import sys
from types import SimpleNamespace
from unittest import mock

import numba
import numpy as np
import torch
from numba import cuda

from a2c_runtime.base.trees import leaves
from a2c_runtime.envs import EnvConfig
from a2c_runtime.envs import choose as backends
from a2c_runtime.envs.native import cuda as native_cuda
from a2c_runtime.envs.native.kernel import advance_one
from a2c_runtime.envs.native.vector import NativeEnvs
from a2c_runtime.envs.single import Recipe

NAMES = ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
NAMES += ["examples.puck:Puck-v0", "examples.inventory:Inventory-v0"]
STREAM = SimpleNamespace(cuda_stream=0)


def physics_of(name):
    return backends._physics(Recipe(EnvConfig(name)))


def assert_matches_the_cpu(name, device, count):
    cpu = NativeEnvs(name, physics_of(name), count, 4)
    gpu = native_cuda.CudaEnvs(name, physics_of(name), count, 4, device)

    def assert_same(on_gpu, on_cpu):
        for ours, expected in zip(leaves(on_gpu), leaves(on_cpu), strict=True):
            assert ours.device == gpu.device and ours.shape == expected.shape
            np.testing.assert_allclose(ours.cpu().double(), expected, atol=1e-5)

    assert_same(gpu.reset(seed=3), cpu.reset(seed=3))
    cpu.action_space.seed(0)
    for _ in range(11):
        actions = cpu.action_space.sample()
        assert_same(gpu.step(torch.tensor(actions, device=device)), cpu.step(actions))


def simulate(name):
    """CudaEnvs itself, on CPU tensors, with three envs over two blocks of two threads."""
    with (
        mock.patch.object(native_cuda, "THREADS_PER_BLOCK", 2),
        mock.patch.object(cuda, "as_cuda_array", lambda tensor, sync: tensor.numpy(), create=True),
        mock.patch.object(cuda, "external_stream", int, create=True),
        mock.patch.object(native_cuda, "gpu_module", lambda device: mock.Mock(current_stream=lambda _: STREAM)),
    ):
        assert_matches_the_cpu(name, "cpu", 3)


def compile_to_ptx(name):
    physics = physics_of(name)
    envs = NativeEnvs(name, physics, 2, 4)
    types = tuple(map(numba.typeof, ((*envs.arrays, np.zeros(2, physics.info_type())), envs._params or 0, 4)))
    h100 = SimpleNamespace(compute_capability=(9, 0))
    with mock.patch("numba.cuda.dispatcher.get_current_device", lambda: h100):
        ptx, _ = cuda.compile_ptx(native_cuda.kernel_source(advance_one(physics)), types, cc=(9, 0))
    assert ".entry" in ptx and ".extern .func" not in ptx


if __name__ == "__main__":
    for name in NAMES:
        globals()[sys.argv[1]](name)
        print(name)
