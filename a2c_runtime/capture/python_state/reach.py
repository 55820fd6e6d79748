"""The long-lived objects that a call has reached, and the places in them that it may have used.

An object is *known* once it is found in a watched place, so temporaries never are. It *escapes* once it is used in
a way that is not followed, after which all that C code could read of it is watched. Nothing here runs the user's code.
"""

import gc
import operator
import types
import weakref
from array import array
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from a2c_runtime.capture.python_state import places, tensors
from a2c_runtime.capture.python_state.origins import is_standard, origin_of_class
from a2c_runtime.capture.python_state.places import ABSENT, ClassAttribute, Element, Entry, Fact, Place, Slot
from a2c_runtime.capture.python_state.purity import (
    C_FUNCTIONS,
    VALUES,
    c_bases,
    full_name,
    is_constant,
    is_mutable,
    is_pure,
)

UNKNOWN: Any = object()  # a value that only running code would give
SIMPLE_KEYS = {str, int, bool, float, types.NoneType}
MOST_SEPARATE_ITEMS = 64  # a larger container is one place

_CACHED_FUNCTION = type(cache(len))
_FIELD = type(vars(namedtuple("Pair", "first"))["first"])
_COLLECTIONS = (list, tuple, set, frozenset, deque)
# These never change what they hold, and the garbage collector lists it.
_HOLDERS: tuple[type, ...] = (
    *(types.MethodType, types.MappingProxyType, property, staticmethod, classmethod, slice, _FIELD),
    *(operator.itemgetter, type({}.keys()), type({}.values()), type({}.items())),
)
_ONLY_ATTRIBUTES = (types.SimpleNamespace, types.ModuleType, BaseException, *VALUES)
_READ_ANY_ATTRIBUTE = (getattr, hasattr, setattr, delattr, vars, dir, operator.attrgetter, operator.methodcaller)
_COPIERS = ("__reduce_ex__", "__reduce__", "__getstate__")
MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def is_a(thing: Any, kinds: Any) -> bool:
    return issubclass(type(thing), kinds)  # isinstance may run a __class__ property


def table_of(thing: Any) -> dict:
    return places.attributes(thing) if type(thing).__dictoffset__ else {}


