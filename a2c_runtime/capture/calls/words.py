"""Tell in one machine call that none of many objects has been touched, by comparing words of their memory.

Asking Python the same costs as much as a small update does. No layout is assumed: the words are found by
changing trial objects and seeing what moves. Where that fails, `layout()` is None and Python is asked instead.
"""

import ctypes
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from a2c_runtime.capture.calls.joining import glue

WORD = 8
_SEARCHED = 22  # words; a TensorImpl has at least so many
MOST_DIMENSIONS = 5  # whose sizes a TensorImpl holds in itself


def comparer(addresses: Sequence[int], renews: bool) -> Callable[[], int]:
    """Gives 0 if each word is as it was, and otherwise 1 + the position of the last that is not.

    With `renews`, "as it was" means at the call before.
    """
    pairs = [word for address in addresses for word in (address, _read(address))]
    table = (ctypes.c_int64 * (2 + len(pairs)))(len(addresses), renews, *pairs)
    return partial(_compare(), table)


@cache
def _compare() -> Any:
    function = ctypes.PYFUNCTYPE(ctypes.c_int64)(glue("compare"))  # keeps the GIL, so nothing moves meanwhile
    function.argtypes = None  # type: ignore[assignment]
    return function


def _read(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _words(start: int, stop: int) -> range:
    return range(start, stop, WORD)


class Layout(NamedTuple):
    """Offsets in bytes."""

    of_dict: list[int]  # that move with every write
    of_tensor: list[int]  # in a TensorImpl: its storage, shape, strides and type
    autograd: int  # in a TensorImpl: the address of its autograd fields
    requires_grad: int  # in those
    data: int  # in a StorageImpl
    uses: int  # in a StorageImpl

    def dict_words(self, table: dict) -> list[int]:
        return [id(table) + offset for offset in self.of_dict]

    def object_words(self, thing: Any, pointer: Any = None) -> list[int] | None:
        """Its class and fields. If they must cover a `pointer` to another object, None where they do not."""
        words = list(_words(id(thing) + WORD, id(thing) + type(thing).__basicsize__))
        if pointer is None:
            return words
        managed = type(thing).__dictoffset__ < 0  # then its __dict__ comes before its header
        before = _words(id(thing) - 4 * WORD, id(thing)) if managed and type(thing).__flags__ & 16 else ()
        return [word for word in (*before, *words) if _read(word) == id(pointer)] or None

    def tensor_words(self, tensor: Tensor) -> list[int] | None:
        """All that can change but its contents. The tensor and its storage must be kept alive."""
        if tensor.layout is not torch.strided or tensor.ndim > MOST_DIMENSIONS or tensor.grad_fn:
            return None
        own = [tensor._cdata + offset for offset in (*self.of_tensor, self.autograd)]
        fields = _read(tensor._cdata + self.autograd)
        beyond = [tensor.untyped_storage()._cdata + self.data, *[fields + self.requires_grad] * bool(fields)]
        return [*(self.object_words(tensor) or ()), *own, *beyond]

    def reference_words(self, tensor: Tensor) -> list[int]:
        return [id(tensor), tensor.untyped_storage()._cdata + self.uses]


@cache
def layout() -> Layout | None:
    if sys.implementation.name != "cpython" or sys.maxsize < 2**32:
        return None
    try:
        with torch.inference_mode(False):
            found = _find_layout()
            return found if _sees_every_change(found) else None
    except (StopIteration, ValueError, TypeError):
        return None


def _moved(start: int, count: int, change: Callable[[], Any]) -> list[int]:
    before = [_read(word) for word in _words(start, start + count * WORD)]
    _keep = change()
    return [n * WORD for n, old in enumerate(before) if _read(start + n * WORD) != old]


def _trial(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device="cpu")


def _find_layout() -> Layout:
    table = {"key": 0}
    of_dict = _moved(id(table), dict.__basicsize__ // WORD, lambda: table.update(key=1, other=1))
    tensor, other = _trial(*[1] * MOST_DIMENSIONS), _trial(9, *[2] * MOST_DIMENSIONS).double()[1]
    (autograd,) = _moved(tensor._cdata, _SEARCHED, lambda: tensor.requires_grad_().shape)[:1]
    fields = _read(tensor._cdata + autograd)

    def toggles(word: int) -> bool:
        return bool(_moved(word, 1, lambda: tensor.requires_grad_(not tensor.requires_grad).shape))

    requires_grad = next(word - fields for word in _words(fields, fields + 32 * WORD) if toggles(word))
    other = other.as_strided([3] * MOST_DIMENSIONS, [2] * MOST_DIMENSIONS)
    of_tensor = _moved(tensor._cdata, _SEARCHED, lambda: setattr(tensor, "data", other))
    of_tensor += _moved(tensor._cdata, _SEARCHED, lambda: setattr(tensor, "data", other[0]))
    storage = other.untyped_storage()
    data = next(
        word - storage._cdata
        for word in _words(storage._cdata, storage._cdata + 8 * WORD)
        if _read(word) == storage.data_ptr()
    )
    (uses,) = _moved(storage._cdata, 4, other.detach)
    return Layout(of_dict, sorted(set(of_tensor)), autograd, requires_grad, data, uses)


def _sees_every_change(found: Layout) -> bool:
    class Holder:
        value = 0

    def store(holder: Holder, value: int) -> None:
        holder.value = value

    def sees(addresses: Iterable[int] | None, change: Callable[[], Any]) -> bool:
        moved = comparer(list(addresses or ()), renews=False)
        is_quiet, _keep = not moved(), change()
        return is_quiet and bool(moved())

    holder = Holder()
    for value in range(300):  # so that the interpreter takes its shortcuts
        store(holder, len(vars(holder)) + value)
    changes: list[Callable[[Tensor], Any]] = [
        lambda x: x.t_(),
        lambda x: setattr(x, "data", x.data[1:]),
        lambda x: setattr(x, "data", x.data.view(torch.int32)),
        lambda x: setattr(x, "data", x.data.clone()),
        lambda x: x.untyped_storage().resize_(4096),
        lambda x: x.requires_grad_(),
    ]
    trials = [(_trial(2, 2), change) for change in changes]
    trials += [(_trial(2).requires_grad_(), lambda x: x.requires_grad_(False))]
    trials += [(_trial(2).requires_grad_(), lambda x: x.register_hook(print))]
    storages, held = [tensor.untyped_storage() for tensor, _ in trials], _trial(2)
    return (
        sees(found.dict_words(vars(holder)), lambda: store(holder, -1))
        and all(sees(found.tensor_words(tensor), partial(change, tensor)) for tensor, change in trials)
        and all(sees(found.reference_words(held), hold) for hold in (lambda: [held], lambda: held.numpy()))
        and bool(storages)
    )
