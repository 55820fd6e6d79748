"""Run a program as CUDA graphs: one for each stretch between its effects."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from a2c_runtime.base.devices import gpu_module
from a2c_runtime.capture.effects import Effect
from a2c_runtime.capture.number_branches import NumberBranches
from a2c_runtime.capture.program import Node, NotCapturable, Program, Value, branch, overlapping

Tensors = dict[Any, Tensor]


class CudaRunner:
    """A graph holds addresses, so arguments are copied in and results out.

    Making one runs the program, so what that writes has to be undone afterwards.
    """

    torch_calls: Sequence[Node] = ()
    effects_done: Sequence[list[Tensor]] = ()

    def __init__(
        self, program: Program, arguments: Sequence[Tensor], effects: Sequence[list[Tensor]], device: torch.device
    ) -> None:
        """`effects` has the results that the program's effects gave when it was recorded."""
        self.program, self._device, order = program, device, list(program.inputs)
        self._written = [order.index(value) for value in program.writes]
        self._given = {value: n for value, n in program.inputs.items() if isinstance(n, int)}
        if self._has_aliases(arguments):
            raise NotCapturable("it changes a tensor in place that is also an argument")
        operands = [tensor.detach() for tensor in program.operands(arguments)]
        if any(tensor.device != device for tensor in operands):
            raise NotCapturable("it reads a tensor that is not on the GPU, whose value a CUDA graph would freeze")
        self._tensors: Tensors = dict(program.constants)
        for value, tensor in zip(order, operands, strict=True):
            self._tensors[value] = tensor.clone() if value in self._given else tensor
        self._results: list[Tensor] = []
        self._branches = NumberBranches(program, arguments)
        self._steps = self._make_steps(_without_waits(program.nodes), effects)
        self.is_one_graph = len(self._steps) == 1

    @torch.no_grad()
    def run(self, arguments: Sequence[Tensor], results: Sequence[Tensor], _: Any = None) -> bool:
        if not self._branches.hold(arguments) or (self._written and self._has_aliases(arguments)):
            return False
        tensors, given = self._tensors, self._given
        _copy([(tensors[value], arguments[n]) for value, n in given.items()])
        for step in self._steps:
            step()
        _copy(list(zip(results, self._results, strict=True)))
        _copy([(arguments[given[value]], tensors[value]) for value in self.program.writes if value in given])
        return True

    def _has_aliases(self, arguments: Sequence[Tensor]) -> bool:
        """Whether something that is written shares memory with an argument, of which the graph has only a copy."""
        is_given = [value in self._given for value in self.program.inputs]
        found = zip(self._written, overlapping(self.program.operands(arguments), self._written), strict=True)
        return any(is_given[n] or is_given[other] for n, others in found for other in others)

    def _make_steps(self, nodes: Sequence[Node], effects: Sequence[list[Tensor]]) -> list[Callable[[], None]]:
        program, recorded = self.program, iter(effects)
        last_uses = {value: n for n, node in enumerate(nodes) for value in node.operands}
        last_uses |= dict.fromkeys((*program.results, *program.writes.values()), len(nodes))
        stretches = [list(group) for _, group in groupby(enumerate(nodes), lambda pair: _is_effect(pair[1]))]
        if not nodes or _is_effect(nodes[-1]):
            stretches.append([])  # for the writes
        steps: list[Callable[[], None]] = []
        for stretch in stretches:
            if stretch and _is_effect(stretch[0][1]):
                steps += [self._effect(node, next(recorded)) for _, node in stretch]
            else:
                steps.append(graphed(partial(self._launch, stretch, last_uses, stretch is stretches[-1]), self._device))
        return steps

    @torch.no_grad()
    def _launch(self, nodes: Sequence[tuple[int, Node]], last_uses: dict[Value, int], is_last: bool) -> None:
        """Lets go of each result after its last use, so that the graph's memory is used again."""
        made: Tensors = {}

        def read(value: Value) -> Tensor:
            return made[value] if value in made else self._tensors[value]

        for n, node in nodes:
            operands = [read(value) for value in node.operands]
            results = node.run(operands)
            _refuse_host_work(node, operands, results)
            made.update(zip(node.outputs, results, strict=True))
            for value in (*node.operands, *node.outputs):
                if last_uses.get(value, n) <= n:  # type: ignore[arg-type]
                    made.pop(value, None)
        self._tensors.update(made)
        if is_last:
            self._write_back()

    def _write_back(self) -> None:
        targets = [self._tensors[value] for value in self.program.writes]
        written = {target.untyped_storage()._cdata for target in targets}

        def apart(value: Value) -> Tensor:
            tensor = self._tensors[value]
            return tensor.clone() if tensor.untyped_storage()._cdata in written else tensor

        self._results = [apart(value) for value in self.program.results]
        contents = [apart(value) for value in self.program.writes.values()]
        if any(tensor.device != self._device for tensor in (*self._results, *contents)):
            raise NotCapturable("it gives a tensor that is not on the GPU")
        _copy(list(zip(targets, contents, strict=True)))

    def _effect(self, node: Node, recorded: list[Tensor]) -> Callable[[], None]:
        outputs = [tensor.clone() for tensor in recorded]
        self._tensors.update(zip(node.outputs, outputs, strict=True))
        return lambda: _copy(list(zip(outputs, node.run(self._tensors[x] for x in node.operands), strict=True)))


