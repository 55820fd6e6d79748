"""Replay a recorded program in ONNX Runtime, on the tensors' own memory."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import onnxruntime as ort
import torch
from torch import Tensor

from a2c_runtime.capture.recording import NotCapturable, Program
from a2c_runtime.files import write_atomically
from a2c_runtime.machine import cache_dir

CACHED_GRAPHS = 2000


class OnnxGraph:
    def __init__(self, program: Program, threads: int) -> None:
        options = ort.SessionOptions()
        # Threads pay only for convolutions; dense layers are spread over threads as tiles.
        convolves = any("convolution" in str(node.op) for node in program.nodes)
        options.intra_op_num_threads = threads if convolves else 1
        options.add_session_config_entry("session.force_spinning_stop", "1")  # env workers need the cores
        options.log_severity_level = 4
        try:
            self.session = ort.InferenceSession(_model(program), options, providers=["CPUExecutionProvider"])
        except NotCapturable:
            raise
        except Exception as error:
            raise NotCapturable(f"it has no ONNX form ({str(error).splitlines()[0]})") from error

    def bind(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], written: Sequence[Tensor]
    ) -> Callable[[], None]:
        # An output bound over an input would be overwritten while it is still being read.
        staged = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in written]
        dense = [tensor.contiguous() for tensor in inputs]
        before = [
            (copy.numpy(), tensor.numpy()) for copy, tensor in zip(dense, inputs, strict=True) if copy is not tensor
        ]
        after = [(tensor.numpy(), copy.numpy()) for tensor, copy in zip(written, staged, strict=True)]
        binding = self.session.io_binding()
        for prefix, attach, tensors in (
            ("i", binding.bind_input, dense),
            ("o", binding.bind_output, [*outputs, *staged]),
        ):
            for n, tensor in enumerate(tensors):
                attach(f"{prefix}{n}", "cpu", 0, tensor.numpy().dtype, list(tensor.shape), tensor.data_ptr())
        run = partial(self.session.run_with_iobinding, binding)
        run.memory = dense, outputs  # type: ignore[attr-defined]  # the binding holds bare pointers
        if not before and not after:
            return run

        def run_and_copy() -> None:
            for target, source in before:
                target[...] = source
            run()
            for target, source in after:
                target[...] = source

        return run_and_copy


def _model(program: Program) -> bytes:
    """The translated program, from the cache if an intact copy is there."""
    key = hashlib.sha256((program.fingerprint() + _versions()).encode()).hexdigest()
    path = cache_dir() / "graphs" / key
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == _seal(key, stored[32:]):
            return stored[32:]
    from a2c_runtime.capture.onnx_graph import translate  # imports onnx, which a warm start does without

    model = translate(program)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _seal(key, model) + model)
        if len(entries := list(path.parent.iterdir())) > CACHED_GRAPHS:
            for old in sorted(entries, key=os.path.getmtime)[: CACHED_GRAPHS // 2]:
                old.unlink()
    return model


def _seal(key: str, model: bytes) -> bytes:
    return hashlib.sha256(key.encode() + model).digest()


@cache
def _versions() -> str:
    translator = b"".join(Path(__file__).with_name(name).read_bytes() for name in ("onnx_graph.py", "onnx_ops.py"))
    return f"{torch.__version__} {ort.__version__} {hashlib.sha256(translator).hexdigest()}"
