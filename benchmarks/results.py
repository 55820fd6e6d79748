"""The results file: rows of samples, each naming the machine, versions and commit that it was measured with."""

import functools
import hashlib
import json
import platform
import re
import subprocess
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from a2c_runtime.base import machine
from a2c_runtime.base.files import write_atomically
from benchmarks.harness import Sample

PACKAGES = (
    "torch onnxruntime numba numpy gymnasium stable_baselines3 sb3_contrib jax gymnax torchrl envpool mujoco ale_py"
    " popgym sbx_rl"
)


@dataclass
class Row:
    suite: str
    cell: str
    contender: str
    seed: int | None  # learning runs are stored seed by seed; the rounds of a speed cell share a row
    settings: dict[str, Any]
    samples: list[Sample]
    setup: str = ""

    @property
    def key(self) -> tuple[str, str, str, int | None]:
        return self.suite, self.cell, self.contender, self.seed


@functools.cache
def current_setup() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    git = functools.partial(subprocess.run, cwd=Path(__file__).parent, capture_output=True, text=True)
    edited = git(["git", "diff", "--quiet", "HEAD", "--", ":/*.py", ":/*.toml"]).returncode == 1
    installed = {dist.name.replace("-", "_"): dist.version for dist in metadata.distributions()}
    return {
        "commit": git(["git", "rev-parse", "--short", "HEAD"]).stdout.strip() + "+edits" * edited,
        "machine": f"{machine.cores()} cores of {model[1] if model else platform.processor()}, {platform.system()}",
        "versions": {"python": platform.python_version()}
        | {p: installed[p] for p in PACKAGES.split() if p in installed},
    }


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> tuple[dict[str, Any], list[Row]]:
        stored = json.loads(self.path.read_text()) if self.path.exists() else {"setups": {}, "rows": []}
        return stored["setups"], [Row(**row) for row in stored["rows"]]

    def rows(self, suite: str) -> list[Row]:
        return [row for row in self.read()[1] if row.suite == suite]

    def merge(self, new_rows: list[Row]) -> None:
        """Replace the rows with these rows' keys and keep all others."""
        from filelock import FileLock

        setup_id = hashlib.sha256(json.dumps(current_setup()).encode()).hexdigest()[:8]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock")):
            setups, old_rows = self.read()
            setups[setup_id] = current_setup()
            for row in new_rows:
                row.setup = setup_id
            rows = {row.key: row for row in old_rows + new_rows}.values()
            used = ",\n".join(f'"{name}": {json.dumps(setups[name])}' for name in sorted({row.setup for row in rows}))
            lines = ",\n".join(json.dumps(asdict(row)) for row in rows)  # readable diffs
            write_atomically(self.path, f'{{"setups": {{\n{used}\n}}, "rows": [\n{lines}\n]}}\n'.encode())
