"""From a recorded program to one graph of primitives, in which what has no rule is left to torch's own kernel."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table

from a2c_runtime.base.trees import leaves
from a2c_runtime.capture.compiler import convolutions, layers  # noqa: F401  their rules, and those of indexing.py
from a2c_runtime.capture.compiler.code import TYPES, Unsupported
from a2c_runtime.capture.compiler.graph import Graph, Primitive
from a2c_runtime.capture.compiler.plan import KEYS, Location
from a2c_runtime.capture.compiler.recurrences import Recurrence
from a2c_runtime.capture.compiler.rules import RULES, Out
from a2c_runtime.capture.draws import is_key_draw
from a2c_runtime.capture.effects import Effect, FixedEffect
from a2c_runtime.capture.program import Node, NotCapturable, Program, Value, carried, handed_on, other_results
from a2c_runtime.capture.recording import Recorder

# These take their formulas from torch's own definitions in terms of simpler operations.
DECOMPOSED = frozenset(
    """binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits celu elu elu_backward frac
    gelu gelu_backward glu glu_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh
    hardtanh_backward huber_loss huber_loss_backward log_sigmoid_forward log_sigmoid_backward logaddexp logit
    logit_backward mish mish_backward mse_loss mse_loss_backward nan_to_num nll_loss_forward nll_loss_backward
    _prelu_kernel _prelu_kernel_backward roll silu_backward smooth_l1_loss threshold""".split()
)
LARGE = 1 << 15  # elements of a result which, between two heavy operations in torch, is better left there too
_HEAVY = ("mm", "addmm", "bmm", "convolution", "convolution_backward")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Translation:
    def __init__(self, program: Program, inputs: Sequence[Any]) -> None:
        """`inputs` are the settings of the input primitives."""
        self.graph = Graph()
        self.keys = 0  # random words that are drawn before the first step
        self.declined: dict[int, str] = {}  # why each node that is left to torch is, by its position
        self.loops: dict[Primitive, Recurrence] = {}
        self._with_torch: set[Primitive] = set()
        self._feed_heavy = _feeding_heavy_operations(program)
        self._last_effect: Primitive | None = None
        self._convolves = _has_only_simple_images(program)
        effects = Counter(
            node.op for node in program.nodes if isinstance(node.op, FixedEffect) and _has_known_types(node)
        )
        self.direct = {n for n, node in enumerate(program.nodes) if effects[node.op] == 1}  # others work on copies
        pairs = zip(program.inputs, inputs, strict=True)
        known = self._start(program, [self._new("input", [], value, setting) for value, setting in pairs])
        for position, node in enumerate(program.nodes):
            results = self._translated(position, node, [known[value] for value in node.operands])
            known.update(zip(node.outputs, results, strict=True))
        self.outputs = [known[value] for value in (*program.results, *program.writes.values())]
        if unknown := [x.dtype for x in self.outputs if x.dtype not in TYPES]:
            raise NotCapturable(f"it returns or changes a tensor of {unknown[0]}")

    def _translated(self, position: int, node: Node, operands: list[Primitive]) -> list[Any]:
        if is_key_draw(node) and not self._last_effect:  # so all of them can be drawn ahead, at once
            keys = self.graph.add("input", [], operands[0].shape, "int32", Location(KEYS, (2, 1), self.keys))
            self.keys += keys.size
            return [keys]
        if node.op in (carried, handed_on):
            return self._tied(position, node, *node.wired(operands)[0])
        roots = len(self.graph.roots)
        try:
            return self._compiled(node, operands)
        except Unsupported as reason:
            self.declined[position] = str(reason)
            del self.graph.roots[roots:]
            return self._left_to_torch(position, node, operands)

    def _tied(self, position: int, node: Node, x: Primitive, other: Any, rest: Any) -> list[Primitive]:
        if x.dtype not in TYPES:
            raise NotCapturable(f"its memory is of {x.dtype}")
        if node.op is carried:
            start = self.graph.add("output", [x], x.shape, x.dtype, (position, "start"))
            memories = self._new("carried", [start], node.outputs[0], position)  # type: ignore[arg-type]
            self.loops[memories] = Recurrence(start, memories, start, rest, other, [])
            return [memories]
        self.graph.roots.append(store := self.graph.add("output", [other], x.shape, x.dtype, (position, "store")))
        self.loops[x] = self.loops[x]._replace(store=store, outputs=rest)
        return []

    def _left_to_torch(self, position: int, node: Node, operands: list[Primitive]) -> list[Any]:
        earlier: list[Primitive] = []
        if isinstance(node.op, Effect):
            earlier = self.graph.roots  # what cannot be taken back waits for the checks that came first
        elif node.has_effect:
            earlier = [self._last_effect] if self._last_effect else []
            operands = list(map(_as_recorded, operands, node.operands))
        if position in self.direct:
            operands = [self.graph.add("output", [x], x.shape, x.dtype, (position, n)) for n, x in enumerate(operands)]
        call = self.graph.add("torch", [*operands, *earlier], (), "", position)
        results: list[Any] = [value and self._new("result", [call], value, n) for n, value in enumerate(node.outputs)]
        if node.has_effect:
            self._last_effect = call
            self.graph.roots.append(call)
        if node.name in _HEAVY or not self._with_torch.isdisjoint(operands):
            on_their_way = (x for x, value in zip(results, node.outputs, strict=True) if value in self._feed_heavy)
            self._with_torch.update(x for x in on_their_way if x.size >= LARGE or x.ndim == 4)
        return results

    def _new(self, kind: str, operands: list[Primitive], value: Value, setting: Any) -> Primitive:
        return self.graph.add(kind, operands, value.shape, dtype_name(value.dtype), setting)

    def _start(self, program: Program, inputs: Sequence[Primitive]) -> dict[Any, Primitive]:
        known: dict[Any, Primitive] = dict(zip(program.inputs, inputs, strict=True))
        for value, tensor in program.constants.items():
            content = tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes()
            known[value] = self._new("constant", [], value, content)
        return known

    def _compiled(self, node: Node, operands: list[Primitive]) -> list[Any]:
        name = _base_name(node)
        stays = not self._with_torch.isdisjoint(operands) and name not in ("mm", "addmm", "cat")
        if stays or (name.startswith("convolution") and not self._convolves):
            raise Unsupported("it is quicker in torch")
        if node.has_effect and (node.outputs or isinstance(node.op, Effect)):
            raise Unsupported("a draw, or an effect")
        args, kwargs = node.wired(operands)
        outs = [value and Out(self.graph, value.shape, dtype_name(value.dtype)) for value in node.outputs]
        if node.name.startswith("_foreach_"):
            return self._for_each(name, outs, args, kwargs)
        if name in DECOMPOSED and "out" not in kwargs:
            return self._decomposed(node, name, operands, outs)
        if set(node.changed) & set(kwargs):
            if node.changed != ("out",):
                raise Unsupported("several given outputs")
            del kwargs["out"]
        return self._by_rule(name, outs, args, kwargs)

    def _for_each(self, name: str, outs: list[Any], args: list, kwargs: dict[str, Any]) -> list[Any]:
        kwargs.pop("dtype", None)
        if name in ("addcmul", "addcdiv") and isinstance(args[-1], Primitive):
            raise Unsupported("factors in a tensor")
        each = [[x[n] if isinstance(x, list | tuple) else x for x in args] for n in range(len(outs))]
        return [self._by_rule(name, [out], own, kwargs)[0] for out, own in zip(outs, each, strict=True)]

    def _by_rule(self, name: str, outs: list[Any], args: list, kwargs: dict[str, Any]) -> list[Any]:
        tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Primitive)]
        has_empties = name in ("cat", "native_batch_norm", "native_batch_norm_backward")
        if name not in RULES:
            raise Unsupported(f"no rule for {name}")
        if any(x.dtype not in TYPES for x in (*tensors, *outs) if x):
            raise Unsupported("a type that is not compiled")
        filled = outs[:1] if has_empties else [*outs, *tensors]
        if not all(math.prod(x.shape) for x in filled if x):
            raise Unsupported("an empty tensor")
        results = RULES[name](outs[0] if len(outs) == 1 else outs, *args, **kwargs)
        return _fitted(outs, results)

    def _decomposed(self, node: Node, name: str, operands: list[Primitive], outs: list[Any]) -> list[Any]:
        pure = getattr(getattr(torch.ops.aten, name), node.op._overloadname, None)
        if pure not in decomposition_table or not all(x.dtype in TYPES for x in operands):
            raise Unsupported(name)
        if not all(x.size for x in operands):
            raise Unsupported("an empty tensor")
        recorder = Recorder(torch.device("cpu"))
        blanks = [torch.zeros(value.shape, dtype=value.dtype, device="cpu") for value in node.operands]
        args, kwargs = node.wired([recorder.argument(blank, n) for n, blank in enumerate(blanks)])
        with recorder.recording():
            results = other_results(decomposition_table[pure](*args, **kwargs), [])
        wanted = [n for n, out in enumerate(outs) if out and math.prod(out.shape)]
        try:
            program = recorder.program([results[n] for n in wanted])
        except NotCapturable as reason:
            raise Unsupported(name) from reason
        known = self._start(program, program.operands(operands))
        for inner in program.nodes:
            known.update(zip(inner.outputs, self._compiled(inner, [known[x] for x in inner.operands]), strict=True))
        found = dict(zip(wanted, (known[value] for value in program.results), strict=True))
        return _fitted(outs, [found.get(n) for n in range(len(outs))])


def _has_known_types(node: Node) -> bool:
    return all(value and dtype_name(value.dtype) in TYPES for value in (*node.operands, *node.outputs))


def _has_only_simple_images(program: Program) -> bool:
    """A CNN that torch has to do part of is quickest there throughout."""
    images = (node for node in program.nodes if any(x and len(x.shape) == 4 for x in node.outputs[:1]))
    return all(_base_name(node) in RULES or _base_name(node) in DECOMPOSED for node in images)


def _feeding_heavy_operations(program: Program) -> set[Value | None]:
    feeding: set[Value | None] = set()
    for node in reversed(program.nodes):
        if node.name in _HEAVY or not feeding.isdisjoint(node.outputs):
            feeding.update(node.operands)
    return feeding


def _as_recorded(x: Primitive, value: Value) -> Primitive:
    """A copy with its axes in the recorded order in memory, which is the order that torch draws in."""
    if x.ndim < 2 or not x.size or x.dtype not in TYPES:
        return x
    order = sorted(range(x.ndim), key=lambda axis: -value.strides[axis])
    in_order = x.permute(order)
    copy = x.graph.add("concat", [in_order], in_order.shape, x.dtype, 0)
    return copy.permute([order.index(axis) for axis in range(x.ndim)])


def _fitted(outs: list[Any], results: Any) -> list[Any]:
    """In the recorded types and shapes, which in-place operations and broadcasting can widen."""
    results = results if isinstance(results, list) else [results] if outs else []
    pairs = zip(outs, results, strict=True)
    return [out and out.filled(result if math.prod(out.shape) else 0) for out, result in pairs]


def _base_name(node: Node) -> str:
    """add for add_, _foreach_add_ and add itself."""
    name = node.name.removeprefix("_foreach_")
    if getattr(node.op, "namespace", "aten") not in ("aten", "prims"):
        return ""
    return f"__{name[3:]}" if name.startswith("__i") else name if name.endswith("__") else name.removesuffix("_")
