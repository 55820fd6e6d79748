"""Training on a native env, beside the same functions run as plain Python."""

from benchmarks.harness import Contender
from benchmarks.speed import SPEED
from benchmarks.suite import OURS, RoundSuite
from benchmarks.workload import Workload

INVENTORY = "examples.inventory:Inventory-v0"
PYTHON_TWIN = f"{OURS}, the env as Python"


def native(quick: bool) -> RoundSuite:
    """examples/inventory.py compiled, beside the same env as Python under --vector sync."""
    cells = {}
    for work in [Workload(INVENTORY), Workload(INVENTORY, num_envs=256)][: 1 if quick else None]:
        kwargs = {"workload": work, "seconds": 0.3 if quick else 1.0, "log_info": ("cost",)}
        cells[str(work)] = [
            Contender(OURS, "ours:speed", kwargs | {"vector": "native"}),
            Contender(PYTHON_TWIN, "ours:speed", kwargs | {"vector": "sync"}),
        ]
    return RoundSuite(cells, SPEED, [(OURS, PYTHON_TWIN)], rounds=1 if quick else 3)
