"""Load machine code for this CPU, and call it. It needs no torch, so the workers of a pool can use it."""

import ctypes
import sys
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

C_FUNCTIONS = """acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp expm1 fmod lgamma log log1p
pow sin sinh tan tanh""".split()


class Scratch(threading.local):
    """Working memory for machine code. Each thread sees its own."""

    def __init__(self, size: int) -> None:
        self.size, self.memory = size, np.empty(size + 64, np.uint8)  # takes no memory until it is used
        self.address = ctypes.byref(ctypes.c_char.from_buffer(self.memory.data), -self.memory.ctypes.data % 64)


class Call:
    """`function(table, scratch)` in machine code, with its table filled in. Other machine code can make it too."""

    def __init__(self, function: int, words: Sequence[int], alive: Any, scratch: Scratch | None = None) -> None:
        """`words` are mostly bare addresses: `alive` holds whatever they point to."""
        self.table = (ctypes.c_int64 * len(words))(*words)
        self.entry = function, ctypes.addressof(self.table)
        self.alive, self.scratch = alive, scratch or _NO_SCRATCH
        self._run = foreign(function)

    def __call__(self) -> None:
        self._run(self.table, self.scratch.address)


_NO_SCRATCH = Scratch(0)


@cache
def foreign(function: int) -> Any:
    run = ctypes.CFUNCTYPE(None)(function)
    run.argtypes = None  # type: ignore[assignment]  # converting arguments would double the cost of a call
    return run


@lru_cache(maxsize=32)
def loaded(code: bytes) -> Any:
    """An engine whose functions can be called for as long as it lives."""
    if sys.platform == "win32":
        _use_universal_c_library()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


@cache
def _use_universal_c_library() -> None:
    """LLVM would take a function from whichever library it met first, and a process also has the old msvcrt."""
    library = ctypes.CDLL("ucrtbase")
    for name in (name + suffix for name in C_FUNCTIONS for suffix in ("", "f")):
        if function := getattr(library, name, None):
            llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)


def host() -> str:
    return f"{llvmlite.__version__} {llvm.get_process_triple()} {_cpu()} {lanes()}"


@cache
def _cpu() -> tuple[str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def lanes() -> int:
    return 16 if "+avx512f" in _cpu()[1] else 8


def target_machine() -> Any:
    name, features = _cpu()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(name, features, opt=2, jit=True)
