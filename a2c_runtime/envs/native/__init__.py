"""Envs written as two plain functions for one env, which Numba compiles over a batch."""

from a2c_runtime.envs.native.physics import Physics, register
from a2c_runtime.envs.native.rng import integer, normal, uniform

__all__ = ["Physics", "integer", "normal", "register", "uniform"]
