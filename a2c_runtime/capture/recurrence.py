"""A differentiable loop over time, which is recorded once however long it is.

The step is recorded on all T * B rows at once, as if every step's memory were known. Two marks then tie what a step
hands on to what the next one gets, and two more do the same for the gradient, from the last step to the first.
The compiler runs what lies between a pair of marks step by step, and all the rest on the whole batch.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from a2c_runtime.base.trees import leaves, map_leaves, with_leaves
from a2c_runtime.capture.draws import new_keys
from a2c_runtime.capture.effects import current
from a2c_runtime.capture.program import Node, NotCapturable, Value, carried, handed_on
from a2c_runtime.capture.python_state import paused

StepFunction = Callable[[Tensor, Any], tuple[Tensor, Any]]

# Their numbers are sizes, which may differ with the number of rows.
_TAKE_SIZES = frozenset(
    "view _unsafe_view reshape expand zeros ones empty new_zeros new_ones new_empty strided strided_put".split()
)


def unroll(step: StepFunction, memory: Tensor, inputs: Any) -> Any:
    """Call `memory, outputs = step(memory, inputs)` on each `len(memory)` rows of `inputs` in turn.

    Returns the steps' outputs, joined.
    """
    recorder = current.recorder
    if recorder and recorder.given_memories:
        return _recorded_once(recorder, step, memory, inputs)
    each = [with_leaves(inputs, rows) for rows in zip(*(x.split(len(memory)) for x in leaves(inputs)), strict=True)]
    if not recorder or not recorder.ties_loops:
        return _joined(_steps(step, memory, each)[1])
    start = len(recorder.nodes)
    memories, outputs = _steps(step, memory, each[:1])
    if not recorder.is_plain_since(start):
        return _joined(outputs + _steps(step, memories[-1], each[1:])[1])
    recorder.is_draft = True
    with paused(), _disable_current_modes():
        later_memories, later_outputs = _steps(step, memories[-1], each[1:])
        recorder.seen_memories.append(torch.cat([memory, *later_memories[:-1]]).detach())
    return _joined(outputs + later_outputs)


def _steps(step: StepFunction, memory: Tensor, each: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
    memories, outputs = [memory], []
    for inputs in each:
        memory, output = step(memory, inputs)
        memories.append(memory)
        outputs.append(output)
    return memories, outputs


def _joined(outputs: Sequence[Any]) -> Any:
    return with_leaves(outputs[0], [torch.cat(parts) for parts in zip(*map(leaves, outputs), strict=True)])


def _recorded_once(recorder: Any, step: StepFunction, first: Tensor, inputs: Any) -> Any:
    # A trial on few rows shows whether their number matters. On a single row torch would take shortcuts.
    trial_steps = 2 if len(first) == 1 and len(recorder.given_memories[0]) > 2 else 1
    trial = torch.cat([first] * trial_steps), map_leaves(lambda x: x[: len(first) * trial_steps], inputs)
    blank_keys, draws = torch.zeros(trial_steps, 2, dtype=torch.int32, device="cpu"), itertools.count()
    start = len(recorder.nodes)
    with _drawing_with(blank_keys for _ in draws):
        after_one, _ = step(*trial)
    one_step, loop = recorder.nodes[start:], _Loop(recorder, len(first), recorder.given_memories.pop(0))
    memories = _Carried.apply(loop, first, after_one, *leaves(inputs))
    length, count = len(memories) // len(first), next(draws)
    keys = new_keys(length * count).view(length, count, 2).unbind(1) if count else ()  # in the order of the steps
    start = len(recorder.nodes)
    with _drawing_with(iter(keys)):
        next_memories, outputs = step(memories, inputs)
    if not _do_the_same(one_step, recorder.nodes[start:]):
        raise NotCapturable("the step that it unrolls depends on the number of rows")
    recorder.mark(handed_on, (memories, next_memories, leaves(outputs)))
    return with_leaves(outputs, _HandedOn.apply(loop, next_memories, *leaves(outputs)))


@contextmanager
def _drawing_with(keys: Iterator[Tensor]) -> Iterator[None]:
    current.step_keys = keys
    try:
        yield
    finally:
        current.step_keys = None


def _do_the_same(first: Sequence[Node], second: Sequence[Node]) -> bool:
    """A view that the first has taken already, as of a weight, is not recorded again."""
    left = [_without_sizes(node) for node in reversed(second)]
    for node in first:
        if left and _without_sizes(node) == left[-1]:
            left.pop()
        elif not getattr(node.op, "is_view", False):
            return False
    return not left


def _without_sizes(node: Node) -> Any:
    settings = () if node.name in _TAKE_SIZES else (node.args, node.kwargs)
    return node.op, map_leaves(lambda x: x.dtype if isinstance(x, Value) else x, settings)


class _Loop:
    def __init__(self, recorder: Any, rows: int, memories: Tensor) -> None:
        self.recorder, self.rows, self.memories = recorder, rows, memories
        self.gradients: Tensor | None = None  # of what each step hands on


class _Carried(torch.autograd.Function):
    """The memory that each step starts from. `after_one` ties it to the weights, so that its gradient is taken."""

    @staticmethod
    def forward(context: Any, loop: _Loop, first: Tensor, after_one: Tensor, *inputs: Tensor) -> Tensor:
        context.loop, context.others = loop, 1 + len(inputs)
        return loop.recorder.mark(carried, (first, list(inputs), False), loop.memories)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple:  # type: ignore[override]
        loop = context.loop
        if loop.gradients is None:
            raise NotCapturable("it takes a gradient from within the step that it unrolls")
        loop.recorder.mark(handed_on, (loop.gradients, gradient, []))
        loop.gradients = None
        return None, gradient[: loop.rows], *[None] * context.others


class _HandedOn(torch.autograd.Function):
    """Passes the outputs on, and in the backward pass gives the gradient of the memory that each step hands on."""

    @staticmethod
    def forward(context: Any, loop: _Loop, next_memories: Tensor, *outputs: Tensor) -> tuple[Tensor, ...]:
        context.loop = loop
        context.set_materialize_grads(False)
        return tuple(output.clone() for output in outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple:
        if torch.is_grad_enabled():
            raise NotCapturable("it takes a gradient of a gradient through the steps that it unrolls")
        loop = context.loop
        last = loop.memories.new_zeros(loop.rows, *loop.memories.shape[1:])
        loop.gradients = loop.recorder.mark(carried, (last, [], True), loop.memories)
        return None, loop.gradients, *gradients
