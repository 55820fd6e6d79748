"""What a run has before its agent is made: its settings, device, ranks and envs."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import torch

from a2c_runtime.agent.observations import image_layout
from a2c_runtime.base import machine
from a2c_runtime.base.devices import (
    choose_device,
    choose_runner,
    derived_seed,
    gpu_module,
    seed_everything,
    torch_settings,
)
from a2c_runtime.capture import Capturer
from a2c_runtime.envs import Envs, make_envs
from a2c_runtime.envs.adopt import is_vector_env, ready_envs
from a2c_runtime.errors import UserError
from a2c_runtime.policy import video
from a2c_runtime.policy.policy import memory_size
from a2c_runtime.run.env_sources import (
    EnvSource,
    EvalEnv,
    choose_eval_env,
    env_config,
    refuse_other_eval_spaces,
    refuse_unless_source,
)
from a2c_runtime.run.generators import own_generators
from a2c_runtime.run.progress import Progress
from a2c_runtime.run.ranks import Ranks
from a2c_runtime.settings.resolving import derive, notes, resolve
from a2c_runtime.settings.schema import EnvFacts, RunArgs
from a2c_runtime.spaces import is_continuous, parts_of, storage_dtype

WEIGHTS, ENVS, GLOBAL, EVALUATION = 0, 1, 3, 4  # the streams that a seed is split into
BYTES_A_STEP = 3000  # that activations and the estimators' temporaries take while an update is recorded


@dataclass(frozen=True)
class Setup:
    created: float
    args: Any
    first_settings: dict[str, Any]  # before any callback changed them
    notes: list[str]  # on the settings, for the user
    resumed: dict[str, Any] | None  # the checkpoint to go on from
    device: torch.device
    threads: int
    ranks: Ranks
    capture: Capturer
    env_source: EnvSource
    envs: Envs
    eval_env: EvalEnv
    seed: Callable[[int], int]  # of a stream

    @property
    def observation_space(self) -> gym.Space:
        return self.envs.vector_env.single_observation_space

    @property
    def action_space(self) -> gym.Space:
        return self.envs.vector_env.single_action_space


def open_setup(
    given: RunArgs, env: EnvSource, eval_env: EnvSource, has_callback: bool, progress: Progress, stack: ExitStack
) -> Setup:
    """`stack` closes what is opened."""
    created, ranks = time.perf_counter(), Ranks()
    refuse_unless_source("env", env)
    refuse_unless_source("eval_env", eval_env)
    named = env is None or "env_id" in given.chosen()
    resolved = resolve(given, use_presets=named)
    args, resumed = resolved.args, resolved.checkpoint
    if resumed and resumed["env_from_python"] and env is None:
        raise UserError("this run's env came from Python: resume it with train(Args(resume=...), env=...)")
    if resumed and resumed.get("eval_env_from_python") and eval_env is None and not args.eval_env_id:
        raise UserError("this run's evaluation env came from Python: pass eval_env to train again")
    if not named and not resumed:
        args.env_id = type(getattr(env, "unwrapped", env)).__name__ if is_vector_env(env) else "custom-env"
    progress.quiet = args.quiet or ranks.rank > 0

    def seed(stream: int) -> int:
        return derived_seed(args.seed, stream, ranks.rank, resumed["counters"]["step"] if resumed else 0)

    device, cores = choose_device(args.device, args.cuda, progress.say), machine.cores()
    threads = min(args.threads or cores, cores)
    capture = Capturer(choose_runner(args.runner, device), threads, progress.say, device)
    stack.callback(capture.close)
    stack.enter_context(torch_settings(args.tf32))
    stack.enter_context(ranks.joined(device))
    evaluation = choose_eval_env(args, env, eval_env)

    def open_envs() -> Envs:
        seed_everything(seed(GLOBAL))
        if is_vector_env(env):
            return ready_envs(args, env, evaluation.is_separate)
        _refuse_unless_it_fits(args.num_steps, args.num_envs, 0, device)  # before making that many envs
        config = env_config(args, env)  # type: ignore[arg-type]
        place = str(device) if gpu_module(device) else "cpu"
        envs = make_envs(config, args.num_envs, args.vector, seed(ENVS), place, has_callback, threads=args.threads)
        stack.enter_context(closing(envs.vector_env))
        return envs

    envs = open_envs()
    try:
        if ranks.rank == 0:
            _try_evaluation(args, evaluation, envs)
    except UserError:
        if envs.backend == "given" or evaluation.ready:
            raise
        envs.vector_env.close()  # it may be a simulator of which one copy can be open
        _try_evaluation(args, evaluation, envs)
        envs = open_envs()
    args.num_envs = envs.vector_env.num_envs
    facts = _facts_of(envs)
    derived = derive(resolved, facts)
    torch.default_generator.manual_seed(derived_seed(args.seed, WEIGHTS))
    lines = notes(args, resolved, facts.has_images, derived, continuous_actions=bool(facts.continuous_actions))
    return Setup(
        created,
        args,
        resolved.first_settings,
        lines,
        resumed,
        device,
        threads,
        ranks,
        capture,
        env,
        envs,
        evaluation,
        seed,
    )


def _facts_of(envs: Envs) -> EnvFacts:
    seen = [part.space for part in parts_of(envs.vector_env.single_observation_space, "observation")]
    boxes = [
        part.space for part in parts_of(envs.vector_env.single_action_space, "action") if is_continuous(part.space)
    ]
    half_widths = [
        float(high) / 2 - float(low) / 2 for box in boxes for low, high in zip(box.low.flat, box.high.flat, strict=True)
    ]
    size, has_images = max(1, sum(map(gym.spaces.flatdim, seen))), any(map(image_layout, seen))
    return EnvFacts(size, has_images, len(half_widths), sum(half_widths) / max(1, len(half_widths)), envs.time_limit)


def _try_evaluation(args: RunArgs, evaluation: EvalEnv, envs: Envs) -> None:
    """Find now what would otherwise fail only once training is over."""
    if evaluation.ready:
        refuse_other_eval_spaces(envs.vector_env, evaluation.ready.vector_env)
    elif evaluation.config and (evaluation.is_separate or args.capture_video):
        with own_generators(args.seed):
            if evaluation.is_separate:
                with closing(make_envs(evaluation.config, 1, "sync").vector_env) as other:
                    refuse_other_eval_spaces(envs.vector_env, other)
            if args.capture_video:
                video.refuse_unfilmable(evaluation.config)


def rollout_length(setup: Setup, whole_episodes: bool) -> int:
    args = setup.args
    if whole_episodes and not setup.envs.time_limit:
        raise UserError(f"whole-episode returns need a time limit and {args.env_id} has none: pass --max-episode-steps")
    length: Any = setup.envs.time_limit if whole_episodes else args.num_steps
    if args.num_minibatches > (steps := length * args.num_envs):
        raise UserError(
            f"--num-minibatches {args.num_minibatches} is more than the {steps} steps of a rollout: "
            "lower it, or raise --num-envs or --num-steps"
        )
    return length


def refuse_unusable_memory(args: Any, agent: Any) -> None:
    if not memory_size(agent):
        if (kind := getattr(args, "memory", "none")) != "none":
            raise UserError(
                f"--memory {kind} cannot add a layer to your network: leave it out, or give the network a memory_size "
                "and forward(obs, memory)"
            )
    elif args.num_minibatches > args.num_envs:
        raise UserError(
            f"with memory a minibatch is whole envs, and --num-minibatches {args.num_minibatches} is more than "
            f"--num-envs {args.num_envs}: lower the first or raise the second"
        )


def refuse_oversized(setup: Setup, length: int, agent: Any) -> None:
    parts = parts_of(setup.observation_space, "observation")
    stored = sum(math.prod(part.space.shape) * storage_dtype(part.space).itemsize for part in parts)
    stored += 4 * memory_size(agent)
    # The last rollout is still held while the next is collected, and the recording holds on to the first.
    each = 3 * (stored + agent.actions.mask_size) + 32 * agent.observations.vector_size + 8 * agent.actions.output_size
    each += 32 * memory_size(agent)  # a cell's gates, which are kept for the backward pass
    _refuse_unless_it_fits(length, setup.args.num_envs, each, setup.device)


def _refuse_unless_it_fits(length: int, num_envs: int, bytes_a_step: int, device: torch.device) -> None:
    needed = (length + 1) * (num_envs * (bytes_a_step + BYTES_A_STEP) + 8192)
    free = gpu.mem_get_info(device)[0] if (gpu := gpu_module(device)) else machine.memory_bytes()
    if needed > free:
        raise UserError(
            f"a rollout of {num_envs:,} envs by {length:,} steps needs {needed / 2**30:,.1f} GiB and "
            f"{free / 2**30:,.1f} GiB are free: lower --num-envs or --num-steps"
        )
