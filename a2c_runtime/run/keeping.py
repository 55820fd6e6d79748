"""State beyond the agent's weights that is saved with a run: other modules, optimizers, tensors and numbers."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from a2c_runtime.base.trees import leaves, map_leaves
from a2c_runtime.capture.take import Write
from a2c_runtime.errors import UserError

_PLAIN = bool, int, float, str, type(None)


class Kept:
    def __init__(self, saved: dict[str, Any] | None, say: Callable[[str], None]) -> None:
        """`saved` is what the checkpoint has, if the run goes on from one that has been trained."""
        self._saved, self._say = saved, say
        self._things: dict[str, Any] = {}
        self._first_numbers: dict[str, dict[str, Any]] = {}
        self.saved_apart: list[Any] = []  # the checkpoint has entries of its own for these
        self.ignored: list[Any] = []

    def keep(self, name: str, thing: Any) -> Any:
        """`thing`, as the checkpoint had it if this is its first mention. It is changed in place where it can be."""
        is_new, self._things[name] = name not in self._things, thing
        if is_new:
            self._first_numbers[name] = _loose_state(thing) if isinstance(thing, nn.Module) else {}
            self._state(name, thing)  # so that what cannot be saved is refused now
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

    def refuse_unsaved(self, writes: Sequence[Write]) -> None:
        """A resumed run would silently start such a tensor afresh."""
        things = [*self._things.values(), *self.saved_apart]
        saved = {tensor.untyped_storage()._cdata for thing in things for tensor in _tensors(thing, set())}
        for write in writes:
            if write.storage.cdata not in saved:
                raise UserError(
                    f"{write.function} changes a tensor that is not saved with the run ({write.line}): pass it, or "
                    "the module or optimizer that holds it, to capture or to run.keep(name=...), or make it a buffer"
                )

    def _state(self, name: str, thing: Any) -> Any:
        if not isinstance(thing, nn.Module):
            return _state_of(thing, name)
        first = self._first_numbers[name]
        loose = {key: x for key, x in _loose_state(thing).items() if isinstance(x, Tensor) or x != first.get(key)}
        weights = {} if _is_among(thing, self.saved_apart) else dict(thing.state_dict())
        return {"weights": weights, "attributes": {key: _state_of(x, name) for key, x in loose.items()}}

    def _restored(self, name: str, thing: Any, state: Any) -> Any:
        try:
            if isinstance(thing, Tensor | np.ndarray):  # its owner would never see a replacement
                _refuse_other_shape(thing, state)
            if not isinstance(thing, nn.Module):
                return _with_state(thing, state)
            if not _is_among(thing, self.saved_apart):
                thing.load_state_dict(state["weights"])
            for key, value in state["attributes"].items():
                path, _, attribute = key.rpartition(".")
                module = thing.get_submodule(path)
                setattr(module, attribute, _with_state(getattr(module, attribute, None), value))
            return thing
        except (RuntimeError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            cause = " ".join(str(error).split())[:200]
            raise UserError(f"the checkpoint's {name} does not fit this script's ({cause}): use --init-from") from error


def _is_among(thing: Any, others: Sequence[Any]) -> bool:
    return any(thing is other for other in others)


def _loose_state(module: nn.Module) -> dict[str, Any]:
    """What state_dict leaves out: its layers' plain numbers and tensors, and the buffers that are not persistent."""
    state = {}
    for path, layer in module.named_modules():
        buffers = {key: layer._buffers.get(key) for key in sorted(layer._non_persistent_buffers_set)}
        for key, value in (vars(layer) | buffers).items():
            if key != "training" and isinstance(value, int | float | Tensor):
                state[f"{path}.{key}".lstrip(".")] = value
    return state


def _parts(thing: Any) -> dict[Any, Any] | None:
    if isinstance(thing, list | tuple):
        return dict(enumerate(thing))
    if isinstance(thing, dict):
        return thing
    return None if callable(thing) or inspect.ismodule(thing) else getattr(thing, "__dict__", None)


def _holds_state(thing: Any) -> bool:
    try:
        return isinstance(thing, nn.Module) or (not isinstance(thing, _PLAIN) and bool(leaves(_state_of(thing, ""))))
    except (UserError, RecursionError):
        return False  # then a write to it is refused


def _state_of(thing: Any, name: str) -> Any:
    """As a checkpoint can hold it."""
    if isinstance(thing, Tensor):
        return thing.detach().clone()
    if isinstance(thing, np.ndarray | np.generic):
        return torch.tensor(thing) if isinstance(thing, np.ndarray) else thing.item()
    if isinstance(thing, _PLAIN):
        return thing
    if isinstance(thing, torch.Generator):
        return thing.get_state()
    if hasattr(thing, "state_dict"):
        return map_leaves(lambda x: _state_of(x, name), thing.state_dict())
    if (parts := _parts(thing)) is None or not all(isinstance(key, int | str) for key in parts):
        raise UserError(
            f"cannot keep {name}, which holds a {type(thing).__name__}: give that state_dict and load_state_dict"
        )
    states = {key: _state_of(part, name) for key, part in parts.items()}
    if isinstance(thing, list | tuple):  # in its own form, as one that is added later has nothing to be loaded into
        return (list if isinstance(thing, list) else tuple)(states.values())
    return states


def _with_state(thing: Any, state: Any) -> Any:
    """Changed in place wherever that is possible."""
    if isinstance(thing, Tensor | np.ndarray):
        return _with_elements(thing, state)
    if isinstance(thing, torch.Generator):
        return thing.set_state(state)
    if hasattr(thing, "load_state_dict"):
        thing.load_state_dict(state)
        return thing
    if (parts := _parts(thing)) is None:
        return state
    restored = {key: _with_state(parts.get(key), part) for key, part in (_parts(state) or {}).items()}
    if isinstance(thing, tuple):
        return getattr(thing, "_make", tuple)(restored.values())
    if isinstance(thing, list):
        thing[:] = restored.values()
    else:
        parts.update(restored)
    return thing


def _with_elements(thing: Tensor | np.ndarray, state: Tensor) -> Tensor | np.ndarray:
    """One that has grown is replaced, unless it is a parameter: an optimizer would hold on to the old one."""
    if isinstance(thing, Tensor) and thing.requires_grad:
        _refuse_other_shape(thing, state)
    if tuple(thing.shape) != tuple(state.shape):
        return state.to(thing.device) if isinstance(thing, Tensor) else state.numpy()
    if isinstance(thing, Tensor):
        thing.detach().copy_(state)
    else:
        thing[...] = state.numpy()
    return thing


def _refuse_other_shape(thing: Tensor | np.ndarray, state: Tensor) -> None:
    if tuple(thing.shape) != tuple(state.shape):
        raise ValueError(f"shape {list(state.shape)} is now {list(thing.shape)}")


def _tensors(thing: Any, seen: set[int]) -> Iterator[Tensor]:
    if id(thing) in seen:
        return
    seen.add(id(thing))
    if isinstance(thing, Tensor):
        yield thing
    elif isinstance(thing, nn.Module):
        yield from (*thing.parameters(), *thing.buffers())
        yield from (x for x in _loose_state(thing).values() if isinstance(x, Tensor))
    elif hasattr(thing, "state_dict"):
        yield from (x for x in leaves(thing.state_dict()) if isinstance(x, Tensor))
    else:
        for part in (_parts(thing) or {}).values():
            yield from _tensors(part, seen)
