"""Decide, for each function, whether a replay can be trusted, and keep checking that it still can."""

import random
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from a2c_runtime.capture.recording import NotCapturable, Program, Recording, record
from a2c_runtime.capture.tiles import Tiling, bind_tiles, spreads_a_summary, tile_bounds
from a2c_runtime.capture.watch import Watch, change_test
from a2c_runtime.capture.workers import Workers
from a2c_runtime.errors import UserError
from a2c_runtime.trees import leaves, map_leaves

Result = TypeVar("Result")


class Capturer:
    """Captures functions for one runner: "onnx", "cuda-graph" or "eager"."""

    def __init__(self, runner: str, threads: int = 1, say: Callable[[str], None] = print) -> None:
        self.runner, self.say = runner, say
        self.workers = Workers(threads)
        self.functions: list[Captured] = []
        self.updates = 0
        self.seconds = 0.0  # spent on recording, checking and binding
        self._next_audit = 10

    def __call__(
        self, function: Callable[..., Result], *context: Any, tiles: Tiling | None = None
    ) -> Callable[..., Result]:
        """`function` with its leading arguments fixed to `context`; the rest are tensors or tuples of them.

        Each call overwrites the tensors that the last one returned. With `tiles`, the function treats
        rows independently, and the results for parts of the rows can be concatenated or summed.
        """
        if self.runner == "eager":
            return partial(function, *context)
        self.functions.append(Captured(self, function, context, tiles if self.runner == "onnx" else None))
        return self.functions[-1]

    def next_update(self) -> None:
        """Have every function recorded again, and compared, at updates 10, 100, 1000 and so on."""
        self.updates += 1
        if self.updates == self._next_audit:
            self._next_audit *= 10
            for function in self.functions:
                function.doubt()

    def eager_functions(self) -> list[str]:
        return [function.name for function in self.functions if function.eager]

    def graph(self, program: Program) -> Any:
        if self.runner == "onnx":
            from a2c_runtime.capture.onnx_runner import OnnxGraph

            return OnnxGraph(program)
        from a2c_runtime.capture.cuda_runner import CudaGraph

        return CudaGraph(program)


