"""Random numbers that are the same under every runner, in any tiling, and quick to compile.

A draw takes one key from torch's generator. Each element is then a hash of that key and its own position.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from a2c_runtime.capture.effects import current
from a2c_runtime.capture.program import Node

# Functions that may draw. What any other draws comes from torch's own kernel, under every runner alike.
MAY_DRAW = frozenset(
    """rand rand_like randn randn_like normal normal_ uniform_ bernoulli bernoulli_ exponential_ multinomial dropout
    dropout_ dropout1d dropout2d dropout3d alpha_dropout gumbel_softmax scaled_dot_product_attention
    multi_head_attention_forward""".split()
)


class OperationMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes seconds


class Draws(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if getattr(function, "__name__", "") in MAY_DRAW and not _may_be_recomputed():
            with _Operations():
                return function(*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


def _may_be_recomputed() -> bool:
    """Activation checkpointing draws again during the backward pass, where `Draws` is not active."""
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(True)) or not torch._C._is_fwd_grad_enabled()


class _Operations(OperationMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, rule = kwargs or {}, _RULES.get(op.overloadpacket.__name__)
        if rule and not op._schema.overload_name.endswith("out") and kwargs.get("generator") is None:
            like = next((x for x in args if isinstance(x, Tensor)), None)
            dtype = kwargs.get("dtype") or (torch.get_default_dtype() if like is None else like.dtype)
            device = kwargs.get("device") or ("cpu" if like is None else like.device)
            plain = dtype is torch.float32 and str(device) == "cpu"
            if plain and (drawn := rule(*args)) is not None:
                return drawn
        return op(*args, **kwargs)


def new_keys(count: int) -> Tensor:
    return torch.empty(count, 2, dtype=torch.int32, device="cpu").random_()


def is_key_draw(node: Node) -> bool:
    drawn = node.op is torch.ops.aten.random_.default and not node.kwargs and node.outputs[0]
    return bool(drawn and (drawn.shape[1:], drawn.dtype, drawn.strides[-1:]) == ((2,), torch.int32, (1,)))


def uniform(shape: Sequence[int]) -> Tensor:
    """Strictly between 0 and 1, in steps of 2^-23."""
    keys = next(current.step_keys) if current.step_keys else new_keys(1)
    positions = torch.arange(math.prod(shape) // len(keys), dtype=torch.int32, device="cpu")
    if current.step_keys:
        first, second = keys.clone().chunk(2, 1)
    else:
        positions, (first, second) = positions.view(shape), keys[0]
    bits = positions.mul_(-0x61C88647) + first
    bits = _folded(_folded(bits, 16).mul_(0x21F0AAAD).bitwise_xor_(second), 15).mul_(0x735A2D97)
    return _folded(bits, 15).bitwise_and_(2**23 - 1).float().add_(0.5).mul_(2.0**-23).view(shape)


def _folded(bits: Tensor, shift: int) -> Tensor:
    """The high bits mixed into the low ones, which multiplying alone never does."""
    return (bits >> shift).bitwise_and_((1 << 32 - shift) - 1).bitwise_xor_(bits)


def normal(shape: Sequence[int]) -> Tensor:
    return uniform(shape).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))


def _require(condition: Tensor | bool, message: str) -> None:
    if not (condition._is_all_true() if isinstance(condition, Tensor) else condition):
        raise RuntimeError(message)


def _normal(mean: Any, std: Any = 1.0, size: Any = None) -> Tensor:
    _require(std >= 0, "normal expects all elements of std >= 0.0")
    shape = (
        torch.broadcast_tensors(*(x for x in (mean, std) if isinstance(x, Tensor)))[0].shape if size is None else size
    )
    return normal(shape) * std + mean


def _bernoulli(shape: Sequence[int], chance: Any) -> Tensor:
    _require((chance >= 0) & (chance <= 1), "bernoulli expects p to be in [0, 1]")
    return (uniform(shape) < chance).float()


def _multinomial(weights: Tensor, count: int, replacement: bool = False) -> Tensor | None:
    """The first of a race of exponential waits."""
    if count != 1 or weights.ndim not in (1, 2):
        return None
    _require((weights >= 0) & (weights < math.inf), "probability tensor contains either `inf`, `nan` or element < 0")
    _require(weights.sum(-1) > 0, "invalid multinomial distribution (sum of probabilities <= 0)")
    return (weights / -uniform(weights.shape).log()).argmax(-1, keepdim=True)


_RULES: dict[str, Callable[..., Tensor | None]] = {
    "rand": uniform,
    "randn": normal,
    "rand_like": lambda x: uniform(x.shape),
    "randn_like": lambda x: normal(x.shape),
    "normal": _normal,
    "normal_": lambda x, mean=0.0, std=1.0: x.copy_(_normal(mean, std, x.shape)),
    "uniform_": lambda x, low=0.0, high=1.0: x.copy_(uniform(x.shape) * (high - low) + low) if low <= high else None,
    "bernoulli": lambda x, p=None: _bernoulli(x.shape, x if p is None else p),
    "bernoulli_": lambda x, p=0.5: x.copy_(_bernoulli(x.shape, p)),
    "exponential_": lambda x, rate=1.0: x.copy_(uniform(x.shape).log_().mul_(-1 / rate)) if rate > 0 else None,
    "multinomial": _multinomial,
}
