"""Turn Ctrl-C and SIGTERM into a stop at a moment when the run can be saved."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from a2c_runtime.errors import Interrupted


class Signals:
    def __init__(self, can_stop_now: Callable[[], bool]) -> None:
        self.can_stop_now = can_stop_now
        self.received, self._first_at = 0, 0.0

    @contextmanager
    def handled(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _receive(self, number: int, frame: Any) -> None:
        # A second Ctrl-C stops at once. One that a launcher passes on straight after the terminal's is no second.
        self.received, self._first_at = number, self._first_at or time.monotonic()
        insisting = number == signal.SIGINT and time.monotonic() > self._first_at + 0.5
        if insisting or self.can_stop_now():
            raise Interrupted(number)