@dataclass
class _Graph:
    """One recording that has been checked against eager."""

    program: Program
    replay: Any
    returned: Any
    watch: Watch
    identity: tuple

    def bind(self, arguments: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        if _share_memory(arguments, self.program.written):
            raise NotCapturable("it changes a tensor in place that is also an argument")
        inputs = [tensor.detach() for tensor in self.program.operands(arguments)]
        if _share_memory(inputs, outputs):
            raise NotCapturable("it is given its own last result")
        return self.replay.bind(inputs, outputs, self.program.written)


@dataclass
class _Plan:
    """How arguments of one set of shapes are served."""

    graphs: dict[int | None, _Graph]  # by rows in a tile, or None for the whole
    result: Any
    bounds: list[tuple[int, int]] = field(default_factory=list)
    calls: dict[int, tuple[Callable[[], None], list[weakref.ref]]] = field(default_factory=dict)
    doubted: bool = False  # then it is recorded again before its next use

    def bind(self, arguments: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        """The call for one tile, or for the whole."""
        return self.graphs[len(arguments[0]) if self.bounds else None].bind(arguments, outputs)


class Captured:
    def __init__(self, owner: Capturer, function: Callable, context: tuple, tiles: Tiling | None) -> None:
        self.owner, self.function, self.tiles = owner, partial(function, *context), tiles
        self.name = getattr(function, "__name__", "a function")
        self.eager = False
        self._version, self._changed = 0, change_test([])
        self._modules = [part for part in context if isinstance(part, torch.nn.Module)]
        self._plans: dict[str, _Plan] = {}
        self._ready: dict[int, tuple[Callable[[], None], Any]] = {}
        self._eager_results: dict[str, Any] = {}
        self._changes = 0

    def __call__(self, *arguments: Any) -> Any:
        if self._changed():
            self._start_over()
        ready = self._ready.get(_key(arguments))
        if ready is None and (ready := self._attempt(self._prepare, arguments)) is None:
            return self._call_eagerly(arguments)
        ready[0]()
        return ready[1]

    def in_tiles(self, arguments: tuple, outputs: Any) -> list[tuple[slice, Callable[[], None]]] | None:
        """For a function tiled by "concat": each tile's rows and bare replay, which writes to those rows of `outputs`.

        None unless it is captured, and gives results like `outputs`. It holds for as long as `version` is the same.
        """

        def bind(arguments: tuple) -> Any:
            plan = self._plan_for(arguments)
            if _signature(plan.result) != _signature(outputs):
                return None
            tiles = [slice(*span) for span in plan.bounds] or [slice(None)]
            parts = [[[x[rows] for x in leaves(tree)] for tree in (arguments, outputs)] for rows in tiles]
            return [(rows, plan.bind(*part)) for rows, part in zip(tiles, parts, strict=True)]

        self.version()
        return self._attempt(bind, arguments)

    def bound(self, *arguments: Any) -> Callable[[], None] | None:
        """The bare replay of an earlier call with these arguments. It holds for as long as `version` is the same."""
        return self._ready.get(_key(arguments), (None,))[0]

    def version(self) -> int:
        if self._changed():
            self._start_over()
        return self._version

    def doubt(self) -> None:
        self._version, self._ready = self._version + 1, {}
        for plan in self._plans.values():
            plan.doubted = True

    def _attempt(self, prepare: Callable[[tuple], Any], arguments: tuple) -> Any:
        """None if the function has to run eagerly."""
        if self.eager:
            return None
        started = time.perf_counter()
        try:
            return prepare(arguments)
        except NotCapturable as reason:
            self.owner.say(f"{self.name} runs eagerly: {reason}")
            self.eager = True
            self._start_over()
            return None
        finally:
            self.owner.seconds += time.perf_counter() - started

    def _start_over(self) -> None:
        self._changes += 1
        self._plans, self._changed = {}, change_test([])
        self.doubt()

    def _call_eagerly(self, arguments: tuple) -> Any:
        """Results keep their place in memory, so that the captured functions they go to stay bound."""
        result = self.function(*arguments)
        if not all(isinstance(leaf, Tensor) for leaf in leaves(result)):
            return result
        signature = _signature(result)
        if signature not in self._eager_results:
            self._eager_results[signature] = map_leaves(lambda y: y.new_empty(y.shape), result)
        kept, fresh = self._eager_results[signature], [leaf.detach() for leaf in leaves(result)]
        if _share_memory(fresh, leaves(kept)):  # it was given its last result, and returns a view of that
            fresh = [leaf.clone() for leaf in fresh]
        for target, source in zip(leaves(kept), fresh, strict=True):
            target.copy_(source)
        return kept

    def _prepare(self, arguments: tuple) -> tuple[Callable[[], None], Any]:
        plan, tensors, key = self._plan_for(arguments), leaves(arguments), _key(arguments)
        if key not in plan.calls:
            # An id means nothing once its tensor is gone. These references go with the binding.
            forget = partial(_forget, weakref.ref(self), _signature(arguments), key)
            call = self._bind(plan, [tensor.detach() for tensor in tensors])
            plan.calls[key] = call, [weakref.ref(tensor, forget) for tensor in tensors]
        self._ready[key] = plan.calls[key][0], plan.result
        return self._ready[key]

    def _plan_for(self, arguments: tuple) -> _Plan:
        if not all(isinstance(tensor, Tensor) for tensor in leaves(arguments)):
            raise NotCapturable("an argument is not a tensor, or a tuple or dict of them")
        if self._changes > 3 + self.owner.updates // 100:
            raise NotCapturable("a Python value that it reads keeps changing; keep that in a tensor")
        signature = _signature(arguments)
        if signature not in self._plans or not self._still_holds(self._plans[signature], arguments):
            self._plans[signature] = self._plan(arguments)
            self._changed = change_test(graph.watch for plan in self._plans.values() for graph in plan.graphs.values())
        return self._plans[signature]

    def _bind(self, plan: _Plan, tensors: list[Tensor]) -> Callable[[], None]:
        if not plan.bounds or not self.tiles:
            return plan.bind(tensors, leaves(plan.result))
        return bind_tiles(plan.bind, self.tiles, plan.bounds, tensors, leaves(plan.result), self.owner.workers)

    def _plan(self, arguments: tuple) -> _Plan:
        lengths = {len(tensor) if tensor.ndim else 0 for tensor in leaves(arguments)}
        bounds = tile_bounds(lengths.pop(), self._modules) if self.tiles and len(lengths) == 1 else []
        if len(bounds) > 1:
            # A function that expects the whole batch can fail in any way. A real fault shows again below.
            with suppress(RuntimeError, ValueError, IndexError, AssertionError, UserError):
                if tiled := self._tiled_plan(arguments, bounds):
                    return tiled
        graph = self._build(arguments)
        if len(bounds) > 1:
            self.owner.say(f"{self.name} runs on the whole batch: in tiles it would give other results")
        return _Plan({None: graph}, map_leaves(lambda y: y.new_empty(y.shape), graph.returned))

    def _tiled_plan(self, arguments: tuple, bounds: list[tuple[int, int]]) -> _Plan | None:
        sizes = sorted({b - a for a, b in bounds})
        graphs: dict[int | None, _Graph] = {size: self._build(_rows(arguments, 0, size)) for size in sizes}
        graph, longer = graphs[sizes[-1]], record(self.function, _rows(arguments, 0, bounds[1][1])).program
        addable = self.tiles == "concat" or len({y.dtype for y in leaves(graph.returned)}) == 1
        separable = not graph.program.written and not spreads_a_summary(graph.program, longer)
        if not (addable and separable and self._rows_are_independent(arguments, bounds)):
            return None
        shape = (lambda y: (bounds[-1][1], *y.shape[1:])) if self.tiles == "concat" else (lambda y: y.shape)
        return _Plan(graphs, map_leaves(lambda y: y.new_empty(shape(y)), graph.returned), bounds)

    def _rows_are_independent(self, arguments: tuple, bounds: list[tuple[int, int]]) -> bool:
        first, second, both = (
            leaves(self.function(*_rows(arguments, *span))) for span in (*bounds[:2], (0, bounds[1][1]))
        )
        join = torch.add if self.tiles == "sum" else lambda a, b: torch.cat([a, b])
        return all(
            _close(join(a, b), whole, 1e-4, bounds[1][1]) for a, b, whole in zip(first, second, both, strict=True)
        )

    def _build(self, arguments: tuple) -> _Graph:
        watch, again, dice = Watch(), Watch(), _python_dice()
        with watch.discovering(self.function.func):
            first = record(self.function, arguments)
        before = watch.values()
        with again.discovering(self.function.func):
            recording = record(self.function, arguments)
        if watch.rewind(before):
            raise NotCapturable("it changes Python state, such as a counter; keep that in a tensor")
        identity = _identity(recording.program)
        if identity != _identity(first.program) or dice != _python_dice():
            raise NotCapturable("it does something different on each call")
        watch.settle(again)
        replay = self.owner.graph(recording.program)
        _check(replay, recording, leaves(arguments))
        return _Graph(recording.program, replay, recording.returned, watch, identity)

    def _still_holds(self, plan: _Plan, arguments: tuple) -> bool:
        """Whether a new recording does what the old one did. Comparing results would miss an idle clip."""
        if not plan.doubted:
            return True
        plan.doubted = False
        for size, graph in plan.graphs.items():
            program = record(self.function, _rows(arguments, 0, size) if size else arguments).program
            if _identity(program) != graph.identity:
                raise NotCapturable("it no longer does what was recorded; keep changing values in tensors")
        return not plan.bounds or self._rows_are_independent(arguments, plan.bounds)


def _key(arguments: tuple) -> int:
    """Which tensors these are. A tensor's hash is its id, and a tuple's is worked out without Python."""
    try:
        return hash(arguments)
    except TypeError:
        return hash(tuple(map(id, leaves(arguments))))


def _forget(reference: "weakref.ref[Captured]", signature: str, key: int, _: Any) -> None:
    if captured := reference():
        captured._ready.pop(key, None)
        if plan := captured._plans.get(signature):
            plan.calls.pop(key, None)


def _check(replay: Any, recording: Recording, arguments: list[Tensor]) -> None:
    outputs = [result.new_empty(result.shape) for result in recording.results]
    count = len(outputs) - len(recording.program.written)
    inputs = [tensor.detach() for tensor in recording.program.operands(arguments)]
    try:
        replay.bind(inputs, outputs[:count], outputs[count:])()
    except RuntimeError as error:
        raise NotCapturable(f"its replay fails ({str(error).splitlines()[0]})") from error
    rows = max((len(tensor) for tensor in arguments if tensor.ndim), default=1)
    if not all(_close(got, expected, 1e-3, rows) for got, expected in zip(outputs, recording.results, strict=True)):
        raise NotCapturable("its replay disagrees with PyTorch")


def _close(got: Tensor, expected: Tensor, tolerance: float, rows: int) -> bool:
    """A sum over `rows` that cancels to nearly 0 still carries their rounding, hence the floor."""
    if got.shape != expected.shape or not got.numel():
        return got.shape == expected.shape
    if not got.is_floating_point():
        return torch.equal(got, expected)
    scale = float(expected.detach().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(got, expected, rtol=tolerance, atol=tolerance * max(scale, 0.1 * rows**0.5), equal_nan=True)


def _identity(program: Program) -> tuple:
    outside = [source for source in program.inputs.values() if isinstance(source, Tensor)]
    return program.fingerprint(), [tensor.data_ptr() for tensor in (*outside, *program.written)]


def _signature(tree: Any) -> str:
    return repr(map_leaves(lambda tensor: (tuple(tensor.shape), tensor.dtype, tensor.device), tree))


def _rows(arguments: tuple, start: int, stop: int) -> tuple:
    return map_leaves(lambda tensor: tensor[start:stop], arguments)


def _share_memory(some: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    storages = {tensor.untyped_storage().data_ptr() for tensor in others if tensor.numel()}
    return any(tensor.untyped_storage().data_ptr() in storages for tensor in some)


def _python_dice() -> tuple:
    _, words, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position
