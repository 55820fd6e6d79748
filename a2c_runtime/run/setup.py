"""What a run has before its agent is made: its settings, device, ranks and envs."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import torch
from gymnasium.vector import VectorEnv

from a2c_runtime.agent.observations import image_layout
from a2c_runtime.base import machine
from a2c_runtime.base.devices import choose_device, choose_runner, derived_seed, seed_everything, torch_settings
from a2c_runtime.capture import Capturer
from a2c_runtime.envs import EnvConfig, Envs, make_envs
from a2c_runtime.errors import UserError
from a2c_runtime.policy.policy import memory_size
from a2c_runtime.run.progress import Progress
from a2c_runtime.run.ranks import Ranks
from a2c_runtime.settings.resolving import notes, resolve
from a2c_runtime.settings.schema import RunArgs, flag
from a2c_runtime.spaces import action_groups, parts_of, storage_dtype

EnvSource = Callable[[], gym.Env] | VectorEnv | None
ENV_SETTINGS = ("env_id", "env_kwargs", "wrappers", "frame_stack", "max_episode_steps", "obs_keys", "log_info")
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
    copies: EnvConfig | None  # how to make more envs like these, if that can be done
    seed: Callable[[int], int]  # of a stream

    @property
    def observation_space(self) -> gym.Space:
        return self.envs.vector_env.single_observation_space

    @property
    def action_space(self) -> gym.Space:
        return self.envs.vector_env.single_action_space


def open_setup(given: RunArgs, env: EnvSource, has_callback: bool, progress: Progress, stack: ExitStack) -> Setup:
    """`stack` closes what is opened."""
    created, ranks = time.perf_counter(), Ranks()
    if not (env is None or isinstance(env, VectorEnv) or callable(env)):
        raise UserError("env must be a VectorEnv, or a function that makes one env, such as lambda: MyEnv()")
    named = env is None or "env_id" in given.chosen()
    resolved = resolve(given, use_presets=named)
    args, resumed = resolved.args, resolved.checkpoint
    if resumed and resumed["env_from_python"] and env is None:
        raise UserError("this run's env came from Python: resume it with train(Args(resume=...), env=...)")
    if not named and not resumed:
        args.env_id = type(env.unwrapped).__name__ if isinstance(env, VectorEnv) else "custom-env"
    progress.quiet = args.quiet or ranks.rank > 0

    def seed(stream: int) -> int:
        return derived_seed(args.seed, stream, ranks.rank, resumed["counters"]["step"] if resumed else 0)

    device, threads = choose_device(args.device, args.cuda, progress.say), args.threads or machine.cores()
    capture = Capturer(choose_runner(args.runner, device), threads, progress.say)
    stack.callback(capture.close)
    stack.enter_context(torch_settings(args.tf32))
    stack.enter_context(ranks.joined(device))
    seed_everything(seed(GLOBAL))
    if isinstance(env, VectorEnv):
        envs, copies = ready_envs(args, env), None
    else:
        _refuse_unless_it_fits(args.num_steps, args.num_envs, 0, device)  # before making that many envs
        copies = env_config(args, env)
        envs = make_envs(
            copies, args.num_envs, args.vector, seed(ENVS), str(device), has_callback, threads=args.threads
        )
        stack.enter_context(closing(envs.vector_env))
    if envs.backend == "godot":
        if args.eval_every or args.capture_video:
            raise UserError("a Godot game has no spare envs for --eval-every or --capture-video: leave them out")
        copies = None
    args.num_envs = envs.vector_env.num_envs
    parts = parts_of(envs.vector_env.single_observation_space, "observation")
    if has_images := any(image_layout(part.space) for part in parts):
        vars(args).update(resolved.for_images)
    torch.default_generator.manual_seed(derived_seed(args.seed, WEIGHTS))
    lines = notes(
        args,
        resolved,
        has_images,
        continuous_actions=any(not group.options for group in action_groups(envs.vector_env.single_action_space)),
    )
    return Setup(
        created, args, resolved.first_settings, lines, resumed, device, threads, ranks, capture, env, envs, copies, seed
    )


def rollout_length(setup: Setup, whole_episodes: bool) -> int:
    args = setup.args
    if whole_episodes and not setup.envs.time_limit:
        raise UserError(
            f"whole-episode returns need a time limit and {args.env_id} has none: pass --max-episode-steps, or use GAE"
        )
    length: Any = setup.envs.time_limit if whole_episodes else args.num_steps
    if args.num_minibatches > (steps := length * args.num_envs):
        raise UserError(
            f"--num-minibatches {args.num_minibatches} is more than the {steps} steps of a rollout: lower it"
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
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else machine.memory_bytes()
    if needed > free:
        raise UserError(
            f"a rollout of {num_envs:,} envs by {length:,} steps needs {needed / 2**30:,.1f} GiB and "
            f"{free / 2**30:,.1f} GiB are free: lower --num-envs or --num-steps"
        )


def env_config(args: RunArgs, factory: Callable[[], Any] | None = None) -> EnvConfig:
    return EnvConfig(**{name: getattr(args, name) for name in ENV_SETTINGS}, factory=factory)


def ready_envs(args: RunArgs, envs: VectorEnv) -> Envs:
    untouched = type(args)()  # type: ignore[call-arg]
    for name in ("env_kwargs", "wrappers", "frame_stack", "obs_keys", "vector", "eval_every", "capture_video"):
        if getattr(args, name) != getattr(untouched, name):
            raise UserError(f"{flag(name)} cannot apply to a ready VectorEnv: pass a function that makes one env")
    specs = [env.spec for env in getattr(envs.unwrapped, "envs", [])] or [envs.spec]
    limits = [spec and spec.max_episode_steps or 0 for spec in specs]
    time_limit = max(limits) if all(limits) else None
    if args.max_episode_steps and args.max_episode_steps != time_limit:
        raise UserError("--max-episode-steps cannot apply to a ready VectorEnv: give its envs a TimeLimit")
    return Envs(envs, "given", time_limit)


def refuse_other_space(name: str, saved: gym.Space, found: gym.Space, exact: bool) -> None:
    """Unless `exact`, bounds may differ, as they do between variants of an env."""
    alike = type(saved) is type(found) and saved.shape == found.shape
    fits = saved == found if exact else alike and gym.spaces.flatdim(saved) == gym.spaces.flatdim(found)
    # Dict spaces compare equal whatever the order of their keys, which is the order of the network's inputs and heads.
    if not fits or [part.path for part in parts_of(saved, name)] != [part.path for part in parts_of(found, name)]:
        message = f"the checkpoint's {name} is {saved} but the env's is {found}: use the env that it was trained on"
        raise UserError(" ".join(message.split()))
