"""Hold an ONNX model to the PyTorch module that it was made from."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from a2c_runtime.errors import UserError, require
from a2c_runtime.spaces import choices
from a2c_tools.export_signatures import Signature

ROWS, FEWEST_ROWS, MOST_ELEMENTS = 1000, 8, 2**23  # large images get fewer rows
WIDEST_SAMPLED_BOX = 1e6  # wider bounds say little about where observations lie
TOLERANCE = 1e-3  # of an output's range
ROUNDED_SHARE = 0.005  # of integers may differ, since a near tie can fall either way


def example_inputs(signature: Signature) -> list[Tensor]:
    """A batch for each input, spread as the observations were in training where the normaliser knows that."""
    observations, generator = signature.agent.observations, np.random.default_rng(0)
    rows = int(np.clip(MOST_ELEMENTS // sum(math.prod(port.shape) for port in signature.inputs), FEWEST_ROWS, ROWS))
    batches = [_anywhere_in(part.space, rows, generator) for part in signature.parts]
    if (seen := observations.standardiser) and seen.count:
        usual = generator.normal(seen.mean.numpy(), seen.variance.sqrt().numpy(), (rows, len(seen.mean)))
        ends = np.cumsum([batches[n].shape[1] for n in observations.boxes])
        for n, columns in zip(observations.boxes, np.split(usual, ends[:-1], 1), strict=True):
            if signature.parts[n].space.dtype.kind == "f":
                batches[n] = columns
    batches += [generator.random((rows, *port.shape)) < 0.7 for port in signature.inputs[len(batches) :]]
    return [
        torch.from_numpy(batch).reshape(rows, *port.shape).to(port.dtype)
        for batch, port in zip(batches, signature.inputs, strict=True)
    ]


def check(model: bytes, signature: Signature, inputs: list[Tensor]) -> None:
    onnxruntime = require("onnxruntime", "export")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised too
    for rows in (slice(None), slice(1)):
        feed = {port.name: batch[rows].numpy() for port, batch in zip(signature.inputs, inputs, strict=True)}
        try:
            results = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(
                signature.outputs, feed
            )
        except Exception as error:  # ONNX Runtime's errors have no narrower base
            reason = " ".join(str(error).split())
            raise UserError(f"ONNX Runtime cannot run this network, so nothing was written: {reason}") from error
        with torch.no_grad():
            wanted = signature(*(batch[rows] for batch in inputs))
        for name, got, expected in zip(signature.outputs, results, wanted, strict=True):
            if not _agree(got, expected.numpy()):
                raise UserError(
                    f"the ONNX model's {name!r} differs from the PyTorch policy's, so nothing was written: the network "
                    "must give finite outputs, with no random numbers and no state kept between calls"
                )


def _agree(got: np.ndarray, expected: np.ndarray) -> bool:
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return False
    share = 0 if expected.dtype in (np.float32, np.float64) else ROUNDED_SHARE
    got, expected = got.astype(float), expected.astype(float)
    close = np.isclose(got, expected, rtol=1e-5, atol=TOLERANCE * np.ptp(expected) + 1e-5)
    return bool(np.isfinite(got).all() and (~close).mean() <= share)


def _anywhere_in(space: Any, rows: int, generator: np.random.Generator) -> np.ndarray:
    size = rows, math.prod(space.shape)
    if not isinstance(space, spaces.Box):
        first, count = choices(space)
        return first + generator.integers(count, size=size)
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    bounded = np.maximum(abs(low), abs(high)) <= WIDEST_SAMPLED_BOX
    values = generator.uniform(np.where(bounded, low, -3), np.where(bounded, high, 3), size).clip(low, high)
    return values if space.dtype.kind == "f" else values.round()
