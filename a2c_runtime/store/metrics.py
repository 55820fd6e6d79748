"""One stream of metrics, written to metrics.jsonl, as TensorBoard events and to whoever else follows it."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from a2c_runtime.base.files import discard, write_atomically
from a2c_runtime.errors import UserError

METRICS = "metrics.jsonl"
COUNTERS = ("step", "update", "seconds")
BATCH_SECONDS = 0.5  # lines that come faster are written together, which costs much less
Line = dict[str, Any]


def read_metrics(folder: Path) -> list[Line]:
    """Every whole line. A run that was killed may have left part of one."""
    path, lines = folder / METRICS, []
    for number, text in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            lines += [json.loads(text)] if text.strip() else []
        except ValueError as error:
            raise UserError(f"line {number} of {path} is damaged: mend or remove it") from error
    return lines


class Logs:
    def __init__(self, folder: Path, step: int) -> None:
        """Open the logs as they stood at `step`: later lines are from training that no checkpoint kept."""
        self.folder = folder
        self._followers: list[Callable[[Line], None]] = []
        with self._writing():
            self._earlier = kept = [line for line in read_metrics(folder) if line["step"] <= step]
            self.last_step = kept[-1]["step"] if kept else 0
            write_atomically(folder / METRICS, b"".join(map(_encode, kept)))
            for old in folder.glob("events.out.tfevents.*.a2c-vec"):
                discard(old)
            self._lines = (folder / METRICS).open("ab")
            self._events = RecordWriter((folder / f"events.out.tfevents.{time.time():.0f}.a2c-vec").open("wb"))
            self._events.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            self._write_events([(line, time.time() - kept[-1]["seconds"] + line["seconds"]) for line in kept])
        self._unwritten: list[tuple[Line, float]] = []
        self._flush_due = 0.0

    def follow(self, follower: Callable[[Line], None]) -> None:
        """Have `follower` called with the lines from before the run resumed, and then with each new one."""
        for line in self._earlier:
            follower(line)
        self._followers.append(follower)

    def write(self, line: Line) -> None:
        line = {name: value for name, value in line.items() if value is not None and math.isfinite(value)}
        self.last_step = line["step"]
        self._unwritten.append((line, time.time()))
        if time.monotonic() >= self._flush_due:
            self.flush()
        for follower in self._followers:
            follower(line)

    def flush(self) -> None:
        unwritten, self._unwritten = self._unwritten, []
        self._flush_due = time.monotonic() + BATCH_SECONDS
        with self._writing():
            self._lines.write(b"".join(_encode(line) for line, _ in unwritten))
            self._lines.flush()
            self._write_events(unwritten)

    def close(self) -> None:
        for last_act in (self.flush, self._lines.close, self._events.close):
            with contextlib.suppress(OSError, UserError):  # lines are left only if another error ended the run
                last_act()

    def _write_events(self, timed_lines: list[tuple[Line, float]]) -> None:
        for line, wall_time in timed_lines:
            event = Event(wall_time=wall_time, step=line["step"])
            for name, value in line.items():
                if name not in COUNTERS:
                    event.summary.value.add(tag=name, simple_value=value)
            self._events.write(event.SerializeToString())
        self._events.flush()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"cannot write the logs in {self.folder}: {error.strerror}. The last checkpoint is intact"
            ) from error


def _encode(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"
