"""Tell a Reach what a running frame uses: the user's instruction by instruction, a library's by the names in it."""

import sys
from importlib.util import resolve_name
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

from a2c_runtime.capture.python_state.bytecode import Expression
from a2c_runtime.capture.python_state.origins import is_standard, origin_of, origin_of_class
from a2c_runtime.capture.python_state.places import ABSENT, Entry, Fact, Slot, attributes, items
from a2c_runtime.capture.python_state.reach import UNKNOWN, Reach, is_a

_CELL_CONTENTS = vars(CellType)["cell_contents"]
_ATTRIBUTE_METHODS = {"__getattr__", "__getattribute__", "__setattr__", "__delattr__"}
# Module's methods name its __dict__ only to find its tables, and a hook's options change only with the hook.
_IMPLIED_OF_MODULES = {
    *("__dict__", "_forward_hooks_always_called"),
    *("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"),
}
_OFTEN_PATCHED = (torch, torch.nn.functional)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


class Evaluator:
    """Evaluates expressions without running any code, which gives UNKNOWN where that would be needed."""

    frame: FrameType

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self._cells: dict[str, dict[int, CellType]] = {}  # the long-lived ones, by variable
        self._made_here: set[int] = set()  # the code of functions that the call may have defined
        self._entered: set[tuple[int, int]] = set()

    def enter(self, frame: FrameType, trusted: bool) -> None:
        """Watch the function that a new frame runs."""
        reach, code = self.reach, frame.f_code
        for cls, name in reach.methods.pop(id(code), ()):
            reach.escape(reach.class_attribute(cls, name))
        functions = reach.functions.get(id(code), ())
        for function in functions:
            cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
            if (id(code), id(function)) in self._entered:
                continue
            if any(_contents(cell) is not frame.f_locals.get(name, ABSENT) for name, cell in cells.items()):
                continue  # another closure of the same code
            self._entered.add((id(code), id(function)))
            for name, cell in cells.items():
                self._cells.setdefault(name, {})[id(cell)] = cell
                if trusted:
                    reach.escape(reach.know(_contents(cell), name))
            for name in () if trusted else ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    reach.escape(reach.watch(Slot, function, vars(FunctionType)[name], f"{code.co_name}.{name}"))
        if not trusted:
            if set(code.co_freevars) - {"__class__"} and not functions and id(code) not in self._made_here:
                reach.object_to(f"it runs {code.co_name}(), whose variables cannot be watched")
            self._made_here.update(id(constant) for constant in code.co_consts if type(constant) is CodeType)

    def run(self, frame: FrameType, step: Expression) -> None:
        self.frame = frame
        value = self.value(step)
        if step.escapes:
            self.reach.escape(value)

    def run_trusted(self, frame: FrameType, step: Expression) -> None:
        """A library's getattr matters only on the objects that the user's code can reach too."""
        self.frame = frame
        _, holder, name = step.operands
        thing = self.value(holder)
        if id(thing) in self.reach.known and not is_a(thing, (type, torch.Tensor, FunctionType, ModuleType)):
            if type(text := self.value(name)) is str:
                self.reach.escape(self.reach.attribute(thing, text))
            else:
                self.reach.open(thing)

    def value(self, expression: Expression) -> Any:
        return getattr(self, expression.kind)(*expression.operands)

    def unknown(self, *_: Any) -> Any:
        return UNKNOWN

    def anything(self) -> None:
        self.reach.open_all()

    def constant(self, value: Any) -> Any:
        return value

    def text(self, *parts: Expression) -> Any:
        values = [self.value(part) for part in parts]
        return "".join(map(str, values)) if {*map(type, values)} <= {str, int} else UNKNOWN

    def local(self, name: str) -> Any:
        value = self.frame.f_locals.get(name, UNKNOWN)
        if self.reach.names.get(id(value), name) != name and origin_of(self.frame) == "user":
            self.reach.names[id(value)] = name  # messages use the name in the line that they cite
        return value

    def free(self, name: str) -> Any:
        value = self.frame.f_locals.get(name, ABSENT)
        for cell in self._cells.get(name, {}).values():
            if _contents(cell) is value and name != "__class__":
                self.reach.watch(Slot, cell, _CELL_CONTENTS, name)
        return self.local(name)

    def global_(self, name: str) -> Any:
        value = self.reach.watch(Entry, self.frame.f_globals, name, name)
        return self.reach.watch(Entry, self.frame.f_builtins, name, name) if value is ABSENT else value

    def imported(self, module: str, name: str | None = None) -> None:
        """Without its level, an import may be any of these."""
        package = self.frame.f_globals.get("__package__") or ""
        relative = [resolve_name("." * (n + 1) + module, package) for n in range(package.count(".") + bool(package))]
        for path in (module, module.partition(".")[0], *relative):
            if found := self.reach.know(sys.modules.get(path), path):
                self.reach.escape(self.reach.attribute(found, name) if name else found)

    def imported_by_name(self, module: Expression) -> None:
        if type(path := self.value(module)) is str:
            self.imported(path.lstrip("."))
        else:
            self.reach.object_to("it imports a module by a computed name")

    def attribute(self, holder: Expression, name: str, may_be_absent: bool = False) -> Any:
        thing = self.value(holder)
        if thing is UNKNOWN:
            self.reach.attribute_of_any(name, may_be_absent)
            return UNKNOWN
        return self.reach.attribute(thing, name)

    def store(self, holder: Expression, name: str) -> None:
        self.attribute(holder, name, may_be_absent=True)

    def item(self, container: Expression, key: Expression) -> Any:
        return self.reach.item(self.value(container), self.value(key))

    def get(self, container: Expression, key: Expression) -> Any:
        if type(self.value(container)) is dict:
            return self.item(container, key)
        self.reach.escape(self.attribute(container, "get"))
        return UNKNOWN

    def by_name(self, callee: Expression, holder: Expression, name: Expression) -> Any:
        function, text, thing = self.value(callee), self.value(name), self.value(holder)
        if not any(function is builtin for builtin in (getattr, hasattr, setattr, delattr)):
            self.reach.escape(function)
            self.reach.escape(thing)
        elif type(text) is str:
            found = self.attribute(holder, text, may_be_absent=True)
            return found if function is getattr else UNKNOWN
        elif thing is UNKNOWN:
            self.reach.open_all()
        else:
            self.reach.open(thing if id(thing) in self.reach.known else self.reach.know(type(thing), "its class"))
        return UNKNOWN

    def vars(self, callee: Expression, holder: Expression) -> Any:
        if self.value(callee) is vars:
            return self.attribute(holder, "__dict__")
        self.reach.escape(self.value(callee))
        self.reach.escape(self.value(holder))
        return UNKNOWN

    def special_access(self, name: Expression) -> None:
        if type(text := self.value(name)) is str:
            self.reach.attribute_of_any(text, may_be_absent=True)
        else:
            self.reach.open_all()


