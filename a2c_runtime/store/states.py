"""A script's things as a checkpoint can hold them, and back. Nothing is pickled, so taking one back runs no code."""

import dataclasses
import inspect
import sys
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from a2c_runtime.errors import UserError

PLAIN = bool, int, float, str, type(None)
_CLASS = "__class__"  # says what a state was of, for a thing that a resumed script has not made yet


def members_of(thing: Any) -> dict[Any, Any] | None:
    if isinstance(thing, list | tuple | deque):
        return dict(enumerate(thing))
    if isinstance(thing, dict):
        return thing
    return None if callable(thing) or inspect.ismodule(thing) else getattr(thing, "__dict__", None)


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


def state_of(thing: Any, name: str) -> Any:
    if isinstance(thing, Tensor):
        return thing.detach().clone()
    if isinstance(thing, np.generic):
        return state_of(thing.item(), name)
    if isinstance(thing, PLAIN):
        return thing
    state, kind = _contents(thing, name), type(thing)
    is_builtin = kind in (list, tuple) or isinstance(thing, dict)
    return state if is_builtin else {_CLASS: f"{kind.__module__}:{kind.__qualname__}", "state": state}


def _contents(thing: Any, name: str) -> Any:
    if isinstance(thing, np.ndarray) and thing.dtype.kind in "biufc":
        return torch.from_numpy(thing.copy())
    if isinstance(thing, torch.Generator):
        return thing.get_state()
    if isinstance(thing, np.random.Generator):
        return state_of(thing.bit_generator.state, name)
    if hasattr(thing, "state_dict"):
        return state_of([thing.state_dict(), parameters_of(thing)], name)
    if (parts := members_of(thing)) is None or not all(isinstance(key, int | str) for key in parts):
        raise UserError(
            f"cannot keep {name}, which holds a {type(thing).__name__}: keep its contents, or an object with "
            "state_dict and load_state_dict"
        )
    states = {key: state_of(part, name) for key, part in parts.items()}
    if isinstance(thing, list | tuple | deque):
        return (tuple if isinstance(thing, tuple) else list)(states.values())
    return states


def with_state(thing: Any, state: Any) -> Any:
    """`thing`, changed in place wherever that is possible. If it is None, a new one."""
    kind, state = (state[_CLASS], state["state"]) if isinstance(state, dict) and _CLASS in state else (None, state)
    if thing is None or isinstance(thing, PLAIN):
        return _rebuilt(kind, state)
    if isinstance(thing, Tensor | np.ndarray):
        return _with_elements(thing, state) if isinstance(state, Tensor) else _rebuilt(kind, state)
    if isinstance(thing, torch.Generator):
        return thing.set_state(state)
    if isinstance(thing, np.random.Generator):
        thing.bit_generator.state = _rebuilt(None, state)
    elif hasattr(thing, "load_state_dict"):
        thing.load_state_dict(_rebuilt(None, state[0]))
        with_state(parameters_of(thing), state[1])
    elif (parts := members_of(thing)) is None or (saved := members_of(state)) is None:
        return _rebuilt(kind, state)
    else:
        restored = {key: with_state(parts.get(key), part) for key, part in saved.items()}
        if isinstance(thing, tuple):
            return getattr(thing, "_make", tuple)(restored.values())
        if isinstance(thing, list | deque):
            thing.clear()
            thing.extend(restored.values())
        else:
            parts.update(restored)
    return thing


def _rebuilt(kind: str | None, state: Any) -> Any:
    """Only of classes that are nothing but data."""
    if isinstance(state, dict):
        state = {key: with_state(None, part) for key, part in state.items()}
    elif isinstance(state, list | tuple):
        state = type(state)(with_state(None, part) for part in state)
    if kind is None:
        return state
    module, _, name = kind.partition(":")
    cls: Any = sys.modules.get(module)
    for word in name.split("."):
        cls = getattr(cls, word, None)
    if cls is np.ndarray:
        return state.numpy()
    if isinstance(cls, type) and issubclass(cls, tuple):
        return tuple.__new__(cls, state)
    if isinstance(cls, type) and dataclasses.is_dataclass(cls) and not hasattr(cls, "state_dict"):
        vars(thing := object.__new__(cls)).update(state)
        return thing
    raise ValueError(f"it holds a {name} that the script has yet to make, so keep that one's tensors in its place")


def _with_elements(thing: Tensor | np.ndarray, state: Tensor) -> Tensor | np.ndarray:
    """One that has grown is replaced, unless it is a parameter: an optimizer would hold on to the old one."""
    if isinstance(thing, np.ndarray):
        if thing.shape != state.shape or thing.dtype != state.numpy().dtype or not thing.flags.writeable:
            return state.numpy()
        thing[...] = state.numpy()
    elif thing.shape == state.shape and (thing.numel() < 2 or 0 not in thing.stride()):
        thing.detach().copy_(state)
    elif thing.requires_grad and thing.is_leaf:
        raise ValueError(f"shape {list(state.shape)} is now {list(thing.shape)}")
    else:
        return state.to(thing.device)
    return thing


def set_attributes(module: nn.Module, states: dict[str, Any]) -> None:
    for key, state in states.items():
        path, _, name = key.rpartition(".")
        layer = module.get_submodule(path)
        setattr(layer, name, with_state(getattr(layer, name, None), state))


def are_same(first: Any, second: Any) -> bool:
    """Whether two states are."""
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return first.dtype == second.dtype and torch.equal(first, second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(are_same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(are_same, first, second))
    return first == second
