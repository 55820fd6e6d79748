"""What this process may use: cores, memory and a cache folder."""

import math
import os
import sys
import time
from collections.abc import Collection
from pathlib import Path

import platformdirs

CGROUP = Path("/sys/fs/cgroup")
SHORTEST_WATCH = 0.06  # seconds: systems count a core's time in hundredths


def cache_dir() -> Path:
    """Where compiled things are kept. Deleting it is always safe."""
    return Path(os.environ.get("A2C_VEC_CACHE") or platformdirs.user_cache_dir("a2c-vec"))


def cores() -> int:
    """Cores left to this process by CPU affinity, a container's quota and its sibling ranks."""
    count = len(_allowed())
    quota = _limits("cpu.max") or _limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if quota:
        count = min(count, math.ceil(quota[0] / quota[1]))
    return max(1, count // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


class Load:
    """What other programs do with this process's cores, from when this is made."""

    def __init__(self) -> None:
        self._started, self._busy = time.perf_counter(), self._busy_seconds()

    def free_cores(self) -> int:
        time.sleep(max(0.0, self._started + SHORTEST_WATCH - time.perf_counter()))
        held = (self._busy_seconds() - self._busy) / (time.perf_counter() - self._started)
        return max(1, len(_allowed()) - round(max(0.0, held)))

    @staticmethod
    def _busy_seconds() -> float:
        """Work at a low priority gives way, so it is not counted."""
        import psutil

        allowed, times = _allowed(), psutil.cpu_times(percpu=True)
        return sum(core.user + core.system for n, core in enumerate(times) if n in allowed) - time.process_time()


def times_asleep() -> int:
    """How often this process has given up its core to wait for something."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().num_ctx_switches().voluntary
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def memory_bytes() -> int:
    """Memory that can still be allocated, within a container's limit."""
    import psutil

    return min([psutil.virtual_memory().available, *_limits("memory.max"), *_limits("memory/memory.limit_in_bytes")])


def _allowed() -> Collection[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


def _limits(*names: str) -> list[int]:
    """The numbers in these cgroup files; none if a file is absent or says that there is no limit."""
    try:
        words = [word for name in names for word in (CGROUP / name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
