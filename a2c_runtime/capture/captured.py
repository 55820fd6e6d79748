"""Decide, for each call of a function, whether a replay can stand in for it."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from a2c_runtime.base.devices import CPU
from a2c_runtime.base.trees import leaves
from a2c_runtime.capture import library
from a2c_runtime.capture.calls.helpers import Helpers
from a2c_runtime.capture.draws import Draws
from a2c_runtime.capture.effects import Effect, already_done, current
from a2c_runtime.capture.host import HostCopies, HostedScan
from a2c_runtime.capture.joined import Joined, in_turn, with_parts_inside
from a2c_runtime.capture.program import NotCapturable, Program
from a2c_runtime.capture.python_state import Place, Watch
from a2c_runtime.capture.recording import Recorder
from a2c_runtime.capture.replay import MISSED, NotYet, Replay, changed_numbers
from a2c_runtime.capture.results import is_result
from a2c_runtime.capture.scan import Scan, Until
from a2c_runtime.capture.take import PLAIN, Take, Variable, Write
from a2c_runtime.errors import UserError

Result = TypeVar("Result")

MOST_REPLAYS = 8  # kept for each function: for other shapes, branches or modes
SPARE_RECORDINGS = 12  # beyond one in 100 updates
WARM_UP_CALLS = 3  # in a row that may change Python state, as an optimizer's first step does
AUDIT_SECONDS = 2.0


class StaleReplay(UserError):
    """The run must stop without saving."""


class Capturer:
    """Captures functions for one runner: "onnx" (the CPU's), "cuda-graph" or "eager"."""

    def __init__(
        self, runner: str, threads: int = 1, say: Callable[[str], None] = print, device: torch.device = CPU
    ) -> None:
        self.runner, self.say, self.device = runner, say, device
        self.helpers = Helpers(threads)
        self.functions: list[Captured] = []
        self.scans: list[Scan] = []
        self.updates = 0
        self.writes: list[Write] = []  # to tensors that outlive a call, as recordings have shown them
        self.seconds = 0.0  # spent on recording, compiling and checking
        self.on_torch_work: Callable[[], None] = lambda: None  # called when torch's kernels get some of the work
        self._keeper: Callable[[Callable, Sequence[Any]], None] = lambda function, context: None
        self._audited_updates, self._audited_seconds = 0, 0.0

    def __call__(self, function: Callable[..., Result], *context: Any) -> Callable[..., Result]:
        """`function` with its first arguments fixed to `context`. The rest are trees of tensors and numbers."""
        self._keeper(function, context)
        self.functions.append(Captured(self, function, context))
        return self.functions[-1]

    def scan(
        self, function: Callable, *context: Any, length: int, until: Until = None
    ) -> Callable[[Any], tuple[Any, Any]]:
        """From a carry to the last carry and the stacked records, where `function(*context, carry)` gives one of each.

        It stops early once `until()` is True, and the records are then padded with zeros.
        """
        step: Any = self(function, *context)
        self.scans.append(Scan(step, length, until))
        if any(getattr(thing, "is_acted_on_from_host", False) is True for thing in context):
            return HostedScan(self.scans[-1], step.move_to_host())
        return self.scans[-1]

    def join(self, collect: Callable, update: Callable) -> Callable[..., tuple[Any, Any, Any]]:
        """From `(carry, *arguments)` to `collect`'s carry and records, and `update(records, carry, *arguments)`.

        `update` is plain Python that calls captured functions. On a GPU they become one graph, where they can.
        """
        return Joined(self, collect, update) if self.runner == "cuda-graph" else in_turn(collect, update)

    def around(self, function: Callable, parts: Sequence["Captured"], name: str) -> "Captured":
        """`function` as one recording, with the captured `parts` that it calls inside it."""
        self.functions.append(whole := Captured(self, function, ()))
        whole.function = partial(with_parts_inside, function)
        whole.name, whole.parts = name, parts
        return whole

    def eager_functions(self) -> list[str]:
        return [function.name for function in self.functions if function.reason and not function.parts]

    def report(self) -> dict[str, dict[str, Any]]:
        """How each function that has been called runs."""
        report: dict[str, dict[str, Any]] = {}
        for function in self.functions:
            if function.recordings or function.taken_over or self.runner == "eager":
                report[function.name + "'" * sum(name.rstrip("'") == function.name for name in report)] = (
                    function.report()
                )
        return report

    def audit(self, update: int, seconds: float) -> None:
        """Record each function again, if enough training has passed. A difference means that replays were stale."""
        if seconds - self._audited_seconds < AUDIT_SECONDS:
            return
        for function in self.functions:
            if not all(replay.still_holds() for replay in function.replays):
                first = update - (self.updates - self._audited_updates) + 1
                raise StaleReplay(
                    f"{function.name} no longer does what was recorded, so updates {first:,} to {update:,} may have "
                    "missed a change in something that it reads. The earlier checkpoint is kept: hold that value in "
                    "a tensor, or use --runner eager"
                )
        self._audited_updates, self._audited_seconds = self.updates, seconds

    def hand_contexts_to(self, keeper: Callable[[Callable, Sequence[Any]], None]) -> None:
        """`keeper` gets each function and its context, from now on and so far."""
        self._keeper = keeper
        for function in self.functions:
            keeper(function.roots[0], function.roots[1:])

    def take_lasting_writes(self) -> list[Write]:
        """An argument that is changed in place counts once it has outlived an update, unless it is a result."""
        ripe = [write for write in self.writes if not write.is_argument or write.update < self.updates - 2]
        self.writes = [write for write in self.writes if not any(write is other for other in ripe)]
        alive = [
            write
            for write in ripe
            if not write.storage.expired() and (not write.is_argument or write.tensor() is not None)
        ]
        return [write for write in alive if not is_result(write.storage.cdata) and not write.has_moved()]

    def close(self) -> None:
        """Let go of the replays now: a CUDA graph that is collected during another's capture spoils that."""
        self.helpers.close()
        for function in self.functions:
            function.replays, function.is_eager = [], True
        self.scans.clear()

    def make_runner(self, program: Program, take: Take) -> Any:
        if take.recorder.device != CPU:
            from a2c_runtime.capture.cuda_runner import CudaRunner

            return CudaRunner(program, take.tensors, take.recorder.effects, self.device)
        from a2c_runtime.capture.cpu_runner import CpuRunner

        if not all(tensor.is_cpu for tensor in program.operands(take.tensors)):
            raise NotCapturable("it uses a tensor that is not on the CPU")
        return CpuRunner(program, take.tensors, list(take.recorder.generators), self.helpers)


class Captured:
    def __init__(self, owner: Capturer, function: Callable, context: tuple) -> None:
        self.owner, self.function, self.roots = owner, partial(function, *context), (function, *context)
        self.name = getattr(function, "__name__", type(function).__name__)
        self.is_eager, self.reason, self.device = owner.runner == "eager", "", owner.device
        self.parts: Sequence[Captured] = ()  # see Capturer.around
        self._copies: HostCopies | None = None
        self.replays: list[Replay] = []  # the one that was used last comes first
        self.calls = self.recordings = self.taken_over = self._warm_up_calls = 0
        self._variables: set[Variable] = set()

    def __call__(self, *arguments: Any) -> Any:
        if current.recorder:
            if not current.is_joining:
                current.recorder.object("it calls another captured function")
            return self.function(*arguments)
        self.calls += 1
        for replay in self.replays:
            if (result := replay(arguments)) is not MISSED:
                if replay is not self.replays[0]:
                    self.replays.sort(key=lambda other: other is not replay)
                return result
            if replay.runner.effects_done:
                return self.finish(replay, arguments)
        if self.is_eager:
            return self._eagerly(arguments)
        return self(*arguments) if self._takes_over(arguments) else self._recorded(arguments)

    def move_to_host(self) -> HostCopies:
        self._copies, self.device = HostCopies(self.device), CPU
        self.function = partial(self._copies.call, self.function)
        return self._copies

    def finish(self, abandoned: Replay, arguments: tuple) -> Any:
        """The call that a replay gave up on, without repeating the effects that it had."""
        done, abandoned.runner.effects_done = abandoned.runner.effects_done, []
        with already_done(done):
            return self._recorded(arguments)

    def report(self) -> dict[str, Any]:
        if not self.replays:
            return {"engine": "in parts" if self.parts else "eager"} | ({"reason": self.reason} if self.reason else {})
        calls = [node for replay in self.replays for node in replay.runner.torch_calls]
        names = sorted({node.name for node in calls if not isinstance(node.op, Effect)})
        return {"engine": "compiled" if self.device == CPU else self.owner.runner, "torch_operations": names}

    def _eagerly(self, arguments: tuple) -> Any:
        with Draws():
            return self.function(*arguments)

    def _takes_over(self, arguments: tuple) -> bool:
        """An earlier run's recording. Not if one is at hand that should have served, and has not."""
        if self.owner.runner != "onnx" or not library.is_open() or self._variables:
            return False
        if any(replay.suits(arguments) and not replay.changed() for replay in self.replays):
            return False
        started = time.perf_counter()
        replay = library.take_over(self.roots, arguments, self.function, self.owner.make_runner)
        if is_usable := bool(replay and replay.suits(arguments) and not replay.changed()):
            self.taken_over += 1
            self._use(replay)  # type: ignore[arg-type]
        self.owner.seconds += time.perf_counter() - started
        return is_usable

    def _use(self, replay: Replay) -> None:
        self._warm_up_calls, self.replays = 0, [replay, *self.replays[: MOST_REPLAYS - 1]]
        self._note(replay.writes)
        if replay.runner.torch_calls:
            self.owner.on_torch_work()

    def _recorded(self, arguments: tuple) -> Any:
        """An ordinary call, from which a replay is made if all goes well."""
        started = time.perf_counter()
        try:
            if reason := self._reason_not_to_record(arguments):
                self._give_up(reason)
                return self._eagerly(arguments)
            self.recordings += 1
            objects = [x for x in leaves(arguments) if not isinstance(x, (Tensor, *PLAIN))]
            objects += [root for part in self.parts for root in part.roots]
            take, watch = Take(self.function, arguments, Recorder(self.device)), Watch(*self.roots, *objects)
            take.recorder.ties_loops = self.device == CPU
            returned = take.run(watch.following())
            self._note(take.writes())
            try:
                return self._adopt(take, watch)
            except NotYet:
                return returned
            except NotCapturable as objection:
                self._give_up(str(objection))
                return returned
            finally:
                vars(take).clear()  # it lies in cycles, and would hold the caller's tensors until the next collection
        finally:
            self.owner.seconds += time.perf_counter() - started

    def _adopt(self, take: Take, watch: Watch) -> Any:
        if objection := take.recorder.objection or watch.objection:
            raise NotCapturable(objection)
        if watch.wrote:
            self._warm_up_calls += 1
            if self._warm_up_calls >= WARM_UP_CALLS:
                raise NotCapturable(f"{watch.wrote}: keep that in a tensor, and change it in place")
            return take.returned
        given = leaves(take.arguments)
        variables: list[Variable] = [
            place for place in watch.places if place in self._variables and self._can_vary(place)
        ]
        variables += [n for n, x in enumerate(given) if n in self._variables and type(x) in (int, float)]
        replay = Replay(
            take, watch, sorted(variables, key=lambda x: str(getattr(x, "name", x))), self.owner.make_runner
        )
        self._use(replay)
        library.keep(self.roots[0], replay)
        result, replay.first_result = replay.first_result, None
        return result

    def _note(self, writes: list[Write]) -> None:
        writes = [self._copies.as_on_gpu(write) for write in writes] if self._copies else writes
        self.owner.writes += [write._replace(function=self.name, update=self.owner.updates) for write in writes]

    def _reason_not_to_record(self, arguments: tuple) -> str:
        """Also notes the numbers and tensors that have changed, which the next recording takes as variables."""
        if any(isinstance(x, Tensor) and x.requires_grad for x in leaves(arguments)):
            return "it is given a tensor that autograd tracks: detach() that"
        cause = "it is called with ever new shapes or objects, or takes ever new branches"
        for replay in self.replays[::-1]:
            changes: Sequence[Variable] = [*replay.watch.differences(), *changed_numbers(replay, arguments)]
            for change in (x for x in changes if x not in replay.variables):
                name = f"argument {change + 1}" if isinstance(change, int) else f"`{change.name}`"
                where = replay.pins.get(change) or getattr(change, "line", "")
                cause = f"{name} keeps changing, and cannot be followed as it is used ({where}): keep it in a tensor"
                if isinstance(change, int) or self._can_vary(change):
                    self._variables.add(change)
        return cause if self.recordings > SPARE_RECORDINGS + self.owner.updates // 100 else ""

    def _give_up(self, reason: str) -> None:
        code = getattr(getattr(self.roots[0], "__wrapped__", self.roots[0]), "__code__", None)
        if code and ".py:" not in reason:
            reason += f" ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"
        self.is_eager, self.reason, self.replays = True, reason, []
        self.owner.say(f"{self.name} {'is not one graph' if self.parts else 'runs eagerly'}: {reason}")
        self.owner.on_torch_work()

    def _can_vary(self, place: Place) -> bool:
        value = place.now()
        is_plain_tensor = type(value) is Tensor and not value.requires_grad and value.device == self.device
        return place.settable and (type(value) in (int, float, np.float64) or is_plain_tensor)
