"""The agents of one or more Godot games as a VectorEnv. docs/godot.md describes its use."""

import plistlib
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from a2c_runtime.envs.config import EnvConfig
from a2c_runtime.envs.godot.game import EXIT_SECONDS, Game
from a2c_runtime.envs.godot.spaces import MISFITS, Interface, is_image, read_interface, stack
from a2c_runtime.envs.tidy import one_number
from a2c_runtime.errors import UserError
from a2c_runtime.settings.schema import Count, Positive, Range, checked, flag, setting_types

EDITOR_PORT = 11008
GAME_SECONDS, EDITOR_SECONDS = 15.0, 600.0  # in the editor a person presses Play, and may stop at a breakpoint
Port = Annotated[int, Range(0, 65535, "from 0 to 65535")]
Seconds = Annotated[float, Range(1e-3, 1e6, "from 0.001 to 1,000,000 seconds")]


@dataclass(frozen=True)
class Options:
    """What --env-kwargs may set."""

    games: Annotated[int, Range(1, 1024, "at least 1 and at most 1,024")] = 1
    speedup: Positive | None = None
    action_repeat: Count | None = None
    headless: bool = True
    args: tuple[str, ...] = ()
    show_output: bool = False
    port: Port | None = None
    connect_timeout: Seconds | None = None
    step_timeout: Seconds | None = None
    planar_images: bool = False


LAUNCH_OPTIONS = ("games", "speedup", "action_repeat", "headless", "args", "show_output")


def make_godot_envs(config: EnvConfig, num_envs: int, seed: int) -> VectorEnv:
    """`num_envs` is not used: there is an env for each agent of each game."""
    for name in ("wrappers", "frame_stack", "max_episode_steps", "obs_keys"):
        if getattr(config, name) != getattr(EnvConfig, name):
            raise UserError(f"{flag(name)} cannot apply to a Godot game: make that change in its AIController")
    path = config.env_id.partition(":")[2]
    options = _options(config.env_kwargs)
    for name in () if path else LAUNCH_OPTIONS:
        if getattr(options, name) != getattr(Options, name):
            raise UserError(
                f"--env-kwargs {name} needs an exported game, --env-id godot:PATH: the editor uses the scene's settings"
            )
    return GodotEnvs(_executable(path) if path else None, options, seed, config.log_info)


