"""Everything about a tensor but its contents."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


def form(tensor: Tensor) -> tuple:
    with torch._C.DisableTorchFunction():  # or the recorder would take this for the function's own reading
        strides = tensor.stride() if tensor.layout is torch.strided else None
        strides = strides if tensor.numel() else strides and ()  # an empty tensor's are arbitrary
        return type(tensor), tensor.dtype, tensor.device, tensor.shape, strides, tensor.requires_grad


def address(tensor: Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return tensor.data_ptr()


def hook_tables(tensor: Tensor) -> tuple[Any, Any]:
    with torch._C.DisableTorchFunction():
        return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def hooks(tensor: Tensor) -> tuple:
    return tuple(tuple((table or {}).values()) for table in hook_tables(tensor))


def quick_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """True only of tensors with the same forms. It is also False under other modes, such as autocast."""
    if any(form(tensor)[4] is None for tensor in tensors):
        return lambda *_: False
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def tensor_test(tensors: Iterable[Tensor]) -> Callable[..., bool]:
    """`test(*others)` tells whether they have the type, dtype, device, shape, strides and requires_grad of these."""
    tensors = list(tensors)
    forms, quick = [form(tensor) for tensor in tensors], quick_test(tensors)

    def test(*others: Any) -> bool:
        nonlocal quick
        if len(others) != len(forms):
            return False
        if quick(*others):
            return True
        if not all(type(other) is old[0] and form(other) == old for other, old in zip(others, forms, strict=True)):
            return False
        quick = quick_test(others)  # for the modes that are now in force
        return True

    return test
