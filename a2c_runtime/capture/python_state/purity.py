"""What is known about code written in C. Whatever is not listed here may answer differently each time."""

import re
import struct
import threading
import types
from functools import lru_cache
from typing import Any

import numpy as np
import torch

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_PURE_MODULES = set(
    "abc array binascii bisect builtins cmath collections functools heapq itertools json math numpy operator re sre "
    "statistics string struct torch types typing unicodedata weakref".split()
)
# torch and NumPy use these to warn, to lock and to scope their settings.
_LIBRARY_BOOKKEEPING = {"contextvars", "sys", "thread", "warnings"}
_IMPURE = re.compile(
    r"builtins\.(print|input|open|exec|eval|breakpoint|globals)$"
    r"|numpy\.(random|datetime64|.*(fromfile|tofile|dump|_load_from_filelike)$)"
    r"|torch\..*(Generator\.|_distributed|from_file|PyTorchFile|Event|_memory|seed$|rng_state)"
    r"|torch\..*Tensor\w*\.(numpy|tolist|data_ptr)$"  # the recorder sees these too, except during a backward pass
)
C_FUNCTIONS = (
    *(types.BuiltinFunctionType, types.MethodWrapperType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType, types.WrapperDescriptorType),
)
# Compared by value.
VALUES = (bool, int, float, complex, str, bytes, range, np.number, np.bool_, torch.device)
# Nothing in them changes.
_CONSTANTS = (
    *(types.NoneType, types.EllipsisType, types.NotImplementedType, types.CodeType, types.GenericAlias),
    *(types.UnionType, types.GetSetDescriptorType, types.MemberDescriptorType, re.Pattern, struct.Struct),
    *(np.dtype, np.ufunc, type(np.sum), torch.dtype, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(torch._ops.OperatorBase, torch._ops.OpOverloadPacket, type(torch._C._VariableFunctions)),
    # Only their methods are impure: the recorder sees the draws of a generator that is passed to an operation.
    *(torch.Generator, type(threading.Lock()), type(threading.RLock())),
)


def is_constant(thing: Any) -> bool:
    kind = type(thing)
    return issubclass(kind, _CONSTANTS) or (issubclass(kind, VALUES) and not kind.__dictoffset__)


def is_mutable(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


@lru_cache(maxsize=1024)
def c_bases(cls: type) -> tuple[type, ...]:
    """The classes in the MRO, `object` apart, whose instances may hold state that Python cannot see."""

    def in_c(base: type) -> bool:
        own = (vars(base).get(name) for name in ("__new__", "__init__"))
        made_in_c = any(getattr(f, "__self__", getattr(f, "__objclass__", None)) is base for f in own)
        return base.__module__ != "typing" and (made_in_c or not is_mutable(base))

    return tuple(filter(in_c, cls.__mro__[:-1]))


def full_name(callee: Any) -> str:
    """Of a class or a C function, with its module."""
    module = getattr(callee, "__module__", None)
    if module is None:
        owner = getattr(callee, "__objclass__", None) or callee.__self__
        if owner is None or type(owner) is types.ModuleType:
            return f"{getattr(owner, '__name__', 'builtins')}.{callee.__qualname__}"
        mro = (*owner.__mro__, type) if issubclass(type(owner), type) else type(owner).__mro__
        definer = next((cls for cls in mro if callee.__name__ in vars(cls)), mro[0])
        return f"{full_name(definer)}.{callee.__name__}"
    return f"{module}.{callee.__name__}"


@lru_cache(maxsize=4096)
def is_pure(name: str, called_by_library: bool = False) -> bool:
    package = name.partition(".")[0].lstrip("_")
    if called_by_library and package in _LIBRARY_BOOKKEEPING:
        return True
    return name in ("posix.fspath", "nt.fspath") or (package in _PURE_MODULES and not _IMPURE.match(name))
