"""State beyond the agent's weights that is saved with a run: other modules, optimizers, tensors and numbers."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.distributions import Distribution

from a2c_runtime.base.trees import leaves
from a2c_runtime.capture.take import Write
from a2c_runtime.errors import UserError
from a2c_runtime.settings.schema import RunArgs
from a2c_runtime.store.states import PLAIN, are_same, members_of, parameters_of, set_attributes, state_of, with_state

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Kept:
    def __init__(self, saved: dict[str, Any] | None, say: Callable[[str], None]) -> None:
        """`saved` is what the checkpoint has, if the run goes on from one that has been trained."""
        self._saved, self._say = saved, say
        self._things: dict[str, Any] = {}
        self._unchanged: dict[str, dict[str, Any]] = {}  # each module's attributes that are as they were made
        self.saved_apart: list[Any] = []  # the checkpoint has entries of its own for these
        self.ignored: list[Any] = []
        self.transient: list[Tensor] = []  # meant to start afresh in a resumed run

    def keep(self, name: str, thing: Any) -> Any:
        """`thing`, as the checkpoint had it if this is its first mention. It is changed in place where it can be."""
        is_new, self._things[name] = name not in self._things, thing
        if is_new:
            loose = _loose_state(thing) if isinstance(thing, nn.Module) else {}
            self._unchanged[name] = {key: state_of(x, name) for key, x in loose.items() if not isinstance(x, Tensor)}
            if not isinstance(thing, nn.Module):
                state_of(thing, name)  # so that what cannot be saved is refused now
            if self._saved is not None and name in self._saved:
                self._things[name] = self._restored(name, thing, self._saved.pop(name))
            elif self._saved is not None and not _is_among(thing, self.saved_apart):
                self._say(f"the checkpoint has no {name}, so that starts afresh")
        return self._things[name]

    def keep_context(self, function: Callable, context: Sequence[Any]) -> None:
        """What is handed to `capture`, under the names of the function's parameters."""
        try:
            names = list(inspect.signature(function).parameters)
        except ValueError:
            names = []
        names += map(str, range(len(names), len(context)))
        prefix = getattr(function, "__name__", type(function).__name__)
        for parameter, thing in [("self", getattr(function, "__self__", function)), *zip(names, context, strict=False)]:
            if not _is_among(thing, [*self._things.values(), *self.saved_apart, *self.ignored]) and _holds_state(thing):
                name = f"{prefix}.{parameter}"
                while name in self._things:  # one function may be captured twice, with other things
                    name += "'"
                self.keep(name, thing)

    def state(self) -> dict[str, Any]:
        """With whatever the checkpoint had that nothing has claimed yet."""
        return (self._saved or {}) | {name: self._state(name, thing) for name, thing in self._things.items()}

    def attributes(self, name: str) -> dict[str, Any]:
        """The state of a module's plain tensors, and of any other attribute that has changed."""
        unchanged = self._unchanged[name]
        states = {key: state_of(x, name) for key, x in _loose_state(self._things[name]).items()}
        for key in [key for key in unchanged if key in states and not are_same(unchanged[key], states[key])]:
            del unchanged[key]
        return {key: state for key, state in states.items() if key not in unchanged}

    def refuse_unsaved(self, writes: Sequence[Write]) -> None:
        """A resumed run would silently start such a tensor afresh."""
        things = [*self._things.values(), *self.saved_apart, *self.transient]
        things += [parameter for thing in self._things.values() for parameter in parameters_of(thing)]
        saved = {tensor.untyped_storage()._cdata for thing in things for tensor in _tensors(thing, set())}
        for write in writes:
            if write.storage.cdata not in saved:
                raise UserError(
                    f"{write.function} changes a tensor that is not saved with the run ({write.line}): pass it, or "
                    "the module or optimizer that holds it, to capture or to run.keep(name=...), or make it a buffer"
                )

    def _state(self, name: str, thing: Any) -> Any:
        if not isinstance(thing, nn.Module):
            return state_of(thing, name)
        weights = {} if _is_among(thing, self.saved_apart) else dict(thing.state_dict())
        return {"weights": weights, "attributes": self.attributes(name)}

    def _restored(self, name: str, thing: Any, state: Any) -> Any:
        try:
            if not isinstance(thing, nn.Module):
                restored = with_state(thing, state)
                if isinstance(thing, Tensor | np.ndarray) and restored is not thing:  # its owner would never see that
                    raise ValueError(f"{restored.dtype}{list(restored.shape)} is now {thing.dtype}{list(thing.shape)}")
                return restored
            if not _is_among(thing, self.saved_apart):
                thing.load_state_dict(state["weights"])
            set_attributes(thing, state["attributes"])
            return thing
        except (RuntimeError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            cause = " ".join(str(error).split())[:200]
            raise UserError(f"the checkpoint's {name} does not fit this script's ({cause}): use --init-from") from error


def _is_among(thing: Any, others: Sequence[Any]) -> bool:
    return any(thing is other for other in others)


def _loose_state(module: nn.Module) -> dict[str, Any]:
    """What state_dict leaves out: its layers' plain attributes, and the buffers that are not persistent."""
    state = {}
    for path, layer in module.named_modules():
        buffers = {key: layer._buffers.get(key) for key in sorted(layer._non_persistent_buffers_set)}
        for key, value in (vars(layer) | buffers).items():
            if key not in _OF_EVERY_MODULE and _is_data(value):
                state[f"{path}.{key}".lstrip(".")] = value
    return state


def _is_data(thing: Any, depth: int = 0) -> bool:
    """Whether it is numbers and arrays, alone or in containers and plain objects, such as running statistics."""
    if isinstance(thing, nn.Parameter | nn.Module | Distribution | Space | RunArgs) or depth > 8:
        return False
    if isinstance(thing, np.ndarray | np.generic):
        return thing.dtype.kind in "biufc"
    if isinstance(thing, (Tensor, torch.Generator, np.random.Generator, *PLAIN)):
        return True
    parts = members_of(thing)
    return parts is not None and all(isinstance(k, int | str) and _is_data(x, depth + 1) for k, x in parts.items())


def _holds_state(thing: Any) -> bool:
    try:
        return isinstance(thing, nn.Module) or (not isinstance(thing, PLAIN) and bool(leaves(state_of(thing, ""))))
    except (UserError, RecursionError):
        return False  # then a write to it is refused


def _tensors(thing: Any, seen: set[int]) -> Iterator[Tensor]:
    if id(thing) in seen:
        return
    seen.add(id(thing))
    if isinstance(thing, Tensor):
        yield thing
    elif isinstance(thing, nn.Module):
        yield from (*thing.parameters(), *thing.buffers())
        for attribute in _loose_state(thing).values():
            yield from _tensors(attribute, seen)
    elif hasattr(thing, "state_dict"):
        yield from (x for x in leaves(thing.state_dict()) if isinstance(x, Tensor))
    else:
        for part in (members_of(thing) or {}).values():
            yield from _tensors(part, seen)
