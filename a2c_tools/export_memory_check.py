"""Hold a recurrent ONNX model to its PyTorch module over several steps, each carrying its own state."""

import numpy as np
import torch
from torch import Tensor

from a2c_runtime.errors import UserError, require
from a2c_tools.export_check import TOLERANCE, check
from a2c_tools.export_signatures import Signature

STEPS, MOST_ROWS = 8, 64


def check_over_steps(model: bytes, signature: Signature, inputs: list[Tensor]) -> None:
    """The state is the last of `inputs`, and the last output."""
    session = require("onnxruntime", "export").InferenceSession(model, providers=["CPUExecutionProvider"])
    *ports, state = signature.inputs
    expected = torch.zeros_like(inputs[-1][:MOST_ROWS])
    got = expected.numpy()
    for step in range(STEPS):
        batches = [batch.roll(step, 0)[:MOST_ROWS] for batch in inputs[:-1]]
        feed = {port.name: batch.numpy() for port, batch in zip(ports, batches, strict=True)}
        [got] = session.run(signature.outputs[-1:], feed | {state.name: got})
        with torch.no_grad():
            expected = signature(*batches, expected)[-1]
        if not np.allclose(got, expected.numpy(), rtol=1e-5, atol=TOLERANCE * np.ptp(expected.numpy()) + 1e-5):
            raise UserError(
                f"the ONNX model's state differs from the PyTorch policy's at step {step + 1}, so nothing was written: "
                "the network must give finite outputs, with no random numbers and no state but its memory"
            )
    check(model, signature, [*batches, expected])  # every output, from a state that an episode can reach
