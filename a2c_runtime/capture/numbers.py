"""A stand-in for a Python number that changes from call to call, so that its arithmetic joins the recording."""

import math
import operator
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c_runtime.base.trees import leaves, map_leaves
from a2c_runtime.capture.draws import uniform

LARGEST_WHOLE = 2.0**53  # numbers are held in float64, which is exact up to here

# Functions that do with a tensor of no dimensions what they do with a number.
_TAKE_TENSORS = frozenset(
    """add radd iadd sub rsub isub mul rmul imul div rdiv idiv truediv rtruediv itruediv true_divide pow rpow ipow
    eq ne lt le gt ge clamp clip clamp_min clamp_max where lerp masked_fill fill broadcast_tensors""".split()
)
_MAKE_TENSORS = frozenset("tensor as_tensor scalar_tensor new_tensor full full_like new_full".split())


_FUNCTIONS = {name: name for name in "exp expm1 log log1p log2 log10 sqrt sin cos tan tanh".split()} | {"fabs": "abs"}
_OF_MATH = {getattr(math, name): method for name, method in _FUNCTIONS.items()}
_OF_NUMPY = {getattr(np, name): method for name, method in _FUNCTIONS.items()}
_NUMPY_OPERATORS = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
}


class Number:
    """Comparisons become branches. Any use that needs the bare number is reported to `pin`, with `sources`."""

    __slots__ = ("value", "tensor", "sources", "pin")

    def __init__(self, value: float, tensor: Tensor, sources: frozenset, pin: Callable[[frozenset], None]) -> None:
        self.value, self.tensor, self.sources, self.pin = value, tensor, sources, pin

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self.value)  # for isinstance

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return call_with_numbers(function, function.__name__, args, kwargs or {})

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and all(isinstance(x, int | float) for x in operands):
            if function in _OF_NUMPY:
                return self.through(function, _OF_NUMPY[function])
            if function in _NUMPY_OPERATORS:
                return self._apply(_NUMPY_OPERATORS[function], *operands)
        return getattr(function, method)(*map(_bare, operands), **kwargs)

    def through(self, function: Callable, method: str) -> "Number":
        """`function` of it, which the tensor's `method` follows wherever that is finite."""
        tensor = getattr(self.tensor, method)()
        if not tensor.abs() < torch.inf:
            self.pin(self.sources)
        return Number(function(self.value), tensor, self.sources, self.pin)

    def pinned(self) -> Any:
        self.pin(self.sources)
        return self.value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.value, name):
            raise AttributeError(name)
        return getattr(self.pinned(), name)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> "Number":
        return Number(-self.value, -self.tensor, self.sources, self.pin)

    def __abs__(self) -> "Number":
        return Number(abs(self.value), self.tensor.abs(), self.sources, self.pin)

    def __pos__(self) -> "Number":
        return self

    def _apply(self, operation: Callable, *operands: Any) -> Any:
        if any(isinstance(x, Tensor) for x in operands):
            return NotImplemented
        if not all(isinstance(x, int | float) for x in operands):
            return operation(*(x.pinned() if is_number(x) else x for x in operands))
        value = operation(*(x.value if is_number(x) else x for x in operands))
        tensor = operation(*(x.tensor if is_number(x) else self.tensor.new_full((), x) for x in operands))
        if tensor.dtype is torch.bool:
            return bool(tensor)
        sources = frozenset().union(*(x.sources for x in operands if is_number(x)))
        # Where Python would raise, or give a complex or a huge number, the tensor does not follow it.
        risky = isinstance(value, int) or operation not in (operator.add, operator.sub, operator.mul)
        if risky and not tensor.abs() < (LARGEST_WHOLE if isinstance(value, int) else torch.inf):
            self.pin(sources)
        return Number(value, tensor, sources, self.pin)


