"""Checkpoint files: tensors, numbers and strings only, written atomically. See docs/runs.md for the format."""

import io
import zipfile
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from a2c_runtime.base.files import write_atomically
from a2c_runtime.errors import UserError
from a2c_runtime.store import format_1
from a2c_runtime.store.states import set_attributes

FORMAT = 2
CHECKPOINT, BEST = "checkpoint.pt", "best.pt"
KEPT_AGENT, KEPT_OPTIMIZER = "run.agent", "run.optimizer"  # in "kept"; no keyword of run.keep has a dot


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    data = io.BytesIO()
    torch.save({"format": FORMAT, **content}, data)
    try:
        write_atomically(path, data.getvalue(), durable=True)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Any earlier checkpoint there is intact") from error


def read_checkpoint(source: str | PathLike) -> dict[str, Any]:
    """`source` is a run folder or a checkpoint file."""
    path = Path(source, CHECKPOINT) if Path(source).is_dir() else Path(source)
    try:
        data = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Name a run folder or a checkpoint") from error
    try:
        if damaged := zipfile.ZipFile(data).testzip():  # torch.load skips the checksums
            raise zipfile.BadZipFile(damaged)
        data.seek(0)
        content = torch.load(data, map_location="cpu", weights_only=True)
        version = int(content["format"])
    except Exception as error:  # damage can surface as almost any error of zipfile, zlib, pickle or torch
        raise UserError(f"{path} is truncated, damaged or not an a2c-vec checkpoint: restore it from a copy") from error
    if version > FORMAT:
        raise UserError(f"{path} has format {version} and this a2c-vec reads up to {FORMAT}: upgrade a2c-vec")
    return {"kept": {}} | content  # which format 1 lacks


def architecture(agent: nn.Module) -> list[str]:
    """The agent's layers by kind. Weights alone would fit a copy whose tanh had become ReLU."""
    return [f"{name}: {type(layer).__name__}" for name, layer in agent.named_modules()]


def load_weights(agent: nn.Module, checkpoint: dict[str, Any]) -> None:
    saved, layers = checkpoint["agent"], checkpoint["architecture"]
    if checkpoint["format"] == 1:
        saved, layers = format_1.upgraded(checkpoint, agent)
    shapes = [{name: tensor.shape for name, tensor in state.items()} for state in (agent.state_dict(), saved)]
    differing = sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()})
    differing += sorted(set(architecture(agent)) ^ set(layers))
    if differing:
        raise UserError(
            f"the checkpoint is of another network (first difference: {differing[0]}): use the script "
            f"({checkpoint['script']}), the network and the settings that trained it, as its config.json has them"
        )
    agent.load_state_dict(saved)


def load_attributes(agent: nn.Module, checkpoint: dict[str, Any]) -> None:
    """What state_dict leaves out of its layers, as training left it."""
    try:
        set_attributes(agent, checkpoint["kept"].get(KEPT_AGENT, {}).get("attributes", {}))
    except ValueError as error:
        raise UserError(f"an attribute of the checkpoint's network does not fit this one: {error}") from error
