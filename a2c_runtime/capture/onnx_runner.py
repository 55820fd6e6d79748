"""Replay a recorded program as an ONNX graph, on the tensors' own memory: compiled, or in ONNX Runtime."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from a2c_runtime.capture.cache import cached
from a2c_runtime.capture.compiler.machine_code import compiled
from a2c_runtime.capture.recording import NotCapturable, Program


class OnnxGraph:
    def __init__(self, program: Program) -> None:
        def translate() -> bytes:
            from a2c_runtime.capture import onnx_graph  # imports onnx, which a warm start does without

            return onnx_graph.translate(program)

        outside = {x.data_ptr(): n for n, x in enumerate(program.inputs.values()) if isinstance(x, Tensor)}
        overwritten = [outside.get(tensor.data_ptr()) for tensor in program.written]
        key = f"{program.fingerprint()} {overwritten}"
        try:
            self.engine: Any = compiled(key, lambda: cached(key, translate), overwritten)
            self.is_compiled = self.engine is not None
            if not self.is_compiled:
                self.engine = _Session(cached(key, translate))
        except NotCapturable:
            raise
        except Exception as error:
            raise NotCapturable(f"it has no ONNX form ({str(error).splitlines()[0]})") from error

    def bind(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], written: Sequence[Tensor]
    ) -> Callable[[], None]:
        dense = [tensor.contiguous() for tensor in inputs]
        # ONNX Runtime would overwrite an input while it is still being read.
        staged = [t if self.is_compiled and t.is_contiguous() else torch.empty(t.shape, dtype=t.dtype) for t in written]
        before = [(copy.numpy(), own.numpy()) for copy, own in zip(dense, inputs, strict=True) if copy is not own]
        after = [(own.numpy(), copy.numpy()) for copy, own in zip(staged, written, strict=True) if copy is not own]
        run = self.engine.bind(dense, [*outputs, *staged])
        if not before and not after:
            return run

        def run_and_copy() -> None:
            for target, source in before:
                target[...] = source
            run()
            for target, source in after:
                target[...] = source

        return run_and_copy


class _Session:
    def __init__(self, model: bytes) -> None:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.intra_op_num_threads = 1  # work is spread over threads as tiles
        options.log_severity_level = 4
        self.session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        binding, run = self.session.io_binding(), self.session.run_with_iobinding
        for prefix, attach, tensors in ("i", binding.bind_input, inputs), ("o", binding.bind_output, outputs):
            for n, tensor in enumerate(tensors):
                attach(f"{prefix}{n}", "cpu", 0, tensor.numpy().dtype, list(tensor.shape), tensor.data_ptr())
        return lambda _alive=(inputs, outputs): run(binding)  # type: ignore[misc]  # the binding holds bare pointers
