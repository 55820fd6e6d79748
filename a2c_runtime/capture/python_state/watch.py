"""Follow one call of a function, and afterwards tell whether the Python state that it used has changed."""

import gc
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import CodeType, FrameType
from typing import Any

import torch

from a2c_runtime.capture.python_state import tensors
from a2c_runtime.capture.python_state.bytecode import BY_NAME, Expression, steps_by_name, steps_of
from a2c_runtime.capture.python_state.change_test import change_test
from a2c_runtime.capture.python_state.frames import Evaluator, LibraryReader
from a2c_runtime.capture.python_state.origins import Origin, line_of, origin_of
from a2c_runtime.capture.python_state.places import Fact, Place, Setting, autocast
from a2c_runtime.capture.python_state.purity import full_name, is_pure
from a2c_runtime.capture.python_state.reach import Reach, calling

_SETTINGS: dict[str, Callable[[], Any]] = {
    "grad mode": torch.is_grad_enabled,
    "the default dtype": torch.get_default_dtype,
    "autocast": autocast,
}


class _Thread(threading.local):
    tracer: "_Tracer | None" = None


_thread = _Thread()


class paused:
    """Inside this block, the thread's code is not followed."""

    __slots__ = ("_tracer",)

    def __enter__(self) -> None:
        tracer = _thread.tracer
        self._tracer = tracer if tracer and tracer.active else None
        if self._tracer:
            self._tracer.pause()

    def __exit__(self, *_: object) -> None:
        if self._tracer:
            self._tracer.resume()


class _Tracer:
    """All that is needed only during the call."""

    def __init__(self) -> None:
        self.objection: str | None = None
        self.ran_backward = False
        self.active = True
        self.reach = Reach(self.object_to, self._line)
        self._evaluator, self._library = Evaluator(self.reach), LibraryReader(self.reach)
        self._origins: dict[int, tuple[Origin, CodeType]] = {}  # holding the code keeps its id its own
        self._pure: set[tuple[str, str | None, int]] = set()  # C functions and methods
        self.frame: FrameType | None = None
        self._last_line = ""
        self.hook = self._on_call

    def pause(self) -> None:
        self.active = False
        if sys.version_info < (3, 12):  # later versions would rewrite the running code each time
            sys.setprofile(None)
            sys.settrace(None)

    def resume(self) -> None:
        if sys.version_info < (3, 12):
            sys.settrace(self.hook)
            sys.setprofile(self.on_c_call)
        self.active = True

    def _line(self) -> str:
        self._last_line = self._last_line or line_of(self.frame)
        return self._last_line

    def object_to(self, reason: str) -> None:
        if self.objection is None:
            frame, called = self.frame, None
            while frame and origin_of(frame) in ("system", "library"):
                frame, called = frame.f_back, frame
            # Name the call that the user wrote, unless that went through a wrapper.
            if called and not called.f_code.co_name.startswith("_") and "<" not in called.f_code.co_qualname:
                reason = calling(f"{called.f_globals.get('__name__')}.{called.f_code.co_qualname}")
            self.objection = f"{reason} ({line_of(self.frame)})"

    def _origin(self, frame: FrameType) -> Origin:
        """The standard library is as trusted as whoever calls it."""
        if (entry := self._origins.get(id(frame.f_code))) is None:
            entry = self._origins[id(frame.f_code)] = origin_of(frame), frame.f_code
        if entry[0] == "system":
            return self._origin(frame.f_back) if frame.f_back else "user"
        return entry[0]

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if not self.active or self.objection:
            return None
        try:
            origin, code = self._origin(frame), frame.f_code
            if code.co_name == "_find_and_load":  # a module runs only once, and what is then read from it is watched
                self.active, frame.f_trace_lines = False, False
                return self._on_import
            if origin == "recorder":
                if id(code) in self.reach.functions:  # a wrapper, round what may be the user's function
                    self._evaluator.enter(frame, trusted=True)
                return None
            self.frame, self._last_line = frame, ""
            self._evaluator.enter(frame, trusted=origin == "library")
            if origin == "library":
                self.ran_backward |= code.co_name == "_engine_run_backward"
                self._library.enter(frame)
                if BY_NAME.keys().isdisjoint(code.co_names) or not self._library.may_hold_state(frame):
                    return None
                hook = self._instruction_hook(steps_by_name(code), Evaluator.run_trusted)
            else:
                hook = self._instruction_hook(steps_of(code), Evaluator.run)
            frame.f_trace = hook  # Python 3.13 needs this before the next line
            frame.f_trace_lines, frame.f_trace_opcodes = False, True
            return hook
        except Exception as error:
            self.failed(error)

    def _on_import(self, frame: FrameType, event: str, _: Any) -> Any:
        self.active = event == "return"
        return self._on_import

    def _instruction_hook(self, steps: dict[int, Expression], run: Callable[..., None]) -> Callable[..., None]:
        def hook(frame: FrameType, event: str, argument: Any) -> None:
            try:
                if event == "opcode":
                    if (step := steps.get(frame.f_lasti)) and self.active and not self.objection:
                        self.frame, self._last_line = frame, ""
                        run(self._evaluator, frame, step)
                elif event == "exception" and argument[0] is AttributeError and self.active:
                    step = steps.get(frame.f_lasti)
                    if step and step.kind == "attribute":
                        self._evaluator.frame = frame  # it may be caught, so the absence counts
                        self._evaluator.store(*step.operands)
            except Exception as error:
                self.failed(error)

        return hook

    def on_c_call(self, frame: FrameType, event: str, callee: Any) -> None:
        if event == "c_call" and self.active and not self.objection:
            try:
                owner = callee.__self__
                kind = callee.__name__, callee.__module__, id(owner if type(owner) is type else type(owner))
                if kind in self._pure or (origin := self._origin(frame)) == "recorder":
                    return
                if is_pure(name := full_name(callee)):
                    self._pure.add(kind)
                elif not is_pure(name, origin == "library"):
                    self.frame = frame
                    self.object_to(calling(name))
            except Exception as error:
                self.failed(error)

    def failed(self, error: Exception) -> None:
        self.objection = self.objection or f"it could not be followed: {error!r} ({line_of(self.frame)})"


