"""Write out the test that runs before every replay: quick suspicions, each settled by the places that it covers."""

import gc
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import repeat
from operator import is_
from types import CellType, FunctionType
from typing import Any

import torch

from a2c_runtime.capture.calls.words import Layout, comparer, layout
from a2c_runtime.capture.python_state.places import ABSENT, Entry, Place, Slot, attributes, keys
from a2c_runtime.capture.python_state.tensors import address, form, hook_tables, hooks, quick_test

MOST_ENTRIES_WRITTEN_OUT = 2  # with more, the dict's version is quicker
OFTEN = 5  # false alarms, after which writing out a test pays
_OF_TENSORS = form, address, hooks

# Its guard managers would be quicker still, but making one imports torch._dynamo.
_dict_version = torch._C._dynamo.guards.dict_version  # type: ignore[attr-defined]


def _any_differs(places: list[Place]) -> bool:
    return any(map(Place.differs, places))


def _version(table: dict) -> int | None:
    """It moves with every write, except that torch misses the update() of an empty dict."""
    return _dict_version(table) if dict.__len__(table) else None


def _words_of(place: Place, known: Layout) -> list[int] | None:
    """Words of memory that stay the same for as long as the place does, if there are such."""
    if place.key in (form, address) or (place.key is hooks and hook_tables(place.holder) == (None, None)):
        return known.tensor_words(place.holder)
    if place.key in (type, attributes):
        return known.object_words(place.holder, place.now())
    if isinstance(place, Slot) and isinstance(place.holder, FunctionType | CellType):
        return known.object_words(place.holder, place.now())
    table = place.holder if place.key is keys and place.old == () else place.table()
    return None if table is None else known.dict_words(table)


class _Untouched:
    """Places that need no looking at while certain words of memory stay the same."""

    def __init__(self, places: list[Place], known: Layout) -> None:
        self._places, self._known = places, known
        self._distinct = {id(place.holder) if isinstance(place, Entry) else place: place for place in places}.values()
        self._find_words()
        self._differs: Callable[[], bool] = partial(_any_differs, places)
        self._is_suspect, self._alarms = self._differs(), 0

    def changed(self) -> bool:
        if (last_moved := self._moved()) or self._is_suspect:
            if last_moved > self._steady:  # a tensor's words are reached through others, which may have moved
                self._find_words()
            self._alarms += 1
            if self._alarms == OFTEN:
                self._differs = ChangeTest(self._places).changed
            self._is_suspect = (differs := self._differs()) or self._is_blind
            return differs
        return False

    def _find_words(self) -> None:
        tensors = {id(place.holder): place.holder for place in self._places if place.key in _OF_TENSORS}.values()
        of_tensors = [self._known.tensor_words(tensor) for tensor in tensors]
        of_others = [_words_of(place, self._known) for place in self._distinct if place.key not in _OF_TENSORS]
        hooked = (place for place in self._places if place.key is hooks and hook_tables(place.holder) != (None, None))
        self._is_blind = None in (*of_others, *of_tensors) or any(hooked)
        steady = dict.fromkeys(word for words in of_others for word in words or ())
        self._steady, self._storages = len(steady), [x.untyped_storage() for x in tensors if x.layout is torch.strided]
        self._moved = comparer([*steady, *(word for words in of_tensors for word in words or ())], renews=True)


def change_test(places: list[Place]) -> Callable[[], bool]:
    if not (known := layout()):
        return ChangeTest(places).changed
    by_words, others = list[Place](), list[Place]()
    for place in places:
        (by_words if isinstance(place, Entry) or _words_of(place, known) else others).append(place)
    return ChangeTest(others, _Untouched(by_words, known).changed).changed


