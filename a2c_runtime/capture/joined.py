"""Let one CUDA graph hold a whole update: the captured functions that it calls, and the rollout if the GPU runs it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from a2c_runtime.capture.effects import current
from a2c_runtime.capture.scan import Scan

if TYPE_CHECKING:
    from a2c_runtime.capture.captured import Captured, Capturer

MOST_NODES = 50_000  # beyond which recording takes longer than one launch could ever save


def in_turn(collect: Callable, update: Callable) -> Callable[..., tuple[Any, Any, Any]]:
    def rollout_and_update(carry: Any, *arguments: Any) -> tuple[Any, Any, Any]:
        carry, records = collect(carry)
        return carry, records, update(records, carry, *arguments)

    return rollout_and_update


def with_parts_inside(function: Callable, *arguments: Any) -> Any:
    outer, current.is_joining = current.is_joining, bool(current.recorder)
    try:
        return function(*arguments)
    finally:
        current.is_joining = outer


class Joined:
    """Its first call runs piece by piece, which shows whether the pieces can be captured, and how large they are."""

    def __init__(self, owner: "Capturer", collect: Callable, update: Callable) -> None:
        self._owner, self._collect, self._update = owner, collect, update
        self._call: Callable[..., Any] = self._first_call

    def __call__(self, carry: Any, *arguments: Any) -> tuple[Any, Any, Any]:
        return self._call(carry, *arguments)

    def _first_call(self, carry: Any, *arguments: Any) -> tuple[Any, Any, Any]:
        owner, collect = self._owner, self._collect
        update: Any = self._update
        carry, records = collect(carry)
        before = [function.calls for function in owner.functions]
        result = update(records, carry, *arguments)
        calls = {f: f.calls - earlier for f, earlier in zip(owner.functions, before, strict=False) if f.calls > earlier}
        if can_join := _can_join(calls):
            update = owner.around(update, list(calls), getattr(update, "__name__", "update"))
        self._call = in_turn(collect, update)
        if can_join and isinstance(collect, Scan) and collect.until is None and collect.step.replays:
            calls[collect.step] = collect.length
            if _can_join(calls) and collect.step.replays[0].runner.is_one_graph:
                self._call = owner.around(self._call, [*calls, update], "rollout_and_update")
        return carry, records, result


def _can_join(calls: dict["Captured", int]) -> bool:
    if not all(function.replays for function in calls):
        return False
    return sum(count * len(function.replays[0].program.nodes) for function, count in calls.items()) <= MOST_NODES
