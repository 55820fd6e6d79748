"""One running Godot game: its process, and the messages to and from its Godot RL Agents plugin."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from a2c_runtime.errors import UserError

LOOPBACK = "127.0.0.1"
GUARD = Path(__file__).with_name("guard.py")
SPARE_MESSAGE_BYTES = 16 * 2**20  # for whatever a message holds besides observations
EXIT_SECONDS = 2.0

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Game:
    """The trainer listens and the game connects. A message is a 4-byte little-endian length, then JSON."""

    def __init__(self, name: str, port: int, timeout: float) -> None:
        self.name, self.timeout, self.most_bytes = name, timeout, SPARE_MESSAGE_BYTES
        self._guard: subprocess.Popen | None = None
        self._link: socket.socket | None = None
        try:
            self._listener = socket.create_server((LOOPBACK, port))
        except OSError as error:
            raise UserError(
                f"cannot listen for {name} on port {port}: {error.strerror}. "
                "Stop whatever uses that port, or choose another with --env-kwargs port=N"
            ) from error
        self.port = self._listener.getsockname()[1]

    def launch(self, command: list[str], show_output: bool) -> None:
        # Outside the terminal's process group, so that Ctrl-C reaches only the trainer, which saves first.
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", str(GUARD), *command],
            stdin=subprocess.PIPE,
            stdout=None if show_output else subprocess.DEVNULL,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def accept(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._listener.settimeout(0.05)
        while self._link is None:
            if self._guard and self._guard.poll() is not None:
                code = self._guard.returncode
                raise UserError(f"{self.name} exited with code {code} before it connected: run it alone to see why")
            if time.monotonic() > deadline:
                raise UserError(
                    f"{self.name} did not connect to port {self.port} within {seconds:g} s: its scene needs a Sync "
                    "node in Training mode and an AIController. If it loads slowly, raise --env-kwargs connect_timeout"
                )
            with contextlib.suppress(TimeoutError):
                self._link = self._listener.accept()[0]
                self._reader = self._link.makefile("rb")
        self._listener.close()
        self._link.settimeout(self.timeout)
        self._link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def send(self, kind: str, **fields: Any) -> None:
        try:
            self._write({"type": kind, **fields})
        except OSError as error:
            raise self._lost(error) from error

    def receive(self, kind: str) -> dict[str, Any]:
        size = int.from_bytes(self._read(4), "little")
        if size > self.most_bytes:
            raise UserError(
                f"{self.name} announced a message of {size:,} bytes and the limit is {self.most_bytes:,}: "
                "check that it runs the Godot RL Agents plugin, and keep get_info() small"
            )
        try:
            message = json.loads(self._read(size).decode())
        except (ValueError, RecursionError) as error:
            raise self.malformed(f"it is not JSON ({error}); Godot writes that for a NaN or an infinity") from error
        if not isinstance(message, dict) or message.get("type") != kind:
            raise self.malformed(f"expected one of type {kind!r} and got {message!r:.80}")
        return message

    def malformed(self, why: object) -> UserError:
        return UserError(f"{self.name} sent a malformed message: {why}")

    def hang_up(self) -> None:
        self._listener.close()
        if self._link:
            with contextlib.suppress(OSError):
                self._link.setblocking(False)
                self._write({"type": "close"})

    def end(self, deadline: float) -> None:
        """After `hang_up`: let a game that heard it quit until `deadline`, then kill it."""
        if self._guard:
            if self._link:
                self._exit_code(deadline - time.monotonic())
            self._guard.communicate()  # closes its input, and waits
        if self._link:
            self._reader.close()
            self._link.close()

    def _write(self, message: dict[str, Any]) -> None:
        assert self._link
        text = _encode(message).encode()
        self._link.sendall(len(text).to_bytes(4, "little") + text)

    def _read(self, size: int) -> bytes:
        try:
            data = self._reader.read(size)
        except OSError as error:
            raise self._lost(error) from error
        if len(data) < size:
            raise self._lost(None)
        return data

    def _lost(self, error: OSError | None) -> UserError:
        if isinstance(error, TimeoutError):
            return UserError(
                f"{self.name} has not answered for {self.timeout:g} s: "
                "if it is slow and not hung, raise --env-kwargs step_timeout"
            )
        code = self._exit_code(EXIT_SECONDS)
        how = "closed its connection" if code is None else f"quit with code {code}"
        return UserError(f"{self.name} {how} while the trainer was using it: look for an error in the game's output")

    def _exit_code(self, patience: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._guard.wait(max(0.0, patience)) if self._guard else None
        return None
