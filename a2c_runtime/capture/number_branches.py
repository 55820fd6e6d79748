"""Decide on the CPU the branches that depend only on Python numbers, so that a GPU's replay need not wait for them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from a2c_runtime.capture.program import NotCapturable, Program, Value, decisions, needed


class NumberBranches:
    def __init__(self, program: Program, arguments: Sequence[Tensor]) -> None:
        """An argument that stands for a Python number has that as its `number`."""
        nodes, branches = program.nodes, decisions(program.nodes)
        makers = {value: node for node in nodes for value in node.outputs}
        everything = [*program.inputs, *program.constants, *makers]
        used = needed(everything, [b.args[0] for b in branches], lambda x: makers[x].operands if x in makers else ())
        self._positions: dict[Value, Any] = {x: program.inputs[x] for x in used if x in program.inputs}
        self._nodes = list({id(makers[x]): makers[x] for x in used if x in makers}.values())
        are_numbers = all(isinstance(n, int) and hasattr(arguments[n], "number") for n in self._positions.values())
        if not are_numbers or any(node.has_effect for node in self._nodes):
            raise NotCapturable("it branches on a tensor's value, which waits for the GPU")
        self._constants = {x: program.constants[x].cpu() for x in used if x in program.constants}
        self._answers = [branch.args for branch in branches]

    def hold(self, arguments: Sequence[Any]) -> bool:
        values: dict[Any, Tensor] = dict(self._constants)
        for value, n in self._positions.items():
            values[value] = torch.tensor(float(arguments[n].number), dtype=torch.float64, device="cpu")
        for node in self._nodes:
            on_host = node._replace(kwargs=node.kwargs | {"device": "cpu"}) if "device" in node.kwargs else node
            values.update(zip(node.outputs, on_host.run(values[x] for x in node.operands), strict=True))
        return all(bool(values[condition]) == taken for condition, taken in self._answers)
