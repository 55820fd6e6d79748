"""Compile a plain function together with the helpers that it calls, and keep the machine code on disk.

Numba's own cache looks only at the file of the outermost function, so it runs old code once a helper or a constant
in another file is edited. Here the key is everything that the function can reach.
"""

import hashlib
import marshal
import pickle
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from functools import lru_cache
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from a2c_runtime.base.files import read_cache_entry, write_cache_entry
from a2c_runtime.base.machine import cache_dir
from a2c_runtime.envs.native import parameters
from a2c_runtime.errors import UserError

LIBRARIES = {"builtins", "cmath", "math", "numba", "numpy", "operator", "_operator"}  # known by their versions
CONSTANTS = (bool, int, float, complex, str, bytes, type(None), np.generic, np.ndarray, np.dtype)


class MachineCode(NamedTuple):
    call: Callable  # from Python
    address: int | None  # for other machine code, if Numba's calling convention is the one that it follows
    library: Any  # which owns it


def _array_at(_: Any, address: Any, shape: Any, dtype: Any) -> tuple:
    """In compiled code, the array at an address. `numba.carray` would need reference counts switched on."""
    return _array_of(numba.types.Array(dtype.dtype, len(shape), "C"), address, shape, dtype)


def _constants_at(_: Any, address: Any, shape: Any, dtype: Any) -> tuple:
    """The same, read-only."""
    return _array_of(numba.types.Array(dtype.dtype, len(shape), "C", readonly=True), address, shape, dtype)