class LibraryReader:
    """A library's function is taken to read, from the objects that it is given, each attribute that it names."""

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self._read: set[tuple[int, int]] = set()
        self._searched: dict[int, int] = {}

    def enter(self, frame: FrameType) -> None:
        reach, code, variables = self.reach, frame.f_code, frame.f_locals
        given = list(variables.values())
        if code.co_name in _ATTRIBUTE_METHODS and code.co_argcount > 1 and type(given[1]) is str:
            if id(given[0]) in reach.known:
                reach.escape(reach.attribute(given[0], given[1]))
            if is_a(given[0], torch.nn.Module):
                return
        if id(code) not in self._searched:
            self._read_globals(frame)
        if type(more := variables.get("args")) is tuple:
            given += more
        for thing in given:
            if id(thing) in reach.known and (id(code), id(thing)) not in self._read:
                self._read.add((id(code), id(thing)))
                self._read_attributes(thing, code)
        if "self" in variables and (id(code), id(cls := type(variables["self"]))) not in self._read:
            self._read.add((id(code), id(cls)))
            self._read_class(cls, code)
        # It may also come by a library's objects indirectly, as a distribution does by its transforms.
        done = self._searched.get(id(code), 0)
        while done < len(reach.library_instances):
            thing, done = reach.library_instances[done], done + 1
            if type(thing).__dictoffset__ and (code.co_name == "forward" or not is_a(thing, torch.nn.Module)):
                for name in attributes(thing).keys() & code.co_names:
                    reach.escape(reach.attribute(thing, name))
        self._searched[id(code)] = done

    def may_hold_state(self, frame: FrameType) -> bool:
        """Whether a frame is worth following instruction by instruction."""
        code, variables = frame.f_code, frame.f_locals
        if code.co_name in _ATTRIBUTE_METHODS and is_a(variables.get("self"), torch.nn.Module):
            return False
        is_comprehension = code.co_name.startswith("<")  # given only an iterator
        return is_comprehension or any(
            id(thing) in self.reach.known and not is_a(thing, (type, torch.Tensor)) for thing in variables.values()
        )

    def _read_globals(self, frame: FrameType) -> None:
        reach, names = self.reach, frame.f_code.co_names
        for name in frame.f_globals.keys() & names:
            value = frame.f_globals[name]
            if name.startswith("_global_"):  # hooks
                reach.escape(reach.watch(Entry, frame.f_globals, name, name))
            elif name == "_KL_REGISTRY":
                reach.watch(Fact, value, items, "the registered KL divergences")
            elif any(value is module for module in _OFTEN_PATCHED):
                for member in vars(value).keys() & names:
                    if type(found := reach.watch(Entry, vars(value), member, f"{name}.{member}")) is FunctionType:
                        reach.escape(found)

    def _read_class(self, cls: type, code: CodeType) -> None:
        if origin_of_class(cls) != "recorder" and not is_standard(cls):
            for name in (code.co_name, *code.co_names):
                if any(name in vars(base) for base in cls.__mro__[:-1]):
                    self.reach.escape(self.reach.class_attribute(cls, name))

    def _read_attributes(self, thing: Any, code: CodeType) -> None:
        reach, names = self.reach, code.co_names
        if is_a(thing, type):
            return self._read_class(thing, code)
        if is_a(thing, (torch.Tensor, FunctionType, ModuleType)):
            return None
        if "vars" in names:
            reach.open(thing)
        for name in names:
            if reach.has(thing, name) and not (name in _IMPLIED_OF_MODULES and is_a(thing, torch.nn.Module)):
                reach.escape(reach.attribute(thing, name))
