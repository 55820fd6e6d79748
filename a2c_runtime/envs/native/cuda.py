"""The same native envs, a CUDA thread each, over torch tensors that never leave the GPU."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from numba import cuda

from a2c_runtime.base.devices import gpu_module
from a2c_runtime.base.trees import map_leaves
from a2c_runtime.envs.config import Transitions
from a2c_runtime.envs.native.compiler import Linker
from a2c_runtime.envs.native.kernel import Arrays, advance_one
from a2c_runtime.envs.native.physics import Physics
from a2c_runtime.envs.native.vector import NativeEnvs
from a2c_runtime.spaces import torch_dtype

THREADS_PER_BLOCK = 128

# A step is one of torch's operations, so a recording knows what it changes, and can undo and replay it.
_numbers, _by_number = count(), WeakValueDictionary[int, "CudaEnvs"]()
_library = torch.library.Library("a2c_vec", "DEF")
_library.define("advance(Tensor(a!)[] arrays, int envs) -> ()")
_library.impl("advance", lambda arrays, envs: _by_number[envs].launch(Arrays(*arrays)), "CompositeExplicitAutograd")


def kernel_source(advance: Callable) -> Callable:
    """The Python function to compile as a kernel, with every helper made a device function."""

    def advance_all(arrays: Any, params: Any, limit: int) -> None:
        i: int = cuda.grid(1)  # type: ignore[call-arg]
        if i < len(arrays[0]):
            advance(i, arrays, params, limit)

    return Linker(cuda.jit(device=True)).copy(advance_all)


@dataclass(frozen=True)
class _Field:
    start: int
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read(self, rows: torch.Tensor) -> torch.Tensor:
        own = rows[:, self.start : self.stop].clone(memory_format=torch.contiguous_format)
        return own.view(self.dtype).view(self.shape)


class CudaEnvs(NativeEnvs):
    """`step` launches on torch's current stream and never waits, so a CUDA graph can capture it."""

    def __init__(self, name: str, physics: Physics, num_envs: int, time_limit: int | None, device: str):
        self.device = torch.empty(0, device=device).device  # with its index filled in
        cuda.select_device(self.device.index or 0)
        self._number = next(_numbers)
        _by_number[self._number] = self
        super().__init__(name, physics, num_envs, time_limit)
        self.info_columns = {key: self._results[4][key] for key in physics.info_keys}

    def _place(self, array: np.ndarray) -> Any:
        # torch does little with uint64 and has no records, so it holds their bits.
        if array.dtype.names:
            array = array.view(np.uint8)
        return torch.tensor(array.view(np.int64) if array.dtype == np.uint64 else array, device=self.device)

    def _observations(self, rows: np.ndarray) -> Any:
        """For a Dict, where each part lies in a row's bytes."""
        if not rows.dtype.names:
            return super()._observations(self.arrays.obs)

        def field(view: np.ndarray) -> _Field:
            start = view.ctypes.data - rows.ctypes.data
            return _Field(start, start + view[0].nbytes, torch_dtype(view.dtype), view.shape)

        return map_leaves(field, super()._observations(rows))

    def _compile(self) -> None:
        self._tables = {name: self._place(x) for name, x in self._params._asdict().items() if np.ndim(x)}
        warnings.filterwarnings("ignore", ".*Grid size .* under-utilization")  # the user chose the number of envs
        self._kernel = cuda.jit(kernel_source(advance_one(self.physics)))
        self.reset()  # compiles and loads the kernel, which cannot happen during a capture

    def step(self, actions: Any) -> Transitions:
        self.actions.copy_(torch.as_tensor(actions))
        torch.ops.a2c_vec.advance(list(self.arrays), self._number)
        obs, *others = self._results
        if isinstance(obs, dict):  # copies, as a recording cannot follow a view of another dtype
            rows = self.arrays.obs.view(self.num_envs, -1)
            obs = map_leaves(lambda field: field.read(rows), obs)
        return obs, *others  # type: ignore[return-value]

    def launch(self, arrays: Arrays) -> None:
        physics, params = self.physics, self._params
        views = Arrays(*map(_seen_as, arrays))._replace(
            rng=_seen_as(arrays.rng, np.uint64), obs=_seen_as(arrays.obs, physics.blank_obs(1).dtype)
        )
        tables = {name: _seen_as(table, getattr(params, name).dtype) for name, table in self._tables.items()}
        records = _seen_as(arrays.info.view(-1), physics.info_type())
        stream = cuda.external_stream(gpu_module(self.device).current_stream(self.device).cuda_stream)
        blocks = -(-self.num_envs // THREADS_PER_BLOCK)
        self._kernel[blocks, THREADS_PER_BLOCK, stream]((*views, records), params._replace(**tables) or 0, self._limit)


def _seen_as(tensor: torch.Tensor, dtype: Any = None) -> Any:
    array = cuda.as_cuda_array(tensor, sync=False)
    return array if dtype is None or array.dtype == dtype else array.view(dtype)
