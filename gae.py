"""Advantage estimators for batched rollouts.

This file can be copied out alone: it needs torch and NumPy, and uses Numba if it is installed.
Every argument is a [T, N] tensor (T steps of N envs), on any one device:

    rewards[t]      the reward for the action taken at step t
    values[t]       V of the observation that the action was taken in
    next_values[t]  V of the observation that it led to: the final one, where an episode ended
    terminated[t]   the episode ended and nothing follows, so next_values[t] is not used
    truncated[t]    the episode was cut short, so next_values[t] stands for the rest

Termination wins when both are set. No estimate reaches across the end of an episode, and all of
them bootstrap at the last row. Each returns advantages; add `values` to get the returns.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad


def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> Tensor:
    """Generalised advantage estimation: A[t] = delta[t] + gamma * lam * A[t + 1]."""
    _fraction("lam", lam)
    if _are_plain_cpu_floats(rewards, values, next_values) and (loop := _compiled_loop()):
        _check(rewards, values, next_values, terminated, truncated, gamma)
        arrays = [x.numpy() for x in (rewards, values, next_values, terminated.bool(), truncated.bool())]
        advantages, number = torch.empty(rewards.shape, dtype=rewards.dtype, device="cpu"), arrays[0].dtype.type
        loop(*arrays, number(gamma), number(gamma * lam), advantages.numpy())
        return advantages
    errors = td(rewards, values, next_values, terminated, truncated, gamma)
    return discounted_sum(errors, _discounts(terminated, truncated, gamma * lam, errors.dtype))


def td(
    rewards: Tensor, values: Tensor, next_values: Tensor, terminated: Tensor, truncated: Tensor, gamma: float = 0.99
) -> Tensor:
    """One-step error: delta[t] = r[t] + gamma * V'[t] - V[t]."""
    _check(rewards, values, next_values, terminated, truncated, gamma)
    return rewards + gamma * torch.where(terminated.bool(), 0.0, next_values) - values


def n_step(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float = 0.99,
    n: int = 5,
) -> Tensor:
    """A[t] = r[t] + ... + gamma^(n-1) * r[t+n-1] + gamma^n * V'[t+n-1] - V[t], shorter near an end.

    Computed as n errors that telescope, so within an episode next_values[t] must be values[t + 1].
    """
    errors = td(rewards, values, next_values, terminated, truncated, gamma)
    return discounted_sum(errors, _discounts(terminated, truncated, gamma, errors.dtype), window=n)


def monte_carlo(
    rewards: Tensor, values: Tensor, next_values: Tensor, terminated: Tensor, truncated: Tensor, gamma: float = 0.99
) -> Tensor:
    """The discounted return to the episode's end, less V[t]. Give it whole episodes to avoid any bootstrap."""
    return gae(rewards, values, next_values, terminated, truncated, gamma, lam=1.0)


def discounted_sum(terms: Tensor, discounts: Tensor, window: int | None = None) -> Tensor:
    """y[t] = terms[t] + discounts[t] * y[t + 1], over at most `window` terms.

    Each pass doubles the number of rows summed, so it takes log T tensor operations, not T.
    """
    _same_shape(terms=terms, discounts=discounts)
    if window is not None and window < 1:
        raise ValueError(f"the window must hold at least one step, not {window}")
    if window is None or window >= len(terms):
        window = 1 << (len(terms) - 1).bit_length()
    total = None
    for span in (1 << bit for bit in range(window.bit_length())):
        # Here terms[t] sums rows t .. t + span - 1, and discounts[t] is the product of their discounts.
        if window & span:
            total = terms if total is None else terms + discounts * _later(total, span)
        if 2 * span <= window:
            terms, discounts = terms + discounts * _later(terms, span), discounts * _later(discounts, span)
    assert total is not None
    return total


def _later(rows: Tensor, steps: int) -> Tensor:
    """rows[t + steps], and zero past the last row."""
    return pad(rows, (0, 0, -steps, steps))


def _discounts(terminated: Tensor, truncated: Tensor, gamma: float, dtype: torch.dtype) -> Tensor:
    return gamma * (~(terminated.bool() | truncated.bool())).to(dtype)


def _backward_loop(
    rewards: Any, values: Any, next_values: Any, terminated: Any, truncated: Any, gamma: Any, decay: Any, out: Any
) -> None:
    """GAE in one pass over memory. On a CPU, each of the tensor operations above costs about as much as all of this."""
    zero, later = gamma - gamma, np.zeros(out.shape[1], out.dtype)
    for t in np.arange(len(out))[::-1]:  # with a backward range, Numba's vector code is never entered
        for env in range(len(later)):
            bootstrap, following = gamma * next_values[t, env], decay * later[env]
            error = rewards[t, env] + (zero if terminated[t, env] else bootstrap) - values[t, env]
            out[t, env] = later[env] = error + (zero if terminated[t, env] | truncated[t, env] else following)


@cache
def _compiled_loop() -> Any:
    try:
        import numba
    except ImportError:
        return None
    return numba.njit(_backward_loop, nogil=True)


def _are_plain_cpu_floats(*tensors: Tensor) -> bool:
    """False wherever tensor operations are needed: under autograd, capture, tracing or torch.func."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.overrides.has_torch_function(tensors):
        return False
    dtype = tensors[0].dtype
    plain = all(x.is_cpu and x.dtype is dtype and not x.requires_grad for x in tensors)
    return plain and dtype in (torch.float32, torch.float64) and not torch._C._are_functorch_transforms_active()


def _check(
    rewards: Tensor, values: Tensor, next_values: Tensor, terminated: Tensor, truncated: Tensor, gamma: float
) -> None:
    _same_shape(rewards=rewards, values=values, next_values=next_values, terminated=terminated, truncated=truncated)
    _fraction("gamma", gamma)


def _fraction(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must lie between 0 and 1, not {value}")


def _same_shape(**tensors: Tensor) -> None:
    first, *others = tensors.values()
    if first.ndim != 2 or any(other.shape != first.shape for other in others):
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"expected one [T, N] shape, got {shapes}")
