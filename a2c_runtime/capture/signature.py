"""Take a call's arguments apart, and put its results together. This is done at every call, so it is written out."""

from collections.abc import Callable
from itertools import count
from typing import Any

from torch import Tensor

from a2c_runtime.capture.numbers import LARGEST_WHOLE, is_number
from a2c_runtime.capture.take import PLAIN, Take


class _Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[str, Any] = {}
        self._numbers = count()

    def local(self) -> str:
        return f"x{next(self._numbers)}"

    def constant(self, value: Any) -> str:
        self.names[name := self.local()] = value
        return name

    def unless(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return None")

    def function(self, parameter: str) -> Callable:
        exec("\n ".join([f"def function({parameter}):", *self.lines]), self.names)
        return self.names.pop("function")


def unpacker(take: Take) -> Callable[[tuple], tuple[Tensor, ...] | None]:
    """From a call's arguments to the program's, or None if they are of another form. Their shapes are not checked."""
    source, tensors, positions = _Source(), list[str](), count()

    def variable(name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            return tensors.append(name)
        too_large = f" or abs({name}) >= {LARGEST_WHOLE}" if isinstance(value, int) else ""
        source.unless(f"type({name}) is not {source.constant(type(value))}{too_large}")
        cell = take.tensors[len(tensors)]
        held = source.constant(cell.numpy() if cell.is_cpu else cell)
        place = f"{held}[()]" if cell.is_cpu else f"{held}.fill_({name}).number"
        source.lines.append(f"{place} = {name}")
        tensors.append(source.constant(cell))

    def unpack(name: str, tree: Any) -> None:
        if isinstance(tree, tuple | list | dict):
            form = (
                f"list({name}) != {source.constant(list(tree))}"
                if isinstance(tree, dict)
                else f"len({name}) != {len(tree)}"
            )
            source.unless(f"type({name}) is not {source.constant(type(tree))} or {form}")
            branches = {source.local(): branch for branch in (tree.values() if isinstance(tree, dict) else tree)}
            source.lines.append(f"[{', '.join(branches)}] = {name}{'.values()' if isinstance(tree, dict) else ''}")
            for pair in branches.items():
                unpack(*pair)
        elif tree is not None and (next(positions) in take.positions or isinstance(tree, Tensor)):
            variable(name, tree)
        elif isinstance(tree, PLAIN):
            source.unless(f"type({name}) is not {source.constant(type(tree))} or {name} != {source.constant(tree)}")
        else:
            source.unless(f"{name} is not {source.constant(tree)}")

    unpack("arguments", take.arguments)
    for place in take.places:
        source.lines += [
            f"try: {(name := source.local())} = {source.constant(place.get)}()",
            "except Exception: return None",
        ]
        variable(name, place.get())
    for parameter, grad in take.old_grads.items():
        source.lines.append(f"{(name := source.local())} = {source.constant(parameter)}.grad")
        source.unless(f"{name} is {'not ' * (grad is None)}None")
        tensors += [name] * (grad is not None)
    source.lines.append(f"return ({''.join(f'{name}, ' for name in tensors)})")
    return source.function("arguments")


def packer(returned: Any, new_grads: dict[Tensor, Tensor | None]) -> Callable[[Any], Any]:
    """From the program's results to what the function returns. It also gives parameters their new gradients."""
    source, positions = _Source(), count()

    def packed(tree: Any) -> str:
        if is_number(tree):
            return f"{source.constant(type(tree.value))}(results[{next(positions)}].item())"
        if isinstance(tree, Tensor):
            return f"results[{next(positions)}]"
        if isinstance(tree, dict):
            items = "{" + ", ".join(f"{source.constant(key)}: {packed(branch)}" for key, branch in tree.items()) + "}"
            return items if type(tree) is dict else f"{source.constant(type(tree))}({items})"
        if not isinstance(tree, tuple | list):
            return source.constant(tree)
        items = f"({''.join(f'{packed(branch)}, ' for branch in tree)})"
        kind = source.constant(type(tree))
        return (
            items
            if type(tree) is tuple
            else f"tuple.__new__({kind}, {items})"
            if hasattr(tree, "_make")
            else f"{kind}({items})"
        )

    whole = packed(returned)
    source.lines += [f"{source.constant(parameter)}.grad = {packed(grad)}" for parameter, grad in new_grads.items()]
    source.lines.append(f"return {whole}")
    return source.function("results")
