"""Build a graph's machine code, or load it from the cache, and call it."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from torch import Tensor

from a2c_runtime.capture.cache import cached

_HEADER = struct.Struct("QQ")  # bytes of scratch and of constants; the constants and the object file follow


def compiled(key: str, model: Callable[[], bytes], written: int) -> "Compiled | None":
    """None if the graph holds something that only ONNX Runtime can do."""
    host = f"{llvmlite.__version__} {_cpu()} {lanes()}"

    def build() -> bytes:
        from a2c_runtime.capture.compiler.code import Unsupported
        from a2c_runtime.capture.compiler.lowering import lower

        try:
            ir, constants, scratch_bytes = lower(model(), written, lanes())
        except Unsupported:
            return b""
        return _HEADER.pack(scratch_bytes, len(constants)) + constants + cached(host + ir, lambda: _object_file(ir))

    package = cached(host + key, build)
    return Compiled(package) if package else None


class Compiled:
    def __init__(self, package: bytes) -> None:
        scratch_bytes, size = _HEADER.unpack_from(package)
        self.constants = np.frombuffer(package, np.uint8, size, _HEADER.size).copy()
        self.scratch = _Scratch(scratch_bytes)
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target())
        self.engine.add_object_file(llvm.ObjectFileRef.from_data(package[_HEADER.size + size :]))
        self.engine.finalize_object()
        self.run = ctypes.CFUNCTYPE(None)(self.engine.get_function_address("run"))
        self.run.argtypes = None  # type: ignore[assignment]  # converting arguments would double the cost of a call

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        tensors = [*inputs, *outputs]
        addresses = [self.constants.ctypes.data, *(tensor.data_ptr() for tensor in tensors)]
        table, run, scratch = ctypes.byref((ctypes.c_void_p * len(addresses))(*addresses)), self.run, self.scratch

        def call(_alive: Any = (self, tensors)) -> None:
            run(table, scratch.address)

        return call


class _Scratch(threading.local):
    """Each thread's own, shared by all the tiles that it runs."""

    def __init__(self, size: int) -> None:
        self.memory = (ctypes.c_char * (size + 64))()
        self.address = ctypes.byref(self.memory, -ctypes.addressof(self.memory) % 64)


@cache
def _cpu() -> tuple[str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def lanes() -> int:
    return 16 if "+avx512f" in _cpu()[1] else 8


def _target() -> Any:
    name, features = _cpu()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(name, features, opt=2, jit=True)


def _object_file(ir: str) -> bytes:
    module, target = llvm.parse_assembly(ir), _target()
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()  # the code is already in vectors, so a little tidying is enough
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return target.emit_object(module)
