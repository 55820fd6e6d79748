"""Translate a recorded program to an ONNX model. The operations themselves are in onnx_ops.py."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from onnx import helper, numpy_helper
from torch._decomp import decomposition_table

from a2c_runtime.capture.onnx_ops import RULES, Symbol
from a2c_runtime.capture.recording import Node, NotCapturable, Program, Value, record
from a2c_runtime.trees import leaves, map_leaves, with_leaves

OPSET, IR_VERSION = 20, 9


def translate(program: Program) -> bytes:
    """A model with inputs i0, i1, ... and outputs o0, o1, ..., in the program's order."""
    graph = Graph()
    inputs = [Symbol(f"i{n}", value.shape, value.dtype) for n, value in enumerate(program.inputs)]
    outputs = [Symbol(f"o{n}", value.shape, value.dtype) for n, value in enumerate(program.outputs)]
    for result, output in zip(graph.inline(program, inputs), outputs, strict=True):
        graph.nodes.append(helper.make_node("Identity", [result.name], [output.name]))
    needed, nodes = {output.name for output in outputs}, []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            needed.update(node.input)
    ends = [[helper.make_tensor_value_info(s.name, graph.type(s.dtype), s.shape) for s in e] for e in (inputs, outputs)]
    constants = [constant for constant in graph.constants.values() if constant.name in needed]
    body = helper.make_graph(nodes[::-1], "captured", ends[0], ends[1], constants)
    return helper.make_model(
        body, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION
    ).SerializeToString()


class Graph:
    """The builder that the rules write to."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[tuple, Any] = {}
        self._names: dict[str, list[str]] = {}
        self._decomposing: list[Any] = []

    def op(self, kind: str, *inputs: Symbol | str | Sequence[int], **attributes: Any) -> str:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, count: int, *inputs: Symbol | str | Sequence[int], **attributes: Any) -> list[str]:
        """Add a node, unless an equal one exists. A list of integers stands for an int64 constant."""
        names = [
            x.name if isinstance(x, Symbol) else x if isinstance(x, str) else self.constant(np.array(x, np.int64))
            for x in inputs
        ]
        key = repr((kind, count, names, attributes))
        if key not in self._names:
            self._names[key] = [f"{kind}{len(self.nodes)}_{n}" for n in range(count)]
            self.nodes.append(helper.make_node(kind, names, self._names[key], **attributes))
        return self._names[key]

    def constant(self, array: np.ndarray) -> str:
        key = (array.shape, array.dtype, array.tobytes())
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, f"c{len(self.constants)}")
        return self.constants[key].name

    def cast(self, x: Symbol | float, dtype: torch.dtype) -> str:
        if not isinstance(x, Symbol):
            return self.constant(torch.tensor(x, dtype=dtype).numpy())
        return x.name if x.dtype == dtype else self.op("Cast", x, to=self.type(dtype))

    def type(self, dtype: torch.dtype) -> int:
        return helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=dtype).numpy().dtype)

    def inline(self, program: Program, inputs: Sequence[Symbol]) -> list[Symbol]:
        symbols: dict[Any, Symbol] = dict(zip(program.inputs, inputs, strict=True))
        for value, tensor in program.constants.items():
            symbols[value] = Symbol(self.constant(tensor.numpy()), value.shape, value.dtype)
        for node in program.nodes:
            wired = map_leaves(lambda x: symbols[x] if isinstance(x, Value) else x, (node.args, node.kwargs))
            results = self._apply(node, *wired)
            for value, result in zip(filter(None, node.outputs), results, strict=True):
                symbols[value] = result if isinstance(result, Symbol) else Symbol(result, value.shape, value.dtype)
        return [symbols[value] for value in program.outputs]

    def _apply(self, node: Node, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
        rule = RULES.get(node.op.overloadpacket.__name__)
        if rule is None:
            return self._decompose(node, args, kwargs)
        results = rule(self, node.outputs[0] if len(node.outputs) == 1 else node.outputs, *args, **kwargs)
        return results if isinstance(results, list) else [results]

    def _decompose(self, node: Node, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
        """Record torch's own definition of an operation in terms of simpler ones."""
        if node.op not in decomposition_table or node.op in self._decomposing:
            raise NotCapturable(f"{(self._decomposing or [node.op])[0]} has no ONNX form")
        tree = (args, kwargs)
        symbols = [leaf for leaf in leaves(tree) if isinstance(leaf, Symbol)]

        def definition(*tensors: torch.Tensor) -> list[torch.Tensor]:
            remaining = iter(tensors)
            filled = with_leaves(tree, (next(remaining) if isinstance(x, Symbol) else x for x in leaves(tree)))
            results = decomposition_table[node.op](*filled[0], **filled[1])
            results = results if isinstance(results, tuple | list) else [results]
            return [result for result, value in zip(results, node.outputs, strict=True) if value]

        program = record(definition, tuple(torch.zeros(s.shape, dtype=s.dtype) for s in symbols)).program
        self._decomposing.append(node.op)
        results = self.inline(program, program.operands(symbols))
        self._decomposing.pop()
        return [self.cast(result, v.dtype) for result, v in zip(results, filter(None, node.outputs), strict=True)]
