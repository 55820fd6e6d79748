"""The suites for what takes people hours, and not toy envs with small networks."""

from benchmarks.harness import Contender
from benchmarks.speed import EAGER, PONG, SB3, SPEED, THREADS, ours, peer
from benchmarks.suite import OURS, RoundSuite
from benchmarks.workload import Workload

SBX, OURS_EAGER = "SBX", f"{OURS} --runner eager"
UNEVEN = Workload("benchmarks.stand_ins:Uneven-v0", num_steps=128)
ANT = Workload("Ant-v5", num_steps=128, layers=(512, 256, 128), algo="ppo")
CATCH = Workload("benchmarks.stand_ins:Catch-v0")


def work(quick: bool) -> RoundSuite:
    """A simulator that takes uneven time, PPO with a wide network, Pong, and a CNN on small pictures."""
    seconds, subprocesses = 0.5 if quick else 2.0, [THREADS[0] | {"subprocesses": True}]
    sb3_choices = [THREADS[-1], *(subprocesses[0] | threads for threads in THREADS)]
    cells: dict[str, list[Contender]] = {
        str(work): [ours(OURS, work, seconds), peer(SB3, "sb3", work, seconds, subprocesses)]
        for work in (UNEVEN, Workload(UNEVEN.env_id, 64, 128))
    }
    cells[str(ANT)] = [
        ours(OURS, ANT, seconds),
        peer(SB3, "sb3", ANT, seconds, sb3_choices),
        peer(SBX, "sbx", ANT, seconds, [{}, {"subprocesses": True}]),
    ]
    cells[str(PONG)] = [
        ours(OURS, PONG, seconds),
        peer(SB3, "sb3", PONG, seconds, sb3_choices),
        peer(EAGER, "eager", PONG, seconds, THREADS[-1:], vector="entry-point"),
    ]
    cells[str(CATCH)] = [ours(OURS, CATCH, seconds / 2), ours(OURS_EAGER, CATCH, seconds / 2, runner="eager")]
    ratios = [(OURS, other) for other in (SB3, SBX, EAGER, OURS_EAGER)]
    return RoundSuite(cells, SPEED, ratios, rounds=1 if quick else 3)


def products(quick: bool) -> RoundSuite:
    """On one core: the wide network's gradient, whole, beside only its matrix products in three libraries."""
    kwargs = {"sizes": (105, *ANT.layers), "rows": ANT.batch_size // ANT.num_minibatches, "seconds": 0.3}
    libraries = OURS, "NumPy", "PyTorch", "ONNX Runtime"
    contenders = [Contender(name, "peers.products:call_time", kwargs | {"library": name}) for name in libraries]
    ratios = [(OURS, name) for name in libraries[1:]]
    return RoundSuite({"105-512-256-128, 512 rows": contenders}, ["microseconds"], ratios, rounds=2 if quick else 5)
