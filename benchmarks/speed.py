"""The speed suites: which contenders meet in which cells."""

from typing import Any

from a2c_runtime.base.machine import cores
from benchmarks.harness import Contender
from benchmarks.suite import OURS, RoundSuite, SeedSuite
from benchmarks.workload import Workload

SPEED = ["steps_per_second"]
SB3, EAGER, SCALAR, JAX, MATMUL = "Stable-Baselines3", "eager loop", "scalar loop", "JAX", "matrix products alone"
SYNC, ASYNC, POOL, NATIVE, ENVPOOL = (f"{OURS} {vector}" for vector in ("sync", "async", "pool", "native", "envpool"))
COLD, WARM = f"{OURS} cold cache", f"{OURS} warm cache"
THREADS: list[dict[str, Any]] = [{"threads": threads} for threads in sorted({1, cores()})]
PONG = Workload("ALE/Pong-v5", num_steps=5)


def ours(name: str, workload: Workload, seconds: float, **args: Any) -> Contender:
    return Contender(name, "ours:speed", {"workload": workload, "seconds": seconds, **args})


def peer(name: str, module: str, workload: Workload, seconds: float, choices: list[dict], **settings: Any) -> Contender:
    kwargs = {"peer": module, "workload": workload, "seconds": seconds, **settings}
    return Contender(name, "workload:peer_speed", kwargs, choices)


def backends(workload: Workload, seconds: float, *vectors: str) -> list[Contender]:
    return [ours(f"{OURS} {vector}", workload, seconds, vector=vector) for vector in vectors]


def bare(workload: Workload, seconds: float, *vectors: str) -> list[Contender]:
    return [peer(f"bare {vector}", "stepping", workload, seconds, [{}], vector=vector) for vector in vectors]


def core(quick: bool) -> RoundSuite:
    """CartPole on Gymnasium's own Python env, beside the scalar loop, Stable-Baselines3 and the eager loop."""
    seconds, cells = 0.3 if quick else 0.8, {}
    for num_envs in (16,) if quick else (16, 1, 4, 64):
        work = Workload(num_envs=num_envs)
        cells[str(work)] = [*backends(work, seconds, "sync", "async"), peer(SCALAR, "scalar", work, seconds, [{}])]
    work = Workload()
    cells[str(work)] += [
        peer(SB3, "sb3", work, seconds, THREADS),
        peer(EAGER, "eager", work, seconds, THREADS),
        *bare(work, seconds, "gymnasium", "sync"),
    ]
    ratios = [(SYNC, other) for other in (SCALAR, SB3, EAGER, "bare gymnasium", "bare sync")] + [(ASYNC, SCALAR)]
    return RoundSuite(cells, SPEED, ratios, rounds=2 if quick else 5)


def envs(quick: bool) -> RoundSuite:
    """Each kind of env on its fastest backends: native CartPole, Box2D and MuJoCo in a pool and EnvPool."""
    seconds, work = 0.3 if quick else 1.0, Workload()
    sb3_choices = [*THREADS, THREADS[0] | {"subprocesses": True}]
    cells = {str(work): [*backends(work, seconds, "native"), peer(SB3, "sb3", work, seconds, THREADS)]}
    for work in [Workload("LunarLander-v3"), Workload("HalfCheetah-v5")][: 1 if quick else None]:
        cells[str(work)] = [
            *backends(work, seconds, "sync", "pool", "envpool"),
            peer(SB3, "sb3", work, seconds, THREADS if quick else sb3_choices),
            peer(EAGER, "eager", work, seconds, THREADS),
            *bare(work, seconds, "envpool"),
        ]
    ratios = [(NATIVE, SB3), (POOL, SYNC), (POOL, SB3), (POOL, EAGER), (ENVPOOL, "bare envpool")]
    return RoundSuite(cells, SPEED, ratios, rounds=2 if quick else 3)


def jax(quick: bool) -> RoundSuite:
    """Native envs beside a whole run jitted in JAX, over batch sizes, widths and algorithms."""
    sizes, seconds, cells = [(16, 5), (16, 32), (256, 32), (4096, 32)], 0.3 if quick else 1.5, {}
    grid = [Workload(env_id, *size) for env_id in ("CartPole-v1", "Acrobot-v1", "Pendulum-v1") for size in sizes]
    grid += [Workload(num_envs=num_envs, width=256) for num_envs in (16, 256)]
    grid += [Workload(num_envs=num_envs, algo="ppo") for num_envs in (16, 256)]
    for work in grid[:3] if quick else grid:
        shards = [{"shards": cores()}] if work.num_envs > 16 and work.num_envs % cores() == 0 else []
        cells[str(work)] = [
            *backends(work, seconds, "native"),
            peer(JAX, "jax_gymnax", work, seconds, THREADS + shards),
        ]
        if work.width == 256:
            cells[str(work)] += [peer(MATMUL, "matmul", work, seconds, [{}])]
    return RoundSuite(cells, SPEED, [(NATIVE, JAX), (NATIVE, MATMUL)], rounds=2 if quick else 5)


