"""Memory for a replay's results, which is used again only once the caller has let go of all of it."""

from collections.abc import Callable, Sequence
from sys import getrefcount
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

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
        self._is_as_made, self._unheld = tensor_test(self.tensors), (0, 0)
        self.bound: Any = None  # whatever its user has prepared for these addresses
        _all.add(self)

    def settle(self) -> "Results":
        """Call this once nothing else refers to the tensors."""
        self._unheld = self._references()
        return self

    def is_free(self) -> bool:
        """A view, a NumPy array or autograd holds the storage, and anything else holds the tensor."""
        return self._references() == self._unheld and self._is_as_made(*self.tensors)

    def _references(self) -> tuple[int, int]:
        return sum(map(getrefcount, self.tensors)), sum(map(_storage_uses, self.storages))


class ResultPool:
    def __init__(self, make: Callable[[], Sequence[Tensor]]) -> None:
        self._make, self._kept = make, list[Results]()

    def take(self) -> Results:
        kept = self._kept  # the one that was used longest ago comes first
        for results in kept:
            if results.is_free():
                kept.remove(results)
                break
        else:
            with torch.inference_mode(False):
                results = Results(self._make())
            results.settle()
            del kept[: max(0, len(kept) + 1 - MOST_KEPT)]
        kept.append(results)
        return results
