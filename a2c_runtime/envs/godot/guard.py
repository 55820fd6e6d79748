"""`python guard.py COMMAND...` runs a game for as long as its own standard input stays open.

The trainer holds the other end of that pipe, and the system closes it however the trainer dies.
The exit code is the game's, with a shell's 128 + N for signal N.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading


def kill_with_children(game: subprocess.Popen) -> None:
    if sys.platform == "win32":
        if game.poll() is None:
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(game.pid)], capture_output=True)
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a dead group
            os.killpg(game.pid, signal.SIGKILL)


def kill_when_input_closes(game: subprocess.Popen) -> None:
    os.read(0, 1)
    kill_with_children(game)


def main(command: list[str]) -> int:
    try:
        game = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        return 126
    signal.signal(signal.SIGTERM, lambda *_: kill_with_children(game))
    threading.Thread(target=kill_when_input_closes, args=(game,), daemon=True).start()
    code = game.wait()
    kill_with_children(game)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
