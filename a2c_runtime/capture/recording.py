"""Record the tensor operations of one eager call as a program with no side effects.

Every tensor that the call did not make itself (an argument, a weight, a buffer, a global) becomes an
input, read where it lies at each replay. In-place operations become their pure forms.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from a2c_runtime.trees import leaves, map_leaves

aten = torch.ops.aten


class NotCapturable(Exception):
    """Why a function has to run eagerly."""


@dataclass(frozen=True, slots=True)
class Value:
    id: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Node(NamedTuple):
    op: Any
    args: tuple
    kwargs: dict[str, Any]
    outputs: tuple[Value | None, ...]


@dataclass
class Program:
    inputs: dict[Value, int | Tensor]  # an argument's position, or a tensor from outside
    constants: dict[Value, Tensor]
    nodes: list[Node]
    outputs: list[Value]  # what is returned, then the new content of each tensor in `written`
    written: list[Tensor]

    def operands(self, arguments: Sequence[Any]) -> list[Any]:
        return [arguments[source] if isinstance(source, int) else source for source in self.inputs.values()]

    def fingerprint(self) -> str:
        """Differs whenever an operation, its wiring, a constant or a shape does."""
        positions = [source if isinstance(source, int) else None for source in self.inputs.values()]
        text = repr((list(self.inputs), positions, list(self.constants), self.nodes, self.outputs))
        digest = hashlib.sha256(text.encode())
        for constant in self.constants.values():
            digest.update(constant.cpu().flatten().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()


class Recording(NamedTuple):
    program: Program
    returned: Any
    results: list[Tensor]  # the eager answer for each of program.outputs


def record(function: Callable, arguments: tuple) -> Recording:
    """Call `function` on copies of `arguments`, then undo whatever it changed in place."""
    arguments = map_leaves(lambda tensor: tensor.detach().clone(memory_format=torch.contiguous_format), arguments)
    recorder = _Recorder(leaves(arguments))
    try:
        with _plain_kernels(), _PythonReads(), recorder:
            returned = function(*arguments)
        if not all(isinstance(leaf, Tensor) for leaf in leaves(returned)):
            raise NotCapturable("it returns something other than tensors, or tuples and dicts of them")
        if any(tensor.grad is not None for tensor in recorder.without_grad):
            raise NotCapturable("it calls backward(); use torch.autograd.grad")
        program = recorder.program(leaves(returned))
        return Recording(program, returned, [t.detach().clone() for t in (*leaves(returned), *program.written)])
    finally:
        recorder.undo()


@dataclass
class _Memory:
    """One storage, and the values of the tensors that are known to lie in it."""

    # The tensors that are not views made during the call. Holding them keeps the address from being reused.
    owners: list[Tensor] = field(default_factory=list)
    values: dict[tuple, Value] = field(default_factory=dict)
    origin: str = "call"  # or "argument", or "outside"
    written: bool = False


class _Recorder(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo, which takes seconds

    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self.memories: dict[int, _Memory] = {}
        self.inputs: dict[Value, int | Tensor] = {}
        self.constants: dict[Value, Tensor] = {}
        self.nodes: list[Node] = []
        self.originals: list[tuple[Tensor, Tensor]] = []
        self.without_grad: list[Tensor] = []
        self.count = 0
        for position, tensor in enumerate(arguments):
            self.inputs[self._define(tensor, "argument")] = position

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        _refuse_impure(op, args, kwargs)
        if op is aten.lift_fresh.default:  # torch.tensor(...)
            self.constants[self._define(args[0])] = args[0].clone()
            return op(*args)
        wired = self._wire((args, kwargs))
        if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            return self._in_place(op, args, kwargs, wired)
        result = op(*args, **kwargs)
        tensors = list(result) if isinstance(result, list | tuple) else [result]
        if not all(tensor is None or isinstance(tensor, Tensor) for tensor in tensors):
            raise NotCapturable(f"{op} reads a tensor's values in Python")
        if op.overloadpacket in (aten.as_strided, aten.as_strided_, aten.unfold, aten.diagonal):
            self._view_of_owner(result)
        elif len(tensors) > 1 or _layout(tensors[0]) not in self._memory(tensors[0]).values:
            outputs = tuple(None if tensor is None else self._define(tensor) for tensor in tensors)
            self.nodes.append(Node(_pure(op), wired[0], wired[1], outputs))
        return result

    def program(self, returned: list[Tensor]) -> Program:
        """What was recorded, less the operations that no result depends on."""
        written = [tensor for tensor, _ in self.originals]
        outputs = [self._read(tensor) for tensor in (*returned, *written)]
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                nodes.append(node)
                needed.update(x for x in leaves((node.args, node.kwargs)) if isinstance(x, Value))
        inputs = {value: source for value, source in self.inputs.items() if value in needed}
        constants = {value: tensor for value, tensor in self.constants.items() if value in needed}
        return Program(inputs, constants, nodes[::-1], outputs, written)

    def undo(self) -> None:
        for tensor, original in self.originals:
            tensor.detach().copy_(original)
        for tensor in self.without_grad:
            tensor.grad = None

    def _wire(self, argument: Any) -> Any:
        return map_leaves(lambda leaf: self._read(leaf) if isinstance(leaf, Tensor) else leaf, argument)

    def _memory(self, tensor: Tensor) -> _Memory:
        return self.memories.setdefault(tensor.untyped_storage().data_ptr(), _Memory())

    def _value(self, shape: Sequence[int], dtype: torch.dtype) -> Value:
        self.count += 1
        return Value(self.count, tuple(shape), dtype)

    def _define(self, tensor: Tensor, origin: str = "call") -> Value:
        memory = self._memory(tensor)
        if not memory.owners or origin == "outside":
            memory.owners.append(tensor.detach())
            memory.origin = origin
        value = memory.values[_layout(tensor)] = self._value(tensor.shape, tensor.dtype)
        return value

    def _emit(self, op: Any, args: tuple, shape: Sequence[int], dtype: torch.dtype) -> Value:
        value = self._value(shape, dtype)
        self.nodes.append(Node(op, args, {}, (value,)))
        return value

    def _read(self, tensor: Tensor) -> Value:
        memory = self._memory(tensor)
        if known := memory.values.get(_layout(tensor)):
            return known
        if memory.written or (memory.owners and memory.origin != "outside"):
            return self._view_of_owner(tensor)
        value = self._define(tensor, "outside")
        self.inputs[value] = tensor
        if tensor.is_leaf and tensor.requires_grad and tensor.grad is None:
            self.without_grad.append(tensor)
        return value

    def _view_of_owner(self, tensor: Tensor) -> Value:
        """Express any view, or one made before its base was overwritten, as elements of the base."""
        memory = self._memory(tensor)
        whole, positions = self._locate(tensor)
        if positions:
            whole = self._emit(aten.index_select.default, (whole, 0, positions), positions.shape, tensor.dtype)
        value = self._emit(aten.reshape.default, (whole, list(tensor.shape)), tensor.shape, tensor.dtype)
        memory.values[_layout(tensor)] = value
        return value

    def _locate(self, tensor: Tensor) -> tuple[Value, Value | None]:
        """The flattened owner of `tensor`'s memory, and where in it `tensor` lies (None: everywhere, in order)."""
        memory = self._memory(tensor)
        owner = _sole_owner(memory)
        size = [owner.numel()]
        whole = self._emit(aten.reshape.default, (memory.values[_layout(owner)], size), size, owner.dtype)
        numbers = torch.full((owner.untyped_storage().nbytes() // owner.itemsize,), -1)
        numbers.as_strided(*_layout(owner)[:3]).copy_(torch.arange(owner.numel()).view(owner.shape))
        positions = numbers.as_strided(*_layout(tensor)[:3]).flatten()
        if tensor.dtype != owner.dtype or (positions < 0).any():
            raise NotCapturable("it changes a tensor in place that overlaps another")
        if torch.equal(positions, torch.arange(owner.numel())):
            return whole, None
        value = self._value(positions.shape, torch.int64)
        self.constants[value] = positions.to(tensor.device, copy=True)
        return whole, value

    def _in_place(self, op: Any, args: tuple, kwargs: dict, wired: tuple[tuple, dict]) -> Tensor:
        tensor, pure = args[0], _pure(op)
        memory = self._memory(tensor)
        owner = _sole_owner(memory)
        if memory.origin == "argument":
            raise NotCapturable("it changes an argument in place")
        if memory.origin == "outside" and not memory.written:
            self.originals.append((owner, owner.clone()))
        value = changed = self._value(tensor.shape, tensor.dtype)
        self.nodes.append(Node(pure, *wired, (value,)))
        if _layout(tensor) != _layout(owner):
            whole, positions = self._locate(tensor)
            if positions:
                flat = self._emit(aten.reshape.default, (value, [-1]), positions.shape, tensor.dtype)
                value = self._emit(aten.scatter.src, (whole, 0, positions, flat), whole.shape, tensor.dtype)
            value = self._emit(aten.reshape.default, (value, list(owner.shape)), owner.shape, owner.dtype)
        memory.values, memory.written = {_layout(owner): value, _layout(tensor): changed}, True
        return op(*args, **kwargs)


def _layout(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _sole_owner(memory: _Memory) -> Tensor:
    if len(memory.owners) != 1:
        raise NotCapturable("it changes a tensor in place that shares memory with another")
    return memory.owners[0]


def _pure(op: Any) -> Any:
    """aten.add.Tensor for aten.add_.Tensor, and a pure operation for itself."""
    if not op._schema.is_mutable:
        return op
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    pure = getattr(getattr(aten, name, None), op._overloadname, None)
    if pure is None or pure._schema.is_mutable or name.startswith("_foreach"):
        raise NotCapturable(f"{op} works in place")
    return pure


def _refuse_impure(op: Any, args: tuple, kwargs: dict) -> None:
    """Raise before the operation runs, so that there is nothing to undo."""
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise NotCapturable(f"{op} draws random numbers")
    if "batch_norm" in op.__name__ and any(argument is True for argument in args):
        raise NotCapturable("batch normalisation updates its statistics")
    if op.overloadpacket is aten.index:
        if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]):
            raise NotCapturable("it indexes with a mask, so shapes depend on the data; use torch.where")
    elif torch.Tag.dynamic_output_shape in op.tags:
        raise NotCapturable(f"the shape of {op} depends on the data")


class _PythonReads(TorchFunctionMode):
    """Catches the ways to reach a tensor's values that are not operations."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if getattr(function, "__name__", "") in ("numpy", "tolist", "__array__", "__repr__", "__format__"):
            raise NotCapturable(f"Tensor.{function.__name__} reads a tensor's values in Python")
        return (_one_hot if function is torch.nn.functional.one_hot else function)(*args, **(kwargs or {}))


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own reads the values to check their range."""
    classes = num_classes if num_classes >= 0 else int(tensor.max()) + 1
    return (tensor.unsqueeze(-1) == torch.arange(classes, device=tensor.device)).long()


@contextmanager
def _plain_kernels() -> Iterator[None]:
    """No fused attention, and no validation of distributions, which reads values."""
    distribution = torch.distributions.Distribution
    validate = distribution._validate_args
    distribution.set_default_validate_args(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        distribution.set_default_validate_args(validate)
