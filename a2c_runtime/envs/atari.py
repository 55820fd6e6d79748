"""The standard Atari preprocessing, for one game and for the vector classes of ale-py and EnvPool."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from a2c_runtime.envs.config import EnvConfig
from a2c_runtime.errors import require

FRAME_SKIP = 4
FRAME_STACK = 4
NOOP_MAX = 30


def is_game(spec: EnvSpec, config: EnvConfig) -> bool:
    """Whether this is an Atari game seen through its screen. Naming an `obs_type` asks for the raw env."""
    return spec.entry_point == "ale_py.env:AtariEnv" and "obs_type" not in spec.kwargs | config.env_kwargs


def frames(config: EnvConfig) -> int:
    return config.frame_stack if config.frame_stack > 1 else FRAME_STACK


def make_game(spec: EnvSpec, kwargs: dict[str, Any]) -> gym.Env:
    require("cv2", "atari")
    _silence()
    every_frame: dict[str, Any] = kwargs | {"frameskip": 1}
    env = gym.make(spec, **every_frame)
    return gym.wrappers.AtariPreprocessing(env, noop_max=NOOP_MAX, frame_skip=kwargs.get("frameskip", FRAME_SKIP))


def vector_kwargs(config: EnvConfig, threads: int) -> dict[str, Any]:
    """What makes AtariVectorEnv play the game that `make_game` does."""
    _silence()
    kwargs = {
        "frameskip": FRAME_SKIP,
        "stack_num": frames(config),
        "noop_max": NOOP_MAX,
        "use_fire_reset": False,
        "reward_clipping": False,
        "num_threads": threads,
    }
    if config.max_episode_steps:
        kwargs["max_num_frames_per_episode"] = config.max_episode_steps * _frame_skip(config)
    return kwargs | config.env_kwargs


def envpool_kwargs(spec: EnvSpec, config: EnvConfig) -> dict[str, Any]:
    """The same for EnvPool."""
    kwargs = {
        "frame_skip": _frame_skip(config),
        "stack_num": frames(config),
        "noop_max": NOOP_MAX,
        "use_fire_reset": False,
        "reward_clip": False,
        "episodic_life": False,
        "repeat_action_probability": spec.kwargs["repeat_action_probability"],
        "max_episode_steps": config.max_episode_steps
        or spec.kwargs["max_num_frames_per_episode"] // _frame_skip(config),
    }
    return kwargs | {name: value for name, value in config.env_kwargs.items() if name != "frameskip"}


def _frame_skip(config: EnvConfig) -> int:
    return config.env_kwargs.get("frameskip", FRAME_SKIP)


def _silence() -> None:
    ale = require("ale_py", "atari")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
