"""Compile a function and run it through the CPU's runner, without the first call's check that would hide a fault."""

import torch

from a2c_runtime.base.trees import leaves
from a2c_runtime.capture.calls.helpers import Helpers
from a2c_runtime.capture.compiler.plan import Loops
from a2c_runtime.capture.cpu_runner import CpuRunner
from a2c_runtime.capture.draws import Draws
from a2c_runtime.capture.recording import Recorder
from a2c_runtime.capture.take import Take

GUARD = 64  # elements on each side of a result, which show a store past its ends
HELPERS = {threads: Helpers(threads) for threads in (1, 3)}


def recorded(function, *arguments):
    """The program, and the take that it came from. Whatever the call changed is put back."""
    take = Take(function, arguments, Recorder(torch.device("cpu")))
    return take.rehearse([]), take


class Compiled:
    def __init__(self, function, *arguments, threads=1):
        self.program, take = recorded(function, *arguments)
        self.runner = CpuRunner(self.program, take.tensors, list(take.recorder.generators), HELPERS[threads])
        self.torch_calls = sorted({node.name for node in self.runner.torch_calls})
        self.is_tiled = any(isinstance(step, Loops) and step.tiles > 1 for step in self.runner.plan.steps)

    def __call__(self, *arguments):
        """The leaves of the result, or None if the replay was abandoned."""
        values = self.program.results
        padded = [torch.full([torch.Size(x.shape).numel() + 2 * GUARD], 77, dtype=x.dtype) for x in values]
        results = [memory[GUARD:-GUARD].view(x.shape) for memory, x in zip(padded, values, strict=True)]
        ran = self.runner.run(leaves(arguments), results, [result.data_ptr() for result in results])
        for memory in padded:
            assert (torch.cat([memory[:GUARD], memory[-GUARD:]]) == memory.new_full((), 77)).all()
        return results if ran else None


def compiled(function, *arguments):
    """What machine code alone gives, and what PyTorch does."""
    replay = Compiled(function, *arguments)
    assert replay.torch_calls == []
    torch.manual_seed(1)
    got = replay(*arguments)
    torch.manual_seed(1)
    with Draws():
        return got, leaves(function(*arguments))
