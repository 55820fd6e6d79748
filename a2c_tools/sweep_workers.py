"""Processes that each train run after run, so that only their first pays for imports and recordings."""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from a2c_runtime.errors import UserError
from a2c_runtime.store.metrics import read_metrics

Outcome = dict[str, Any]  # {"metrics": the summary and each metric's last value} or {"error": one line}
SECONDS_TO_SAVE = 30
# A plain fork can hang in torch. A fork server has only imported it, so on Linux its children start at once.
START = "forkserver" if sys.platform == "linux" else "spawn"


def begin_importing() -> None:
    if START == "forkserver":
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload(["a2c_runtime", "torch", "gymnasium"])
        forkserver.ensure_running()


class Workers:
    def __init__(self, script: str | None, count: int) -> None:
        self._script, self._count = script, count
        self._processes: dict[Any, Any] = {}  # by connection
        self.busy: dict[Any, Any] = {}  # each working connection's key

    def has_room(self) -> bool:
        return len(self.busy) < self._count

    def submit(self, key: Any, settings: dict[str, Any]) -> None:
        connection = next((idle for idle in self._processes if idle not in self.busy), None) or self._spawn()
        self.busy[connection] = key
        with contextlib.suppress(OSError):  # next_outcome reports a process that has died
            connection.send(settings)

    def next_outcome(self) -> tuple[Any, Outcome]:
        connection: Any = wait(list(self.busy))[0]
        try:
            outcome = connection.recv()
        except (EOFError, OSError):
            process = self._processes.pop(connection)
            process.join()
            connection.close()
            outcome = {"error": f"its process died with exit code {process.exitcode}"}
        return self.busy.pop(connection), outcome

    def close(self) -> None:
        for connection, process in self._processes.items():
            connection.close()
            process.terminate()  # a run that is under way saves first
        for process in self._processes.values():
            process.join(SECONDS_TO_SAVE)
            process.kill()

    def _spawn(self) -> Any:
        context: Any = multiprocessing.get_context(START)
        ours, theirs = context.Pipe()
        self._processes[ours] = context.Process(target=_serve, args=(theirs, self._script, self._count))
        self._processes[ours].start()
        theirs.close()
        return ours


def _serve(connection: Any, script_path: str | None, siblings: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # between runs; the sweep ends its workers
    os.environ["LOCAL_WORLD_SIZE"] = str(siblings)  # as under torchrun, each takes its share of the cores
    threading.Thread(target=_end_with_parent, daemon=True).start()
    from a2c_runtime.capture.library import keeping_recordings  # seconds, in which Ctrl-C is already ignored
    from a2c_tools.script import load_script

    script = load_script(script_path)
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt), keeping_recordings():
        connection.send(_train(script, connection.recv()))
        gc.collect()
        gc.freeze()  # going through all that is imported takes as long as a short run
        while True:
            connection.send(_train(script, connection.recv()))


def _end_with_parent() -> None:
    """Or the run of a sweep that was killed would keep its folder locked."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    signal.raise_signal(signal.SIGTERM)


def _train(script: Any, settings: dict[str, Any]) -> Outcome:
    try:
        result = script.train(script.Args(**settings))
    except Exception as error:
        folder = Path(settings["run_dir"])
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "error.txt").write_text(traceback.format_exc(), encoding="utf-8")
        return {"error": " ".join((str(error) if isinstance(error, UserError) else repr(error)).split())}
    last = {name: value for line in read_metrics(result.run_dir) for name, value in line.items()}
    return {"metrics": {name: value for name, value in (last | result.summary).items() if type(value) in (int, float)}}
