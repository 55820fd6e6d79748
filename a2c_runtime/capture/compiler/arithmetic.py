"""Basic arithmetic on vectors."""

import numpy as np

from a2c_runtime.capture.compiler.code import TYPES, Code, Vector


def _is_float(x: Vector) -> bool:
    return x.dtype.startswith("float")


def binary(name: str, code: Code, a: Vector, b: Vector) -> Vector:
    signed = a.dtype.startswith("int")
    whole = {"div": "sdiv" if signed else "udiv", "shr": "ashr" if signed else "lshr"}.get(name, name)
    return a._replace(name=code.emit(f"{f'f{name}' if _is_float(a) else whole} {a}, {b.name}"))


def compare(relation: str, code: Code, a: Vector, b: Vector) -> Vector:
    sign = "" if relation in ("eq", "ne") else "s" if a.dtype.startswith("int") else "u"
    test = f"fcmp {'u' if relation == 'ne' else 'o'}{relation}" if _is_float(a) else f"icmp {sign}{relation}"
    return Vector(code.emit(f"{test} {a}, {b.name}"), a.lanes, "bool")


def where(code: Code, condition: Vector, a: Vector, b: Vector) -> Vector:
    return a._replace(name=code.emit(f"select {condition}, {a}, {b}"))


def extreme(relation: str, code: Code, a: Vector, b: Vector) -> Vector:
    """NaN if either is, as in PyTorch."""
    return where(code, binary("or", code, compare(relation, code, a, b), compare("ne", code, a, a)), a, b)


def clip(code: Code, x: Vector, low: Vector, high: Vector) -> Vector:
    x = where(code, compare("lt", code, x, low), low, x)
    return where(code, compare("gt", code, x, high), high, x)


def cast(dtype: str, code: Code, x: Vector) -> Vector:
    if dtype == x.dtype:
        return x
    if dtype == "bool":
        return compare("ne", code, x, code.constant(0, x))
    result, signed = x._replace(dtype=dtype), x.dtype.startswith("int")
    if TYPES[dtype] == TYPES[x.dtype]:  # only the sign differs
        return result
    widens = x.dtype == "bool" or np.dtype(dtype).itemsize > np.dtype(x.dtype).itemsize
    if _is_float(x) and not _is_float(result):
        whole = x._replace(dtype="int64")
        unchecked = code.emit(f"fptosi {x} to {whole.type}")
        return cast(dtype, code, whole._replace(name=code.emit(f"freeze {whole.type} {unchecked}")))
    if _is_float(x):
        how = "fpext" if widens else "fptrunc"
    elif _is_float(result):
        how = "sitofp" if signed else "uitofp"
    else:
        how = ("sext" if signed else "zext") if widens else "trunc"
    return result._replace(name=code.emit(f"{how} {x} to {result.type}"))


def negate(code: Code, x: Vector) -> Vector:
    return binary("sub", code, code.constant(-0.0, x), x)


def absolute(code: Code, x: Vector) -> Vector:
    return code.intrinsic("fabs", x) if _is_float(x) else extreme("gt", code, x, negate(code, x))
