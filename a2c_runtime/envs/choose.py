"""Build the backend that was asked for, or choose one."""

import contextlib
import math

from a2c_runtime.base.machine import Load, cores, memory_bytes
from a2c_runtime.base.masks import MASK_METHOD_NAME
from a2c_runtime.envs import foreign
from a2c_runtime.envs.config import EnvConfig, Envs
from a2c_runtime.envs.native import classic
from a2c_runtime.envs.native.physics import Physics, PhysicsMaker
from a2c_runtime.envs.python import probe
from a2c_runtime.envs.python.pool import PoolEnvs
from a2c_runtime.envs.python.process_per_env import AsyncEnvs
from a2c_runtime.envs.python.sync import Buffers, SyncEnvs
from a2c_runtime.envs.single import Recipe, time_limit
from a2c_runtime.envs.tidy import asks_for_masks, failure
from a2c_runtime.errors import UserError, require

BACKENDS = ("auto", "sync", "async", "pool", "native", "entry-point", "envpool")
NATIVE_OPTIONS = {"--env-kwargs", "--log-info", "--max-episode-steps"}  # for an env that was written as Physics
# What a pool must save on each step of the batch to be worth its start-up, and each worker's messages.
POOL_SECONDS, WORKER_SECONDS = 70e-6, 10e-6
WORKER_BYTES = 25 * 2**20  # the least that a process with NumPy and Gymnasium takes
ROOMY_WORKER_BYTES, MOST_WORKERS = 200 * 2**20, 256  # for a pool that has more processes than cores
LONG_WAIT = 500e-6  # seconds a step


def make_envs(
    config: EnvConfig,
    num_envs: int,
    vector: str = "auto",
    seed: int = 0,
    device: str = "cpu",
    in_process: bool = False,
    threads: int = 0,
) -> Envs:
    """`num_envs` envs on the backend that `vector` names.

    Pass `in_process=True` when user code runs between steps (a callback), and so may change state that the envs
    read: `auto` then never moves them to other processes. `threads` is the most cores to use, or 0 for all; a pool
    may have that many processes even if there are fewer cores.
    """
    if vector not in BACKENDS:
        raise UserError(f"--vector must be one of {', '.join(BACKENDS)}, not {vector!r}")
    if config.is_godot:
        from a2c_runtime.envs.godot.vector import make_godot_envs

        if vector != "auto":
            raise UserError(f"a Godot game steps its own agents, so --vector {vector} does not apply: leave it out")
        return Envs(make_godot_envs(config, num_envs, seed), "godot")
    recipe = Recipe(config)
    if vector == "auto":
        return _auto(recipe, num_envs, seed, threads, in_process)
    if vector == "native":
        return _native(recipe, num_envs, str(device))
    if vector in ("entry-point", "envpool"):
        return _foreign(recipe, num_envs, vector, seed, threads)
    return _python(recipe, num_envs, vector, seed, min(threads or cores(), num_envs))


def _auto(recipe: Recipe, num_envs: int, seed: int, threads: int, in_process: bool) -> Envs:
    spec, changes = recipe.spec, _changes(recipe)
    if spec is None:
        return _python(recipe, num_envs, "sync", seed)  # a factory may close over anything in this process
    is_stock = spec.max_episode_steps == classic.STOCK_TIME_LIMITS.get(spec.id, -1)
    if changes <= NATIVE_OPTIONS if _is_written_natively(recipe) else not changes and is_stock and _physics(recipe):
        return _native(recipe, num_envs, "cpu")
    if recipe.is_atari and spec.vector_entry_point and changes <= {"--frame-stack"}:
        return _foreign(recipe, num_envs, "entry-point", seed, threads)
    pool = None if in_process else _pool_if_better(recipe, num_envs, seed, threads)
    return pool or _python(recipe, num_envs, "sync", seed)


def _pool_if_better(recipe: Recipe, num_envs: int, seed: int, threads: int) -> Envs | None:
    """A pool, if it is faster than `sync` and the env behaves in each of its processes as it does in this one."""
    # An env that the running program defines or registers may share variables with that program.
    if 1 in (threads, num_envs) or not recipe.is_importable():
        return None
    with contextlib.ExitStack() as cleanup, contextlib.suppress(Exception):  # sync reports an error, if it is real
        load, first, here = Load(), probe.try_out(recipe), probe.try_out(recipe, timing=True)
        if here.digest != first.digest or _worthwhile_processes(here, num_envs, threads, cores()) == 1:
            return None
        if (processes := _worthwhile_processes(here, num_envs, threads, min(cores(), load.free_cores()))) == 1:
            return None
        envs = _python(recipe, num_envs, "pool", seed, processes)
        cleanup.callback(envs.vector_env.close)
        assert isinstance(envs.vector_env, PoolEnvs)
        if all(there.digest == here.digest for there in envs.vector_env.run(lambda _: probe.try_out(recipe))):
            cleanup.pop_all()
            return envs
    return None