class Watch:
    """The long-lived Python state that one call of `function(*context, ...)` uses."""

    def __init__(self, function: Callable[..., Any], *context: Any) -> None:
        self.objection: str | None = None  # why the call can never be replayed
        self.wrote: str | None = None  # what this call changed
        self.roots = function, *context
        self._places: dict[tuple[int, Any], Place] = {}
        self.known: dict[int, Any] = {}  # the long-lived objects that the call reached, by id
        self._hooks_matter = True

    @contextmanager
    def following(self) -> Iterator[None]:
        tracer = _Tracer()
        self._places, self.known = tracer.reach.places, tracer.reach.known
        tracer.frame = sys._getframe(2)
        try:
            for name, setting in _SETTINGS.items():
                tracer.reach.watch(Setting, None, setting, name)
            for root in self.roots:
                tracer.reach.escape(tracer.reach.know(root, type(root).__name__.lower()))
        except Exception as error:
            tracer.failed(error)
        if (outer := _thread.tracer) and outer.active:  # it will miss this call
            outer.object_to("it calls another captured function")
        trace, profile, collecting = sys.gettrace(), sys.getprofile(), gc.isenabled()
        gc.disable()  # or other code's finalisers would count as part of the call
        _thread.tracer = tracer
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports no instructions unless a frame has asked by now
        sys._getframe().f_trace_opcodes = False
        try:
            with torch.autograd.set_multithreading_enabled(False):  # a GPU's backward hooks then run on this thread
                sys.setprofile(tracer.on_c_call)
                sys.settrace(tracer.hook)
                try:
                    yield
                finally:
                    tracer.active = False
                    if sys.gettrace() is not tracer.hook:
                        tracer.object_to("a debugger or another tracer took over")
                    sys.settrace(trace)
                    sys.setprofile(profile if callable(profile) else None)
                    if hasattr(profile, "enable"):  # cProfile's cannot be set from Python
                        profile.enable()  # type: ignore[union-attr]
        finally:
            _thread.tracer = outer
            if collecting:
                gc.enable()
            self.objection, self._hooks_matter = tracer.objection, tracer.ran_backward
            vars(tracer).clear()  # it holds frames, and so the call's arguments
            tracer.active = False
            if written := self.differences():
                self.wrote = f"it changes `{written[0].name}` ({written[0].line})"

    @property
    def places(self) -> set[Place]:
        return set(self._watched())

    @property
    def all_places(self) -> Collection[Place]:
        return self._places.values()

    def moved(self, roots: Sequence[Any], places: Iterable[Place]) -> "Watch":
        """The watch that the same call would have left on other objects, given their places."""
        watch = Watch(*roots)
        watch._places = {(id(place.holder), place.key): place for place in places}
        watch._hooks_matter = self._hooks_matter
        return watch

    def _watched(self) -> list[Place]:
        return [place for place in self._places.values() if self._hooks_matter or place.key is not tensors.hooks]

    def add_tensors(self, found: Iterable[torch.Tensor]) -> None:
        for tensor in found:
            for fact in (tensors.form, tensors.address, tensors.hooks):
                if (id(tensor), fact) not in self._places:
                    self._places[id(tensor), fact] = Fact(tensor, fact, f"the {fact.__name__} of a tensor", "")

    def test(self, ignoring: Collection[Place] = ()) -> Callable[[], bool]:
        """Builds `changed()`, which is True while any place differs from what it was at the call."""
        ignored = set(ignoring)
        return change_test([place for place in self._watched() if not ignored or place not in ignored])

    def differences(self) -> list[Place]:
        return [place for place in self._watched() if place.differs()]

    def restore(self) -> None:
        for place in self.differences():
            if place.settable:
                with suppress(IndexError):  # the list has shrunk
                    place.set(place.old)