def _array_of(kind: Any, *argument_types: Any) -> tuple:
    def build(context: Any, builder: Any, signature: Any, arguments: list) -> Any:
        element, array = context.get_data_type(kind.dtype), context.make_array(kind)(context, builder)
        sizes = [builder.extract_value(arguments[1], axis) for axis in range(kind.ndim)]
        strides = [context.get_constant(numba.intp, context.get_abi_sizeof(element))]
        for size in sizes[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        data = builder.inttoptr(arguments[0], element.as_pointer())
        context.populate_array(array, data=data, shape=sizes, strides=strides, itemsize=strides[-1], meminfo=None)
        return array._getvalue()

    return kind(*argument_types), build


array_at: Any = intrinsic(_array_at)
constants_at: Any = intrinsic(_constants_at)


class Linker:
    """Copies a function so that it calls jitted copies of its helpers, noting all that it reaches on the way."""

    def __init__(self, jit: Callable[[Callable], Any]):
        self.jit = jit
        self.digest = hashlib.sha256()
        self.cacheable = True  # until something is reached whose edits would not change the digest
        self._copies: dict[Any, Any] = {}

    def copy(self, function: Any) -> FunctionType:
        code, namespace = function.__code__, {"__name__": __name__, "__builtins__": __builtins__}
        cells = tuple(CellType() for _ in code.co_freevars)
        copy = FunctionType(code, namespace, function.__name__, function.__defaults__, cells)
        self._copies[function] = len(self._copies), self.jit(copy)  # first, in case it calls itself
        self.digest.update(marshal.dumps(_without_slices(code), 2))  # later formats vary with reference counts
        names = tuple(sorted(set(_names(code))))
        self._link(function.__defaults__, names)
        namespace |= self._link_names(function.__globals__, names)
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self._link(original.cell_contents, names)
        return copy

    def _link_names(self, namespace: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
        self.digest.update(repr([name for name in names if name in namespace]).encode())
        return {name: self._link(namespace[name], names) for name in names if name in namespace}

    def _link(self, value: Any, names: tuple[str, ...]) -> Any:
        """What compiled code should see in place of `value`, of which it may read the attributes `names`."""
        home = _home(value)
        if home in ("random", "numpy.random", "numpy.random.mtrand") or (value is np and "random" in names):
            raise UserError("a global generator ignores the run's seed: draw with native.uniform(rng, low, high)")
        if isinstance(value, tuple):
            self.digest.update(repr((len(value), getattr(value, "_fields", None))).encode())
            for item in value:
                self._link(item, names)
        elif isinstance(value, CONSTANTS) and not isinstance(value, Enum):
            self.digest.update(pickle.dumps(value))
        elif isinstance(function := getattr(value, "py_func", value), FunctionType) and not _in_library(function):
            if function not in self._copies:
                self.copy(function)
            number, value = self._copies[function]
            self.digest.update(f"function {number}".encode())
        elif isinstance(value, type) and value.__module__ == parameters.__name__:  # made from its fields alone
            self.digest.update(repr(value._fields).encode())  # type: ignore[attr-defined]
        elif _in_library(value) or value is array_at or value is constants_at:
            self.digest.update(f"{home}.{value.__name__}".encode())
        elif isinstance(value, ModuleType):
            if (value, names) not in self._copies:
                self._copies[value, names] = len(self._copies), ModuleType(home)
                vars(self._copies[value, names][1]).update(self._link_names(vars(value), names))
            number, value = self._copies[value, names]
            self.digest.update(f"module {number}".encode())
        else:
            self.cacheable = False
        return value


def compile_for_cpu(function: Callable, arguments: tuple) -> MachineCode:
    """Machine code for arguments of exactly these types. A call does not check them."""
    linker = Linker(lambda copy: copy)
    linker.copy(function)
    context = cpu_target.target_context
    types = tuple(numba.typeof(argument) for argument in arguments)
    versions = sys.version, numba.__version__, np.__version__, context.codegen().magic_tuple()
    linker.digest.update(repr((types, versions)).encode() + Path(__file__).read_bytes())
    key = linker.digest.hexdigest()
    path = cache_dir() / "native" / key

    if stored := read_cache_entry(path):
        return _loaded(stored)

    # Counting references to each env's rows costs more than simple physics, so only code that makes arrays pays it.
    try:
        allocates, compiled = False, _compile(function, types, key, _nrt=False)
    except Exception:
        allocates, compiled = True, _compile(function, types, key)
    if linker.cacheable and not compiled.library.has_dynamic_globals:
        write_cache_entry(path, bytes([allocates]) + serialize.dumps(compiled._reduce()))
    return _machine_code(compiled)


@lru_cache(maxsize=8)
def _loaded(stored: bytes) -> MachineCode:
    if stored[0]:  # the slow part of Numba's start-up, which plain arithmetic does not need
        cpu_target.target_context.refresh()
    return _machine_code(CompileResult._rebuild(cpu_target.target_context, *pickle.loads(stored[1:])))


def _machine_code(compiled: Any) -> MachineCode:
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return MachineCode(compiled.entry_point, address if _has_known_convention() else None, compiled.library)


def _has_known_convention() -> bool:
    """A status that is 0 for success, from pointers to the result and to the exception, and then the arguments."""
    try:
        from numba.core import callconv

        kind = cpu_target.target_context.call_conv.get_function_type(numba.int64, [numba.int64])
        *pointers, argument = kind.args
        shape = str(kind.return_type), [x.is_pointer for x in pointers], str(argument), callconv.RETCODE_OK.constant
    except (ImportError, AttributeError, TypeError, ValueError):
        return False
    return shape == ("i32", [True, True], "i64", 0)


def _compile(function: Callable, types: tuple, key: str, **options: Any) -> Any:
    def jit(copy: Any) -> Any:
        # Numba tells symbols apart by a count kept in each process, so two cached envs could otherwise share one.
        copy.__qualname__ += f"_{key[:16]}"
        return numba.njit(boundscheck=True, forceinline=True, **options)(copy)

    dispatcher = jit(Linker(jit).copy(function))
    dispatcher.compile(types)
    return dispatcher.overloads[types]


def _in_library(value: Any) -> bool:
    """Whether this is a module, function or class of Python's, NumPy's or Numba's own."""
    home, name = _home(value), getattr(value, "__name__", "")
    is_exported = isinstance(value, ModuleType) or getattr(sys.modules.get(home), name, None) is value
    return home.partition(".")[0] in LIBRARIES and is_exported


def _home(value: Any) -> str:
    return value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""


def _without_slices(constant: Any) -> Any:
    """From Python 3.14 on, `x[:]` has one as a constant, which marshal's older formats lack."""
    if isinstance(constant, CodeType):
        return constant.replace(co_consts=_without_slices(constant.co_consts))
    if isinstance(constant, tuple):
        return tuple(map(_without_slices, constant))
    return repr(constant) if isinstance(constant, slice) else constant


def _names(code: CodeType) -> Iterator[str]:
    """The globals and attributes that this code, or a function nested in it, mentions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
