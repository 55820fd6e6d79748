"""The same native envs, a CUDA thread each, over torch tensors that never leave the GPU."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import cuda

from a2c_runtime.envs.config import Transitions
from a2c_runtime.envs.native.compiler import Linker
from a2c_runtime.envs.native.kernel import Arrays, advance_one
from a2c_runtime.envs.native.physics import Physics
from a2c_runtime.envs.native.vector import NativeEnvs
from a2c_runtime.spaces import torch_dtype

THREADS_PER_BLOCK = 128


def kernel_source(advance: Callable) -> Callable:
    """The Python function to compile as a kernel, with every helper made a device function."""

    def advance_all(arrays: Any, params: Any, limit: int) -> None:
        i: int = cuda.grid(1)  # type: ignore[call-arg]
        if i < len(arrays[0]):
            advance(i, arrays, params, limit)

    return Linker(cuda.jit(device=True)).copy(advance_all)


class CudaEnvs(NativeEnvs):
    """`step` launches on torch's current stream and never waits, so a CUDA graph can capture it."""

    def __init__(self, name: str, physics: Physics, num_envs: int, time_limit: int | None, device: str):
        self.device = torch.empty(0, device=device).device  # with its index filled in
        cuda.select_device(self.device.index or 0)
        super().__init__(name, physics, num_envs, time_limit)

    def _place(self, array: np.ndarray) -> Any:
        # torch does little with uint64 and has no records, so it holds their bits.
        if array.dtype.names:
            array = array.view(np.uint8)
        return torch.tensor(array.view(np.int64) if array.dtype == np.uint64 else array, device=self.device)

    def _observations(self, rows: np.ndarray) -> Any:
        def on_device(view: np.ndarray) -> torch.Tensor:
            start, *strides = (size // view.itemsize for size in (view.ctypes.data - rows.ctypes.data, *view.strides))
            return self.arrays.obs.view(torch_dtype(view.dtype)).as_strided(view.shape, strides, start)

        def each(views: Any) -> Any:
            return {key: each(view) for key, view in views.items()} if isinstance(views, dict) else on_device(views)

        return each(super()._observations(rows))

    def _compile(self) -> None:
        def seen_as(tensor: torch.Tensor, dtype: Any = None) -> Any:
            array = cuda.as_cuda_array(tensor, sync=False)
            return array if dtype is None or array.dtype == dtype else array.view(dtype)

        physics, arrays = self.physics, self.arrays
        views = Arrays(*map(seen_as, arrays))._replace(
            rng=seen_as(arrays.rng, np.uint64), obs=seen_as(arrays.obs, physics.blank_obs(1).dtype)
        )
        self._tables = {name: self._place(x) for name, x in self._params._asdict().items() if np.ndim(x)}
        tables = {name: seen_as(table, getattr(self._params, name).dtype) for name, table in self._tables.items()}
        records = seen_as(arrays.info.view(-1), physics.info_type())
        self._arguments = (*views, records), self._params._replace(**tables) or 0, self._limit
        warnings.filterwarnings("ignore", ".*Grid size .* under-utilization")  # the user chose the number of envs
        self._kernel = cuda.jit(kernel_source(advance_one(physics)))
        self.reset()  # compiles and loads the kernel, which cannot happen during a capture

    def step(self, actions: Any) -> Transitions:
        self.actions.copy_(torch.as_tensor(actions))
        stream = cuda.external_stream(torch.cuda.current_stream(self.device).cuda_stream)
        blocks = -(-self.num_envs // THREADS_PER_BLOCK)
        self._kernel[blocks, THREADS_PER_BLOCK, stream](*self._arguments)
        return self._results