class ChangeTest:
    def __init__(self, places: Iterable[Place], otherwise: Callable[[], bool] = bool) -> None:
        self._names: dict[str, Any] = {}
        self._lines: list[str] = []
        by_table: dict[int, list[Place]] = defaultdict(list)
        in_bulk: dict[Callable[[list[Place]], None], list[Place]] = defaultdict(list)
        for place in places:
            if add := self._bulk_for(place):
                in_bulk[add].append(place)
            else:
                by_table[id(place.table())].append(place)
        for add, group in in_bulk.items():
            add(group)
        for group in by_table.values():
            self._add_table(group)
        body = "\n  ".join([*self._lines, f"return {self._name_of(otherwise)}()"])
        exec(f"def changed():\n try:\n  {body}\n except Exception:\n  return True", self._names)
        self.changed: Callable[[], bool] = self._names["changed"]

    def _bulk_for(self, place: Place) -> Callable[[list[Place]], None] | None:
        if place.key is form:
            return self._add_forms
        if place.key is address and type(place.old) is int:
            return self._add_addresses
        if place.key is hooks and place.old == ((), ()):
            return self._add_unhooked
        if place.key is type or place.key is attributes:
            return self._add_instances
        if place.key is keys and place.old == () and type(place.holder) in (dict, OrderedDict):
            return self._add_empty
        return self._add_each if place.table() is None else None

    def _name_of(self, constant: Any) -> str:
        name = f"_{len(self._names)}"
        self._names[name] = constant
        return name

    def _suspect(self, condition: str, places: list[Place]) -> None:
        self._lines.append(f"if ({condition}) and {self._name_of(partial(_any_differs, places))}(): return True")

    def _suspect_until_renewed(
        self, condition: str, differs: Callable[[], bool], renew: Callable[[], Any], always: Any
    ) -> None:
        """{} in `condition` is at first `always`, which makes it hold, and after each false alarm is from `renew`."""
        names, name = self._names, self._name_of(always)

        def settle() -> bool:
            value = renew()
            if differs():
                return True
            names[name] = value
            return False

        self._lines.append(f"if {condition.format(name)} and {self._name_of(settle)}(): return True")

    def _add_each(self, places: list[Place]) -> None:
        for place in places:
            self._suspect(place.suspicion(self._name_of), [place])

    def _add_table(self, places: list[Place]) -> None:
        table: Any = places[0].table()
        entries = [place for place in places if isinstance(place, Entry)]
        if len(places) == len(entries) <= MOST_ENTRIES_WRITTEN_OUT:
            return self._add_each(places)
        facts = [place for place in places if not isinstance(place, Entry)]
        watched, olds = [entry.key for entry in entries], [entry.old for entry in entries]

        def differs() -> bool:  # it runs before every replay if some other entry keeps changing
            identical = all(map(is_, olds, map(dict.get, repeat(table), watched, repeat(ABSENT))))
            return _any_differs(facts if identical else places)

        condition = f"{self._name_of(_dict_version)}({self._name_of(table)}) != {{}}"
        self._suspect_until_renewed(condition, differs, partial(_version, table), None)

    def _add_forms(self, places: list[Place]) -> None:
        tensors = tuple(place.holder for place in places)
        condition = f"not {{}}(*{self._name_of(tensors)})"
        differs, renew = partial(_any_differs, places), partial(quick_test, tensors)
        self._suspect_until_renewed(condition, differs, renew, lambda *_: False)

    def _add_addresses(self, places: list[Place]) -> None:
        self._suspect(" or ".join(f"{self._name_of(p.holder.data_ptr)}() != {p.old}" for p in places), places)

    def _add_empty(self, places: list[Place]) -> None:
        self._suspect(f"any({self._name_of(tuple(place.holder for place in places))})", places)

    def _add_unhooked(self, places: list[Place]) -> None:
        def condition(place: Place) -> str:
            return "{0}._backward_hooks or {0}._post_accumulate_grad_hooks".format(self._name_of(place.holder))

        self._add_by_referents(places, condition, lambda place: hook_tables(place.holder) == (None, None))

    def _add_instances(self, places: list[Place]) -> None:
        def is_listed(place: Place) -> bool:
            return any(referent is place.old for referent in gc.get_referents(place.holder))

        self._add_by_referents(places, lambda place: place.suspicion(self._name_of), is_listed)

    def _add_by_referents(
        self, places: list[Place], condition: Callable[[Place], str], suits: Callable[[Place], bool]
    ) -> None:
        """One C call lists the classes, __dict__s and tables of hooks of many objects, if they hold nothing else."""
        listed = []
        for place in places:
            if suits(place) and all(type(r) is dict or r is type(place.holder) for r in gc.get_referents(place.holder)):
                listed.append(place)
            else:
                self._suspect(condition(place), [place])
        if listed:
            holders = tuple({id(place.holder): place.holder for place in listed}.values())
            before = self._name_of(gc.get_referents(*holders))
            moved = f"{self._name_of(gc.get_referents)}(*{self._name_of(holders)}) != {before}"
            self._suspect(f"{moved} and ({' or '.join(map(condition, listed))})", listed)
