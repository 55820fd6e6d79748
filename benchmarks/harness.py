"""Runs each contender in a process of its own, taking turns."""

import multiprocessing
import os
import pkgutil
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

Sample = dict[str, Any]  # metric -> value
SETTLE_SECONDS = 0.03  # lets the last contender's idle threads stop spinning


@dataclass(frozen=True)
class Contender:
    """`call(**kwargs, **choice)` returns one sample. Of several choices of settings, the fastest is measured."""

    name: str
    call: str  # "module:function" in this package: only the contender's own process imports it
    kwargs: dict[str, Any]
    choices: list[dict[str, Any]] = field(default_factory=lambda: [{}])


def new_process(folder: str) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.chdir, (folder,))


def invoke(call: str, kwargs: dict[str, Any]) -> Sample:
    return pkgutil.resolve_name(f"benchmarks.{call}")(**kwargs)


def invoke_with_memory(call: str, kwargs: dict[str, Any]) -> Sample:
    return invoke(call, kwargs) | {"peak_megabytes": peak_bytes() / 1e6}


def peak_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def whole_process(folder: str, call: str, kwargs: dict[str, Any]) -> Sample:
    """One sample from a new process, with its peak memory and the `seconds` from its launch to the call's return."""
    start = time.perf_counter()
    with new_process(folder) as process:
        return process.submit(invoke_with_memory, call, kwargs).result() | {"seconds": time.perf_counter() - start}


class Arena:
    """Keeps a process for each contender and choice, so that a suite pays for their imports once."""

    def __init__(self) -> None:
        self.processes: dict[str, ProcessPoolExecutor] = {}
        self.folder = tempfile.TemporaryDirectory()

    def close(self) -> None:
        for process in self.processes.values():
            process.shutdown()
        self.folder.cleanup()

    def turn(self, contender: Contender, choice: dict[str, Any]) -> Sample:
        key = f"{contender.name} {choice}"
        if key not in self.processes:
            self.processes[key] = new_process(self.folder.name)
        time.sleep(SETTLE_SECONDS)
        return self.processes[key].submit(invoke, contender.call, contender.kwargs | choice).result()

    def fastest_choice(self, contender: Contender) -> dict[str, Any]:
        def speed(choice: dict[str, Any]) -> float:
            sample = self.turn(contender, choice)
            return sample["steps_per_second"] if "steps_per_second" in sample else -sample["microseconds"]

        return max(contender.choices, key=speed) if len(contender.choices) > 1 else contender.choices[0]

    def interleave(self, contenders: list[Contender], rounds: int) -> Iterator[tuple[str, dict, list[Sample]]]:
        """Each contender's name, chosen settings and samples. The turns that chose the settings are not counted."""
        entries = [(contender, self.fastest_choice(contender)) for contender in contenders]
        samples = [[self.turn(*entry) for entry in entries] for _ in range(rounds)]
        for (contender, choice), own in zip(entries, zip(*samples, strict=True), strict=True):
            yield contender.name, choice, list(own)
