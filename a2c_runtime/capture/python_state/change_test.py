"""Write out the test that runs before every replay: quick suspicions, each settled by the places that it covers."""

import gc
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import repeat
from operator import is_
from typing import Any

import torch

from a2c_runtime.capture.python_state.places import ABSENT, Entry, Place, attributes, keys
from a2c_runtime.capture.python_state.tensors import address, form, hook_tables, hooks, quick_test

MOST_ENTRIES_WRITTEN_OUT = 2  # with more, the dict's version is quicker

# Its guard managers would be quicker still, but making one imports torch._dynamo.
_dict_version = torch._C._dynamo.guards.dict_version  # type: ignore[attr-defined]


def _any_differs(places: list[Place]) -> bool:
    return any(map(Place.differs, places))


def _version(table: dict) -> int | None:
    """It moves with every write, except that torch misses the update() of an empty dict."""
    return _dict_version(table) if dict.__len__(table) else None


class ChangeTest:
    def __init__(self, places: Iterable[Place]) -> None:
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
        body = "\n  ".join([*self._lines, "return False"])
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