def graphed(launch: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Capture the kernels that `launch` starts. It runs once first, as libraries set up workspaces on first use."""
    gpu, stream = gpu_module(device), _capture_stream(device)
    graph = gpu.CUDAGraph()
    stream.wait_stream(gpu.current_stream(device))
    try:
        with warnings.catch_warnings(), gpu.stream(stream), ExitStack() as stack:
            warnings.filterwarnings("ignore", ".*(CUDA Graph is empty|debug mode is a prototype)")
            with _refusing_waits(gpu):  # a capture that fails can leave torch's generator and allocator unusable
                launch()
            if gc.isenabled():  # another graph, if it were collected now, would spoil this one
                gc.disable()
                stack.callback(gc.enable)
            with gpu.graph(graph, stream=stream):
                launch()
    except RuntimeError as error:
        raise NotCapturable(f"CUDA cannot capture it ({str(error).splitlines()[0]})") from error
    finally:
        gpu.current_stream(device).wait_stream(stream)
    graph.replay()  # capturing computes nothing, and the next graph's first run may index with these results
    return graph.replay


@contextmanager
def _refusing_waits(gpu: Any) -> Iterator[None]:
    mode = gpu.get_sync_debug_mode()
    gpu.set_sync_debug_mode("error")
    try:
        yield
    finally:
        gpu.set_sync_debug_mode(mode)


@cache
def _capture_stream(device: torch.device) -> Any:
    """torch's own belongs to whichever GPU was used first."""
    return gpu_module(device).Stream(device)


def _is_effect(node: Node) -> bool:
    return isinstance(node.op, Effect)


def _refuse_host_work(node: Node, operands: Sequence[Tensor], results: Sequence[Any]) -> None:
    """A graph repeats nothing that the CPU did. That is right for constants, which reach a kernel as plain numbers."""
    on_host = [tensor.is_cpu for tensor in results if tensor is not None]
    if any(on_host) and node.has_effect:
        raise NotCapturable(f"it calls {node.name} on the CPU, whose result a CUDA graph would freeze")
    moves = node.name in ("_to_copy", "copy_")
    downloads = moves and any(on_host) and not all(tensor.is_cpu for tensor in operands)
    uploads = not all(on_host) and any(tensor.is_cpu and (moves or tensor.ndim) for tensor in operands)
    if downloads or uploads:
        raise NotCapturable("it moves a tensor between the CPU and the GPU")


def _without_waits(nodes: Sequence[Node]) -> list[Node]:
    """Asking whether a distribution's arguments are valid would wait for the GPU, and torch's normal asks too."""
    asking = torch.ops.aten.normal.Tensor_Tensor, torch.ops.aten.normal.float_Tensor
    return [node._replace(op=normal) if node.op in asking else node for node in nodes if node.op is not branch]


def normal(mean: Tensor | float, std: Tensor, generator: Any = None) -> Tensor:
    shape = torch.broadcast_shapes(getattr(mean, "shape", ()), std.shape)
    return std.new_empty(shape).normal_(generator=generator).mul_(std).add_(mean)


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Tensors of one dtype take one kernel between them."""
    for dtype in dict.fromkeys(target.dtype for target, _ in pairs):
        alike = [pair for pair in pairs if pair[0].dtype is dtype]
        torch._foreach_copy_([target for target, _ in alike], [source for _, source in alike])
