"""One stream of metrics, written to metrics.jsonl and as TensorBoard events."""

import contextlib
import json
import math
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from a2c_runtime.errors import UserError
from a2c_runtime.files import write_atomically

METRICS = "metrics.jsonl"


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """Every whole line. A run that was killed may have left part of one."""
    lines = (folder / METRICS).read_bytes().split(b"\n")[:-1]
    return [json.loads(line) for line in lines if line.strip()]


class Logs:
    def __init__(self, folder: Path, step: int) -> None:
        """Open the logs as they stood at `step`: later lines are from training that no checkpoint kept."""
        self.folder = folder
        with self._writing():
            kept = (
                [line for line in read_metrics(folder) if line["step"] <= step] if (folder / METRICS).exists() else []
            )
            self.last_step = kept[-1]["step"] if kept else 0
            write_atomically(folder / METRICS, b"".join(map(_encode, kept)))
            for old in folder.glob("events.out.tfevents.*.a2c-vec"):
                old.unlink()
            self._lines = (folder / METRICS).open("ab")
            self._events = RecordWriter((folder / f"events.out.tfevents.{time.time():.0f}.a2c-vec").open("wb"))
            self._events.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            for line in kept:
                self._write_event(line, time.time() - kept[-1]["seconds"] + line["seconds"])

    def write(self, line: dict[str, float]) -> None:
        self.last_step = line["step"]
        with self._writing():
            self._lines.write(_encode(line))
            self._lines.flush()
            self._write_event(line, time.time())
            self._events.flush()

    def close(self) -> None:
        for file in (self._lines, self._events):
            with contextlib.suppress(OSError):  # a full disk was reported when the line was written
                file.close()

    def _write_event(self, line: dict[str, Any], wall_time: float) -> None:
        event = Event(wall_time=wall_time, step=line["step"])
        for name, value in line.items():
            if name not in ("step", "seconds", "update") and value is not None:
                event.summary.value.add(tag=name, simple_value=value)
        self._events.write(event.SerializeToString())

    @contextlib.contextmanager
    def _writing(self) -> Any:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"cannot write the logs in {self.folder}: {error.strerror}. The last checkpoint is intact"
            ) from error
        except json.JSONDecodeError as error:
            raise UserError(f"{self.folder / METRICS} has a damaged line: mend or remove it ({error})") from error


def _encode(line: dict[str, Any]) -> bytes:
    """JSON has no NaN."""
    return json.dumps({k: v if v is not None and math.isfinite(v) else None for k, v in line.items()}).encode() + b"\n"
