"""The numbers in the envs' `info`: as tensors for the step function, and as means for the log."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c_runtime.capture.effects import FixedEffect, unrecorded
from a2c_runtime.envs.buffers import Mirrored, to_numpy
from a2c_runtime.envs.episodes import Episodes
from a2c_runtime.errors import UserError


class Info:
    """`info[key]` has a float32 for each env, from its last step. It is 0 where that step was not valid."""

    def __init__(self, reader: "InfoReader", device: torch.device) -> None:
        self._reader, self._device, self._read = reader, device, dict[tuple[str, float | None], Tensor]()

    def __getitem__(self, key: str) -> Tensor:
        return self._once(key, None)

    def get(self, key: str, default: float = 0.0) -> Tensor:
        """For a number that some steps leave out."""
        return self._once(key, float(default))

    def _once(self, key: str, default: float | None) -> Tensor:
        """An effect that a step has twice cannot be linked, or run ahead."""
        if (key, default) not in self._read:
            self._read[key, default] = self._reader.read(key, default)
        return self._read[key, default].to(self._device, copy=True)


class InfoReader:
    def __init__(self, envs: Any, env_name: str, same_step: bool, valid: Any, place: tuple[torch.device, bool]) -> None:
        self._envs, self._name, self._same_step, self._valid, self._place = envs, env_name, same_step, valid, place
        self._reads: dict[tuple[str, float | None], FixedEffect] = {}
        self._forwarded: set[str] = set()
        self.linked: Any = None  # the envs' LinkedSteps, if machine code can step them
        self.scout: Any = None  # their PoolScout, if they can run ahead
        self.columns: dict[str, Tensor] | None = None  # the numbers, if a graph holds the envs' step
        self.latest: dict[str, Any] = {}
        self.ended: Any = False

    def read(self, key: str, default: float | None) -> Tensor:
        if self.columns is not None:
            return self._column(self.columns, key, default)
        if (key, default) not in self._reads:
            with unrecorded():  # a key is first read while the step function is being recorded
                values = Mirrored((len(self._valid),), torch.float32, *self._place)
            fill = partial(self._fill, key, default, values)
            self._reads[key, default] = FixedEffect(f"info[{key!r}]", [], [values.tensor], fill)
            if self.scout:
                self.scout.take_on(self._reads[key, default], (key, default))
            if self.linked:
                self._reads[key, default].native = self.linked.info_reader(key, values.array)
        return self._reads[key, default]()[0]

    def _column(self, columns: dict[str, Tensor], key: str, default: float | None) -> Tensor:
        if key not in columns and default is None:
            raise self._missing(key, list(columns))
        return torch.where(self._valid, columns.get(key, default), 0).float()  # type: ignore[arg-type]

    def _missing(self, key: str, keys: Sequence[str]) -> UserError:
        return UserError(
            f"{self._name} gave no info[{key!r}] on a step, where its keys were {sorted(keys)}: "
            f"if it comes only now and then, read it with info.get({key!r}, 0.0)"
        )

    def _fill(self, key: str, default: float | None, values: Mirrored) -> None:
        if key not in self._forwarded and hasattr(self._envs, "forward_info"):
            self._forwarded.add(key)
            self.latest = self.latest | self._envs.forward_info(key)
        sources = [(self.latest, self._valid)]
        if self._same_step:
            sources = [
                (self.latest, self._valid & ~self.ended),
                (self.latest.get("final_info", {}), self._valid & self.ended),
            ]
        values.array[...] = 0
        for info, rows in sources:
            given = rows & info.get(f"_{key}", key in info)
            if key in info:
                numbers = info[key]
                is_tensor = isinstance(numbers, Tensor)
                numbers = numbers.reshape(len(rows)) if is_tensor else _numbers(info, key, len(rows), self._name)
                values.array[...] = (torch if isinstance(given, Tensor) else np).where(given, numbers, values.array)
            if default is not None:
                values.array[rows & ~given] = default
            elif (key not in info or f"_{key}" in info) and (rows & ~given).any():
                keys = self._envs.info_keys() if hasattr(self._envs, "info_keys") else [k for k in info if k[0] != "_"]
                raise self._missing(key, keys)
        if values.host.is_cpu and not values.host.isfinite().all():
            raise UserError(f"{self._name} gave a NaN or infinite info[{key!r}]")
        values.upload()


def _numbers(info: dict[str, Any], key: str, count: int, env_name: str) -> np.ndarray:
    try:
        return to_numpy(info[key]).astype(float).reshape(count)
    except (TypeError, ValueError) as error:
        raise UserError(f"{env_name} does not give one number under info[{key!r}]") from error


@dataclass
class InfoLog:
    """The keys that --log-info names, over steps and over episodes' last steps."""

    keys: Sequence[str]
    episodes: Episodes
    env_name: str
    same_step: bool

    def note(self, live: np.ndarray, ended: np.ndarray, info: dict[str, Any]) -> None:
        if self.same_step:
            self._note(info, live & ~ended, ended)
            self._note(info.get("final_info", {}), live & ended, ended)
        else:
            self._note(info, live, ended)

    def _note(self, info: dict[str, Any], counted: np.ndarray, ended: np.ndarray) -> None:
        for key in filter(info.__contains__, self.keys):
            values = _numbers(info, key, len(counted), self.env_name)
            given = counted & to_numpy(info.get(f"_{key}", True))
            for name, rows in (f"info/{key}", given), (f"info/{key}_at_end", given & ended):
                self.episodes.note(name, values[rows].sum(), int(rows.sum()))
