"""The element-wise operations that a `map` primitive can name, and the types that each is compiled for."""

from collections.abc import Callable
from functools import partial

from a2c_runtime.capture.compiler.arithmetic import absolute, binary, compare, extreme, negate, where
from a2c_runtime.capture.compiler.code import Code, Vector
from a2c_runtime.capture.compiler.functions import FLOAT32_ONLY, FUNCTIONS

RELATIONS = ("eq", "ne", "lt", "le", "gt", "ge")
_OF_BITS = ("and", "or", "xor", "shl", "shr")
_INTRINSICS = {name: name for name in ("sqrt", "floor", "ceil", "trunc", "copysign")} | {"round": "roundeven"}


def _intrinsic(name: str, code: Code, *operands: Vector) -> Vector:
    return code.intrinsic(name, *operands)


OPERATIONS: dict[str, Callable[..., Vector]] = {
    **{name: partial(binary, name) for name in ("add", "sub", "mul", "div", *_OF_BITS)},
    **{name: partial(compare, name) for name in RELATIONS},
    **{name: partial(_intrinsic, intrinsic) for name, intrinsic in _INTRINSICS.items()},
    **FUNCTIONS,
    "max": partial(extreme, "gt"),
    "min": partial(extreme, "lt"),
    "neg": negate,
    "abs": absolute,
    "where": where,
}


def supports(name: str, dtype: str) -> bool:
    if name in FLOAT32_ONLY:
        return dtype == "float32"
    if name in FUNCTIONS or name in _INTRINSICS:
        return dtype.startswith("float")
    return name not in _OF_BITS or not dtype.startswith("float")
