"""Threads that share calls with the caller. A helper that is late or asleep takes none, so nobody waits for it."""

import ctypes
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from a2c_runtime.base.machine_code import Call, Scratch, foreign
from a2c_runtime.capture.calls.joining import address_of, glue, in_turn, listed

WORTH_A_THREAD = 300e-6  # seconds of work; waking a thread and putting it to sleep take a good part of that
PATIENCE = 2000  # times that an idle helper offers its core to others before it sleeps: under a millisecond
SOON, STREAK = 300e-6, 4  # after so many calls that come so close together, a helper would stay awake for more


class Helpers:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(max(1, threads - 1), thread_name_prefix="tiles")
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        self._board = (ctypes.c_int64 * 8)(0, 0, 0, address_of(give_way), PATIENCE)  # laid out in glue.py
        self._scratches, self._slots = [Scratch(0)] * threads, (ctypes.c_int64 * threads)()
        self._asleep = list(range(threads - 1))
        self._last_shared, self._streak = 0.0, 0

    def share(self, calls: Sequence[Call]) -> Call:
        """A call that makes all of `calls`, in any order, with whichever helpers are awake."""
        if min(self.threads, len(calls)) == 1:
            return in_turn(calls)
        shared = listed("share", [ctypes.addressof(self._board)], calls[::-1])
        self._make_room(shared)
        return shared

    def close(self) -> None:
        self._board[4] = 0  # their patience
        self._pool.shutdown()

    def waking(self, call: Call, useful: int) -> Callable[[], None]:
        """`call`, which wakes up to `useful` helpers when that is worth it."""
        if not (useful := min(useful, self.threads - 1)):
            return call
        asleep, spare, seconds = self._asleep, self.threads - 1 - useful, 0.0

        def run() -> None:
            nonlocal seconds
            if len(asleep) <= spare:
                return call()
            started = time.perf_counter()
            self._streak = self._streak + 1 if started < self._last_shared + SOON else 0
            wanted = useful if self._streak >= STREAK else min(useful, int(seconds / WORTH_A_THREAD))
            for _ in range(wanted - (self.threads - 1 - len(asleep))):
                self._pool.submit(self._serve, asleep.pop())
            call()
            self._last_shared = time.perf_counter()
            seconds = self._last_shared - started

        return run

    def _serve(self, helper: int) -> None:
        foreign(glue("serve"))(self._board, ctypes.byref(self._slots, 8 * helper))
        self._asleep.append(helper)

    def _make_room(self, call: Call) -> None:
        if call.scratch.size > self._scratches[0].size:
            self._scratches = [Scratch(call.scratch.size) for _ in range(self.threads - 1)]
            for helper, scratch in enumerate(self._scratches):
                self._slots[helper] = address_of(scratch.address)
