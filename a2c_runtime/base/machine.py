"""What this process may use: cores, memory and a cache folder."""

import math
import os
from pathlib import Path

import platformdirs

CGROUP = Path("/sys/fs/cgroup")


def cache_dir() -> Path:
    """Where compiled things are kept. Deleting it is always safe."""
    return Path(os.environ.get("A2C_VEC_CACHE") or platformdirs.user_cache_dir("a2c-vec"))


def cores() -> int:
    """Cores left to this process by CPU affinity, a container's quota and its sibling ranks."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _limits("cpu.max") or _limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if quota:
        count = min(count, math.ceil(quota[0] / quota[1]))
    return max(1, count // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def memory_bytes() -> int:
    """Memory that can still be allocated, within a container's limit."""
    import psutil

    return min([psutil.virtual_memory().available, *_limits("memory.max"), *_limits("memory/memory.limit_in_bytes")])


def _limits(*names: str) -> list[int]:
    """The numbers in these cgroup files; none if a file is absent or says that there is no limit."""
    try:
        words = [word for name in names for word in (CGROUP / name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
