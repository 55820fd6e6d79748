"""What `pool` and `async` share: starting worker processes, watching them, and ending them."""

import contextlib
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.process import BaseProcess
from types import ModuleType

import cloudpickle
import gymnasium as gym
import numpy as np

from a2c_runtime.envs.single import Recipe
from a2c_runtime.envs.tidy import failure
from a2c_runtime.errors import UserError

SPAWN = multiprocessing.get_context("spawn")  # a forked child hangs in torch once its parent has used threads
HANG_SECONDS = 10.0
CLOSE_SECONDS = 2.0
THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def pack(recipe: Recipe) -> bytes:
    try:
        return cloudpickle.dumps(recipe)
    except Exception as error:
        what = f"{recipe.config.env_id} needs --vector sync, as what creates it cannot be sent to another process"
        raise failure(what, error) from error


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Processes spawned in here use one thread, and do not run the user's script (and its imports) again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    added = [name for name in THREAD_LIMITS if name not in os.environ]
    os.environ.update(dict.fromkeys(added, "1"))
    # A daemon, such as a worker of multiprocessing.Pool, may not leave orphans. Our workers exit with their parent.
    process = multiprocessing.current_process()
    was_daemon, process.daemon = process.daemon, False
    try:
        yield
    finally:
        process.daemon = was_daemon
        sys.modules["__main__"] = main
        for name in added:
            del os.environ[name]


def settle_in(packed: bytes, rows: Sequence[int], seed: int) -> tuple[Recipe, list[gym.Env]]:
    """The first thing that a worker does: tie its life to the trainer's, and build its envs."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the trainer decides how Ctrl-C ends a run
    multiprocessing.current_process().daemon = False  # so that an env may start processes of its own
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        recipe = cloudpickle.loads(packed)
    except Exception as error:
        raise failure("the env needs --vector sync, as a worker process could not load it", error) from error
    seed_global_generators(seed)
    envs = [recipe.build(row) for row in rows]
    seed_global_generators(seed)  # again, as the envs may have imported torch
    return recipe, envs


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    time.sleep(0.5)  # an idle worker notices too, and closes its envs first
    os._exit(1)


def sendable(name: str, error: BaseException) -> UserError:
    """An error that keeps its traceback, as a note, through pickling."""
    sent = UserError(str(error)) if isinstance(error, UserError) else failure(f"{name} failed", error)
    sent.add_note("".join(traceback.format_exception(error)))
    return sent


def died(name: str, process: BaseProcess) -> UserError:
    process.join(CLOSE_SECONDS)
    code = process.exitcode or 0
    how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
    return UserError(f"{name}: its worker process {how}; --vector sync runs it in the trainer's process, to debug")


def stop(processes: Sequence[BaseProcess]) -> None:
    """Give workers that were told to close a moment to do so, then kill them."""
    deadline = time.monotonic() + CLOSE_SECONDS
    try:
        for process in processes:
            process.join(max(0.0, deadline - time.monotonic()))
    finally:
        for process in processes:
            process.kill()
            process.join()


class HangWatch:
    """Reports a wait that lasts too long. For each wait the owner sets `waiting` to a new list holding a name."""

    def __init__(self) -> None:
        self.waiting: list[str] | None = None
        self.pulse: Callable[[], int] = lambda: 0  # a number that changes while a long wait is making progress
        self.closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        seen, last_pulse, checks = None, 0, 0
        while not self.closed.wait(HANG_SECONDS / 10):
            waiting, pulse = self.waiting, self.pulse()
            seen, last_pulse, checks = waiting, pulse, checks + 1 if waiting is seen and pulse == last_pulse else 0
            if waiting and checks == 10:
                message = f"{waiting[0]} has not answered for {HANG_SECONDS:g} s and may be hung; Ctrl-C ends the run"
                print(message, file=sys.stderr, flush=True)