class GodotEnvs(VectorEnv):
    """A game resets its agents itself, and reports every end as `done`, with no final observation."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, executable: Path | None, options: Options, seed: int, log_info: tuple[str, ...] = ()) -> None:
        self.games: list[Game] = []
        self._forwarded = log_info
        self._raw_infos: list[dict[str, Any]] = []
        try:
            self._interface = self._connect(executable, options, seed)
        except BaseException:
            self.close()
            raise
        agents, observations, actions = self._interface
        self.num_envs = agents * len(self.games)
        self.single_observation_space, self.single_action_space = observations, actions
        self.observation_space = batch_space(observations, self.num_envs)
        self.action_space = batch_space(actions, self.num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """A game takes its seed when it starts, so `seed` changes nothing."""
        for game in self.games:
            game.send("reset")
        columns = self._gather("reset")
        # The plugin keeps the reward and the done flag through a reset, and would report them with the next step.
        for method in ("zero_reward", "set_done_false"):
            for game in self.games:
                game.send("call", method=method)
            for game in self.games:
                game.receive("call")
        self._raw_infos = []
        return columns["obs"], {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        keys, agents = list(actions), self._interface.agents
        columns = (np.asarray(actions[key]).tolist() for key in keys)
        rows = [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]
        for index, game in enumerate(self.games):  # all are sent before any is awaited, so they run side by side
            game.send("action", action=rows[index * agents : (index + 1) * agents])
        step = self._gather("step")
        self._raw_infos = step["info"]
        info = self._short_info(self._forwarded) if self._forwarded else {}
        return step["obs"], step["reward"], step["done"], np.zeros(self.num_envs, bool), info

    def forward_info(self, key: str) -> dict[str, Any]:
        keys = self._forwarded if key in self._forwarded else (*self._forwarded, key)
        info, self._forwarded = self._short_info(keys), keys
        return info

    def info_keys(self) -> list[str]:
        return sorted({key for raw in self._raw_infos if isinstance(raw, dict) for key in raw})

    def _short_info(self, keys: tuple[str, ...]) -> dict[str, Any]:
        info: dict[str, Any] = {}
        for row, raw in enumerate(self._raw_infos):
            for key in keys:
                if isinstance(raw, dict) and raw.get(key) is not None:
                    self._add_info(info, {key: one_number(raw[key], f"the game's info[{key!r}]")}, row)
        if info:
            info["final_info"] = dict(info)  # what comes with `done` is about the episode that ended
        return info

    def close_extras(self, **kwargs: Any) -> None:
        for game in self.games:
            game.hang_up()
        deadline = time.monotonic() + EXIT_SECONDS
        while self.games:
            self.games.pop().end(deadline)

    def _connect(self, executable: Path | None, options: Options, seed: int) -> Interface:
        patience = GAME_SECONDS if executable else EDITOR_SECONDS
        port = options.port if options.port is not None else 0 if executable else EDITOR_PORT  # 0 takes a free one
        for index in range(options.games):
            name = executable.name if executable else "the game in the Godot editor"
            name += f" (game {index})" if options.games > 1 else ""
            game = Game(name, port and port + index, options.step_timeout or patience)
            self.games.append(game)
            if executable:
                game.launch(_command(executable, options, game.port, seed + index), options.show_output)
            else:
                print(f"waiting on port {game.port}: press Play in the Godot editor", file=sys.stderr, flush=True)
        for game in self.games:
            game.accept(options.connect_timeout or patience)
            game.send("handshake", major_version="0", minor_version="7")
            game.send("env_info")
        first, *others = (_interface_of(game, options) for game in self.games)
        if any(other != first for other in others):
            raise UserError("the games differ in their spaces or their number of agents: make every launch alike")
        if executable and options.headless and any(map(is_image, first.observation_space.values())):
            print("a headless game's cameras render nothing: they need --env-kwargs headless=false", file=sys.stderr)
        return first

    def _gather(self, kind: str) -> dict[str, Any]:
        """Every game's reply, joined agent by agent."""
        first, *others = (self._read(game, kind) for game in self.games)
        if not others:
            return first
        return {name: _joined([reply[name] for reply in (first, *others)]) for name in first}

    def _read(self, game: Game, kind: str) -> dict[str, Any]:
        message = game.receive(kind)
        agents, observations, _ = self._interface

        def for_each_agent(name: str) -> list[Any]:
            if not isinstance(message[name], list) or len(message[name]) != agents:
                raise ValueError(f"{name!r} must have an entry for each of its {agents} agents")
            return message[name]

        try:
            seen = for_each_agent("obs")
            reply: dict[str, Any] = {
                "obs": {key: stack([obs[key] for obs in seen], key, space) for key, space in observations.items()}
            }
            if kind == "step":
                reply["reward"] = np.array(for_each_agent("reward"), np.float64).reshape(agents)
                reply["done"] = np.array(for_each_agent("done"), bool).reshape(agents)
                reply["info"] = for_each_agent("info") if message.get("info") else [{}] * agents
        except MISFITS as error:
            raise game.malformed(_explained(error)) from error
        return reply


def _joined(pieces: list[Any]) -> Any:
    if isinstance(pieces[0], dict):
        return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}
    return sum(pieces, []) if isinstance(pieces[0], list) else np.concatenate(pieces)


def _interface_of(game: Game, options: Options) -> Interface:
    try:
        interface = read_interface(game.receive("env_info"), options.planar_images)
    except MISFITS as error:
        raise UserError(f"cannot train on what {game.name} declares: {_explained(error)}") from error
    game.most_bytes += interface.observation_bytes()
    return interface


def _explained(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)


def _options(env_kwargs: dict[str, Any]) -> Options:
    kinds, given = setting_types(Options), {name.replace("-", "_"): value for name, value in env_kwargs.items()}
    if unknown := given.keys() - kinds.keys():
        raise UserError(f"--env-kwargs {min(unknown)} is not an option of Godot games: choose from {', '.join(kinds)}")
    options = Options(**{name: checked(f"env_kwargs {name}", value, kinds[name]) for name, value in given.items()})
    if options.port and options.port + options.games > 65536:
        raise UserError("each game takes the port after the last one's: lower --env-kwargs port")
    return options


def _executable(path: str) -> Path:
    file = Path(path).expanduser().absolute()
    if (bundle := file / "Contents" / "Info.plist").is_file():  # a macOS .app
        file = file / "Contents" / "MacOS" / plistlib.loads(bundle.read_bytes())["CFBundleExecutable"]
    if not file.is_file():
        raise UserError(f"{file} is not a file: name the exported game, as in --env-id godot:build/game.x86_64")
    if not shutil.which(file):
        raise UserError(f"{file} is not executable: name the program and not its .pck, or run chmod +x on it")
    return file


def _command(executable: Path, options: Options, port: int, seed: int) -> list[str]:
    settings = {"port": port, "env_seed": seed, "speedup": options.speedup, "action_repeat": options.action_repeat}
    flags = [f"--{name}={value}" for name, value in settings.items() if value is not None]
    return [str(executable), *options.args, *flags, *(["--headless", "--disable-render-loop"] * options.headless)]