def _worthwhile_processes(env: probe.Findings, num_envs: int, threads: int, free_cores: int) -> int:
    """One a core, and more for envs that leave their core idle."""
    if env.uses_global_generator:  # its results depend on the count, which only a long wait may change
        return num_envs if env.waiting > max(LONG_WAIT, env.computing) and not threads else 1
    seconds, busy = env.computing + env.waiting, env.computing + WORKER_SECONDS
    processes = free_cores
    if env.waiting > max(POOL_SECONDS, busy / 2):  # twice what would fill the cores, since waits are uneven
        processes = max(
            processes, min(2 * math.ceil(free_cores * seconds / busy), memory_bytes() // ROOMY_WORKER_BYTES)
        )
    processes = min(processes, threads or MOST_WORKERS, num_envs)
    saving = seconds * (num_envs - math.ceil(num_envs / processes))
    return processes if saving >= POOL_SECONDS + WORKER_SECONDS * processes else 1


def _python(recipe: Recipe, num_envs: int, backend: str, seed: int, processes: int = 1) -> Envs:
    """The backends that run the env's own Python code, and give the same results as each other."""
    first = recipe.build(0)
    facts = backend, time_limit(first), recipe.is_atari, MASK_METHOD_NAME if asks_for_masks(first) else None
    if backend == "async" and num_envs * WORKER_BYTES > memory_bytes():
        first.close()
        raise UserError(f"memory cannot hold a process for each of {num_envs:,} envs: use --vector pool")
    if backend == "pool" and processes > cores() and processes * WORKER_BYTES > memory_bytes():
        first.close()
        raise UserError(f"memory cannot hold {processes:,} processes: lower --threads")
    if backend == "async":
        return Envs(AsyncEnvs(recipe, first, num_envs, seed), *facts)
    if backend == "pool":
        return Envs(PoolEnvs(recipe, first, num_envs, processes, seed), *facts)
    envs = [first, *(recipe.build(index) for index in range(1, num_envs))]
    return Envs(SyncEnvs(envs, Buffers(first, num_envs, recipe.config.log_info)), *facts)


def _native(recipe: Recipe, num_envs: int, device: str) -> Envs:
    _refuse("native", _changes(recipe) - (NATIVE_OPTIONS if _is_written_natively(recipe) else {"--max-episode-steps"}))
    assert recipe.spec is not None
    name, physics = recipe.config.env_id, _physics(recipe)
    if physics is None:
        raise UserError(f"{name} has no native version: use --vector auto, or write one as docs/environments.md shows")
    limit = recipe.config.max_episode_steps or recipe.spec.max_episode_steps
    masks = "the env's action_mask function" if physics.action_mask else None
    if device != "cpu":
        require("numba_cuda", "cuda")
        from a2c_runtime.envs.native.cuda import CudaEnvs

        return Envs(CudaEnvs(name, physics, num_envs, limit, device), "native", limit, mask_function=masks)
    from a2c_runtime.envs.native.vector import NativeEnvs

    return Envs(NativeEnvs(name, physics, num_envs, limit), "native", limit, mask_function=masks)


def _is_written_natively(recipe: Recipe) -> bool:
    """Whether the env is Physics, and takes its keywords itself. A few are for `gym.make` instead."""
    for_make = recipe.config.env_kwargs.keys() & {"max_episode_steps", "render_mode", "disable_env_checker"}
    return recipe.spec is not None and isinstance(recipe.spec.entry_point, Physics | PhysicsMaker) and not for_make


def _physics(recipe: Recipe) -> Physics | None:
    spec, config = recipe.spec, recipe.config
    if spec is None or not isinstance(spec.entry_point, Physics | PhysicsMaker):
        return None if spec is None or spec.kwargs else classic.find(spec)
    try:
        return spec.entry_point.configured(spec.kwargs | config.env_kwargs)
    except Exception as error:
        raise failure(f"{config.env_id} could not be created", error) from error


def _foreign(recipe: Recipe, num_envs: int, backend: str, seed: int, threads: int) -> Envs:
    honoured = {"--env-kwargs", "--max-episode-steps", "--log-info", "--frame-stack" if recipe.is_atari else ""}
    _refuse(backend, _changes(recipe) - honoured)
    assert recipe.spec is not None
    limit = recipe.config.max_episode_steps or recipe.spec.max_episode_steps
    threads = min(threads or cores(), cores(), num_envs)
    if backend == "envpool":
        return Envs(foreign.envpool(recipe, num_envs, threads, seed), backend, limit, recipe.is_atari)
    envs = foreign.entry_point(recipe, num_envs, threads)
    return Envs(envs, backend, limit, recipe.is_atari, MASK_METHOD_NAME if envs.asks_for_masks else None)


def _changes(recipe: Recipe) -> set[str]:
    """Everything that was asked for beyond the env as its class defines it."""
    config = recipe.config
    asked = {
        "an env factory": config.factory,
        "--env-kwargs": config.env_kwargs,
        "--wrappers": config.wrappers,
        "--frame-stack": config.frame_stack > 1,
        "--max-episode-steps": config.max_episode_steps,
        "--obs-keys": config.obs_keys,
        "--log-info": config.log_info,
        "wrappers registered with the id": recipe.spec and recipe.spec.additional_wrappers,
    }
    return {name for name, value in asked.items() if value}


def _refuse(backend: str, changes: set[str]) -> None:
    if changes:
        raise UserError(f"--vector {backend} cannot honour {' or '.join(sorted(changes))}: use --vector auto")
