"""The two kinds of suite: rounds in kept processes, and seeds in a new process each."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field

from benchmarks.harness import Arena, Contender, whole_process
from benchmarks.results import Results, Row

OURS = "a2c-vec"


@dataclass
class Suite:
    cells: dict[str, list[Contender]]
    metrics: list[str]
    ratios: list[tuple[str, str]] = field(default_factory=list)
    notes: dict[str, dict[str, str]] = field(default_factory=dict)  # cell -> further columns of the table


@dataclass
class RoundSuite(Suite):
    rounds: int = 5

    def run(self, name: str, cells: list[str], results: Results) -> None:
        with closing(Arena()) as arena:
            for cell in cells:
                print(f"{name}: {cell}", file=sys.stderr)
                measured = arena.interleave(self.cells[cell], self.rounds)
                results.merge([Row(name, cell, who, None, choice, samples) for who, choice, samples in measured])


@dataclass
class SeedSuite(Suite):
    """On each seed a cell's contenders run in order in one new folder, so one can use another's cache or run."""

    seeds: range = range(101, 106)
    fewer_seeds: dict[str, int] = field(default_factory=dict)  # for costly cells
    timed: bool = False  # runs are taken one at a time
    resumable: bool = True  # stored runs are not taken again

    def run(
        self, name: str, cells: list[str], results: Results, jobs: int = 1, redo: bool = False, peers: bool = True
    ) -> None:
        stored = {row.key for row in results.rows(name) if self.resumable}

        def is_due(seed: int, cell: str, contender: Contender) -> bool:
            missing = (name, cell, contender.name, seed) not in stored
            return missing or redo if contender.name.startswith(OURS) else missing and peers

        def measure(seed: int, cell: str) -> None:
            rows = []
            with tempfile.TemporaryDirectory() as folder:
                for contender in self.cells[cell]:
                    if is_due(seed, cell, contender):
                        sample = whole_process(folder, contender.call, contender.kwargs | {"seed": seed})
                        shown = ", ".join(f"{key} {sample[key]:.5g}" for key in self.metrics if key in sample)
                        print(f"{name}: {cell}, seed {seed}, {contender.name}: {shown}", file=sys.stderr)
                        rows.append(Row(name, cell, contender.name, seed, {}, [sample]))
            results.merge(rows)

        # Seed by seed, so that a suite that is stopped half way is still balanced.
        runs = [(s, cell) for s in self.seeds for cell in cells if s in self.seeds[: self.fewer_seeds.get(cell)]]
        with ThreadPoolExecutor(1 if self.timed else jobs) as threads:
            list(threads.map(lambda run: measure(*run), runs))
