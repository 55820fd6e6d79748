"""The ONNX form of each basic ATen operation. Others are decomposed into these by torch.

A rule takes the graph, the recorded output (for its shape and dtype) and the operation's own arguments.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from a2c_runtime.capture.recording import NotCapturable, Value

if TYPE_CHECKING:
    from a2c_runtime.capture.onnx_graph import Graph


@dataclass(frozen=True)
class Symbol:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    made_by: str = ""  # with `source`, lets a later rule look through a reshape, transpose or expand
    source: "Symbol | None" = None

    def before(self, kind: str) -> "Symbol":
        return self.source if self.source and self.made_by == kind else self


RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Callable], Callable]:
    def register(function: Callable) -> Callable:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


# Element by element


def elementwise(kind: str, g: "Graph", out: Value, *operands: Any, **attributes: Any) -> str:
    return g.op(kind, *(g.cast(x, out.dtype) for x in _unexpanded(out, operands)), **attributes)


def _unexpanded(out: Value, operands: Sequence[Any]) -> Sequence[Any]:
    """Leave an expansion to broadcasting, where the other operands already give the shape."""
    bare = [x.before("Expand") if isinstance(x, Symbol) else x for x in operands]
    return bare if np.broadcast_shapes(*(x.shape for x in bare if isinstance(x, Symbol))) == out.shape else operands


def compare(kind: str, g: "Graph", out: Value, a: Symbol, b: Any) -> str:
    dtype = torch.result_type(*(_like(x) if isinstance(x, Symbol) else x for x in (a, b)))
    return g.op(kind, g.cast(a, dtype), g.cast(b, dtype))


def _like(x: Symbol) -> torch.Tensor:
    return torch.empty([1] * len(x.shape), dtype=x.dtype)


def bitwise(kind: str, g: "Graph", out: Value, *operands: Any) -> str:
    return elementwise(kind if out.dtype == torch.bool else f"Bitwise{kind}", g, out, *operands)


_SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Neg Reciprocal Relu Sigmoid Sign Sin"
RULES.update({kind.lower(): partial(elementwise, kind) for kind in f"{_SAME_NAME} Sinh Sqrt Tan Tanh".split()})
_RENAMED = {"maximum": "Max", "minimum": "Min", "clamp_min": "Max", "clamp_max": "Min", "sgn": "Sign"}
RULES.update({name: partial(elementwise, kind) for name, kind in _RENAMED.items()})
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
RULES.update({name: partial(compare, kind) for name, kind in _COMPARISONS.items()})
for _kind in ("And", "Or", "Xor", "Not"):
    RULES[f"logical_{_kind.lower()}"] = RULES[f"bitwise_{_kind.lower()}"] = partial(bitwise, _kind)
RULES.update(
    ne=lambda g, out, a, b: g.op("Not", compare("Equal", g, out, a, b)),
    fmod=partial(elementwise, "Mod", fmod=1),
    isnan=lambda g, out, x: g.op("IsNaN", x),
    isinf=lambda g, out, x: g.op("IsInf", x),
    round=lambda g, out, x: elementwise("Round", g, out, x),
    rsqrt=lambda g, out, x: g.op("Reciprocal", elementwise("Sqrt", g, out, x)),
    log1p=lambda g, out, x: g.op("Log", elementwise("Add", g, out, x, 1)),
    expm1=lambda g, out, x: g.op("Sub", elementwise("Exp", g, out, x), g.cast(1, out.dtype)),
    rsub=lambda g, out, a, b, alpha=1: _add("Sub", g, out, b, a, alpha),
    tanh_backward=lambda g, out, grad, y: g.op("Mul", grad, g.op("Sub", g.cast(1, y.dtype), g.op("Mul", y, y))),
)


def _add(kind: str, g: "Graph", out: Value, a: Any, b: Any, alpha: float = 1) -> str:
    if out.dtype == torch.bool:
        return elementwise("Or", g, out, a, b)
    if alpha == 1:
        return elementwise(kind, g, out, a, b)
    return g.op(kind, g.cast(a, out.dtype), g.op("Mul", g.cast(b, out.dtype), g.cast(alpha, out.dtype)))


RULES.update(add=partial(_add, "Add"), sub=partial(_add, "Sub"))


@rule("mul")
def _mul(g: "Graph", out: Value, a: Symbol, b: Any) -> str:
    return g.cast(a, out.dtype) if b == 1 else elementwise("And" if out.dtype == torch.bool else "Mul", g, out, a, b)


@rule("div")
def _div(g: "Graph", out: Value, a: Any, b: Any, rounding_mode: str | None = None) -> str:
    if rounding_mode is None:
        return elementwise("Div", g, out, a, b)
    exact = g.op("Div", g.cast(a, torch.float64), g.cast(b, torch.float64))
    whole = g.op("Floor", exact) if rounding_mode == "floor" else g.op("Cast", exact, to=g.type(torch.int64))
    return g.op("Cast", whole, to=g.type(out.dtype))


RULES["floor_divide"] = partial(_div, rounding_mode="floor")


@rule("remainder")
def _remainder(g: "Graph", out: Value, a: Any, b: Any) -> str:
    return g.op("Sub", g.cast(a, out.dtype), g.op("Mul", _div(g, out, a, b, "floor"), g.cast(b, out.dtype)))


@rule("pow")
def _pow(g: "Graph", out: Value, x: Any, exponent: Any) -> str:
    if exponent == 1:
        return g.cast(x, out.dtype)
    return elementwise("Mul", g, out, x, x) if exponent == 2 else elementwise("Pow", g, out, x, exponent)


@rule("clamp")
def _clamp(g: "Graph", out: Value, x: Symbol, min: Any = None, max: Any = None) -> str:
    name = g.cast(x, out.dtype)
    if isinstance(min, int | float) and isinstance(max, int | float):
        return g.op("Clip", name, g.cast(min, out.dtype), g.cast(max, out.dtype))
    name = name if min is None else g.op("Max", name, g.cast(min, out.dtype))
    return name if max is None else g.op("Min", name, g.cast(max, out.dtype))


@rule("where")
def _where(g: "Graph", out: Value, condition: Symbol, a: Any, b: Any) -> str:
    dtype = torch.int32 if out.dtype == torch.bool else out.dtype  # ONNX Runtime has no Where for bool
    condition, a, b = _unexpanded(out, (condition, a, b))
    chosen = g.op("Where", condition, g.cast(a, dtype), g.cast(b, dtype))
    return g.cast(Symbol(chosen, out.shape, dtype), out.dtype)


RULES["masked_fill"] = lambda g, out, x, mask, value: _where(g, out, mask, value, x)


@rule("threshold_backward")
def _threshold_backward(g: "Graph", out: Value, grad: Symbol, x: Symbol, threshold: float) -> str:
    return g.op("Mul", grad, g.op("Cast", g.op("Greater", x, g.cast(threshold, x.dtype)), to=g.type(out.dtype)))


# Making and copying


@rule("clone", "_to_copy", "alias", "detach", "lift_fresh_copy", "convert_element_type")
def _convert(g: "Graph", out: Value, x: Symbol, *_: Any, **__: Any) -> Symbol | str:
    return x if x.dtype == out.dtype else g.cast(x, out.dtype)


@rule("expand")
def _expand(g: "Graph", out: Value, x: Any, *_: Any, **__: Any) -> Symbol:
    x = x.before("Expand") if isinstance(x, Symbol) else x
    source = Symbol(g.cast(x, out.dtype), x.shape if isinstance(x, Symbol) else (), out.dtype)
    if source.shape == out.shape:
        return source
    return Symbol(g.op("Expand", source, out.shape), out.shape, out.dtype, "Expand", source)


for _name in ("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "empty_strided", "empty_permuted"):
    RULES[_name] = lambda g, out, *_, **__: _expand(g, out, 0)
RULES["new_empty"] = RULES["new_empty_strided"] = RULES["zeros"]
for _name in ("ones", "ones_like", "new_ones"):
    RULES[_name] = lambda g, out, *_, **__: _expand(g, out, 1)
for _name in ("full", "full_like", "new_full", "scalar_tensor", "fill"):
    RULES[_name] = lambda g, out, *args, **_: _expand(g, out, args[-1])
for _make in (torch.arange, torch.linspace, torch.eye):
    RULES[_make.__name__] = lambda g, out, *args, make=_make, **_: g.constant(make(*args, dtype=out.dtype).numpy())
RULES["copy"] = lambda g, out, _, source, non_blocking=False: _expand(g, out, source)


# Shapes and indexing


@rule("view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze")
def _reshape(g: "Graph", out: Value, x: Symbol, *_: Any) -> Symbol:
    if x.dtype != out.dtype:
        raise NotCapturable("it views a tensor as another dtype")
    x = x.before("Reshape")
    if x.shape == out.shape:
        return x
    return Symbol(g.op("Reshape", x, out.shape, allowzero=1), out.shape, out.dtype, "Reshape", x)


@rule("permute")
def _permute(g: "Graph", out: Value, x: Symbol, dims: Sequence[int]) -> Symbol:
    order = [dim % len(dims) for dim in dims]
    if order == sorted(order):
        return x
    if order == [1, 0] and x.made_by == "Transpose":
        return x.before("Transpose")
    return Symbol(g.op("Transpose", x, perm=order), out.shape, out.dtype, "Transpose" if order == [1, 0] else "", x)


@rule("transpose", "t")
def _transpose(g: "Graph", out: Value, x: Symbol, first: int = 0, second: int = -1) -> Symbol:
    dims = list(range(len(x.shape)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return _permute(g, out, x, dims)


@rule("slice")
def _slice(g: "Graph", out: Value, x: Symbol, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return x if x.shape == out.shape else g.op("Slice", x, [start], [end], [dim], [step])


@rule("slice_backward")
def _slice_backward(g: "Graph", out: Value, x: Symbol, sizes: Any, dim: int, start: int, end: int, step: int) -> str:
    return _slice_scatter(g, out, _expand(g, out, 0), x, dim, start, end, step)


@rule("slice_scatter")
def _slice_scatter(
    g: "Graph", out: Value, x: Symbol, part: Symbol, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> str:
    size = x.shape[dim]
    start, end, step = slice(start, end, step).indices(size)
    if step == 1:
        before = [g.op("Slice", x, [0], [start], [dim])] if start else []
        after = [g.op("Slice", x, [max(start, end)], [size], [dim])] if end < size else []
        return g.op("Concat", *before, part, *after, axis=dim)
    rows = np.arange(start, end, step).reshape([-1] + [1] * (len(x.shape) - 1 - dim % len(x.shape)))
    return g.op("ScatterElements", x, g.op("Expand", g.constant(rows), part.shape), part, axis=dim)


@rule("select")
def _select(g: "Graph", out: Value, x: Symbol, dim: int, index: int) -> Any:
    return _reshape(g, out, x) if x.shape[dim] == 1 else g.op("Gather", x, g.cast(index, torch.int64), axis=dim)


@rule("split", "split_with_sizes")
def _split(g: "Graph", outs: Any, x: Symbol, _: Any, dim: int = 0) -> Any:
    return x if isinstance(outs, Value) else g.ops("Split", len(outs), x, [o.shape[dim] for o in outs], axis=dim)


@rule("cat")
def _cat(g: "Graph", out: Value, parts: Sequence[Symbol], dim: int = 0) -> str:
    names = [g.cast(part, out.dtype) for part in parts if math.prod(part.shape)]
    return names[0] if len(names) == 1 else g.op("Concat", *names, axis=dim)


@rule("stack")
def _stack(g: "Graph", out: Value, parts: Sequence[Symbol], dim: int = 0) -> str:
    return g.op("Concat", *(g.op("Unsqueeze", g.cast(part, out.dtype), [dim]) for part in parts), axis=dim)


@rule("constant_pad_nd")
def _pad(g: "Graph", out: Value, x: Symbol, pads: Sequence[int], value: float = 0) -> str:
    axes = [-1 - n for n in range(len(pads) // 2)]
    return g.op("Pad", x, [*pads[::2], *pads[1::2]], g.cast(value, x.dtype), axes)


@rule("index")
def _index(g: "Graph", out: Value, x: Symbol, indices: Sequence[Symbol | None]) -> str:
    given = [(dim, index) for dim, index in enumerate(indices) if index]
    if len(given) == 1:
        return g.op("Gather", x, given[0][1], axis=given[0][0])
    return g.op("GatherND", x, _coordinates(g, indices)[0])


@rule("index_put", "_unsafe_index_put")
def _index_put(
    g: "Graph", out: Value, x: Symbol, indices: Sequence[Any], values: Symbol, accumulate: bool = False
) -> str:
    if len(indices) == 1 and indices[0].dtype == torch.bool and not values.shape and not accumulate:
        mask = g.op("Reshape", indices[0], indices[0].shape + (1,) * (len(x.shape) - len(indices[0].shape)))
        return g.op("Where", mask, g.cast(values, x.dtype), x)
    coordinates, shape = _coordinates(g, indices)
    updates = g.op("Expand", g.cast(values, x.dtype), shape + x.shape[len(indices) :])
    return g.op("ScatterND", x, coordinates, updates, reduction="add" if accumulate else "none")


def _coordinates(g: "Graph", indices: Sequence[Any]) -> tuple[str, tuple[int, ...]]:
    if any(index is None or index.dtype == torch.bool for index in indices):
        raise NotCapturable("only integer indices on leading dimensions have an ONNX form")
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    columns = [g.op("Unsqueeze", g.op("Expand", g.cast(index, torch.int64), shape), [-1]) for index in indices]
    return g.op("Concat", *columns, axis=-1), shape


def _scatter(reduction: str, g: "Graph", out: Value, x: Symbol, dim: int, index: Symbol, source: Any) -> str:
    updates = g.op("Expand", g.cast(source, x.dtype), index.shape)
    return g.op("ScatterElements", x, index, updates, axis=dim, reduction=reduction)


RULES.update(
    scatter=partial(_scatter, "none"),
    scatter_add=partial(_scatter, "add"),
    gather=lambda g, out, x, dim, index, sparse_grad=False: g.op("GatherElements", x, index, axis=dim),
    index_select=lambda g, out, x, dim, index: g.op("Gather", x, g.op("Reshape", index, [-1]), axis=dim),
    embedding=lambda g, out, weight, index, *_: g.op("Gather", weight, index),
    flip=lambda g, out, x, dims: g.op("Slice", x, [-1] * len(dims), [-(2**62)] * len(dims), dims, [-1] * len(dims)),
    repeat=lambda g, out, x, counts: g.op(
        "Tile", g.op("Reshape", x, (1,) * (len(counts) - len(x.shape)) + x.shape), counts
    ),
    tril=lambda g, out, x, diagonal=0: g.op("Trilu", x, g.cast(diagonal, torch.int64), upper=0),
    triu=lambda g, out, x, diagonal=0: g.op("Trilu", x, g.cast(diagonal, torch.int64), upper=1),
)


# Reductions


def reduce(
    kind: str, g: "Graph", out: Value, x: Symbol, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> str:
    dims = [dim] if isinstance(dim, int) else list(dim or range(len(x.shape)))
    if math.prod(x.shape) == math.prod(out.shape):
        return _reshape(g, out, Symbol(g.cast(x, out.dtype), x.shape, out.dtype)).name
    inner = torch.int32 if out.dtype == torch.bool else out.dtype
    operand = g.cast(Symbol(g.cast(x, out.dtype), x.shape, out.dtype), inner)
    return g.cast(Symbol(g.op(kind, operand, dims, keepdims=int(keepdim)), out.shape, inner), out.dtype)


def position(kind: str, g: "Graph", out: Value, x: Symbol, dim: int | None = None, keepdim: bool = False) -> str:
    found = g.op(kind, g.op("Reshape", x, [-1]) if dim is None else x, axis=dim or 0, keepdims=int(keepdim))
    return g.op("Reshape", found, out.shape) if dim is None else found


def extreme(kind: str, g: "Graph", out: Any, x: Symbol, *args: Any) -> Any:
    if isinstance(out, Value):
        return reduce(f"Reduce{kind}", g, out, x)
    return [reduce(f"Reduce{kind}", g, out[0], x, *args), position(f"Arg{kind}", g, out[1], x, *args)]


_REDUCTIONS = {"sum": "Sum", "mean": "Mean", "prod": "Prod", "amax": "Max", "amin": "Min", "any": "Max", "all": "Min"}
RULES.update({name: partial(reduce, f"Reduce{kind}") for name, kind in _REDUCTIONS.items()})
RULES.update(
    argmax=partial(position, "ArgMax"),
    argmin=partial(position, "ArgMin"),
    max=partial(extreme, "Max"),
    min=partial(extreme, "Min"),
    cumsum=lambda g, out, x, dim, dtype=None: g.op("CumSum", g.cast(x, out.dtype), g.cast(dim, torch.int64)),
    topk=lambda g, out, x, k, dim=-1, largest=True, _=True: g.ops("TopK", 2, x, [k], axis=dim, largest=int(largest)),
)


@rule("linalg_vector_norm")
def _norm(g: "Graph", out: Value, x: Symbol, order: float = 2, *args: Any, **kwargs: Any) -> str:
    if order not in (1, 2):
        raise NotCapturable(f"a norm of order {order} has no ONNX form")
    sizes = g.op("Abs", x) if order == 1 else g.op("Mul", x, x)
    total = reduce("ReduceSum", g, out, Symbol(sizes, x.shape, x.dtype), *args, **kwargs)
    return total if order == 1 else g.op("Sqrt", total)


@rule("var")
def _var(g: "Graph", out: Value, x: Symbol, dim: Any = None, correction: Any = None, keepdim: bool = False) -> str:
    centred = g.op("Sub", x, g.op("ReduceMean", x, list(dim or range(len(x.shape))), keepdims=1))
    squares = reduce("ReduceSum", g, out, Symbol(g.op("Mul", centred, centred), x.shape, x.dtype), dim, keepdim)
    count = math.prod(x.shape) // math.prod(out.shape) - (1 if correction is None else correction)
    return g.op("Div", squares, g.cast(count, out.dtype))


@rule("var_mean")
def _var_mean(g: "Graph", outs: Any, x: Symbol, dim: Any = None, correction: Any = None, keepdim: bool = False) -> list:
    return [_var(g, outs[0], x, dim, correction, keepdim), reduce("ReduceMean", g, outs[1], x, dim, keepdim)]


RULES["std"] = lambda g, *args, **kwargs: g.op("Sqrt", _var(g, *args, **kwargs))


# Layers


@rule("addmm")
def _addmm(g: "Graph", out: Value, bias: Symbol | None, a: Symbol, b: Symbol, beta: float = 1, alpha: float = 1) -> str:
    flags = {"transA": int(a.made_by == "Transpose"), "transB": int(b.made_by == "Transpose")}
    operands = (a.before("Transpose"), b.before("Transpose"), *([bias] if bias else []))
    return g.op("Gemm", *operands, alpha=float(alpha), beta=float(beta), **flags)


RULES["mm"] = lambda g, out, a, b: _addmm(g, out, None, a, b)
RULES.update(dict.fromkeys(("bmm", "dot"), lambda g, out, a, b: g.op("MatMul", a, b)))


@rule("mv")
def _mv(g: "Graph", out: Value, matrix: Symbol, vector: Symbol) -> Symbol:
    """As a Gemm: ONNX Runtime gets a transposed MatMul with a vector wrong."""
    column = _reshape(g, Value(0, (*vector.shape, 1), out.dtype), vector)
    return _reshape(g, out, Symbol(_addmm(g, out, None, matrix, column), (*out.shape, 1), out.dtype))


@rule("convolution")
def _convolution(g: "Graph", out: Value, x: Symbol, weight: Symbol, bias: Symbol | None, *settings: Any) -> str:
    stride, padding, dilation, transposed, _, groups = settings
    if transposed:
        raise NotCapturable("a transposed convolution has no ONNX form")
    stride, padding, dilation = (list(s) * ((len(x.shape) - 2) // len(s)) for s in (stride, padding, dilation))
    operands = (x, weight, *([bias] if bias else []))
    return g.op("Conv", *operands, strides=stride, pads=padding * 2, dilations=dilation, group=groups)


@rule("max_pool2d_with_indices")
def _max_pool(
    g: "Graph", outs: Any, x: Symbol, size: list, stride: Any = (), padding: Any = (0, 0), *rest: Any
) -> list[str]:
    if rest:
        raise NotCapturable("pooling with dilation or ceil_mode has no ONNX form")
    pooled = g.op("MaxPool", x, kernel_shape=size, strides=stride or size, pads=[*padding, *padding])
    return [pooled, "indices_that_onnx_numbers_differently"]  # a graph that needs them fails to load
