"""PyTorch's reductions, products and normalisations, as primitives."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from a2c_runtime.capture.compiler.code import Unsupported
from a2c_runtime.capture.compiler.graph import Primitive, resized
from a2c_runtime.capture.compiler.indexing import axis_of
from a2c_runtime.capture.compiler.rules import RULES, Out, rule

LARGEST_MATRIX = 2048 * 2048  # beyond this, each strand's own part of its gradient would take too much memory
LARGEST_BATCHED_PRODUCT = 1 << 15  # multiplications in each of its matrix products
_MEAN = 1  # how ATen numbers that reduction of a loss


def _axes(x: Primitive, dim: Any) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return [axis_of(x, dim) for dim in dims] if x.ndim else []


def _count(x: Primitive, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _mean(x: Primitive, axes: Sequence[int]) -> Primitive:
    return x.reduce("add", axes) / _count(x, axes)


def _reduce(operation: str, out: Out, x: Primitive, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return out.of(x).reduce(operation, _axes(x, dim)).reshape(out.shape)


def _logical(operation: str, out: Out, x: Primitive, dim: Any = None, keepdim: bool = False) -> Primitive:
    return x.to("bool").reduce(operation, [] if dim == [] else _axes(x, dim)).reshape(out.shape)


def _position(relation: str, out: Out, x: Primitive, dim: int | None = None, keepdim: bool = False) -> Primitive:
    x = x.reshape([x.size]) if dim is None or not x.ndim else x
    axis = axis_of(x, dim or 0)
    return out.graph.add("argmax", [x], resized(x.shape, axis, 1), "int64", (relation, (axis,))).reshape(out.shape)


def _extreme(operation: str, out: Any, x: Primitive, *args: Any) -> Any:
    if isinstance(out, Out):
        return out.of(x).map(operation, out.of(args[0])) if args else _reduce(operation, out, x)
    return [_reduce(operation, out[0], x, *args), _position("gt" if operation == "max" else "lt", out[1], x, *args)]


def _scan(operation: str, out: Out, x: Primitive, dim: int, dtype: Any = None) -> Primitive:
    if out.dtype == "bool":
        raise Unsupported("a scan of truth values")
    if not x.ndim:
        return x
    return out.graph.add("scan", [out.of(x)], x.shape, out.dtype, (operation, (axis_of(x, dim),)))


RULES.update(
    {name: partial(_reduce, how) for name, how in {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}.items()},
    mean=lambda out, x, dim=None, *_, **__: _mean(out.of(x), _axes(x, dim)).reshape(out.shape),
    **dict.fromkeys(("all", "_is_all_true"), partial(_logical, "and")),
    **dict.fromkeys(("any", "_is_any_true"), partial(_logical, "or")),
    argmax=partial(_position, "gt"),
    argmin=partial(_position, "lt"),
    max=partial(_extreme, "max"),
    min=partial(_extreme, "min"),
    cumsum=partial(_scan, "add"),
    cumprod=partial(_scan, "mul"),
)


@rule("linalg_vector_norm", "norm")
def _norm(out: Out, x: Primitive, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    x, axes = out.of(x), _axes(x, dim)
    if order in (2, None) and _count(x, axes) > 1:
        return (x * x).reduce("add", axes).map("sqrt").reshape(out.shape)
    if order not in (1, 2, math.inf):
        raise Unsupported(f"a norm of order {order}")
    return abs(x).reduce("add" if order == 1 else "max", axes).reshape(out.shape)


def _spread(root: bool, out: Any, x: Primitive, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    """In float64, as torch's kernel is."""
    x, axes = x.to("float64"), _axes(x, dim)
    mean = _mean(x, axes)
    freedom = max(0, _count(x, axes) - (1 if correction is None else correction))
    variance = ((x - mean) * (x - mean)).reduce("add", axes) / freedom
    spread = variance.map("sqrt") if root else variance
    return spread.reshape(out.shape) if isinstance(out, Out) else [y.reshape(out[0].shape) for y in (spread, mean)]


rule("var", "var_mean")(partial(_spread, False))
rule("std", "std_mean")(partial(_spread, True))


@rule("logsumexp")
def _logsumexp(out: Out, x: Primitive, dim: Any, keepdim: bool = False) -> Primitive:
    x, axes = out.of(x), _axes(x, dim)
    top = x.reduce("max", axes)
    top = abs(top).eq(math.inf).where(0, top)
    return ((x - top).map("exp").reduce("add", axes).map("log") + top).reshape(out.shape)


@rule("_softmax")
def _softmax(out: Out, x: Primitive, dim: int, _: Any = None) -> Primitive:
    weights = (x - x.reduce("max", _axes(x, dim))).map("exp")
    return weights * (1 / weights.reduce("add", _axes(x, dim)))


@rule("_safe_softmax")
def _safe_softmax(out: Out, x: Primitive, dim: int, dtype: Any = None) -> Primitive:
    return x.reduce("max", _axes(x, dim)).eq(-math.inf).where(0, _softmax(out, out.of(x), dim))


@rule("_log_softmax")
def _log_softmax(out: Out, x: Primitive, dim: int, _: Any) -> Primitive:
    shifted = x - x.reduce("max", _axes(x, dim))
    return shifted - shifted.map("exp").reduce("add", _axes(x, dim)).map("log")


