"""The matrix products of one MLP's forward and backward pass: in a library, or in a captured function."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from a2c_runtime.capture import Capturer
from benchmarks.peers.matmul import product_session


def call_time(library: str, sizes: Sequence[int], rows: int, seconds: float) -> dict[str, float]:
    from threadpoolctl import threadpool_limits

    torch.set_num_threads(1)
    call = _captured(sizes, rows) if library == "a2c-vec" else _bare(library, sizes, rows)
    with threadpool_limits(1):
        call()
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            call()
            count += 1
    return {"microseconds": elapsed / count * 1e6}


def _captured(sizes: Sequence[int], rows: int) -> Callable[[], Any]:
    """With its activations and biases, which the libraries are spared."""
    layers = [layer for pair in pairwise(sizes) for layer in (torch.nn.Linear(*pair), torch.nn.Tanh())]
    network, x = torch.nn.Sequential(*layers), torch.randn(rows, sizes[0])
    gradient = Capturer("onnx")(lambda x: torch.autograd.grad(network(x).square().sum(), [*network.parameters()]))
    return lambda: gradient(x)


def _bare(library: str, sizes: Sequence[int], rows: int) -> Callable[[], Any]:
    shapes = [shape for n, m in pairwise(sizes) for shape in ((rows, n, m), (n, rows, m), (rows, m, n))]
    del shapes[2]  # the input needs no gradient
    arrays = [[np.ones(shape, np.float32) for shape in ((r, k), (k, c), (r, c))] for r, k, c in shapes]
    if library == "ONNX Runtime":
        session = product_session()
        return lambda: [session.run(None, {"x": x, "w": w}) for x, w, _ in arrays]
    if library == "NumPy":
        return lambda: [np.matmul(x, w, out=y) for x, w, y in arrays]
    tensors = [[*map(torch.from_numpy, three)] for three in arrays]
    return lambda: [torch.mm(x, w, out=y) for x, w, y in tensors]
