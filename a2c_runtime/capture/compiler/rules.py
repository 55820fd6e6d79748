"""PyTorch's element-wise operations, and those that make tensors, as primitives.

A rule takes `out`, which has the graph and the recorded result's shape and type, and the operation's own arguments.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from a2c_runtime.capture.compiler.code import Unsupported
from a2c_runtime.capture.compiler.functions import FUNCTIONS
from a2c_runtime.capture.compiler.graph import RELATIONS, Graph, Primitive, Shape

RULES: dict[str, Callable[..., Any]] = {}


class Out(NamedTuple):
    graph: Graph
    shape: Shape
    dtype: str

    def of(self, x: Any) -> Primitive:
        """A tensor or a number in the result's type."""
        return self.graph.number(x, self.dtype)

    def filled(self, x: Any) -> Primitive:
        return self.of(x).broadcast(self.shape)


def rule(*names: str) -> Callable[[Callable], Callable]:
    def register(function: Callable) -> Callable:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def elementwise(*names: str) -> Callable[[Callable], Callable]:
    """A rule for a formula, whose tensors and numbers are given to it in the result's type."""

    def register(formula: Callable) -> Callable:
        def apply(out: Out, *args: Any, **kwargs: Any) -> Primitive:
            def converted(x: Any) -> Any:
                return x if x is None or isinstance(x, str) else out.of(x)

            return formula(*map(converted, args), **{key: converted(x) for key, x in kwargs.items()})

        rule(*names)(apply)
        return formula

    return register


def _mapped(name: str, x: Primitive, *others: Primitive) -> Primitive:
    return x.map(name, *others)


_RENAMED = {"maximum": "max", "minimum": "min", "clamp_min": "max", "clamp_max": "min"}
_RENAMED |= {f"bitwise_{name}": name for name in ("and", "or", "xor")}
for _name in {*FUNCTIONS, "mul", "neg", "sqrt", *_RENAMED} - {"trigamma"}:
    elementwise(_name)(partial(_mapped, _RENAMED.get(_name, _name)))

_FORMULAS: dict[str, Callable] = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "abs": lambda x: x if x.dtype in ("uint8", "bool") else abs(x),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.map("sqrt"),
    "log2": lambda x: x.map("log") * (1 / math.log(2)),
    "log10": lambda x: x.map("log") * (1 / math.log(10)),
    "xlogy": lambda x, y: (x.eq(0) & y.eq(y)).where(0, x * y.map("log")),
    "exp2": lambda x: x.graph.map("pow", 2, x),
    "fmax": lambda a, b: ((a > b) | b.ne(b)).where(a, b),
    "fmin": lambda a, b: ((a < b) | b.ne(b)).where(a, b),
    "copysign": lambda x, y: x.map("copysign", y),
    "bitwise_not": lambda x: ~x,
    "relu": lambda x: (x < 0).where(0, x),
    "threshold_backward": lambda grad, x, threshold: (x <= threshold).where(0, grad),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "silu": lambda x: x * x.map("sigmoid"),
    "leaky_relu": lambda x, slope=0.01: (x > 0).where(x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, _: (x > 0).where(grad, grad * slope),
    "softplus": lambda x, beta=1, limit=20: (x * beta > limit).where(x, (x * beta).map("exp").map("log1p") / beta),
    "softplus_backward": lambda grad, x, beta, limit: (x * beta > limit).where(grad, grad * (x * beta).map("sigmoid")),
}
for _name, _formula in _FORMULAS.items():
    elementwise(_name)(_formula)


@elementwise("hypot")
def _hypot(a: Primitive, b: Primitive) -> Primitive:
    if a.dtype != "float32":
        raise Unsupported(f"hypot of {a.dtype}")
    a, b = a.to("float64"), b.to("float64")  # in which the squares cannot overflow
    return (abs(a).eq(math.inf) | abs(b).eq(math.inf)).where(math.inf, (a * a + b * b).map("sqrt"))


@elementwise("sign", "sgn")
def _sign(x: Primitive) -> Primitive:
    return x if x.dtype == "bool" else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _rounding(name: str, out: Out, x: Primitive, decimals: int = 0) -> Primitive:
    if decimals:
        raise Unsupported("rounding to decimals")
    return x.map(name) if x.is_float else x


RULES.update({name: partial(_rounding, name) for name in ("floor", "ceil", "trunc", "round")})


@rule("lerp")
def _lerp(out: Out, start: Primitive, end: Primitive, share: Any) -> Primitive:
    """From whichever end is nearer, as in torch."""
    a, b, weight = out.of(start), out.of(end), out.of(share)
    forwards, backwards = a + weight * (b - a), b - (b - a) * (1 - weight)
    if isinstance(share, Primitive):
        return (abs(weight) < 0.5).where(forwards, backwards)
    return forwards if abs(share) < 0.5 else backwards


@elementwise("clamp")
def _clamp(x: Primitive, min: Primitive | None = None, max: Primitive | None = None) -> Primitive:
    x = x if min is None else x.map("max", min)
    return x if max is None else x.map("min", max)


@rule("pow")
def _pow(out: Out, base: Any, exponent: Any) -> Primitive:
    x = out.of(base)
    simple: dict[float, Callable[[], Primitive]] = {0: lambda: out.filled(1), 1: lambda: x, 2: lambda: x * x}
    simple[3] = lambda: x * x * x
    if x.is_float:
        simple |= {0.5: lambda: x.map("sqrt"), -0.5: lambda: 1 / x.map("sqrt"), -1: lambda: 1 / x}
        simple[-2] = lambda: 1 / (x * x)
    return simple[exponent]() if exponent in simple else x.map("pow", out.of(exponent))


