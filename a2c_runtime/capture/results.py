"""Memory for a replay's results, which is used again only once the caller has let go of all of it."""

from collections.abc import Callable, Sequence
from functools import partial
from sys import getrefcount
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from a2c_runtime.capture.calls.words import comparer, layout
from a2c_runtime.capture.python_state import tensor_test

MOST_KEPT = 4
_storage_uses = torch._C._storage_Use_Count
_all: "WeakSet[Results]" = WeakSet()


def is_result(storage: int) -> bool:
    return any(storage in results.storages for results in _all)


class Results:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tuple(tensors)
        self.addresses = tuple(tensor.data_ptr() for tensor in self.tensors)
        self.storages = list(dict.fromkeys(tensor.untyped_storage()._cdata for tensor in self.tensors))
        self._owners = [tensor.untyped_storage() for tensor in self.tensors]  # in case a tensor is given other data
        self.bound: Any = None  # whatever its user has prepared for these addresses
        self.is_held: Callable[[], Any] = bool
        _all.add(self)

    def settle(self) -> None:
        """Call this once nothing else refers to the tensors.

        A view, a NumPy array or autograd holds a tensor's storage, and anything else the tensor itself.
        One that the caller has reshaped in place counts as held for good.
        """
        known = layout()
        forms = [known.tensor_words(tensor) for tensor in self.tensors] if known else [None]
        if known and None not in forms:
            groups = [*forms, *map(known.reference_words, self.tensors)]
            self.is_held = comparer([word for words in groups for word in words or ()], renews=False)
        else:
            self.is_held = partial(
                _is_held,
                self.tensors,
                self.storages,
                _references(self.tensors, self.storages),
                tensor_test(self.tensors),
            )


def _references(tensors: Sequence[Tensor], storages: Sequence[int]) -> tuple[int, int]:
    return sum(map(getrefcount, tensors)), sum(map(_storage_uses, storages))


def _is_held(
    tensors: Sequence[Tensor], storages: Sequence[int], unheld: tuple, is_as_made: Callable[..., bool]
) -> bool:
    return _references(tensors, storages) != unheld or not is_as_made(*tensors)


class ResultPool:
    def __init__(self, make: Callable[[], Sequence[Tensor]]) -> None:
        self._make, self._kept = make, list[Results]()

    def take(self) -> Results:
        for results in self._kept:
            if not results.is_held():
                return results
        with torch.inference_mode(False):
            results = Results(self._make())
        results.settle()
        self._kept = [results, *self._kept[: MOST_KEPT - 1]]
        return results