RULES.update(
    _softmax_backward_data=lambda out, grad, y, dim, _: y * (grad - (grad * y).reduce("add", _axes(y, dim))),
    _log_softmax_backward_data=lambda out, grad, y, dim, _: grad - y.map("exp") * grad.reduce("add", _axes(y, dim)),
)


@rule("smooth_l1_loss_backward")
def _smooth_l1_backward(out: Out, grad: Primitive, x: Primitive, y: Primitive, reduction: int, beta: float) -> Any:
    """torch's decomposition turns a NaN into 0."""
    gap = out.of(x) - out.of(y)
    slope = (abs(gap) >= beta).where(RULES["sign"](out, gap), gap / beta)
    return out.of(grad) * slope / (gap.size if reduction == _MEAN else 1)


# Normalisations


def _moments(x: Primitive, axes: Sequence[int]) -> tuple[Primitive, Primitive]:
    mean = _mean(x, axes)
    return mean, _mean((x - mean) * (x - mean), axes)


def _affine(x: Primitive, weight: Primitive | None, bias: Primitive | None) -> Primitive:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Primitive, *vectors: Any) -> list[Any]:
    return [None if v is None else v.reshape(resized((1,) * x.ndim, 1, v.size)) for v in vectors]


@rule("native_layer_norm")
def _layer_norm(outs: Any, x: Primitive, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> list:
    mean, variance = _moments(x, range(x.ndim - len(shape), x.ndim))
    gain = 1 / (variance + eps).map("sqrt")
    return [_affine((x - mean) * gain, weight, bias), mean, gain]


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    outs: Any, grad: Primitive, x: Primitive, shape: Sequence[int], mean: Any, gain: Any, weight: Any, *_: Any
) -> list:
    outer, inner = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    normal, scaled = (x - mean) * gain, _affine(grad, weight, None)
    by_x = (scaled - _mean(scaled, inner) - normal * _mean(scaled * normal, inner)) * gain
    return [by_x, *(y.reduce("add", outer).reshape(shape) for y in (grad * normal, grad))]


@rule("native_batch_norm")
def _batch_norm(outs: Any, x: Primitive, *args: Any) -> list:
    weight, bias, old_mean, old_variance = _by_channel(x, *args[:4])
    training, momentum, eps = args[4:]
    axes = [axis for axis in range(x.ndim) if axis != 1]
    mean, variance = _moments(x, axes) if training else (old_mean, old_variance)
    gain = 1 / (variance + eps).map("sqrt")
    unbiased = variance * _count(x, axes) / (_count(x, axes) - 1)
    moving = [(old_mean, mean), (old_variance, unbiased)] if training else []
    running = [new * momentum + old * (1 - momentum) for old, new in moving if old is not None]
    flat = [y.reshape([y.size]) for y in (*running, mean, gain)]
    return [*flat[:-2], _affine((x - mean) * gain, weight, bias), *flat[-2:]]


@rule("native_batch_norm_backward")
def _batch_norm_backward(outs: Any, grad: Primitive, x: Primitive, *args: Any) -> list:
    (training, eps, _), axes = args[5:], [axis for axis in range(x.ndim) if axis != 1]
    weight, mean, spread = _by_channel(x, args[0], *(args[3:5] if training else args[1:3]))
    gain = spread if training else 1 / (spread + eps).map("sqrt")
    normal = (x - mean) * gain
    by_weight, by_bias = (y.reduce("add", axes) for y in (grad * normal, grad))
    by_x = grad - by_bias / _count(x, axes) - normal * (by_weight / _count(x, axes)) if training else grad
    return [by_x * _affine(gain, weight, None), *(y.reshape([y.size]) for y in (by_weight, by_bias))]


# Products


def _product(a: Primitive, b: Primitive, bias: Primitive | None = None) -> Primitive:
    (rows, inner), columns = a.shape, b.shape[1]
    if not a.is_float:
        raise Unsupported("a product of integers")
    # Of the three sides, one is the batch, and the weights span the other two.
    weights = rows * columns if a.kind == "permute" else inner * columns
    if weights > LARGEST_MATRIX and min(rows, inner, columns) > 1:
        raise Unsupported("a large product")
    operands = [a, b] if bias is None else [a, b, bias.broadcast((rows, columns))]
    return a.graph.add("product", operands, (rows, columns), a.dtype)


@rule("addmm")
def _addmm(out: Out, bias: Primitive, a: Primitive, b: Primitive, beta: float = 1, alpha: float = 1) -> Primitive:
    if (alpha, beta) == (1, 1):
        return _product(a, b, bias)
    return _product(a, b) * alpha + bias * beta if beta else _product(a, b) * alpha


@rule("bmm")
def _bmm(out: Out, a: Primitive, b: Primitive) -> Primitive:
    if math.prod(a.shape[1:]) * b.shape[2] > LARGEST_BATCHED_PRODUCT:
        raise Unsupported("a large batched product")
    return (a.unsqueeze(3) * b.unsqueeze(1)).reduce("add", [2]).reshape(out.shape)


RULES.update(
    mm=lambda out, a, b: _product(a, b),
    mv=lambda out, matrix, vector: _product(matrix, vector.unsqueeze(1)).reshape(out.shape),
    dot=lambda out, a, b: (a * b).reduce("add", [0]).reshape(()),
    baddbmm=lambda out, x, a, b, beta=1, alpha=1: _bmm(out, a, b) * alpha + (x * beta if beta else 0),
)
