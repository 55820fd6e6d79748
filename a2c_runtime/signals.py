"""Turn Ctrl-C and SIGTERM into a stop at a moment when the run can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.signal = number


class Signals:
    def __init__(self, can_stop_now: Callable[[], bool]) -> None:
        self.can_stop_now = can_stop_now
        self.received = 0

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
        insisting, self.received = self.received == number == signal.SIGINT, number
        if insisting or self.can_stop_now():
            raise Interrupted(number)
