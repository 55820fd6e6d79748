"""Whether other objects are like those that a call was followed on, in everything that the call could have read."""

import gc
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor

from a2c_runtime.capture.python_state import tensors
from a2c_runtime.capture.python_state.places import ABSENT, Entry, Place, same
from a2c_runtime.capture.python_state.purity import c_bases, is_constant
from a2c_runtime.capture.python_state.reach import MODULE_TABLES, is_a, table_of
from a2c_runtime.capture.python_state.watch import Watch

_TRANSPARENT = (dict, OrderedDict, list, np.ndarray)  # what a call reads of these is a place


class Likeness:
    def __init__(self, watch: Watch) -> None:
        """Make it as soon as the call has ended."""
        self._watch, self._places = watch, defaultdict[int, list[Place]](list)
        for place in watch.all_places:
            self._places[id(place.holder)].append(place)
        # Code that was not followed may have asked whether an attribute exists.
        self._names = {key: _names(thing) for key, thing in watch.known.items() if _is_instance(thing)}

    def match(self, roots: Sequence[Any]) -> tuple[Watch, dict[int, Any]] | None:
        """A watch on the objects behind `roots`, and which of them stands for each earlier one, by its id."""
        pairs: dict[int, Any] = {}
        taken, moved = set[int](), list[Place]()
        waiting = list(zip(self._watch.roots, roots, strict=False))
        while waiting:
            old, new = waiting.pop()
            if id(old) in pairs or old is new:
                if pairs.get(id(old), new) is not new:
                    return None
            elif old is ABSENT or is_constant(old):
                if not _is_equal(old, new):
                    return None
            elif id(new) in taken or (parts := self._parts(old, new, moved)) is None:
                return None
            else:
                pairs[id(old)] = new
                taken.add(id(new))
                waiting += parts
        staying = [place for key, places in self._places.items() if key not in pairs for place in places]
        if (
            len(roots) != len(self._watch.roots)
            or any(map(Place.differs, staying))
            or self._is_reached_otherwise(pairs)
        ):
            return None
        return self._watch.moved(roots, [*staying, *moved]), pairs

    def _parts(self, old: Any, new: Any, moved: list[Place]) -> list[tuple[Any, Any]] | None:
        """The pairs that must be alike for these two to be."""
        if type(old) is not type(new) or id(new) in self._watch.known:
            return None
        if is_a(old, tuple) and not table_of(old) and not table_of(new):
            parts = list(zip(old, new, strict=False)) if len(old) == len(new) else None
        elif type(old) in _TRANSPARENT:
            parts = None if type(old) is np.ndarray and old.dtype.hasobject else []
        else:
            parts = [] if self._names.get(id(old)) == _names(new) and _is_instance(new) else None
        for place in self._places.get(id(old), ()) if parts is not None else ():
            moved.append(twin := type(place)(new, place.key, place.name, place.line))
            if place.key is not tensors.address and twin.old is not place.old:
                parts.append((place.old, twin.old))  # type: ignore[union-attr]
        return parts

    def _is_reached_otherwise(self, pairs: dict[int, Any]) -> bool:
        """Whether something that both calls share, such as a global, still leads to one of the earlier objects."""
        shared = [thing for key, thing in self._watch.known.items() if key not in pairs]
        shared += [place.old for key, places in self._places.items() if key not in pairs for place in places]
        containers = [x for x in shared if not self._is_read_by_name(x)]
        containers += [cell for x in shared if type(x) is FunctionType for cell in x.__closure__ or ()]
        return not pairs.keys().isdisjoint(map(id, (*shared, *gc.get_referents(*containers))))

    def _is_read_by_name(self, thing: Any) -> bool:
        """Then its places are all that it leads to."""
        is_globals = type(thing) is dict and "__builtins__" in thing
        return is_globals and all(isinstance(place, Entry) for place in self._places.get(id(thing), ()))


def _is_equal(old: Any, new: Any) -> bool:
    if type(old) is type(new) and isinstance(old, np.dtype):
        return old == new
    return same(old, new) and repr(old) == repr(new)  # as 0.0 equals -0.0


def _is_instance(thing: Any) -> bool:
    cls: Any = type(thing)
    return issubclass(cls, Tensor) or not (c_bases(cls) or cls is object)


def _names(thing: Any) -> tuple:
    own = table_of(thing)
    return tuple(own), *(tuple(own.get(table) or ()) for table in MODULE_TABLES)
