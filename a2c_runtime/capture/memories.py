"""Which value each tensor holds, as views are taken and tensors are changed in place."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from a2c_runtime.capture.program import Node, NotCapturable, Value, overlap, strided, strided_put

aten = torch.ops.aten


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @property
    def bytes(self) -> range:
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return range(self.offset * self.dtype.itemsize, (self.offset + span * all(self.shape)) * self.dtype.itemsize)

    @property
    def order(self) -> list[int]:
        """The axes from slowest to fastest."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    def contains(self, other: "Layout") -> bool:
        dense = len(self.bytes) == math.prod(self.shape) * self.dtype.itemsize
        inside = self.bytes.start <= other.bytes.start and other.bytes.stop <= self.bytes.stop
        return self == other or (self.dtype == other.dtype and (not other.bytes or (dense and inside)))


@dataclass(eq=False)
class _Owner:
    """A tensor that is no view of another that is known."""

    layout: Layout
    value: Value
    input: Value | None  # what it held before the call, unless the call made it
    is_written: bool = False


@dataclass
class _Storage:
    reference: StorageWeakRef  # keeps the storage's address from being reused, and lets its data go
    owners: list[_Owner] = field(default_factory=list)
    values: dict[Layout, Value] = field(default_factory=dict)


class Memories:
    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        self.inputs: dict[Value, Tensor] = {}
        self.originals: dict[Value, Tensor] = {}  # copies of the inputs that have been written to
        self._storages: dict[int, _Storage] = {}

    def writes(self) -> dict[Value, Value]:
        owners = (owner for storage in self._storages.values() for owner in storage.owners)
        return {owner.input: owner.value for owner in owners if owner.input and owner.is_written}

    def is_known(self, tensor: Tensor) -> bool:
        return Layout.of(tensor) in self._storage(tensor).values

    def is_from_call(self, tensor: Tensor) -> bool:
        return any(not owner.input for owner in self._storage(tensor).owners)

    def define(self, tensor: Tensor) -> Value:
        """The result of an operation: a new tensor, or a view."""
        storage, layout = self._storage(tensor), Layout.of(tensor)
        value = storage.values[layout] = Value(layout.shape, layout.dtype, layout.strides)
        if not storage.owners:
            storage.owners.append(_Owner(layout, value, None))
        return value

    def define_new(self, results: Sequence[object], operands: Sequence[object]) -> None:
        """The results of an operation that is not recorded, but for views: a write to them needs no undoing."""
        given, made = (
            {x.untyped_storage()._cdata: x for x in group if isinstance(x, Tensor) and x.layout is torch.strided}
            for group in (operands, results)
        )
        for address in made.keys() - given.keys():
            if type(made[address]) is Tensor and not made[address].is_conj():
                self.define(made[address])

    def read(self, tensor: Tensor) -> Value:
        storage, layout = self._storage(tensor), Layout.of(tensor)
        if layout in storage.values:
            return storage.values[layout]
        if any(_is_current_in(owner, layout) for owner in storage.owners):
            return self.read_view(tensor)
        value = storage.values[layout] = Value(layout.shape, layout.dtype, layout.strides)
        storage.owners.append(_Owner(layout, value, value))
        self.inputs[value] = tensor
        return value

    def read_view(self, tensor: Tensor) -> Value:
        """Any view, or one taken before its base was overwritten, as elements of the base."""
        storage, layout = self._storage(tensor), Layout.of(tensor)
        owner = _owner_of(storage, layout)
        where = list(layout.shape), list(layout.strides), layout.offset - owner.layout.offset
        value = (
            owner.value if owner.layout == layout else self._emit(strided, (self._flat(owner), *where), layout.shape)
        )
        storage.values[layout] = value
        return value

    def prepare_write(self, tensor: Tensor) -> None:
        """Before `tensor` is changed: copy what it overwrites, so that the call can be undone."""
        owner = _owner_of(self._storage(tensor), Layout.of(tensor))
        if owner.input and owner.input not in self.originals:
            self.originals[owner.input] = self.inputs[owner.input].detach().clone()

    def write(self, tensor: Tensor, value: Value) -> None:
        storage, layout = self._storage(tensor), Layout.of(tensor)
        if not layout.bytes:
            storage.values[layout] = value
            return
        owner, whole = _owner_of(storage, layout), value
        if layout != owner.layout:
            flat, order = self._flat(owner), owner.layout.order
            where = list(layout.strides), layout.offset - owner.layout.offset
            whole = self._emit(strided_put, (flat, value, *where), flat.shape)
            in_order = [owner.layout.shape[axis] for axis in order]
            whole = self._emit(aten.reshape.default, (whole, in_order), in_order)
            back = [order.index(axis) for axis in range(len(order))]
            whole = self._emit(aten.permute.default, (whole, back), owner.layout.shape)
        owner.value, owner.is_written = whole, True
        storage.values = {other: x for other, x in storage.values.items() if not overlap(other.bytes, layout.bytes)}
        storage.values |= {owner.layout: whole, layout: value}

    def _flat(self, owner: _Owner) -> Value:
        """Its elements in the order of their addresses."""
        shape, order = owner.layout.shape, owner.layout.order
        in_order = self._emit(aten.permute.default, (owner.value, order), [shape[axis] for axis in order])
        return self._emit(aten.reshape.default, (in_order, [math.prod(shape)]), [math.prod(shape)])

    def _emit(self, op: Any, args: tuple, shape: Sequence[int]) -> Value:
        value = Value(tuple(shape), args[0].dtype, contiguous_strides(shape))
        self.nodes.append(Node(op, args, {}, (value,)))
        return value

    def _storage(self, tensor: Tensor) -> _Storage:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided or tensor.is_conj():
            raise NotCapturable("it uses a sparse or a conjugate tensor, or one of a class of its own")
        storage = tensor.untyped_storage()
        if storage._cdata not in self._storages:
            self._storages[storage._cdata] = _Storage(StorageWeakRef(storage))
        return self._storages[storage._cdata]


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _is_current_in(owner: _Owner, layout: Layout) -> bool:
    """Whether memory as it was before the call no longer tells what `layout` holds."""
    return not owner.input or (owner.is_written and overlap(owner.layout.bytes, layout.bytes))


def _owner_of(storage: _Storage, layout: Layout) -> _Owner:
    owners = [owner for owner in storage.owners if _is_current_in(owner, layout)] or storage.owners
    owner = max((o for o in owners if o.layout.contains(layout)), key=lambda o: len(o.layout.bytes), default=None)
    others = [other for other in storage.owners if other is not owner and other.is_written]
    if owner is None or any(overlap(other.layout.bytes, owner.layout.bytes) for other in others):
        raise NotCapturable("it changes a tensor in place that partly overlaps another")
    return owner
