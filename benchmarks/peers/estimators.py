"""Other ways to compute GAE on [T, N] tensors, and the timing of one call."""

import functools
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

GAMMA, LAMBDA = 0.99, 0.95


def torch_loop(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lam: float,
) -> Tensor:
    advantages = rewards + gamma * next_values * ~terminated - values
    rows, decays = advantages.unbind(), (gamma * lam * ~(terminated | truncated)).unbind()
    for t in reversed(range(len(rows) - 1)):
        rows[t].addcmul_(decays[t], rows[t + 1])
    return advantages


def numpy_loop(*tensors: Tensor, gamma: float, lam: float) -> Tensor:
    rewards, values, next_values, terminated, truncated = (tensor.numpy() for tensor in tensors)
    advantages = rewards + gamma * next_values * ~terminated - values
    decays = np.float32(gamma * lam) * ~(terminated | truncated)
    later = advantages[-1]
    for row, decay in zip(advantages[-2::-1], decays[-2::-1], strict=True):
        row += decay * later
        later = row
    return torch.from_numpy(advantages)


def rollout(steps: int, envs: int, device: str) -> list[Tensor]:
    """Random rewards, values and next values, with episodes of about 100 steps."""
    torch.manual_seed(0)
    return [*torch.randn(3, steps, envs, device=device), *(torch.rand(2, steps, envs, device=device) < 0.005)]


def prepare(method: str, tensors: list[Tensor]) -> Callable[[], Tensor]:
    """A call that returns [T, N] advantages. Putting the inputs in a method's own layout is not part of it."""
    if method.startswith("torchrl"):
        from torchrl.objectives.value import functional

        looped = method == "torchrl-loop"
        estimate = (
            functional.generalized_advantage_estimate if looped else functional.vec_generalized_advantage_estimate
        )
        rewards, values, next_values, terminated, truncated = (x.T[..., None].contiguous() for x in tensors)
        gamma, lam = torch.tensor([GAMMA, LAMBDA], device=rewards.device)
        done = terminated | truncated
        return lambda: estimate(gamma, lam, values, next_values, rewards, done, terminated)[0][..., 0].T
    import gae

    methods: dict[str, Callable[..., Tensor]] = {"a2c-vec": gae.gae, "torch": torch_loop, "numpy": numpy_loop}
    return functools.partial(methods[method], *tensors, gamma=GAMMA, lam=LAMBDA)


def call_time(method: str, steps: int, envs: int, seconds: float, device: str, threads: int = 0) -> dict[str, float]:
    if threads:
        torch.set_num_threads(threads)
    call, synchronize = prepare(method, rollout(steps, envs, device)), torch.get_device_module(device).synchronize
    call()
    synchronize()
    calls, start = 0, time.perf_counter()
    while not calls or time.perf_counter() - start < seconds:
        call()
        calls += 1
    synchronize()
    return {"microseconds": 1e6 * (time.perf_counter() - start) / calls}
