"""Film a policy's episodes."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np

from a2c_runtime.envs import EnvConfig, make_env
from a2c_runtime.errors import UserError, require
from a2c_runtime.policy.evaluation import play
from a2c_runtime.policy.policy import Policy

MOST_FRAMES = 3000  # of one episode


@contextlib.contextmanager
def drawing_env(config: EnvConfig, mode: str) -> Iterator[gym.Env]:
    """An env that has shown that it can draw in this render mode."""
    # pygame would look for a screen even to draw off it, and complain where there is none.
    no_screen = mock.patch.dict(os.environ, {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"})
    with no_screen if mode == "rgb_array" else contextlib.nullcontext(), make_env(config, render_mode=mode) as env:
        if env.render_mode != mode:
            raise UserError(f"{config.env_id} does not draw: it must be made with render_mode={mode!r}")
        env.reset(seed=0)
        try:
            frame = env.render()
        except Exception as error:
            hint = 'pip install ".[video]"; for MuJoCo without a screen, set MUJOCO_GL=egl or osmesa'
            raise UserError(f"{config.env_id} cannot draw ({' '.join(str(error).split())}): try {hint}") from error
        if mode == "rgb_array" and np.asarray(frame).shape[2:] != (3,):
            raise UserError(f"{config.env_id} cannot be filmed: its render() must return an [H, W, 3] array")
        yield env


def refuse_unfilmable(config: EnvConfig) -> None:
    require("imageio_ffmpeg", "video")
    with drawing_env(config, "rgb_array"):
        pass


def film(policy: Policy, config: EnvConfig, path: Path, seed: int, max_steps: int, greedy: bool = True) -> None:
    """Write one episode as an MP4 file."""
    ffmpeg = require("imageio_ffmpeg", "video")
    with drawing_env(config, "rgb_array") as env:
        height, width, _ = np.asarray(env.render()).shape
        even_sides = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-preset", "veryfast", "-f", "mp4"]
        options = {"fps": env.metadata.get("render_fps") or 30, "macro_block_size": 1, "output_params": even_sides}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")  # ffmpeg would report a bad path only in its log
            with contextlib.closing(ffmpeg.write_frames(str(path.resolve()), (width, height), **options)) as writer:
                writer.send(None)
                for _ in play(policy, env, seed, min(max_steps, MOST_FRAMES), greedy):
                    writer.send(np.ascontiguousarray(env.render(), np.uint8))
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror or 'ffmpeg stopped'}") from error
