"""Notice when Python state that a captured function read has changed: a coefficient, a counter, a layer."""

import gc
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from a2c_runtime import trees

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LIBRARIES = (_TORCH, *(os.path.dirname(path) + os.sep for path in (np.__file__, __file__)), trees.__file__, "<frozen")
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_LARGEST_CONTAINER = 256
_ABSENT = object()


class _Cell:
    """A closure's variable or a container's size, read like a dict entry."""

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    def __getitem__(self, _: None) -> Any:
        return self.holder.cell_contents if isinstance(self.holder, CellType) else len(self.holder)

    def __setitem__(self, _: None, value: Any) -> None:
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = value
        elif isinstance(self.holder, list):
            del self.holder[value:]


class Watch:
    """The globals, closure variables, attributes and items that the code of one call names."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}  # a holder, a key in it, and its first value
        self._visited: dict[tuple[int, tuple[str, ...]], Any] = {}

    @contextmanager
    def discovering(self, function: Any) -> Iterator[None]:
        """Follow the Python calls made inside the block, noting each one's state as it starts."""
        self._visit(function, ())
        previous, collecting = sys.gettrace(), gc.isenabled()
        gc.disable()  # or other code's finalisers would count as part of the call
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)
            self._visited.clear()
            if collecting:
                gc.enable()

    def values(self) -> list[Any]:
        return [_get(holder, key) for holder, key, _ in self._places.values()]

    def settle(self, again: "Watch") -> None:
        """Keep what a second call also reached, which leaves out temporaries."""
        self._places = {place: entry for place, entry in self._places.items() if place in again._places}

    def rewind(self, before: list[Any]) -> bool:
        """Put whatever differs from `before` back as it was first found. True if anything did."""
        entries = zip(self._places.values(), before, self.values(), strict=True)
        moved = [entry for entry, old, new in entries if not _same(old, new)]
        for holder, key, first in moved:
            if isinstance(holder, dict | list | _Cell):
                holder[key] = first
        return bool(moved)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        path = code.co_filename
        library = path.startswith(_LIBRARIES) or (path.startswith(_STANDARD) and "-packages" not in path)
        if library and not (code.co_name == "forward" and path.startswith(_TORCH)):
            return
        for name in code.co_names:
            if name in frame.f_globals and not library:
                self._note(frame.f_globals, name, code.co_names)
        for value in list(frame.f_locals.values()):
            self._visit(value, code.co_names)

    def _note(self, holder: Any, key: Any, names: tuple[str, ...], owner: Any = None) -> None:
        place = (id(holder if owner is None else owner), key)
        if place not in self._places and not isinstance(holder[key], ModuleType | type):
            self._places[place] = holder, key, holder[key]
        self._visit(holder[key], names)

    def _visit(self, thing: Any, names: tuple[str, ...]) -> None:
        if isinstance(thing, torch.Tensor) or (id(thing), names) in self._visited:
            return
        self._visited[id(thing), names] = thing
        if isinstance(thing, dict | list | tuple):
            self._visit_container(thing, names)
        elif isinstance(thing, FunctionType):
            for cell in thing.__closure__ or ():
                if cell != CellType():
                    self._note(_Cell(cell), None, names, owner=cell)
        elif not (isinstance(thing, ModuleType) and thing.__name__.startswith(("torch", "numpy", "math"))):
            state = getattr(thing, "__dict__", {})
            for table in (state, *(state.get(kind, {}) for kind in ("_parameters", "_buffers", "_modules"))):
                for name in names:
                    if name in table:
                        self._note(table, name, names)

    def _visit_container(self, container: dict | list | tuple, names: tuple[str, ...]) -> None:
        if isinstance(container, tuple):
            for item in container[:_LARGEST_CONTAINER]:
                self._visit(item, names)
        elif len(container) <= _LARGEST_CONTAINER:
            self._note(_Cell(container), None, names, owner=container)
            for key in list(container) if isinstance(container, dict) else range(len(container)):
                self._note(container, key, names)


def change_test(watches: Iterable[Watch]) -> Callable[[], bool]:
    """A function that tells whether anything watched differs from what it is now.

    It runs before every replay, so it is written out as one expression, a third of the cost of a loop.
    """
    places = {place: entry for watch in watches for place, entry in watch._places.items()}
    names: dict[str, Any] = {}
    tests = ["False"]
    for n, (holder, key, _) in enumerate(places.values()):
        if (value := _get(holder, key)) is not _ABSENT:
            test = "holder#[key#] is not value#"
            if isinstance(holder, _Cell):
                holder = holder.holder
                test = (
                    "holder#.cell_contents is not value#" if isinstance(holder, CellType) else "len(holder#) != value#"
                )
            names |= {f"holder{n}": holder, f"key{n}": key, f"value{n}": value}
            tests.append(test.replace("#", str(n)))
    exec(f"def changed():\n try: return {' or '.join(tests)}\n except (LookupError, ValueError): return True", names)
    return names["changed"]


def _get(holder: Any, key: Any) -> Any:
    try:
        return holder[key]
    except (LookupError, ValueError):
        return _ABSENT


def _same(old: Any, new: Any) -> bool:
    return old is new or (isinstance(old, int | float) and isinstance(new, int | float) and old == new)
