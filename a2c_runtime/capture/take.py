"""One recorded call: what it was given, what it did to tensors, and what it gave back."""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from a2c_runtime.base.trees import leaves, with_leaves
from a2c_runtime.capture.effects import already_done
from a2c_runtime.capture.numbers import is_number, taking_numbers
from a2c_runtime.capture.program import NotCapturable, Program
from a2c_runtime.capture.python_state import Place
from a2c_runtime.capture.recording import Recorder

Variable = int | Place  # a leaf of the arguments, or a place in Python, whose value is read anew at each call
PLAIN = bool, int, float, str


class Write(NamedTuple):
    """A change in place to a tensor that the call did not make."""

    tensor: weakref.ref  # if it is an argument, it may be short-lived
    storage: StorageWeakRef
    is_argument: bool
    line: str
    function: str = ""
    update: int = 0

    def has_moved(self) -> bool:
        """Whether the tensor has since been given other memory, as by `weight.data = ...`."""
        return (tensor := self.tensor()) is not None and tensor.untyped_storage()._cdata != self.storage.cdata


def write_to(tensor: Any, is_argument: bool, line: str) -> Write:
    return Write(weakref.ref(tensor), StorageWeakRef(tensor.untyped_storage()), is_argument, line)


class Take:
    """The program's arguments are the tensors and variables among the leaves, then the places, then the gradients."""

    def __init__(self, function: Callable, arguments: tuple, recorder: Recorder, variables: Collection[Variable] = ()):
        self.function, self.arguments, self.recorder = function, arguments, recorder
        self.positions = {x for x in variables if isinstance(x, int)}
        self.places = [x for x in variables if not isinstance(x, int)]
        self.watched: Collection[Place] = ()  # where the functions are that have to take stand-ins
        self.tensors: list[Tensor] = []
        self.returned: Any = None

    def run(self, following: AbstractContextManager | None = None) -> Any:
        given = enumerate(leaves(self.arguments))
        stand_ins = [self._stand_in(x, n) if isinstance(x, Tensor) or n in self.positions else x for n, x in given]
        arguments = with_leaves(self.arguments, stand_ins)
        with self._places_standing_in(), self.recorder.recording(), following or nullcontext():
            self.returned = self.function(*arguments)
        grads = self.recorder.grads if self.recorder.uses_grads else {}
        self.old_grads = dict(grads)
        self.new_grads = {parameter: parameter.grad for parameter, old in grads.items() if parameter.grad is not old}
        for grad in grads.values():
            if grad is not None:
                self.recorder.take_for_argument(grad, len(self.tensors))
                self.tensors.append(grad)
        return self.returned

    def rehearse(self, effects: Sequence[list[Tensor]]) -> Program:
        """Run it, and undo all that it did."""
        try:
            with already_done(effects):
                self.run()
            return self.program()
        finally:
            self.recorder.undo()

    def outputs(self) -> list[Any]:
        return leaves((self.returned, list(self.new_grads.values())))

    def writes(self) -> list[Write]:
        """Gradients are left out. A draft cannot tell its own tensors from others, and has none."""
        recorder, writes = self.recorder, []
        for value, line in () if recorder.is_draft else recorder.write_lines.items():
            position = recorder.arguments.get(value)
            tensor = recorder.memories.inputs[value] if position is None else self.tensors[position]
            if not any(tensor is grad for grad in self.old_grads.values()):
                writes.append(write_to(tensor, position is not None, line))
        return writes

    def program(self) -> Program:
        recorder, outputs = self.recorder, self.outputs()
        if recorder.objection:
            raise NotCapturable(recorder.objection)
        if odd := [x for x in outputs if not isinstance(x, (Tensor, *PLAIN))]:
            raise NotCapturable(f"it returns a {type(odd[0]).__name__}: return tensors, or tuples and dicts of them")
        if any(isinstance(x, Tensor) and x.requires_grad for x in outputs) and not recorder.differentiates:
            raise NotCapturable("it returns a tensor that autograd still tracks: use torch.no_grad() or detach()")
        if not all(grad is None or recorder.memories.is_from_call(grad) for grad in self.new_grads.values()):
            raise NotCapturable("it sets a parameter's grad to a tensor from outside")
        return recorder.program(
            [x.tensor if is_number(x) else x for x in outputs if is_number(x) or isinstance(x, Tensor)]
        )

    def _stand_in(self, value: Any, source: Variable) -> Any:
        if not isinstance(value, Tensor):
            self.tensors.append(torch.tensor(float(value), dtype=torch.float64, device=self.recorder.device))
            self.tensors[-1].number = value  # type: ignore[attr-defined]  # for NumberBranches
            return self.recorder.number(value, self.recorder.argument(self.tensors[-1], len(self.tensors) - 1), source)
        self.tensors.append(value)
        return self.recorder.argument(value, len(self.tensors) - 1)

    @contextmanager
    def _places_standing_in(self) -> Iterator[None]:
        stand_ins = {place: self._stand_in(place.get(), place) for place in self.places}
        stand_ins |= {place: function for place in self.watched if (function := taking_numbers(place.old))}
        values = {place: place.get() for place in stand_ins}
        for place, stand_in in stand_ins.items():
            place.set(stand_in)
        try:
            yield
        finally:
            for place, value in values.items():
                place.set(value)
