"""Replay a recorded program as a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from a2c_runtime.capture.recording import NotCapturable, Program, Value
from a2c_runtime.trees import map_leaves


class CudaGraph:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.pool = torch.cuda.graph_pool_handle()  # bindings run in turn and leave nothing in it, so they share it

    def bind(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], written: Sequence[Tensor]
    ) -> Callable[[], None]:
        def launch() -> None:
            run_program(self.program, inputs, [*outputs, *written])

        # Libraries set up their workspaces on first use, which a graph cannot hold.
        run_program(self.program, inputs, [])
        replay = graphed(launch, self.pool)
        # A graph cannot be replayed while a larger one is being captured, so there it joins the larger one.
        return lambda: launch() if torch.cuda.is_current_stream_capturing() else replay()


def graphed(launch: Callable[[], None], pool: Any = None) -> Callable[[], None]:
    """Capture the kernels that `launch` starts, without running them."""
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, pool=pool):
            launch()
    except RuntimeError as error:
        raise NotCapturable(f"CUDA cannot capture it ({str(error).splitlines()[0]})") from error
    return graph.replay


@torch.no_grad()
def run_program(program: Program, inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """Run the program's operations in torch, and copy its outputs to `targets`."""
    tensors: dict[Any, Tensor] = {**program.constants, **dict(zip(program.inputs, inputs, strict=True))}
    for node in program.nodes:
        args, kwargs = map_leaves(lambda x: tensors[x] if isinstance(x, Value) else x, (node.args, node.kwargs))
        # A view that was possible on the recorded strides may not be on the bound tensor's.
        op = torch.reshape if node.op is torch.ops.aten.view.default else node.op
        results = op(*args, **kwargs)
        for value, result in zip(
            node.outputs, results if isinstance(results, tuple | list) else [results], strict=True
        ):
            if value:
                tensors[value] = result.to(value.dtype)
    # An output may be a view of a tensor that is about to be overwritten.
    results = [tensors[value].clone() if program.written else tensors[value] for value in program.outputs]
    for target, result in zip(targets, results, strict=False):
        target.copy_(result)
