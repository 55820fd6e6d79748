"""Many seeds of the JAX peer at once, under vmap. They can be split into shards, one a core."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.peers.jax_gymnax import Trainer, configure
from benchmarks.workload import Workload


@functools.cache
def compiled(workload: Workload, seeds: int, steps: int, shards: int) -> Callable[[], Any]:
    trainer = Trainer(workload, 1)

    def run(seed: jax.Array) -> Any:
        *state, key = trainer._start()
        return trainer._updates((*state, jax.random.fold_in(key, seed)), steps // workload.batch_size)[0]

    alone = jax.vmap(run, axis_name="shards")  # a run averages its gradient over this axis, of one
    mesh, split = jax.sharding.Mesh(jax.devices()[:shards], "cores"), jax.P("cores")
    every_seed = jax.shard_map(jax.vmap(alone), mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    numbers = jax.numpy.arange(seeds)[:, None]
    return functools.partial(jax.jit(every_seed).lower(numbers).compile(), numbers)


def speed(workload: Workload, seeds: int, steps: int, threads: int = 1, shards: int = 1) -> dict[str, float]:
    configure("cpu", threads, shards)
    train = compiled(workload, seeds, steps, shards)
    start = time.perf_counter()
    jax.block_until_ready(train())
    return {"steps_per_second": seeds * steps / (time.perf_counter() - start)}
