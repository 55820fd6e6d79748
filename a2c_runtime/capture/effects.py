"""Work that is no tensor operation, such as stepping envs or talking to other ranks. A recording is cut there."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from a2c_runtime.capture.python_state import paused


class _Current(threading.local):
    recorder: Any = None
    is_joining = False  # whether captured functions belong in the recording of their caller
    done: list[list[Tensor]] | None = None
    step_keys: Iterator[Tensor] | None = None  # for draws that stand for one in each step of a loop


current = _Current()


@contextmanager
def already_done(results: Sequence[list[Tensor]]) -> Iterator[None]:
    """For going over a call again: its first effects are not repeated, and give these results."""
    current.done = list(results)
    try:
        yield
    finally:
        current.done = None


@contextmanager
def unrecorded() -> Iterator[None]:
    with paused(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class Effect:
    """`function` takes tensors and returns a list of new ones, whose shapes must be the same each time."""

    def __init__(self, name: str, function: Callable[..., list[Tensor]]) -> None:
        self.__name__, self._function = name, function

    def __repr__(self) -> str:
        return self.__name__

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        with paused(), torch._C.DisableTorchFunction():
            with torch._C._DisableTorchDispatch(), torch.no_grad():
                if current.done:
                    results = [tensor.clone() for tensor in current.done.pop(0)]
                else:
                    results = self._function(*(tensor.detach() for tensor in tensors))
            if current.recorder:
                with torch._C._DisableTorchDispatch():
                    current.recorder.note_effect(self, tensors, results)
            return results


class FixedEffect(Effect):
    """`run` reads `inputs` and fills `outputs`. They keep their memory, so compiled code can use it directly."""

    def __init__(self, name: str, inputs: list[Tensor], outputs: list[Tensor], run: Callable[[], None]) -> None:
        super().__init__(name, self._with_copies)
        self.inputs, self.outputs, self.run = inputs, outputs, run
        self.native: Any = None  # a NativeEffect, if machine code can do the same
        self.scout: Any = None  # an ahead.Scout, if other processes can take the steps before the scan gets to them

    def _with_copies(self, *tensors: Tensor) -> list[Tensor]:
        for target, tensor in zip(self.inputs, tensors, strict=True):
            target.copy_(tensor)
        self.run()
        return [tensor.clone() for tensor in self.outputs]
