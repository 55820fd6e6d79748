"""One recording made ready to stand in for calls, with all that has to hold for it to be right."""

import copy
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from a2c_runtime.base.trees import leaves, map_leaves
from a2c_runtime.capture.agreement import agree
from a2c_runtime.capture.effects import Effect, already_done
from a2c_runtime.capture.numbers import is_number
from a2c_runtime.capture.program import NotCapturable, Program
from a2c_runtime.capture.python_state import Watch, tensor_test
from a2c_runtime.capture.recording import FROM_TENSOR, Recorder
from a2c_runtime.capture.results import ResultPool
from a2c_runtime.capture.signature import packer, unpacker
from a2c_runtime.capture.take import Take, Variable, write_to

MISSED: Any = object()  # what a replay returns when the call is not one for it


class NotYet(NotCapturable):
    """This call gave no replay, though a later one may."""


class Replay:
    def __init__(
        self, real: Take, watch: Watch, variables: Collection[Variable], runner: Callable[[Program, Take], Any]
    ) -> None:
        """`real` has just run. It is undone and replayed, and `first_result` is what the replay returns."""
        self.watch, self.pins = watch, dict[Any, str]()
        self._effects, self._memories = real.recorder.effects, real.recorder.seen_memories
        self._function, self._device = real.function, real.recorder.device
        restore = real.recorder.undo()
        try:
            take, program = self._compiled(real, variables, runner)
            self.program, self._identity, self._answers = program, _identity(program), take.recorder.answers
            self.writes = take.writes() if real.recorder.is_draft else []
            expected = [_as_tensor(x, y) for x, y in zip(real.outputs(), take.outputs(), strict=True)]
            shapes = [(value.shape, value.dtype) for value in program.results]
            devices = [x.device for x in expected if x is not None]
            self._blank = lambda: [torch.empty(s, dtype=t, device=d) for (s, t), d in zip(shapes, devices, strict=True)]
            self.results = ResultPool(self._blank)
            results = self._checked(real, take, [x for x in expected if x is not None], restore)
        except BaseException:
            restore()
            raise
        watch.add_tensors(program.outside)
        self.variables = {*take.places, *take.positions}
        self.changed, self.unpack = watch.test(take.places), unpacker(take)
        self.is_alike, self.pack = tensor_test(take.tensors), packer(take.returned, take.new_grads)
        self.first_result = self.pack(results)
        self.form = map_leaves(lambda _: 0, take.returned)
        self.uses_grads = bool(take.old_grads)
        # For audits. Aliases, so that the caller's own tensors can go.
        self.arguments = map_leaves(lambda x: x.detach() if isinstance(x, Tensor) else x, take.arguments)
        self._grads = {parameter: None if grad is None else grad.detach() for parameter, grad in take.old_grads.items()}
        self._order: list[Variable] = [*take.positions, *take.places]
        self._write_lines, self._generators = take.recorder.write_lines, take.recorder.generators
        has_grads = take.new_grads or any(grad is not None for grad in self._grads.values())
        writes_argument = any(isinstance(program.inputs[value], int) for value in program.writes)
        self.can_move = self._device.type == "cpu" and not (self.variables or has_grads or writes_argument)

    def suits(self, arguments: tuple) -> bool:
        tensors = self.unpack(arguments)
        return tensors is not None and self.is_alike(*tensors)

    def moved(
        self, function: Callable, arguments: tuple, program: Program, watch: Watch, pairs: dict, runner: Callable
    ) -> "Replay":
        """The same for other objects, which `program` and `watch` are of. `pairs` has each by the earlier one's id."""
        replay, take = copy.copy(self), Take(function, arguments, Recorder(self._device))
        take.tensors = [x for x in leaves(arguments) if isinstance(x, Tensor)]
        take.old_grads = replay._grads = {pairs.get(id(parameter), parameter): None for parameter in self._grads}
        take.recorder.generators = self._generators
        replay._function, replay.program, replay._identity, replay.watch = function, program, _identity(program), watch
        replay.runner, replay.results = runner(program, take), ResultPool(self._blank)
        replay.changed, replay.unpack = watch.test(), unpacker(take)
        replay.writes = [write_to(program.inputs[value], False, self._write_lines[value]) for value in program.writes]
        return replay

    def __call__(self, arguments: tuple) -> Any:
        tensors = self.unpack(arguments)
        if tensors is None or self.changed() or not self.is_alike(*tensors):
            return MISSED
        results = self.results.take()
        return self.pack(results.tensors) if self.runner.run(tensors, results.tensors, results.addresses) else MISSED

    def still_holds(self) -> bool:
        """Whether a new recording does what the old one did. Comparing results would miss an idle clip."""
        grads = {parameter: parameter.grad for parameter in self._grads}
        try:
            for parameter, grad in self._grads.items():
                parameter.grad = grad
            if self.changed() or self.unpack(self.arguments) is None:
                return True  # it is not in use
            take = self._retake(self.arguments, self._order, self._answers)
            return _identity(take.rehearse(self._effects)) == self._identity
        except NotCapturable:
            return False
        finally:
            for parameter, grad in grads.items():
                parameter.grad = grad

    def _retake(self, arguments: tuple, variables: Collection[Variable], answers: Sequence[bool] = ()) -> Take:
        take = Take(self._function, arguments, Recorder(self._device, True, answers), variables)
        take.recorder.given_memories = list(self._memories)
        take.watched = [place for place in self.watch.places if place.settable]
        return take

    def _compiled(self, real: Take, variables: Collection[Variable], runner: Callable) -> tuple[Take, Program]:
        if real.recorder.is_draft:
            with suppress(NotCapturable):  # then its loops are recorded step by step
                take, program = self._with_variables(real, variables)
                self.runner = runner(program, take)
                return take, program
            self._memories = []
        if variables or real.recorder.reads_items or real.recorder.is_draft:
            take, program = self._with_variables(real, variables)
        else:
            take, program = real, real.program()
        self.runner = runner(program, take)
        return take, program

    def _with_variables(self, real: Take, variables: Collection[Variable]) -> tuple[Take, Program]:
        """The call again, with stand-ins for the variables. Any that it needs bare goes back to being watched."""
        take, suspects = self._retake(real.arguments, variables), list[Any](variables) or [FROM_TENSOR]
        recorder = take.recorder
        try:
            program = take.rehearse(self._effects)
        except Exception as error:  # Python may do anything with a number, and fail in any way with a stand-in
            cause = str(error).partition("\n")[0]
            if not variables and (isinstance(error, NotCapturable) or not real.recorder.reads_items):
                raise NotCapturable(cause) from error
            recorder.pins |= dict.fromkeys(suspects, cause)
        if stored := self.watch.differences():
            self.watch.restore()
            recorder.pins |= dict.fromkeys(suspects, f"`{stored[0].name}`")
        if FROM_TENSOR in recorder.pins:
            raise NotCapturable(f"it takes a tensor's value into Python with item() ({recorder.pins[FROM_TENSOR]})")
        self.pins |= recorder.pins
        if recorder.pins:
            return self._with_variables(real, [x for x in variables if x not in recorder.pins])
        return take, program

    @torch.no_grad()
    def _checked(self, real: Take, take: Take, expected: list[Tensor], redo: Callable[[], None]) -> tuple[Tensor, ...]:
        """Replay the call from the state before it. These results stand, so no run depends on when it was recorded."""
        program, results = self.program, self.results.take()
        operands = [tensor.data for tensor in program.operands(take.tensors)]
        written = [operands[list(program.inputs).index(value)] for value in program.writes]
        redo()
        expected = [tensor.clone() for tensor in (*expected, *written)]
        real.recorder.undo()

        def run() -> list[Tensor]:
            try:
                with already_done(self._effects):
                    ran = self.runner.run(take.tensors, results.tensors, results.addresses)
                self.runner.effects_done = []
                return [tensor.clone() for tensor in (*results.tensors, *written)] if ran else []
            finally:
                real.recorder.undo()

        if len(got := run()) != len(expected):
            raise NotYet("its replay takes another branch than PyTorch did")
        if not agree(got, expected, operands, written, run):
            raise NotCapturable("its replay disagrees with PyTorch")
        redo()
        for target, tensor in zip((*results.tensors, *written), got, strict=True):
            target.copy_(tensor)
        return results.tensors


def _as_tensor(real: Any, recorded: Any) -> Tensor | None:
    if is_number(recorded):
        return recorded.tensor.new_full((), real)
    if not isinstance(real, Tensor) and real != recorded:
        raise NotCapturable("it does something different on each call")
    return real if isinstance(real, Tensor) else None


def _identity(program: Program) -> tuple:
    effects = [node.op for node in program.nodes if isinstance(node.op, Effect)]
    return program.fingerprint, [tensor.data_ptr() for tensor in program.outside], effects


def changed_numbers(replay: Replay, arguments: tuple) -> list[int]:
    """The leaves of `arguments` that hold other numbers than were recorded."""
    pairs = enumerate(zip(leaves(replay.arguments), leaves(arguments), strict=False))
    return [n for n, (old, new) in pairs if {type(old), type(new)} <= {int, float} and old != new]