def _define_operators() -> None:
    def forward(operation: Callable) -> Callable:
        return lambda self, other: self._apply(operation, self, other)

    def reflected(operation: Callable) -> Callable:
        return lambda self, other: self._apply(operation, other, self)

    def pinning(name: str) -> Callable:
        return lambda self, *rest: getattr(self.pinned(), name)(*rest)

    for name in "add sub mul truediv floordiv mod pow".split():
        setattr(Number, f"__{name}__", forward(getattr(operator, name)))
        setattr(Number, f"__r{name}__", reflected(getattr(operator, name)))
    for name in "eq ne lt le gt ge".split():
        setattr(Number, f"__{name}__", forward(getattr(operator, name)))
    for name in "float int round trunc floor ceil hash repr str format".split():
        setattr(Number, f"__{name}__", pinning(f"__{name}__"))


_define_operators()


def is_number(thing: Any) -> bool:
    return type(thing) is Number


def taking_numbers(function: Any) -> Callable | None:
    """A stand-in for one of the math module's functions, which would need a Number bare."""
    if not isinstance(function, BuiltinFunctionType) or function not in _OF_MATH:
        return None
    return lambda x, *rest: x.through(function, _OF_MATH[function]) if is_number(x) and not rest else function(x, *rest)


def _dropout(x: Tensor, p: Any, training: bool = True, inplace: bool = False) -> Tensor | None:
    if not (0 <= p <= 1 and x.is_cpu and x.dtype is torch.float32) or (training and (inplace or p == 1)):
        return None
    kept = (1 - p).tensor.float()
    return x * ((uniform(x.shape) < kept) / kept) if training and p else x


def call_with_numbers(function: Callable, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    if name.startswith("_foreach_") and hasattr(Tensor, method := name.removeprefix("_foreach_")):
        if method.startswith("addc") and len(args) == 4:
            kwargs, args = {"value": args[3]}, args[:3]
        each = (_nth(n, args, kwargs) for n in range(len(args[0])))
        return [call_with_numbers(getattr(Tensor, method), method, *arguments) for arguments in each]
    if name == "dropout" and is_number(kwargs.get("p")) and (dropped := _dropout(*args, **kwargs)) is not None:
        return dropped
    name = name.strip("_")
    tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor) and (name != "where" or x is not args[0])]
    factor = "alpha" if name in ("add", "sub") else "value" if name in ("addcmul", "addcdiv") else ""
    if is_number(kwargs.get(factor)) and len(args) > 1:
        kwargs = dict(kwargs)
        args = (args[0], args[1] * kwargs.pop(factor), *args[2:])
    given = [x for x in (*args, *kwargs.values()) if is_number(x)]
    if name in _MAKE_TENSORS and len(given) == 1 and not kwargs.get("requires_grad"):
        args, kwargs = map_leaves(lambda x: x.value if x is given[0] else _bare(x), (args, kwargs))
        return torch.empty_like(function(*args, **kwargs)).copy_(given[0].tensor)
    if name in _TAKE_TENSORS and tensors and given:
        dtype = torch.result_type(tensors[0], sum(number.value for number in given))

        def as_tensor(x: Any) -> Any:
            if is_number(x):
                return x.tensor.to(dtype)
            is_bound = name in ("clamp", "clip") and isinstance(x, int | float)  # both must be tensors, or neither
            return tensors[0].new_full((), x, dtype=torch.result_type(tensors[0], x)) if is_bound else x

        args, kwargs = tuple(map(as_tensor, args)), {key: as_tensor(x) for key, x in kwargs.items()}
    args, kwargs = map_leaves(_bare, (args, kwargs))
    return function(*args, **kwargs)


def _nth(n: int, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    def pick(x: Any) -> Any:
        return x[n] if isinstance(x, list | tuple) else x

    return tuple(map(pick, args)), {key: pick(x) for key, x in kwargs.items()}


def _bare(thing: Any) -> Any:
    return thing.pinned() if is_number(thing) else thing
