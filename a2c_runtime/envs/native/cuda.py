"""The same native envs, a CUDA thread each, over torch tensors that never leave the GPU."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import cuda

from a2c_runtime.envs.config import Transitions
from a2c_runtime.envs.native.compiler import Linker
from a2c_runtime.envs.native.physics import Physics
from a2c_runtime.envs.native.vector import NativeEnvs

THREADS_PER_BLOCK = 128


def kernel_source(advance: Callable) -> Callable:
    """The Python function to compile as a kernel, with every helper made a device function."""

    def advance_all(arrays: Any, limit: int) -> None:
        i: int = cuda.grid(1)  # type: ignore[call-arg]
        if i < len(arrays[0]):
            advance(i, arrays, limit)

    return Linker(cuda.jit(device=True)).copy(advance_all)


class CudaEnvs(NativeEnvs):
    """`step` launches on torch's current stream and never waits, so a CUDA graph can capture it."""

    def __init__(self, name: str, physics: Physics, num_envs: int, time_limit: int | None, device: str):
        self.device = torch.empty(0, device=device).device  # with its index filled in
        cuda.select_device(self.device.index or 0)
        super().__init__(name, physics, num_envs, time_limit)

    def _place(self, *arrays: np.ndarray) -> tuple[Any, ...]:
        # torch does little with uint64, so it holds the generators' bits as int64.
        signed = [array.view(np.int64) if array.dtype == np.uint64 else array for array in arrays]
        return tuple(torch.as_tensor(array, device=self.device) for array in signed)

    def _compile(self, advance: Callable) -> None:
        state, rng, *others = (cuda.as_cuda_array(tensor, sync=False) for tensor in self._arrays)
        self._views = state, rng.view(np.uint64), *others
        warnings.filterwarnings("ignore", ".*Grid size .* under-utilization")  # the user chose the number of envs
        self._kernel = cuda.jit(kernel_source(advance))
        self.reset()  # compiles and loads the kernel, which cannot happen during a capture

    def step(self, actions: Any) -> Transitions:
        self.actions.copy_(torch.as_tensor(actions))
        stream = cuda.external_stream(torch.cuda.current_stream(self.device).cuda_stream)
        blocks = -(-self.num_envs // THREADS_PER_BLOCK)
        self._kernel[blocks, THREADS_PER_BLOCK, stream](self._views, self._limit)
        return self._results
