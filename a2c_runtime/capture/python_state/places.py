"""A place is one piece of long-lived state, with the value that it had when it was first seen."""

import gc
import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from operator import is_
from typing import Any

import numpy as np
import torch

from a2c_runtime.capture.python_state.purity import VALUES

ABSENT: Any = object()


def same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    kind = type(old)
    if kind is not type(new) or kind.__dictoffset__:
        return False
    if kind is weakref.ref:  # a transform makes a new one, to its short-lived inverse, on each use
        return old() is new()
    if issubclass(kind, tuple):
        return len(old) == len(new) and (all(map(is_, old, new)) or all(map(same, old, new)))
    return issubclass(kind, VALUES) and bool(old == new or (old != old and new != new))


class Place:
    """Equal to any other with the same holder and key. `get()` may raise if the place is gone."""

    __slots__ = ("holder", "key", "name", "line", "get", "old")
    settable = True

    def __init__(self, holder: Any, key: Any, name: str, line: str) -> None:
        self.holder, self.key, self.name, self.line = holder, key, name, line
        self.get = self._getter()
        self.old = self.now()

    def _getter(self) -> Callable[[], Any]:
        raise NotImplementedError

    def set(self, value: Any) -> None:
        raise TypeError(f"{self.name} cannot be set")

    def now(self) -> Any:
        try:
            return self.get()
        except Exception:
            return ABSENT

    def differs(self) -> bool:
        return not same(self.old, self.now())

    @property
    def holds_number(self) -> bool:
        return self.settable and {type(self.old), type(self.now())} <= {int, float, np.float64}

    def table(self) -> dict | None:
        """The dict that has to be written to for this place to change, if there is one."""
        return None

    def suspicion(self, name_of: Callable[[Any], str]) -> str:
        """Source of a quick condition that holds whenever the place differs. `name_of` names a constant."""
        return "True"

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and self.holder is other.holder and self.key == other.key

    def __repr__(self) -> str:
        return f"<{self.name}>"


class Entry(Place):
    """In a dict, which may be an object's attributes or a module's globals."""

    __slots__ = ()

    def _getter(self) -> Callable[[], Any]:
        return partial(dict.get, self.table(), self.key, ABSENT)

    def set(self, value: Any) -> None:
        kind: Any = OrderedDict if isinstance(self.holder, OrderedDict) else dict
        if value is ABSENT:
            kind.pop(self.holder, self.key, None)
        else:
            kind.__setitem__(self.holder, self.key, value)

    def table(self) -> dict:
        return self.holder

    def suspicion(self, name_of: Callable[[Any], str]) -> str:
        table, key = name_of(self.table()), name_of(self.key)
        if type(self.table()) is not dict:
            return f"{name_of(self.get)}() is not {name_of(self.old)}"
        return f"{key} in {table}" if self.old is ABSENT else f"{table}[{key}] is not {name_of(self.old)}"


class ClassAttribute(Entry):
    __slots__ = ()

    def set(self, value: Any) -> None:
        if value is ABSENT:
            type.__delattr__(self.holder, self.key)
        else:
            type.__setattr__(self.holder, self.key, value)

    def table(self) -> dict:
        return _class_table(self.holder)


class Element(Place):
    """In a list."""

    __slots__ = ()

    def _getter(self) -> Callable[[], Any]:
        return partial(list.__getitem__, self.holder, self.key)

    def set(self, value: Any) -> None:
        list.__setitem__(self.holder, self.key, value)

    def suspicion(self, name_of: Callable[[Any], str]) -> str:
        if type(self.holder) is not list or self.old is ABSENT:
            return "True"
        return f"{name_of(self.holder)}[{self.key}] is not {name_of(self.old)}"


class Slot(Place):
    """Behind a C descriptor, which is the key: one of __slots__, a cell's contents, a function's code."""

    __slots__ = ()

    def _getter(self) -> Callable[[], Any]:
        return partial(self.key.__get__, self.holder)

    def set(self, value: Any) -> None:
        if value is ABSENT:
            self.key.__delete__(self.holder)
        else:
            self.key.__set__(self.holder, value)

    def suspicion(self, name_of: Callable[[Any], str]) -> str:
        if self.old is ABSENT:
            return "True"
        if type(self.holder).__module__ == "builtins":
            return f"{name_of(self.holder)}.{self.key.__name__} is not {name_of(self.old)}"
        return f"{name_of(self.get)}() is not {name_of(self.old)}"


class Fact(Place):
    """What a function, which is the key, says of the holder: its type, its length, its bytes."""

    __slots__ = ()
    settable = False

    def _getter(self) -> Callable[[], Any]:
        return partial(self.key, self.holder)

    def table(self) -> dict | None:
        if self.key in (special_methods, class_keys):
            return _class_table(self.holder)
        # An OrderedDict can be reordered without a write to the dict beneath it.
        return self.holder if self.key in (keys, items) and not isinstance(self.holder, OrderedDict) else None

    def suspicion(self, name_of: Callable[[Any], str]) -> str:
        holder, old = name_of(self.holder), name_of(self.old)
        if self.key is attributes and type(self.holder).__getattribute__ is object.__getattribute__:
            return f"{holder}.__dict__ is not {old}"
        if self.key in (type, len):
            return f"{self.key.__name__}({holder}) is not {old}"
        if self.key is array_bytes:
            return f"{name_of(array_bytes)}({holder}) != {old}"
        return "True"


def _class_table(cls: type) -> dict:
    return gc.get_referents(vars(cls))[0]  # only for reading: a write must also clear the type's cache


def attributes(thing: Any) -> dict:
    return object.__getattribute__(thing, "__dict__")


def keys(table: dict) -> tuple:
    return tuple(OrderedDict.keys(table) if isinstance(table, OrderedDict) else dict.keys(table))


def items(table: dict) -> tuple:
    return keys(table), tuple(dict.values(table))


def class_keys(cls: type) -> tuple:
    return tuple(name for name in vars(cls) if not name.startswith("__"))


def special_methods(cls: type) -> tuple:
    """These are called without being named."""
    return tuple(item for item in vars(cls).items() if item[0][:2] == "__" and hasattr(type(item[1]), "__get__"))


def array_bytes(array: Any) -> tuple:
    if isinstance(array, np.ndarray):
        return array.shape, array.strides, array.dtype.str, np.ndarray.tobytes(array)
    return (bytes(array),)


def autocast(_: None = None) -> tuple:
    devices = ("cpu", "cuda") if torch._C._is_any_autocast_enabled() else ()
    return tuple((torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in devices)


class Setting(Fact):
    """One of torch's, which the key returns."""

    __slots__ = ()

    def _getter(self) -> Callable[[], Any]:
        return self.key

    def suspicion(self, name_of: Callable[[Any], str]) -> str:
        if self.old == ():
            return f"{name_of(torch._C._is_any_autocast_enabled)}()"
        return f"{name_of(self.key)}() is not {name_of(self.old)}"