@rule("polygamma")
def _polygamma(out: Out, order: int, x: Primitive) -> Primitive:
    if order > 1:
        raise Unsupported("polygamma beyond the first")
    return out.of(x).map("trigamma" if order else "digamma")


def _whole_division(a: Primitive, b: Primitive) -> tuple[Primitive, Primitive]:
    """The quotient, rounded to zero, and what is left."""
    b.ne(0).check()
    risky = b.eq(0) if b.dtype == "uint8" else b.eq(0) | b.eq(-1)  # the processor would trap
    quotient = risky.where(-a, a / risky.where(1, b))
    return quotient, a - quotient * b


@elementwise("fmod")
def _fmod(a: Primitive, b: Primitive) -> Primitive:
    if not a.is_float:
        return _whole_division(a, b)[1]
    return a - a.map("trunc") if b.kind == "literal" and b.setting == 1 else a.map("fmod", b)


def _has_wrong_sign(rest: Primitive, b: Primitive) -> Primitive:
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


@elementwise("remainder")
def _remainder(a: Primitive, b: Primitive) -> Primitive:
    rest = _fmod(a, b)
    return _has_wrong_sign(rest, b).where(rest + b, rest)


@elementwise("floor_divide")
def _floor_divide(a: Primitive, b: Primitive) -> Primitive:
    rest = _fmod(a, b)
    borrow = _has_wrong_sign(rest, b).to(a.dtype)
    if not a.is_float:
        return _whole_division(a, b)[0] - borrow
    # From the exact remainder: 1.0 / 0.1 rounds to 10, though 0.1 goes into 1.0 only 9 times.
    quotient = (a - rest) / b - borrow
    whole = quotient.map("floor")
    return b.eq(0).where(a / b, whole + (quotient - whole > 0.5).to(a.dtype))


@elementwise("div")
def _div(a: Primitive, b: Primitive, rounding_mode: str | None = None) -> Primitive:
    if rounding_mode == "trunc":
        return (a / b).map("trunc") if a.is_float else _whole_division(a, b)[0]
    return _floor_divide(a, b) if rounding_mode else a / b


def _shift(name: str, out: Out, x: Primitive, count: Any) -> Primitive:
    if not isinstance(count, int) or not 0 <= count < 8 * getattr(torch, out.dtype).itemsize:
        raise Unsupported("a shift by a tensor, or by the whole width")
    return out.of(x).map(name, count)


RULES.update(__lshift__=partial(_shift, "shl"), __rshift__=partial(_shift, "shr"))


# Comparing and choosing


def _compare(relation: str, out: Out, a: Primitive, b: Any) -> Primitive:
    likes = (
        torch.empty([1] * x.ndim, dtype=getattr(torch, x.dtype)) if isinstance(x, Primitive) else x for x in (a, b)
    )
    dtype = str(torch.result_type(*likes)).removeprefix("torch.")
    return a.to(dtype).map(relation, out.graph.number(b, dtype))


def _logical(name: str, out: Out, a: Primitive, b: Primitive) -> Primitive:
    return a.to("bool").map(name, b.to("bool"))


RULES.update({relation: partial(_compare, relation) for relation in RELATIONS})
RULES.update({f"logical_{name}": partial(_logical, name) for name in ("and", "or", "xor")})
RULES.update(
    logical_not=lambda out, x: ~x.to("bool"),
    isnan=lambda out, x: x.ne(x),
    isinf=lambda out, x: abs(x).eq(math.inf) if x.is_float else out.filled(False),
    isneginf=lambda out, x: x.eq(-math.inf) if x.is_float else out.filled(False),
    isposinf=lambda out, x: x.eq(math.inf) if x.is_float else out.filled(False),
    where=lambda out, condition, a, b: condition.to("bool").where(out.of(a), out.of(b)),
    masked_fill=lambda out, x, mask, value: mask.where(out.of(value), x),
    branch=lambda out, condition, taken: (condition if taken else ~condition).check(),
    _assert_async=lambda out, condition, message="": condition.to("bool").check(),
)


# Making and copying

_ZEROS = "zeros zeros_like new_zeros zero _efficientzerotensor".split()
_EMPTIES = "empty empty_like empty_strided new_empty new_empty_strided".split()

rule("clone", "_to_copy", "lift_fresh_copy", "expand")(lambda out, x, *_, **__: out.filled(x))
rule(*_ZEROS, *_EMPTIES)(lambda out, *_, **__: out.filled(0))
rule("copy")(lambda out, _, source, non_blocking=False: out.filled(source))
rule("ones", "ones_like", "new_ones")(lambda out, *_, **__: out.filled(1))
rule("full", "full_like", "new_full", "scalar_tensor", "fill")(lambda out, *args, **_: out.filled(args[-1]))


def _table(make: Callable, out: Out, *args: Any, **_: Any) -> Primitive:
    if any(isinstance(x, Primitive) for x in args):
        raise Unsupported("a range with tensors for ends")
    return out.graph.constant(make(*args, dtype=getattr(torch, out.dtype), device="cpu").numpy())


@rule("arange")
def _arange(out: Out, *args: Any, **_: Any) -> Primitive:
    if out.dtype not in ("int32", "int64") or not all(isinstance(x, int) for x in args):
        return _table(torch.arange, out, *args)
    numbers, counted = range(*args), out.graph.iota(out.shape, out.dtype)
    return counted * numbers.step + numbers.start if numbers.start else counted * numbers.step


RULES.update(linspace=partial(_table, torch.linspace), eye=partial(_table, torch.eye))
