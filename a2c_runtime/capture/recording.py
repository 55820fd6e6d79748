"""Record the tensor operations of one call, which is otherwise an ordinary eager call.

Every tensor that the call did not make itself (an argument, a weight, a buffer, a global) becomes an input,
read where it lies at each replay. A parameter's `.grad` counts as an argument, and a new one as a result.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from a2c_runtime.base.devices import gpu_module
from a2c_runtime.base.trees import leaves, map_leaves
from a2c_runtime.capture.draws import Draws, OperationMode, is_key_draw
from a2c_runtime.capture.effects import Effect, current
from a2c_runtime.capture.memories import Memories
from a2c_runtime.capture.numbers import Number, call_with_numbers, is_number
from a2c_runtime.capture.program import (
    Node,
    NotCapturable,
    Program,
    Value,
    branch,
    decisions,
    handed_on,
    needed,
    other_results,
    overlapping,
)
from a2c_runtime.capture.python_state import paused, user_line

aten = torch.ops.aten

FROM_TENSOR = "item"  # the source of a Number that came from Tensor.item
MOST_NODES = 20_000  # each takes about a millisecond to compile
_READ_VALUES = frozenset("numpy tolist __array__ __repr__ __format__ __dlpack__ __reduce_ex__ apply_ map_".split())
_READ_MEMORY = frozenset("data_ptr untyped_storage storage __deepcopy__".split())
_ONE_AT_A_TIME = threading.RLock()  # torch's choice of kernels is process-wide


class Recorder(OperationMode):
    """Use `recording()` once. What stands in the way of a replay is kept in `objection`, and never raised."""

    def __init__(self, device: torch.device, follows_items: bool = False, answers: Sequence[bool] = ()) -> None:
        """With `follows_items`, Tensor.item gives a Number. `answers` decide the first branches, whatever the data."""
        super().__init__()
        self.device = device  # where Numbers are kept
        self.nodes: list[Node] = []
        self.effects: list[list[Tensor]] = []  # what each gave
        self.memories = Memories(self.nodes)
        self.arguments: dict[Value, int] = {}
        self.constants: dict[Value, Tensor] = {}
        self.objection: str | None = None
        self.follows_items, self.reads_items = follows_items, False
        self.answers, self._asked = list(answers), 0
        self.pins: dict[Any, str] = {}  # the sources of Numbers whose bare value was needed, and where
        self.grads: dict[Tensor, Tensor | None] = {}  # of the parameters that were met, as they were then
        self.write_lines: dict[Value, str] = {}  # where each input is first changed
        self._last_write = -1  # the position of the last node that changed an input
        self.uses_grads = False
        self.differentiates = False  # and so frees autograd's graph
        # For recurrence.unroll.
        self.ties_loops = False  # whether a loop may be left for another recording to tie
        self.is_draft = False  # one has been, so nothing is noted but what `undo` needs
        self.seen_memories: list[Tensor] = []  # of each such loop
        self.given_memories: list[Tensor] = []  # the same, in the recording that ties them
        self.generators: dict[Any, Tensor] = {}  # with their states before the call

    def argument(self, tensor: Tensor, position: int) -> Tensor:
        """The same memory in a storage of its own, so that it is never taken for another argument, or a global."""
        if type(tensor) is not Tensor or tensor.layout is not torch.strided:
            self.object("it is given a sparse tensor, or one of a class of its own")
            return tensor
        alias = torch.from_dlpack(tensor) if tensor.numel() else tensor.clone()
        alias = alias.as_strided(tensor.shape, tensor.stride())
        self.arguments[self.memories.read(alias)] = position
        return alias

    def take_for_argument(self, tensor: Tensor, position: int) -> None:
        for value, found in self.memories.inputs.items():
            if found.layout is tensor.layout and found.is_set_to(tensor):
                self.arguments.setdefault(value, position)

    def note_effect(self, effect: Effect, tensors: Sequence[Tensor], results: list[Tensor]) -> None:
        self.effects.append([tensor.clone() for tensor in results])
        with self._objecting():
            operands = tuple(map(self._wire, tensors))
            self.nodes.append(Node(effect, operands, {}, tuple(map(self.memories.define, results)), has_effect=True))

    def mark(self, op: Callable, args: tuple, like: Tensor | None = None) -> Any:
        """Record an operation that cannot be run eagerly, with a copy of `like` for its result."""
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            result = None if like is None else like.clone()
            outputs = () if result is None else (self.memories.define(result),)
            self.nodes.append(Node(op, map_leaves(self._wire, args), {}, outputs))
        return result

    def is_plain_since(self, start: int) -> bool:
        """Whether the nodes from `start` on have no effect but to draw keys, decide nothing, and change no input."""
        nodes = self.nodes[start:]
        acts = any(node.has_effect and node.op is not branch and not is_key_draw(node) for node in nodes) or decisions(
            nodes
        )
        return not acts and self._last_write < start

    def number(self, value: float, tensor: Tensor, source: Any) -> Number:
        def pin(sources: frozenset) -> None:
            self.pins = dict.fromkeys(sources, user_line()) | self.pins

        return Number(value, tensor, frozenset([source]), pin)

    def object(self, reason: str) -> None:
        self.objection = self.objection or f"{reason} ({user_line()})"

    @contextmanager
    def recording(self) -> Iterator[None]:
        current.recorder = self
        try:
            with _ONE_AT_A_TIME, sdpa_kernel(SDPBackend.MATH), _Functions(self), self:
                yield
        finally:
            current.recorder = None

    def program(self, results: Sequence[Tensor]) -> Program:
        """What was recorded, less the operations that nothing depends on."""
        if self.objection:
            raise NotCapturable(self.objection)
        values, writes = [self.memories.read(tensor) for tensor in results], self.memories.writes()
        makers = {value: n for n, node in enumerate(self.nodes) for value in node.outputs}
        roots = [*values, *writes, *writes.values(), *(n for n, node in enumerate(self.nodes) if node.has_effect)]

        ties = {node.args[0]: n for n, node in enumerate(self.nodes) if node.op is handed_on}

        def sources(item: int | Value) -> list:
            if isinstance(item, int):
                return self.nodes[item].operands
            return [table[item] for table in (makers, ties) if item in table]

        kept = needed([*self.memories.inputs, *self.constants, *range(len(self.nodes))], roots, sources)
        inputs = {value: self.memories.inputs[value] for value in kept if value in self.memories.inputs}
        tensors, written = list(inputs.values()), [n for n, value in enumerate(inputs) if value in writes]
        for position, others in zip(written, overlapping(tensors, written), strict=True):
            if len({tensors[n].untyped_storage()._cdata for n in (position, *others)}) > 1:
                raise NotCapturable("it changes a tensor in place that it also reaches in another way")
        nodes = [self.nodes[n] for n in kept if isinstance(n, int)]
        if len(nodes) > MOST_NODES and self.device.type == "cpu":
            raise NotCapturable(f"it has {len(nodes):,} tensor operations, and the limit is {MOST_NODES:,}")
        constants = {value: self.constants[value] for value in kept if value in self.constants}
        return Program({v: self.arguments.get(v, x) for v, x in inputs.items()}, constants, nodes, values, writes)

    @torch.no_grad()
    def undo(self) -> Callable[[], None]:
        """Put tensors, gradients and generators back as they were before the call. Returns what redoes it."""
        written = [(self.memories.inputs[value].data, old) for value, old in self.memories.originals.items()]
        after = [(tensor, tensor.clone()) for tensor, _ in written]
        grads, states = {p: p.grad for p in self.grads}, {g: g.get_state() for g in self.generators}
        _restore(written, self.grads, self.generators)
        return lambda: _restore(after, grads, states)

    def meet(self, tensor: Tensor) -> None:
        if tensor.is_leaf and tensor not in self.grads and not self.memories.is_from_call(tensor):
            self.grads[tensor] = tensor.grad

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        with paused(), torch._C.DisableTorchFunction():
            kwargs, node = kwargs or {}, None
            if _is_composite(op):  # autograd takes these apart, where it is active
                with self:
                    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            is_noted = not self.is_draft or op._schema.is_mutable or op is aten.native_batch_norm.default or _draws(op)
            if op.namespace != "profiler" and is_noted:
                with self._objecting():
                    node = self._before(op, args, kwargs)
            elif torch.is_grad_enabled():
                for leaf in leaves(args):
                    if isinstance(leaf, Tensor) and leaf.requires_grad:
                        self.meet(leaf)
            result = op(*args, **kwargs)
            if node:
                with self._objecting():
                    result = self._after(node, args, kwargs, result)
            elif not is_noted:
                self.memories.define_new(leaves(result), leaves((args, kwargs)))
            return result

    @contextmanager
    def _objecting(self) -> Iterator[None]:
        try:
            yield
        except NotCapturable as reason:
            self.object(str(reason))

    def _before(self, op: Any, args: tuple, kwargs: dict) -> Node | None:
        if op is aten.lift_fresh.default:  # torch.tensor(...)
            self.constants[self.memories.define(args[0])] = args[0].clone()
            return None
        if draws := _draws(op):
            self._note_generator(args, kwargs)
        changed, has_effect = _changed_arguments(op, args, kwargs), draws or op.namespace != "aten"
        node = Node(op, map_leaves(self._wire, args), map_leaves(self._wire, kwargs), (), changed, has_effect)
        for tensor in _changed_tensors(node, args, kwargs):
            self.memories.prepare_write(tensor)
            self._last_write = self._last_write if self.memories.is_from_call(tensor) else len(self.nodes)
            if len(self.memories.originals) > len(self.write_lines):
                self.write_lines[next(reversed(self.memories.originals))] = user_line()
        _refuse_dynamic_shapes(op, args, kwargs)
        return node

    def _after(self, node: Node, args: tuple, kwargs: dict, result: Any) -> Any:
        if node.op is aten._local_scalar_dense.default:
            return self._scalar(node.args[0], result)
        changed = _changed_tensors(node, args, kwargs)
        others = other_results(result, changed)
        if not all(tensor is None or isinstance(tensor, Tensor) for tensor in others):
            if node.name not in ("is_same_size", "_has_same_storage_numel"):
                raise NotCapturable(f"{node.name} reads a tensor's values in Python")
        elif torch.Tag.inplace_view in node.op.tags or node.name == "as_strided":
            if node.name in ("resize_", "resize_as_", "set_"):
                raise NotCapturable(f"it calls {node.name}")
            self.memories.read_view(result)
        elif changed or len(others) != 1 or others[0] is None or not self.memories.is_known(others[0]):
            contents = [Value(tuple(tensor.shape), tensor.dtype, tensor.stride()) for tensor in changed]
            outputs = (*contents, *(None if tensor is None else self.memories.define(tensor) for tensor in others))
            self.nodes.append(node._replace(outputs=outputs, has_effect=node.has_effect or not outputs))
            for tensor, content in zip(changed, contents, strict=True):
                self.memories.write(tensor, content)
        return result

    def _scalar(self, value: Value, result: Any) -> Any:
        if value.dtype is not torch.bool:
            raise NotCapturable("it turns a tensor's value into a Python number")
        self.answers += [result] * (self._asked == len(self.answers))
        result, self._asked = self.answers[self._asked], self._asked + 1
        self.nodes.append(Node(branch, (value, result), {}, (), has_effect=True))
        return result

    def _wire(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.ScriptObject | torch.UntypedStorage):
            raise NotCapturable("it calls an operation that talks to something outside, such as another rank")
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf.requires_grad:
            self.meet(leaf)
        return self.memories.read(leaf)

    def _note_generator(self, args: tuple, kwargs: dict) -> None:
        device = kwargs.get("device") or next((x.device for x in leaves(args) if isinstance(x, Tensor)), None)
        generator: Any = next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)), None)
        if generator is None and device and (gpu := gpu_module(device)):
            generator = gpu.default_generators[gpu.current_device() if device.index is None else device.index]
        generator = generator or torch.default_generator
        if all(generator._cdata != known._cdata for known in self.generators):
            self.generators[generator] = generator.get_state()


@cache
def _draws(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


@cache
def _is_composite(op: Any) -> bool:
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return op.namespace == "aten" and has("CompositeImplicitAutograd") and not has("CPU")


def _restore(contents: list[tuple[Tensor, Tensor]], grads: dict, states: dict) -> None:
    for tensor, content in contents:
        tensor.copy_(content)
    for parameter, grad in grads.items():
        parameter.grad = grad
    for generator, state in states.items():
        generator.set_state(state)


def _changed_arguments(op: Any, args: tuple, kwargs: dict) -> tuple[int | str, ...]:
    if op.overloadpacket.__name__ in ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"):
        return (3, 4) if args[5] else ()  # their schemas do not say so
    if torch.Tag.inplace_view in op.tags or not op._schema.is_mutable:
        return ()
    mutable = [(n, x.name) for n, x in enumerate(op._schema.arguments) if x.alias_info and x.alias_info.is_write]
    return tuple(n if n < len(args) else name for n, name in mutable if n < len(args) or name in kwargs)


def _changed_tensors(node: Node, args: tuple, kwargs: dict) -> list[Tensor]:
    return leaves([args[key] if isinstance(key, int) else kwargs[key] for key in node.changed])


def _refuse_dynamic_shapes(op: Any, args: tuple, kwargs: dict) -> None:
    if op.overloadpacket is aten.index:
        if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]):
            raise NotCapturable("it indexes with a mask, so shapes depend on the data; use torch.where")
    elif torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None:
        raise NotCapturable(f"the shape of {op.overloadpacket.__name__} depends on the data")


class _Functions(Draws):
    """Sees what is no tensor operation: Python reading values, `.grad`, and Numbers on their way in."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        recorder, name, kwargs = self.recorder, getattr(function, "__name__", ""), kwargs or {}
        if Number in types or (recorder.follows_items and any(map(is_number, leaves((args, kwargs))))):
            inner = super().__torch_function__
            return call_with_numbers(lambda *a, **k: inner(function, (), a, k), name, args, kwargs)
        if name in _READ_VALUES or name in _READ_MEMORY:
            recorder.object(f"it reads a tensor in Python, with {name.strip('_')}")
        elif name in ("__get__", "__set__", "__delete__") and function.__self__.__name__ == "grad":
            recorder.uses_grads = True
            recorder.meet(args[0])
        elif name in ("backward", "grad"):
            recorder.differentiates = not (kwargs.get("retain_graph") or kwargs.get("create_graph"))
            recorder.uses_grads |= name == "backward"
        elif name in ("__bool__", "item") and args[0].dtype is not torch.bool and args[0].numel() == 1:
            return bool(args[0] != 0) if name == "__bool__" else self._item(args[0])
        elif function is torch.nn.functional.one_hot:
            return _one_hot(*args, **kwargs)
        with _unfused() if name == "lstm" else nullcontext():
            return super().__torch_function__(function, types, args, kwargs)

    def _item(self, tensor: Tensor) -> Any:
        self.recorder.reads_items = True
        with torch._C._DisableTorchDispatch():
            value = tensor.item()
        if not self.recorder.follows_items or isinstance(value, complex):
            return value
        return self.recorder.number(value, tensor.detach().to(torch.float64, copy=True).reshape(()), FROM_TENSOR)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own takes the least and the greatest value into Python."""
    if (
        num_classes < 0
        or tensor.dtype is not torch.int64
        or not ((tensor >= 0) & (tensor < num_classes))._is_all_true()
    ):
        return torch.nn.functional.one_hot(tensor, num_classes)
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


@contextmanager
def _unfused() -> Iterator[None]:
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(enabled)