def gae(quick: bool, device: str = "cpu") -> RoundSuite:
    """One call of `gae.gae` beside a torch loop, a NumPy loop and the faster of TorchRL's two."""
    peers = {"torch loop": [{"method": "torch"} | threads for threads in THREADS]}
    if device == "cpu":
        peers["NumPy loop"] = [{"method": "numpy"}]
        peers["TorchRL"] = [{"method": f"torchrl-{kind}"} | t for kind in ("vectorised", "loop") for t in THREADS]
    methods = {OURS: [{"method": OURS}]} | peers
    cells = {
        f"GAE {steps} steps x {num_envs} envs": [
            Contender(name, "peers.estimators:call_time", kwargs, choices) for name, choices in methods.items()
        ]
        for steps, num_envs in [(32, 16), (128, 16), (2048, 1), (128, 4096)]
        for kwargs in [{"steps": steps, "envs": num_envs, "seconds": 0.1, "device": device}]
    }
    return RoundSuite(cells, ["microseconds"], [(OURS, name) for name in peers], rounds=2 if quick else 5)


def ranks(quick: bool) -> RoundSuite:
    """HalfCheetah on `--vector sync` under torchrun: two ranks of 16 envs beside one process."""
    work = Workload("HalfCheetah-v5")
    kwargs = {"workload": work, "updates": 10 if quick else 80, "vector": "sync"}
    names = {1: f"{OURS} one process", 2: f"{OURS} two ranks"}
    contenders = [Contender(name, "ours:command_speed", kwargs | {"ranks": count}) for count, name in names.items()]
    return RoundSuite({str(work): contenders}, SPEED, [(names[2], names[1])], rounds=1 if quick else 3)


def startup(quick: bool) -> SeedSuite:
    """Time from launching a process to the end of its first update, and peak memory."""
    cells = {}
    for work in [Workload(), Workload(num_envs=4096)][: 1 if quick else None]:
        jax_kwargs = {"peer": "jax_gymnax", "workload": work, "cache": "jax-cache"}
        cells[str(work)] = [
            Contender("import torch", "workload:import_only", {"module": "torch"}),
            *(Contender(name, "ours:first_update", {"workload": work}) for name in (COLD, WARM)),
            *(
                Contender(f"{JAX} {state} cache", "workload:peer_first_update", jax_kwargs)
                for state in ("cold", "warm")
            ),
        ]
    ratios = [(COLD, "JAX cold cache"), (WARM, "JAX warm cache")]
    seeds, fewer_seeds = range(1 if quick else 3), {str(Workload(num_envs=4096)): 1}
    return SeedSuite(cells, ["seconds", "peak_megabytes"], ratios, {}, seeds, fewer_seeds, timed=True, resumable=False)


def growth(quick: bool) -> SeedSuite:
    """Time and memory of the default run and of the tools on it, at ten times the steps and ten times the envs."""
    scales = {"default run": (1, 1), "10x the steps": (10, 1), "10x the envs and steps": (10, 10)}
    cells = {
        cell: [
            *(Contender(name, "ours:scaled_run", {"steps": steps, "envs": num_envs}) for name in (COLD, WARM)),
            *(Contender(f"{OURS} {tool}", "workload:tool", {"name": tool}) for tool in ("evaluate", "export", "plot")),
        ]
        for cell, (steps, num_envs) in list(scales.items())[: 1 if quick else None]
    }
    return SeedSuite(cells, ["seconds", "peak_megabytes"], seeds=range(1), timed=True, resumable=False)


def cuda(quick: bool, device: str = "cuda") -> RoundSuite:
    """On one GPU: GAE, CartPole from 16 to 65,536 envs beside the eager loop, JAX and our CPU path, and Pong."""
    seconds, on_cpu = 0.3 if quick else 1.0, f"{OURS} on the CPU"
    host_envs = f"{OURS} with envs on the CPU"
    cells = dict(list(gae(quick, device).cells.items())[1::2])
    for work in [Workload(num_envs=num_envs) for num_envs in (16, 4096, 65536)][: 1 if quick else None]:
        cells[str(work)] = [
            ours(OURS, work, seconds, vector="native", device=device),
            ours(host_envs, work, seconds, device=device),
            ours(on_cpu, work, seconds, vector="native"),
            peer(EAGER, "eager", work, seconds, THREADS[-1:], vector="entry-point", device=device),
            peer(JAX, "jax_gymnax", work, seconds, THREADS[-1:], device=device),
        ]
    cells[str(PONG)] = [
        ours(OURS, PONG, seconds, vector="entry-point", device=device),
        peer(EAGER, "eager", PONG, seconds, THREADS[-1:], vector="entry-point", device=device),
    ]
    ratios = [(OURS, other) for other in ("torch loop", EAGER, JAX, on_cpu)] + [(host_envs, on_cpu)]
    return RoundSuite(cells, [*SPEED, "microseconds"], ratios, rounds=2 if quick else 3)
