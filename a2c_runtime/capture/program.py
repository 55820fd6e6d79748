"""What one call of a function did to tensors, as operations that change nothing in place."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from a2c_runtime.base.trees import leaves, map_leaves


class NotCapturable(Exception):
    """Why a function has to run eagerly."""


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]


class Node(NamedTuple):
    op: Any
    args: tuple
    kwargs: dict[str, Any]
    outputs: tuple[Value | None, ...]  # the new contents of the `changed` arguments, then the other results
    changed: tuple[int | str, ...] = ()  # the arguments that `op` works on in place
    has_effect: bool = False  # such as a draw: it runs in its turn, even if nothing uses its result

    @property
    def name(self) -> str:
        return getattr(self.op, "overloadpacket", self.op).__name__

    @property
    def operands(self) -> list[Value]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Value)]

    def run(self, operands: Iterable[Any]) -> list[Any]:
        args, kwargs = self.wired(operands)
        changed = []
        for key in self.changed:
            holder: Any = args if isinstance(key, int) else kwargs
            holder[key] = map_leaves(torch.clone, holder[key])
            changed += leaves(holder[key])
        if self.name in ("view", "_unsafe_view") and not isinstance(args[1], torch.dtype):
            return [args[0].reshape(args[1])]  # the operand's strides may not be those that were recorded
        return changed + other_results(self.op(*args, **kwargs), changed)

    def wired(self, operands: Iterable[Any]) -> tuple[list, dict[str, Any]]:
        """The arguments, with `operands` in place of the values."""
        remaining = iter(operands)
        return map_leaves(lambda x: next(remaining) if isinstance(x, Value) else x, (list(self.args), self.kwargs))


def other_results(result: Any, changed: Sequence[Tensor]) -> list[Any]:
    results = [] if result is None else result if isinstance(result, tuple | list) else [result]
    flat = [item for part in results for item in (part if isinstance(part, list) else [part])]
    return [item for item in flat if not any(item is tensor for tensor in changed)]


@dataclass
class Program:
    inputs: dict[Value, int | Tensor]  # an argument's position, or a tensor from outside
    constants: dict[Value, Tensor]
    nodes: list[Node]
    results: list[Value]
    writes: dict[Value, Value]  # the inputs that are changed in place, and their new contents

    def operands(self, arguments: Sequence[Any]) -> list[Any]:
        return [arguments[source] if isinstance(source, int) else source for source in self.inputs.values()]

    @property
    def outside(self) -> list[Tensor]:
        return [source for source in self.inputs.values() if isinstance(source, Tensor)]

    @cached_property
    def fingerprint(self) -> str:
        """Differs whenever an operation, its wiring, a constant or a shape does."""
        numbers: dict[Value, int] = {}

        def described(leaf: Any) -> Any:
            if not isinstance(leaf, Value):
                return leaf
            if leaf in numbers:
                return f"%{numbers[leaf]}"
            return numbers.setdefault(leaf, len(numbers)), leaf.shape, leaf.dtype, leaf.strides

        inputs = [(value, source if isinstance(source, int) else None) for value, source in self.inputs.items()]
        nodes = [(str(node.op), *node[1:]) for node in self.nodes]
        whole = inputs, list(self.constants), nodes, self.results, list(self.writes.items())
        digest = hashlib.sha256(re.sub(" at 0x\\w+", "", repr(map_leaves(described, whole))).encode())
        for constant in self.constants.values():
            digest.update(constant.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()


def needed(items: Sequence[Any], roots: Iterable[Any], sources: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """Those of `items` that `roots` depend on, themselves included, in order."""
    found, waiting = set(), list(roots)
    while waiting:
        if (item := waiting.pop()) not in found:
            found.add(item)
            waiting += sources(item)
    return [item for item in items if item in found]


def byte_range(tensor: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize * bool(tensor.numel()))


def overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def overlapping(tensors: Sequence[Tensor], chosen: Iterable[int]) -> Iterator[list[int]]:
    """For each chosen position, the others whose tensors may share memory with its own."""
    ranges = [byte_range(tensor) for tensor in tensors]
    for position in chosen:
        yield [n for n, other in enumerate(ranges) if n != position and overlap(ranges[position], other)]


# Operations that only recordings hold


def strided(flat: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return flat.clone().as_strided(shape, strides, offset)


def strided_put(flat: Tensor, part: Tensor, strides: Sequence[int], offset: int) -> Tensor:
    flat = flat.clone()
    flat.as_strided(part.shape, strides, offset).copy_(part)
    return flat


def carried(first: Tensor, inputs: Sequence[Tensor], backwards: bool) -> Tensor:
    """The memory that each step of a loop starts from, in rows: see recurrence.py."""
    raise NotImplementedError("only compiled code runs a tied loop")


def handed_on(memories: Tensor, next_memories: Tensor, outputs: Sequence[Tensor]) -> None:
    """The `memories` that are `carried` into a step are the `next_memories` of the step before."""
    raise NotImplementedError("only compiled code runs a tied loop")


def decisions(nodes: Sequence[Node]) -> list[Node]:
    """The branches that are not torch's way of validating, where the other branch only raises an error."""
    validations = {node.outputs[0] for node in nodes if node.name == "_is_all_true"}
    return [node for node in nodes if node.op is branch and node.args[0] not in validations]


def branch(condition: Tensor, taken: bool) -> None:
    """Python asked for `condition`, and what follows is right only while the answer is the same."""
    if bool(condition) != taken:
        raise RuntimeError("the call takes another branch than the recording")
