"""Run a program as CUDA graphs: one for each stretch between its effects."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from a2c_runtime.capture.effects import Effect
from a2c_runtime.capture.program import Node, NotCapturable, Program, branch, decisions, overlapping


class CudaRunner:
    """A graph holds addresses, so arguments are copied in and results out."""

    torch_calls: Sequence[Node] = ()
    effects_done: Sequence[list[Tensor]] = ()

    def __init__(self, program: Program, arguments: Sequence[Tensor], effects: Sequence[list[Tensor]]) -> None:
        """`effects` has the results that the program's effects gave when it was recorded."""
        self.program, order = program, list(program.inputs)
        self._written = [order.index(value) for value in program.writes]
        if any(self._copied(others) for others in self._aliases(arguments)):
            raise NotCapturable("it changes a tensor in place that is also an argument")
        operands = [tensor.detach() for tensor in program.operands(arguments)]
        if len({tensor.device for tensor in operands}) > 1:
            raise NotCapturable("it reads a tensor that is not on the GPU, whose value a CUDA graph would freeze")
        self._tensors: dict[Any, Tensor] = dict(program.constants)
        for (value, source), tensor in zip(program.inputs.items(), operands, strict=True):
            self._tensors[value] = tensor.clone() if isinstance(source, int) else tensor
        self._steps: list[Callable[[], None]] = []
        recorded = iter(effects)
        for is_effect, group in groupby(_without_validation(program.nodes), lambda node: isinstance(node.op, Effect)):
            nodes = list(group)
            self._steps += [self._effect(node, next(recorded)) for node in nodes] if is_effect else [self._graph(nodes)]

    @torch.no_grad()
    def run(self, arguments: Sequence[Tensor], results: Sequence[Tensor], _: Any = None) -> bool:
        program, tensors = self.program, self._tensors
        if self._written and any(self._copied(others) for others in self._aliases(arguments)):
            return False
        given = [(tensors[value], arguments[n]) for value, n in program.inputs.items() if isinstance(n, int)]
        _copy(given)
        for step in self._steps:
            step()
        _copy(list(zip(results, (tensors[value] for value in program.results), strict=True)))
        operands = program.operands(arguments)
        contents = [tensors[value].clone() for value in program.writes.values()]  # one may be a view of another target
        _copy([(operands[n], content) for n, content in zip(self._written, contents, strict=True)])
        return True

    def _aliases(self, arguments: Sequence[Tensor]) -> list[list[int]]:
        found = overlapping(self.program.operands(arguments), self._written)
        return [[position, *others] for position, others in zip(self._written, found, strict=True) if others]

    def _copied(self, positions: Sequence[int]) -> bool:
        sources = list(self.program.inputs.values())
        return any(isinstance(sources[n], int) for n in positions)

    def _graph(self, nodes: Sequence[Node]) -> Callable[[], None]:
        @torch.no_grad()
        def launch() -> None:
            for node in nodes:
                results = node.run(self._tensors[value] for value in node.operands)
                self._tensors.update(zip(node.outputs, results, strict=True))

        return graphed(launch)

    def _effect(self, node: Node, recorded: list[Tensor]) -> Callable[[], None]:
        outputs = [tensor.clone() for tensor in recorded]
        self._tensors.update(zip(node.outputs, outputs, strict=True))
        return lambda: _copy(list(zip(outputs, node.run(self._tensors[x] for x in node.operands), strict=True)))


def graphed(launch: Callable[[], None]) -> Callable[[], None]:
    """Capture the kernels that `launch` starts. It runs once first, as libraries set up workspaces on first use."""
    launch()
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):  # the default stream is the first GPU's
            launch()
    except RuntimeError as error:
        raise NotCapturable(f"CUDA cannot capture it ({str(error).splitlines()[0]})") from error
    graph.replay()  # capturing computes nothing, and the next graph's first run may index with these results
    return graph.replay


def _without_validation(nodes: Sequence[Node]) -> list[Node]:
    """Asking whether a distribution's arguments are valid would wait for the GPU."""
    if decisions(nodes):
        raise NotCapturable("it branches on a tensor's value, which waits for the GPU")
    return [node for node in nodes if node.op is not branch]


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    if pairs:
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
