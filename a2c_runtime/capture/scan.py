"""Call a step function many times, handing a carry from each call to the next and stacking what they record."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from a2c_runtime.base.trees import leaves, map_leaves, with_leaves
from a2c_runtime.capture.ahead import portable, scout_for
from a2c_runtime.capture.compiler.plan import FIRST_ARGUMENT
from a2c_runtime.capture.effects import current
from a2c_runtime.capture.linking import Link, can_link
from a2c_runtime.capture.replay import Replay
from a2c_runtime.capture.results import ResultPool, Results
from a2c_runtime.capture.signature import packer
from a2c_runtime.errors import UserError

if TYPE_CHECKING:
    from a2c_runtime.capture.captured import Captured

Until = Callable[[], bool] | None


class Scan:
    def __init__(self, step: "Captured", length: int, until: Until) -> None:
        self.step, self.length, self.until = step, length, until
        self.is_running = False  # it stays True if a step raises
        self._replay: Replay | None = None
        self._unrolled: _Unrolled | None = None

    def __call__(self, carry: Any) -> tuple[Any, Any]:
        if current.recorder:
            return self.step_by_step(carry, [])
        self.is_running, replays = True, self.step.replays
        if replays and replays[0] is not self._replay:
            self._replay = replays[0]
            self._unrolled = _Unrolled(self, replays[0]) if _can_unroll(replays[0]) else None
        result = self._unrolled(carry) if replays and self._unrolled else self.step_by_step(carry, [])
        self.is_running = False
        return result

    def step_by_step(self, carry: Any, records: list[Any]) -> tuple[Any, Any]:
        """This is what a scan means. Steps that `until` cuts off are recorded as zeros."""
        while len(records) < self.length and not (records and self.until and self.until()):
            carry, record = self.step(carry)
            records.append(record)
        if len(records) < self.length:
            records += [map_leaves(torch.zeros_like, records[0])] * (self.length - len(records))
        try:
            return carry, with_leaves(records[0], [torch.stack(x) for x in zip(*map(leaves, records), strict=True)])
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(
                f"{self.step.name} must record tensors of the same shapes at every step: {error}"
            ) from error


def _can_unroll(replay: Replay) -> bool:
    """Whether it runs on the CPU, on nothing but tensors, and gives a carry of the form that it takes."""
    carried = len(leaves(replay.arguments))
    if (
        not hasattr(replay.runner, "plan")
        or replay.uses_grads
        or len(leaves(replay.form)) != len(replay.program.results)
    ):
        return False
    results = [torch.empty(value.shape, dtype=value.dtype, device="cpu") for value in replay.program.results[:carried]]
    tensors = replay.unpack((with_leaves(replay.form[0], results),)) if len(leaves(replay.form[0])) == carried else None
    return tensors is not None and replay.is_alike(*tensors)


class _Unrolled:
    """A replay that writes each step's results straight to their rows of the stacks."""

    def __init__(self, scan: Scan, replay: Replay) -> None:
        self.scan, self.replay, self.runner = scan, replay, replay.runner
        self.carried, values = len(leaves(replay.arguments)), replay.program.results
        shapes = [value.shape if n < self.carried else (scan.length, *value.shape) for n, value in enumerate(values)]
        forms = [(shape, value.dtype) for shape, value in zip(shapes, values, strict=True)]
        self._pool = ResultPool(lambda: [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in forms])
        self._between = [
            [torch.empty(s, dtype=dtype, device="cpu") for s, dtype in forms[: self.carried]] for _ in "ab"
        ]
        self._pack = packer(map_leaves(lambda _: torch.empty(0), replay.form), {})
        self._links = scan.until is None and can_link(self.runner)
        self._scout = scout_for(self.runner) if scan.until is None else None

    def __call__(self, carry: Any) -> tuple[Any, Any]:
        replay = self.replay
        given = replay.unpack((carry,))
        if given is None or replay.changed() or not replay.is_alike(*given) or not self.runner.takes(given):
            return self.scan.step_by_step(carry, [])
        results = self._pool.take()
        table, link = results.bound = results.bound or self._bind(results, len(given))
        if link:
            if link(given):
                return self._pack(results.tensors)
            return self.scan.step_by_step(carry, [])  # the same steps will fail there too, where the cause is known
        if self._scout:
            self._scout.run_ahead(self.runner.effects, portable(self.runner, given, self.carried, self.scan.length))
        table[0, FIRST_ARGUMENT : FIRST_ARGUMENT + len(given)] = addresses = [tensor.data_ptr() for tensor in given]
        if replay.variables:
            table[:, FIRST_ARGUMENT + self.carried : FIRST_ARGUMENT + len(given)] = addresses[self.carried :]
        return self._from_python(carry, given, results, table)

    def _bind(self, results: Results, arguments: int) -> tuple[np.ndarray, Link | None]:
        """The runner's slots at each step."""
        length, carried = self.scan.length, self.carried
        table, first_result = np.tile(np.array(self.runner.slots, np.int64), (length, 1)), FIRST_ARGUMENT + arguments
        between = np.array([[tensor.data_ptr() for tensor in tensors] for tensors in self._between], np.int64)
        table[:, FIRST_ARGUMENT : FIRST_ARGUMENT + carried] = between[(np.arange(length) - 1) % 2]
        table[:, first_result : first_result + carried] = between[np.arange(length) % 2]
        table[-1, first_result : first_result + carried] = results.addresses[:carried]
        for n, stack in enumerate(results.tensors[carried:], first_result + carried):
            table[:, n] = stack.data_ptr() + np.arange(length) * (stack.nbytes // length)
        return table, Link(self.runner, table, carried, arguments) if self._links else None

    def _from_python(self, carry: Any, given: Sequence[Tensor], results: Results, table: np.ndarray) -> tuple[Any, Any]:
        replay, runner, until = self.replay, self.runner, self.scan.until
        rows, changed, give, attempt = table[:, runner.given], replay.changed, runner.give, runner.attempt
        for t, row in enumerate(rows):
            if t and until and until():
                self._cut_off(t, results)
                break
            # An env's own Python may have changed something that the step function reads.
            if t and (changed() or (replay.variables and self._has_other(carry, given))):
                return self._go_on(t, carry, results, False)
            give(row, self._tensors(t, given, results) if runner.torch_calls else ())
            if not attempt():
                return self._go_on(t, carry, results, True)
        runner.give(rows[0], [None] * rows.shape[1] if runner.torch_calls else ())
        return self._pack(results.tensors)

    def _cut_off(self, t: int, results: Results) -> None:
        for final, latest in zip(results.tensors[: self.carried], self._between[(t - 1) % 2], strict=True):
            final.copy_(latest)
        for stack in results.tensors[self.carried :]:
            stack[t:] = 0

    def _has_other(self, carry: Any, given: Sequence[Tensor]) -> bool:
        """Reads the variables anew, and tells whether any is now another tensor."""
        again = self.replay.unpack((carry,))
        return again is None or any(old is not new for old, new in zip(given, again, strict=True))

    def _tensors(self, t: int, given: Sequence[Tensor], results: Results) -> list[Any]:
        """What torch's kernels may read at step t. They write to no result."""
        return [*(self._between[(t - 1) % 2] if t else given[: self.carried]), *given[self.carried :], *results.tensors]

    def _go_on(self, t: int, carry: Any, results: Results, abandoned: bool) -> tuple[Any, Any]:
        self.runner.give(None, [None] * (self.runner.given.stop - self.runner.given.start))
        stacks = self._pack(results.tensors)[1]
        records = [map_leaves(lambda stack, n=n: stack[n], stacks) for n in range(t)]  # type: ignore[misc]
        if t:
            carry = with_leaves(carry, [tensor.clone() for tensor in self._between[(t - 1) % 2]])
        if abandoned:
            carry, record = self.scan.step.finish(self.replay, (carry,))
            records.append(record)
        return self.scan.step_by_step(carry, records)