class Reach:
    def __init__(self, object_to: Callable[[str], None], line: Callable[[], str]) -> None:
        self.places: dict[tuple[int, Any], Place] = {}
        self.known: dict[int, Any] = {}
        self.names: dict[int, str] = {}
        self.functions: dict[int, list[types.FunctionType]] = defaultdict(list)  # by the id of their code
        self.methods: dict[int, list[tuple[type, str]]] = defaultdict(list)  # likewise
        self.instances: list[Any] = []  # those that have escaped
        self.library_instances: list[Any] = []
        self.object_to, self.line = object_to, line
        self._classes: dict[type, dict[str, Any]] = {}  # with the attributes that were looked up from each
        self._escaped: set[int] = set()
        self._whole: set[int] = set()  # containers with all their contents watched
        self._opened: set[int] = set()
        self._searched: dict[tuple[str, bool], tuple[int, int]] = {}
        self._open_all = False

    def know(self, thing: Any, name: str) -> Any:
        if id(thing) not in self.known and thing is not ABSENT and not is_constant(thing):
            self.known[id(thing)], self.names[id(thing)] = thing, name
        return thing

    def watch(self, kind: type[Place], holder: Any, key: Any, name: str) -> Any:
        """Returns what the place holds now."""
        if place := self.places.get((id(holder), key)):
            return place.now()
        if kind in (Entry, Element) and id(holder) in self._whole:  # so whatever is new there is a temporary
            return kind(holder, key, name, "").old
        place = self.places[id(holder), key] = kind(holder, key, name, self.line())
        return self.know(place.old, name) if kind.settable else place.old

    # Lookups. Each returns what it finds, and watches the way there if the holder is long-lived.

    def attribute(self, thing: Any, name: str) -> Any:
        cls: Any = type(thing)
        if issubclass(cls, type):
            return self._attribute_of_class(thing, name)
        if cls is types.ModuleType:
            self.know(thing, thing.__name__)
        if issubclass(cls, weakref.ProxyTypes) or origin_of_class(cls) == "recorder":
            return self._give_up(thing)
        inherited = self.class_attribute(cls, name)
        known = id(thing) in self.known
        label = f"{self.names.get(id(thing))}.{name}"
        if known and c_bases(cls) and not issubclass(cls, (*_ONLY_ATTRIBUTES, types.FunctionType)):
            self.escape(thing)
        if type(cls.__getattribute__) is not types.WrapperDescriptorType or name in _COPIERS:
            self.open(thing)
        elif type(inherited) is types.MemberDescriptorType and known:
            self._watch_class_of(thing)
            return self.watch(Slot, thing, inherited, label)
        elif type(inherited) in (_FIELD, types.MemberDescriptorType):
            with suppress(AttributeError):
                return inherited.__get__(thing)
        elif name == "__dict__" and cls.__dictoffset__:
            return self._attributes(thing)
        elif name == "__class__" and type(inherited) is types.GetSetDescriptorType:
            self._watch_class_of(thing)
            return self.know(cls, cls.__name__)
        elif not hasattr(type(inherited), "__set__"):
            table = table_of(thing)
            if known and cls.__dictoffset__ and (name in table or inherited is ABSENT or not is_a(thing, Tensor)):
                self.watch(Entry, self._attributes(thing), name, label)
            if name in table:
                return table[name]
            if inherited is not ABSENT and not hasattr(type(inherited), "__get__"):
                self._watch_class_of(thing)
                return inherited
            if inherited is ABSENT and (found := self._registered(thing, name, label)) is not ABSENT:
                return found
            if cls is types.ModuleType:
                return self._give_up(self.watch(Entry, table, "__getattr__", label))
        elif known and name in table_of(thing):  # a descriptor may keep its value under its own name
            self.escape(self.watch(Entry, self._attributes(thing), name, label))
        return self._give_up(inherited, thing)

    def class_attribute(self, cls: type, name: str) -> Any:
        found = self._classes[cls] if cls in self._classes else self._add_class(cls)
        if name not in found:
            found[name] = None
            for base in cls.__mro__:
                if is_mutable(base) and not is_standard(base):
                    self.watch(ClassAttribute, base, name, f"{base.__name__}.{name}")
                if name in vars(base):
                    break
        return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), ABSENT)

    def item(self, container: Any, key: Any) -> Any:
        kind, known = type(container), id(container) in self.known
        name = _name_of_item(self.names[id(container)], key) if known and type(key) in SIMPLE_KEYS else ""
        if kind in (dict, OrderedDict, defaultdict) and type(key) in SIMPLE_KEYS:
            found = self.watch(Entry, container, key, name) if known else container.get(key, ABSENT)
            if found is not ABSENT or kind is not defaultdict:
                return UNKNOWN if found is ABSENT else found
        elif kind in (list, tuple) and type(key) is int and -len(container) <= key < len(container):
            if known and kind is list:
                if key < 0:
                    self.watch(Fact, container, len, self.names[id(container)])
                self.watch(Element, container, key % len(container), name)
            return self.know(container[key], name) if known and kind is tuple else container[key]
        return self._give_up(container)

    def has(self, thing: Any, name: str) -> bool:
        table = table_of(thing)
        if name in table or any(name in vars(base) for base in type(thing).__mro__):
            return True
        return is_a(thing, nn.Module) and any(name in table.get(kind, ()) for kind in MODULE_TABLES)

    def attribute_of_any(self, name: str, may_be_absent: bool = False) -> None:
        """For a holder that is not known by name, and so is a temporary or has escaped."""
        instances, classes = self._searched.get((name, may_be_absent), (0, 0))
        self._searched[name, may_be_absent] = len(self.instances), len(self._classes)
        for cls in list(self._classes)[classes:]:
            if is_mutable(cls) and (may_be_absent or any(name in vars(base) for base in cls.__mro__)):
                self.escape(self.class_attribute(cls, name))
        for thing in self.instances[instances:]:
            if may_be_absent or self.has(thing, name):
                self.escape(self.attribute(thing, name))

    def _attribute_of_class(self, cls: type, name: str) -> Any:
        self.know(cls, cls.__name__)
        found, of_metaclass = self.class_attribute(cls, name), self.class_attribute(type(cls), name)
        if name == "__dict__":
            self.open(cls)
        elif found is not ABSENT and of_metaclass is ABSENT and not hasattr(type(found), "__get__"):
            return found
        return self._give_up(found, of_metaclass, cls)

    def _registered(self, module: Any, name: str, label: str) -> Any:
        """What nn.Module.__getattr__ would find."""
        if not is_a(module, nn.Module):
            return ABSENT
        if self.class_attribute(type(module), "__getattr__") is nn.Module.__getattr__:
            for kind in MODULE_TABLES:
                if name in table_of(module).get(kind, ()):
                    table = self.attribute(module, kind)
                    return self.watch(Entry, table, name, label) if id(table) in self.known else table[name]
        if id(module) in self.known:
            for kind in MODULE_TABLES:
                if is_a(table := self.attribute(module, kind) if kind in table_of(module) else None, dict):
                    self.escape(self.watch(Entry, table, name, label))
        return ABSENT

    def _give_up(self, *things: Any) -> Any:
        for thing in things:
            self.escape(thing)
        return UNKNOWN

    def _attributes(self, thing: Any) -> dict:
        if id(thing) in self.known and (id(thing), places.attributes) not in self.places:
            name = f"vars({self.names[id(thing)]})"
            self.know(table_of(thing), name)
            if type(thing) is not types.ModuleType:
                self._watch_class_of(thing)
                self.watch(Fact, thing, places.attributes, name)
        return table_of(thing)

    def _watch_class_of(self, thing: Any) -> None:
        if id(thing) in self.known and is_mutable(type(thing)) and not is_a(thing, Tensor):
            self.watch(Fact, thing, type, f"type({self.names[id(thing)]})")

    def _add_class(self, cls: type) -> dict[str, Any]:
        found = self._classes[cls] = {}
        if is_mutable(cls) and not is_standard(cls):
            self.watch(Fact, cls, places.special_methods, f"the special methods of {cls.__name__}")
        for base in cls.__mro__:
            if base not in self._classes:
                self._add_class(base)
            if is_mutable(base) and origin_of_class(base) in ("user", "system"):
                for name, value in list(vars(base).items()):
                    # C code may call a method by name, as autograd calls `backward`.
                    function = value.__func__ if type(value) in (staticmethod, classmethod) else value
                    if type(function) is types.FunctionType:
                        self.methods[id(function.__code__)].append((cls, name))
                for name, value in places.special_methods(base) if base is cls else ():
                    self.escape(self.know(value, f"{base.__name__}.{name}"))
        return found

    # Escapes.

    def escape(self, thing: Any) -> None:
        pending = [thing]
        while pending:
            thing = pending.pop()
            if id(thing) in self.known and id(thing) not in self._escaped:
                self._escaped.add(id(thing))
                name = self.names[id(thing)]
                pending += [self.know(part, name) for part in self._watch_contents(thing, name)]

    def open(self, thing: Any) -> None:
        """Watch every attribute, for code that may read any."""
        cls: Any = type(thing)
        if id(thing) not in self.known or id(thing) in self._opened or origin_of_class(cls) == "recorder":
            return
        self._opened.add(id(thing))
        self.escape(thing)
        if not is_a(thing, type) and cls.__dictoffset__:
            self.escape(self._attributes(thing))
        for base in thing.__mro__ if is_a(thing, type) else cls.__mro__:
            if is_mutable(base) and origin_of_class(base) != "library":
                for name in self.watch(Fact, base, places.class_keys, f"the attributes of {base.__name__}"):
                    self.escape(self.attribute(thing, name))

    def open_all(self) -> None:
        self._open_all = True
        for thing in [*self.instances, *self._classes]:
            self.open(thing)

    def _watch_contents(self, thing: Any, name: str) -> Iterable[Any]:
        """Returns the objects that escape with it."""
        cls: Any = type(thing)
        if id(thing) in map(id, _READ_ANY_ATTRIBUTE) or cls in _READ_ANY_ATTRIBUTE[-2:]:
            self.open_all()
            return ()
        if issubclass(cls, C_FUNCTIONS):
            self._require_pure(thing)
            owner = getattr(thing, "__self__", None)
            return () if type(owner) is types.ModuleType or getattr(thing, "__module__", None) else [owner]
        if issubclass(cls, type):
            for base in c_bases(thing):
                self._require_pure(base)
            self.class_attribute(thing, "__init__")
            self.class_attribute(cls, "__call__")
            if self._open_all:
                self.open(thing)
            return ()
        if origin_of_class(cls) == "recorder":
            return ()
        if cls is types.FunctionType:
            self.functions[id(thing.__code__)].append(thing)
        if is_mutable(cls):
            self.class_attribute(cls, "__class__")
            self._watch_class_of(thing)
        if is_mutable(cls) or issubclass(cls, _ONLY_ATTRIBUTES) or (cls is types.FunctionType and vars(thing)):
            self.instances.append(thing)
            if origin_of_class(cls) == "library":
                self.library_instances.append(thing)
            if self._open_all and not issubclass(cls, types.ModuleType):
                self.open(thing)
        return self._watch_inside(thing, cls, name)

    def _watch_inside(self, thing: Any, cls: Any, name: str) -> Iterable[Any]:
        if issubclass(cls, Tensor):
            for fact in (tensors.form, tensors.address, tensors.hooks):
                self.watch(Fact, thing, fact, f"the {fact.__name__} of {name}")
            return [hook for table in tensors.hooks(thing) for hook in table]
        if issubclass(cls, dict):
            return self._watch_dict(thing, name)
        if issubclass(cls, _COLLECTIONS):
            return self._watch_collection(thing, name)
        if issubclass(cls, (np.ndarray, np.void, bytearray, array, memoryview)):
            self.watch(Fact, thing, places.array_bytes, name)
            return thing.ravel().tolist() if issubclass(cls, np.ndarray) and thing.dtype.hasobject else ()
        if issubclass(cls, partial):
            return thing.func, thing.args, thing.keywords
        if issubclass(cls, weakref.ref):
            return [self.watch(Fact, thing, weakref.ref.__call__, name)]
        if issubclass(cls, _HOLDERS) or cls is _CACHED_FUNCTION:
            held = gc.get_referents(thing)
            own = table_of(thing)
            return [part for part in held if part is not own and not (is_a(part, type) and "lru" in part.__name__)]
        is_link = cls.__name__ == "_lru_list_elem"  # its cache lists what it holds
        if c_bases(cls) and not is_link and not issubclass(cls, (*_ONLY_ATTRIBUTES, types.FunctionType)):
            self._object_to_instance(thing, name)
        return ()

    def _watch_dict(self, table: dict, name: str) -> Iterable[Any]:
        keys = places.keys(table)
        if len(keys) <= MOST_SEPARATE_ITEMS and set(map(type, keys)) <= SIMPLE_KEYS:
            self.watch(Fact, table, places.keys, name)
            for key in keys:
                self.watch(Entry, table, key, _name_of_item(name, key))
        else:
            self.watch(Fact, table, places.items, name)
        self._whole.add(id(table))
        # What the call has stored by now is a temporary, or has escaped already.
        held = [
            place.old if type(key) in SIMPLE_KEYS and (place := self.places.get((id(table), key))) else value
            for key, value in dict.items(table)
        ]
        if is_a(table, defaultdict):
            held.append(self.watch(Slot, table, vars(defaultdict)["default_factory"], name))
        return [*keys, *held]

    def _watch_collection(self, thing: Any, name: str) -> Iterable[Any]:
        read = _contents(next(kind for kind in _COLLECTIONS if is_a(thing, kind)))
        if type(thing) is list and len(thing) <= MOST_SEPARATE_ITEMS:
            self.watch(Fact, thing, len, name)
            for index in range(len(thing)):
                self.watch(Element, thing, index, f"{name}[{index}]")
        elif not is_a(thing, (tuple, frozenset)):
            self.watch(Fact, thing, read, name)
        self._whole.add(id(thing))
        return () if set(map(type, read(thing))) <= SIMPLE_KEYS else read(thing)

    def _require_pure(self, callee: Any) -> None:
        if not is_pure(name := full_name(callee)):
            self.object_to(calling(name))

    def _object_to_instance(self, thing: Any, name: str) -> None:
        if callable(thing) and "function" in type(thing).__name__:
            self.object_to(calling(name))
        else:
            self.object_to(f"it uses `{name}`, a {type(thing).__name__} whose state cannot be watched")


def calling(name: str) -> str:
    return f"it calls {name.removeprefix('builtins.').lstrip('_')}(), which may answer differently each time"


def _name_of_item(holder: str, key: Any) -> str:
    if holder.startswith("vars(") and holder.endswith(")"):
        return f"{holder[5:-1]}.{key}"
    path, _, last = holder.rpartition(".")
    return f"{path}.{key}" if last in MODULE_TABLES else f"{holder}[{key!r}]"


@cache
def _contents(kind: Any) -> Callable[[Any], tuple]:
    return lambda collection: tuple(kind.__iter__(collection))
