"""ONNX's element-wise operations on vectors."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from a2c_runtime.capture.compiler.code import TYPES, Code, Unsupported, Vector


def _is_float(x: Vector) -> bool:
    return x.dtype.startswith("float")


def binary(name: str, code: Code, a: Vector, b: Vector) -> Vector:
    if name == "div" and not _is_float(a):
        raise Unsupported("integer division")
    return a._replace(name=code.emit(f"{f'f{name}' if _is_float(a) else name} {a}, {b.name}"))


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


def of_floats(name: str, code: Code, *operands: Vector) -> Vector:
    if not _is_float(operands[0]):
        raise Unsupported(f"{name} of integers")
    return code.intrinsic(name, *operands)


def _power_of_two(code: Code, x: Vector, scale: float, halved: bool = False) -> tuple[Vector, Vector]:
    """(n, 2^n or half of it), where n is the whole number nearest to scale * x / ln 2."""
    # Adding 1.5 * 2^23 rounds to a whole number in the lowest bits, and the 127 is the exponent's bias.
    magic = code.constant(1.5 * 2**23 + 127 - halved, x)
    shifted = code.intrinsic("fmuladd", x, code.constant(scale / math.log(2), x), magic)
    bits = x._replace(dtype="int32")
    bits = bits._replace(name=code.emit(f"bitcast {shifted} to {bits.type}"))
    power = x._replace(name=code.emit(f"bitcast {binary('shl', code, bits, code.constant(23, bits))} to {x.type}"))
    return binary("sub", code, shifted, magic), power


def exp(code: Code, x: Vector) -> Vector:
    """Gives 0 below -87.7 and infinity above 88.4, each within a factor of 2 of where float32 would.

    The C library's exp takes one number at a time.
    """
    if x.dtype != "float32":
        return of_floats("exp", code, x)
    number, fma = partial(code.constant, like=x), partial(code.intrinsic, "fmuladd")
    x = clip(code, x, number(-88), number(88.7))
    n, power = _power_of_two(code, x, 1)
    coarse = 355 / 512  # few enough digits of ln 2 that n times it is exact
    rest = fma(n, number(coarse - math.log(2)), fma(n, number(-coarse), x))
    series = number(1 / math.factorial(6))
    for order in range(5, -1, -1):
        series = fma(series, rest, number(1 / math.factorial(order)))
    return binary("mul", code, power, series)


def tanh(code: Code, x: Vector) -> Vector:
    """With x = n ln 2 / 2 + t and tanh t = q / p, it is m / (m + p - q), where m = (2^n - 1) (p + q) / 2 + q."""
    if x.dtype != "float32":
        raise Unsupported("tanh of float64")
    number, fma = partial(code.constant, like=x), partial(code.intrinsic, "fmuladd")
    add, subtract, multiply = (partial(binary, name, code) for name in ("add", "sub", "mul"))
    x = clip(code, x, number(-10), number(10))
    n, half_power = _power_of_two(code, x, 2, halved=True)
    t = fma(n, number(-math.log(2) / 2), x)
    square = multiply(t, t)
    p, q = fma(square, number(6), number(15)), multiply(t, add(square, number(15)))  # Lambert's continued fraction
    m = fma(subtract(half_power, number(0.5)), add(p, q), q)
    return binary("div", code, m, add(m, subtract(p, q)))


def erf(code: Code, x: Vector) -> Vector:
    """Formula 7.1.26 of Abramowitz and Stegun, which GELU needs."""
    if x.dtype != "float32":
        raise Unsupported("erf of float64")
    number, fma = partial(code.constant, like=x), partial(code.intrinsic, "fmuladd")
    t, series = _reciprocal(code, fma(code.intrinsic("fabs", x), number(0.3275911), number(1))), number(0)
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0):
        series = fma(series, t, number(-coefficient))
    size = fma(series, exp(code, _negate(code, binary("mul", code, x, x))), number(1))
    return binary("mul", code, size, _sign(code, x))


def _negate(code: Code, x: Vector) -> Vector:
    return binary("sub", code, code.constant(-0.0, x), x)


def _reciprocal(code: Code, x: Vector) -> Vector:
    return binary("div", code, code.constant(1, x), x)


def _sign(code: Code, x: Vector) -> Vector:
    above, below = (cast(x.dtype, code, compare(side, code, x, code.constant(0, x))) for side in ("gt", "lt"))
    return binary("sub", code, above, below)


_INTRINSICS = {"Sqrt": "sqrt", "Log": "log", "Pow": "pow", "Abs": "fabs", "Floor": "floor", "Round": "roundeven"}
_RELATIONS = {"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge"}
OPERATIONS: dict[str, Callable[..., Vector]] = {
    **{name: partial(binary, name.lower()) for name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor")},
    **{name: partial(of_floats, intrinsic) for name, intrinsic in _INTRINSICS.items()},
    **{name: partial(compare, relation) for name, relation in _RELATIONS.items()},
    "Max": partial(extreme, "gt"),
    "Min": partial(extreme, "lt"),
    "Not": lambda code, x: binary("xor", code, x, code.constant(1, x)),
    "Relu": lambda code, x: extreme("gt", code, x, code.constant(0, x)),
    "Sigmoid": lambda code, x: _reciprocal(code, binary("add", code, code.constant(1, x), exp(code, _negate(code, x)))),
    "Neg": _negate,
    "Reciprocal": _reciprocal,
    "Sign": _sign,
    "Where": where,
    "Clip": clip,
    "Exp": exp,
    "Tanh": tanh,
    "Erf": erf,
}
