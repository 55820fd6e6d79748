"""Only the width x width matrix products of training, at a size that stays in cache: the ceiling for wide networks."""

from collections.abc import Callable

import numpy as np
import torch

from benchmarks.workload import KeepGoing, Workload

ROWS = 1024


def train(workload: Workload, keep_going: KeepGoing, library: str) -> None:
    # A sample costs one product to act, and 3 a network in each epoch. PPO needs the old values beforehand.
    products = 1 + 6 * workload.update_epochs + (workload.algo == "ppo")
    tensors = [torch.randn(rows, workload.width) for rows in (ROWS, workload.width, ROWS)]
    activations, weights, out = tensors if library == "torch" else [tensor.numpy() for tensor in tensors]
    matmul: Callable = torch.matmul if library == "torch" else np.matmul
    steps = 0
    while keep_going(steps):
        for _ in range(products):
            matmul(activations, weights, out=out)
        steps += ROWS
