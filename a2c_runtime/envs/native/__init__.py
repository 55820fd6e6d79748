"""Envs written as plain functions for one env, which Numba compiles over a batch."""

from a2c_runtime.envs.native.distributions import (
    bernoulli,
    beta,
    binomial,
    choice,
    exponential,
    gamma,
    geometric,
    lognormal,
    negative_binomial,
    poisson,
    shuffle,
    triangular,
    weibull,
)
from a2c_runtime.envs.native.physics import Physics, register
from a2c_runtime.envs.native.rng import integer, normal, uniform

__all__ = [
    "Physics",
    "bernoulli",
    "beta",
    "binomial",
    "choice",
    "exponential",
    "gamma",
    "geometric",
    "integer",
    "lognormal",
    "negative_binomial",
    "normal",
    "poisson",
    "register",
    "shuffle",
    "triangular",
    "uniform",
    "weibull",
]
