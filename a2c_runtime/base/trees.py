"""Nested tuples, named tuples, lists and dicts of tensors. None is an empty branch."""

from collections.abc import Callable, Iterable
from typing import Any

_BRANCHES = (tuple, list, dict)


def leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, _BRANCHES):
        return [] if tree is None else [tree]
    found = []
    for branch in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(branch, _BRANCHES):
            found += leaves(branch)
        elif branch is not None:
            found.append(branch)
    return found


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, _BRANCHES):
        return None if tree is None else function(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(function, branch) for key, branch in tree.items()}
    branches = [map_leaves(function, branch) for branch in tree]
    return tree._make(branches) if hasattr(tree, "_make") else type(tree)(branches)


def with_leaves(tree: Any, new: Iterable[Any]) -> Any:
    """A tree of the same form that holds `new`."""
    remaining = iter(new)
    return map_leaves(lambda _: next(remaining), tree)
