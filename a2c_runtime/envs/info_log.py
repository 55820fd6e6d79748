"""The numbers in the envs' `info` that --log-info names, as means over steps and over episodes' last steps."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from a2c_runtime.envs.buffers import to_numpy
from a2c_runtime.envs.episodes import Episodes
from a2c_runtime.errors import UserError


@dataclass
class InfoLog:
    keys: tuple[str, ...]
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
            try:
                values = to_numpy(info[key]).astype(float).reshape(len(counted))
            except (TypeError, ValueError) as error:
                raise UserError(f"--log-info {key}: {self.env_name} does not give one number under that key") from error
            given = counted & to_numpy(info.get(f"_{key}", True))
            for name, rows in (f"info/{key}", given), (f"info/{key}_at_end", given & ended):
                self.episodes.note(name, values[rows].sum(), int(rows.sum()))
