"""Write a trained policy as one ONNX file, from raw observations to greedy actions."""

import argparse
import contextlib
import logging
import math
import warnings
from collections import Counter
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor
from torch.distributions import Distribution

from a2c_runtime.base.files import write_atomically
from a2c_runtime.errors import UserError, require
from a2c_runtime.policy.policy import Policy
from a2c_tools.export_check import check, example_inputs
from a2c_tools.export_memory_check import check_over_steps
from a2c_tools.export_signatures import FORMATS, Signature
from a2c_tools.script import SCRIPT_HELP, load_trained

OPSET, IR_VERSION = 18, 8  # what ONNX Runtime 1.15, which the Godot plugin ships, can load


def export(
    policy: Policy, output: str | PathLike, format: str = "onnx", value: bool = False, action_mask: bool = False
) -> Path:
    """Write `policy` to `output`, once ONNX Runtime has been seen to agree with PyTorch on it."""
    path = Path(output)
    if format not in FORMATS:
        raise UserError(f"--format must be one of {', '.join(FORMATS)}, not {format!r}")
    if path.suffix != ".onnx":  # which also keeps a checkpoint from being overwritten
        raise UserError(f"--output must end in .onnx, and {path} does not")
    if not path.parent.is_dir():
        raise UserError(f"cannot write {path}: create the folder {path.parent} first")
    for package in ("onnx", "onnxscript", "onnxruntime"):
        require(package, "export")
    action_mask = action_mask or (policy.was_masked and format == "onnx")  # or it could choose forbidden actions
    signature = FORMATS[format](policy.agent, value, action_mask).eval()
    [(name, uses)] = Counter([*(port.name for port in signature.inputs), *signature.outputs]).most_common(1)
    if uses > 1:
        raise UserError(f"two of the model's inputs and outputs would be named {name!r}: rename that key in the env")
    inputs = example_inputs(signature)
    model = _translate(signature, inputs)
    check(model, signature, inputs)
    if policy.memory_size:
        check_over_steps(model, signature, inputs)
    try:
        write_atomically(path, model)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Choose another --output") from error
    return path


def _translate(signature: Signature, inputs: list[Tensor]) -> bytes:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass

    batch = torch.export.Dim("batch")
    try:
        with _quietly(), _without_validation():
            # Not through torch.onnx.export alone, which would fall back to a fixed batch size without a word.
            examples = tuple(rows[:3].clone() for rows in inputs)
            traced = torch.export.export(signature, examples, dynamic_shapes=(tuple({0: batch} for _ in examples),))
            program = torch.onnx.export(
                traced,
                input_names=[port.name for port in signature.inputs],
                output_names=signature.outputs,
                dynamic_shapes=[{0: "batch"} for _ in examples],
                opset_version=OPSET,
                verbose=False,
            )
    except RuntimeError as error:
        raise UserError(
            "PyTorch cannot export this network for any batch size: write x.shape[0] for len(x), and do not branch on "
            f"a tensor's values. A2C_VEC_TRACEBACK=1 shows more than this: {str(error).splitlines()[0]}"
        ) from error
    assert program
    model = program.model
    NameFixPass()(model)  # an observation key such as "linear" may also name one of the exporter's own values
    ClearMetadataAndDocStringPass()(model)  # stack traces, with the paths of the user's files
    for value in (*model.graph.inputs, *model.graph.outputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
    model.ir_version = IR_VERSION
    return program.model_proto.SerializeToString()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and of optional packages that a policy has no use for."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


@contextlib.contextmanager
def _without_validation() -> Iterator[None]:
    """torch.distributions check their arguments by branching on values, which an ONNX file cannot do."""
    previous = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(previous)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("a2c-tools export", description=__doc__)
    add = parser.add_argument
    add("run", metavar="RUN_DIR", help="a run folder, or a checkpoint such as its best.pt")
    add("--output", metavar="FILE", help="the .onnx file to write (default: policy.onnx beside the checkpoint)")
    add("--format", choices=FORMATS, default="onnx", help="godot has the signature that Godot RL Agents loads")
    add("--value", action="store_true", help="add the critic's value as an output")
    add("--action-mask", action="store_true", help="add an input for the env's info['action_mask']")
    add("--script", metavar="FILE", help=SCRIPT_HELP)
    options = parser.parse_args(argv)
    policy, run = load_trained(options.run, options.script), Path(options.run)
    output = options.output or (run if run.is_dir() else run.parent) / "policy.onnx"
    path = export(policy, output, options.format, options.value, options.action_mask)
    print(f"wrote {path}, {math.ceil(path.stat().st_size / 1000):,} kB, checked against the PyTorch policy")
    session = require("onnxruntime", "export").InferenceSession(path, providers=["CPUExecutionProvider"])
    for role, ports in (("input ", session.get_inputs()), ("output", session.get_outputs())):
        for port in ports:
            print(f"  {role}  {port.name}: {port.type} [{', '.join(map(str, port.shape))}]")
    if policy.memory_size:
        print("state is zeros at the start of an episode, and after that the last step's next_state")
    if policy.observation_statistics:
        print("its input is what NormalizeObservation gave the agent: see observation_statistics in docs/runs.md")
    if policy.args.wrappers or policy.args.frame_stack > 1:
        print("its input is what --wrappers and --frame-stack gave the agent: they are not in the file")
