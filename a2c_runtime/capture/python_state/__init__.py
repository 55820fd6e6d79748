"""Keep a replay from going stale: what a function reaches in Python is watched, or is a reason to run eagerly."""

from a2c_runtime.capture.python_state.likeness import Likeness
from a2c_runtime.capture.python_state.origins import user_line
from a2c_runtime.capture.python_state.places import Place
from a2c_runtime.capture.python_state.tensors import tensor_test
from a2c_runtime.capture.python_state.watch import Watch, paused

__all__ = ["Likeness", "Place", "Watch", "paused", "tensor_test", "user_line"]
