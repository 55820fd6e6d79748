"""Choose the device and runner, and set torch's process-wide state for the length of a run."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from a2c_runtime.errors import UserError

CPU = torch.device("cpu")


def choose_device(name: str | None, cuda: bool, say: Callable[[str], None]) -> torch.device:
    if name is None and cuda and not torch.cuda.is_available():
        is_cpu_build = not torch.backends.cuda.is_built()
        cause = f"torch {torch.__version__} is built without CUDA" if is_cpu_build else "no GPU is available"
        say(f"--cuda: {cause}, so training on the CPU" + "; pytorch.org has builds for NVIDIA GPUs" * is_cpu_build)
        return torch.device("cpu")
    try:
        device = torch.device(name or ("cuda" if cuda else "cpu"))
        if gpu_module(device) and device.index is None:
            device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", "0")))
        torch.zeros(1, dtype=torch.float64, device=device).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"device {name or 'cuda'} cannot be used ({cause}): use --device cpu") from error
    if gpu := gpu_module(device):
        gpu.set_device(device)
    return device


def gpu_module(device: torch.device) -> Any:
    """torch.cuda, or the module of another device that has its interface. None if the device has no graphs."""
    module = getattr(torch, device.type, None)
    return module if hasattr(module, "CUDAGraph") else None


def choose_runner(runner: str, device: torch.device) -> str:
    fastest = "onnx" if device.type == "cpu" else "cuda-graph" if gpu_module(device) else "eager"
    if runner not in ("auto", "eager", fastest):
        raise UserError(f"--runner {runner} does not run on {device.type}: use --runner auto")
    return fastest if runner == "auto" else runner


def derived_seed(*words: int) -> int:
    """Unrelated seeds for neighbouring `words`. Envs add their index to it, so it leaves room below 2**31."""
    return int(np.random.SeedSequence(list(words)).generate_state(1)[0]) % (2**31 - 2**24)


def seed_everything(seed: int) -> None:
    """For dropout, and for envs that use the global generators."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@contextmanager
def torch_settings(tf32: bool) -> Iterator[None]:
    """One thread to begin with, as orthogonal initialisation gives other bits on more."""
    threads, precision = torch.get_num_threads(), torch.backends.cuda.matmul.fp32_precision
    torch.set_num_threads(1)
    if tf32:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        if tf32:
            torch.backends.cuda.matmul.fp32_precision = precision
