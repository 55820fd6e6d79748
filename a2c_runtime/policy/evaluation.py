"""Score a policy on whole episodes."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from a2c_runtime.base.masks import MASK
from a2c_runtime.base.trees import leaves, map_leaves
from a2c_runtime.envs import EnvConfig, Envs, make_envs
from a2c_runtime.envs.buffers import to_numpy
from a2c_runtime.envs.config import EPISODE
from a2c_runtime.envs.native import Physics
from a2c_runtime.envs.single import Recipe
from a2c_runtime.envs.tensors import autoreset_mode
from a2c_runtime.envs.tidy import is_score
from a2c_runtime.policy.games import Game, Score, monitor_of
from a2c_runtime.policy.policy import Policy
from a2c_runtime.policy.statistics import Normalisers, local_envs
from a2c_runtime.settings.schema import RunArgs

MOST_ENVS, SEEDS_TRIED = 16, 20
LEAST_PATIENCE = 1000  # steps in a loop before an episode counts as stalled
MOST_ENDLESS = 2  # episodes that are played to the default limit while none has ended


class Scores(NamedTuple):
    returns: np.ndarray
    lengths: np.ndarray
    cut: int = 0  # episodes that did not end by themselves
    stalled: int = 0  # of those
    from_monitor: bool = False

    def remarks(self, asked: int, limit: str) -> list[str]:
        """What a reader of the mean must know. `limit` is the flag that cuts episodes, with its value."""
        played, lines = len(self.returns), []
        if self.from_monitor:
            lines.append("the returns are the env's own, from its monitor's info['episode']")
        if self.cut > self.stalled:
            lines.append(f"{self.cut - self.stalled} of {played} episodes were cut: they reached {limit}")
        if self.stalled:
            lines.append(
                f"{self.stalled} of {played} episodes stalled in a loop and were cut: "
                f"each is scored as if it had gone on to {limit}"
            )
        if played < asked:
            advice = f"give the env a time limit within {limit}, or raise that"
            lines.append(f"no episode ended, so only {played} of {asked} were played: {advice}")
        return lines


class Transition(NamedTuple):
    obs: Any
    reward: float
    next_obs: Any
    terminated: bool
    report: Score | None  # from a monitor


def play(policy: Policy, env: gym.Env, seed: int, max_steps: int, greedy: bool = True) -> Iterator[Transition]:
    """One episode of one env, step by step."""
    obs, info = policy.freeze_statistics(env).reset(seed=seed)
    episode = policy.episode()
    for _ in range(max_steps):
        action = episode.act(obs, _with_mask(policy, info, 1).get(MASK), greedy)
        next_obs, reward, terminated, truncated, info = env.step(action)
        report = (info[EPISODE]["r"], info[EPISODE]["l"]) if is_score(info.get(EPISODE)) else None
        yield Transition(obs, float(reward), next_obs, terminated, report)
        if terminated or truncated:
            return
        obs = next_obs


def is_stock(config: EnvConfig) -> bool:
    """Whether the env is known to end, to keep nothing between episodes, and to share nothing with its copies."""
    if config.factory or config.wrappers:
        return False
    recipe = Recipe(config)
    assert (spec := recipe.spec)
    is_known = isinstance(spec.entry_point, Physics) or str(spec.entry_point).startswith("gymnasium.envs.")
    ends = bool(spec.max_episode_steps or config.max_episode_steps)
    return not spec.additional_wrappers and (recipe.is_atari or is_known and ends)


def evaluate(
    policy: Policy,
    config: EnvConfig,
    episodes: int,
    seed: int,
    max_steps: int,
    greedy: bool = True,
    patience: float = math.inf,
) -> Scores:
    """On a fresh env. One copy plays all the episodes, as it may have a list of scenarios, unless it is a stock one."""
    rounds = -(-episodes // MOST_ENVS) if is_stock(config) else episodes
    envs = make_envs(config, -(-episodes // rounds), "sync", seed)
    with closing(envs.vector_env):
        return evaluate_on(policy, envs, episodes, seed, max_steps, greedy, patience)


def evaluate_on(
    policy: Policy,
    envs: Envs,
    episodes: int,
    seed: int,
    max_steps: int,
    greedy: bool = True,
    patience: float = math.inf,
) -> Scores:
    """Episode i is seeded with seed + i. A greedy policy's loop of `patience` steps is taken to be endless."""
    match = _Match(policy, envs, episodes, seed, max_steps, greedy, patience)
    with Normalisers(envs.vector_env).frozen_at(policy.observation_statistics):
        games = match.play()
        if match.has_lives and not all(game.was_reported for game in games if game.ending == "ended"):
            games = match.play()  # the first of them were single lives
        if envs.backend == "sync" and match.seeds_rewind(games):
            games = match.play(reseeding=False)
    returns, lengths = (np.array(column) for column in zip(*(game.score for game in games), strict=True))
    endings = [game.ending for game in games]
    cut, from_monitor = len(games) - endings.count("ended"), any(game.was_reported for game in games)
    return Scores(returns.astype(float), lengths.astype(int), cut, endings.count("stalled"), from_monitor)


@dataclass
class _Match:
    """Every episode that counts is chosen before it starts, so short ones are not favoured."""

    policy: Policy
    envs: Envs
    episodes: int
    seed: int
    max_steps: int
    greedy: bool
    patience: float
    has_lives: bool = False  # a monitor has counted more steps than the agent's episode had

    def play(self, reseeding: bool = True) -> list[Game]:
        games: list[Game] = []
        self._starts: set[tuple[bytes, ...]] = set()
        while len(games) < self.episodes:
            seed = self.seed + len(games) if reseeding or not games else None
            games += self._round(seed, min(self.envs.vector_env.num_envs, self.episodes - len(games)))
            endings = [game.ending for game in games]
            if "cut" in endings and self.patience == math.inf:  # so this env has no horizon of its own to wait for
                self.patience = LEAST_PATIENCE
            is_endless = "ended" not in endings and endings.count("cut") >= MOST_ENDLESS
            if is_endless and self.max_steps == RunArgs.eval_max_steps:
                break
        return games

    def seeds_rewind(self, games: list[Game]) -> bool:
        """Some envs go back to the first of their scenarios whenever they are seeded, as training does only once."""
        envs = self.envs.vector_env
        if envs.num_envs > 1 or len(games) < 2 or len(self._starts) > 1:
            return False

        def starts_anew(seed: int | None) -> bool:
            return self._row(envs.reset(seed=seed)[0], 0) not in self._starts

        # A few random starts can be alike by chance, and then other seeds give other starts.
        other_seeds = range(self.seed + len(games), self.seed + len(games) + SEEDS_TRIED)
        return starts_anew(None) and not any(map(starts_anew, other_seeds))

    def _round(self, seed: int | None, count: int) -> list[Game]:
        envs, episode = self.envs.vector_env, self.policy.episode()
        obs, info = envs.reset(seed=seed)
        self._starts.add(self._row(obs, 0))
        monitors = [monitor_of(env) for env in local_envs(envs)[:count]] or [None] * count
        patience = self.patience if self.greedy and not self.envs.time_limit else math.inf
        games = [Game(monitor, self.has_lives, self.max_steps, patience) for monitor in monitors]
        device = next((leaf.device for leaf in leaves(obs) if isinstance(leaf, torch.Tensor)), None)
        same_step = autoreset_mode(envs) is AutoresetMode.SAME_STEP
        playing, resetting = dict(enumerate(games)), set[int]()
        acting = np.arange(envs.num_envs) < count
        while playing:
            if device:
                obs, info = map_leaves(to_numpy, obs), {key: map_leaves(to_numpy, info[key]) for key in _masks(info)}
            actions = episode.act_batch(obs, _with_mask(self.policy, info, envs.num_envs), self.greedy, acting)
            if device:
                actions = map_leaves(partial(torch.as_tensor, device=device), actions)
            obs, *outcome, info = envs.step(actions)
            rewards, terminated, truncated = (to_numpy(column).tolist() for column in outcome)
            for row, game in list(playing.items()):
                is_new_life, ended = row in resetting, terminated[row] or truncated[row]
                if is_new_life:
                    resetting.remove(row)
                else:
                    game.step(rewards[row], terminated[row], truncated[row], _report(info, row) if ended else None)
                    game.watch_for_stall(partial(self._row, obs, row))
                    if ended and not same_step:
                        resetting.add(row)
                if not game.ending and (is_new_life or ended and same_step):
                    game.next_life()
                    episode.forget(row)
                acting[row] = not game.ending and row not in resetting
                if game.ending:
                    del playing[row]
                    self.has_lives |= game.was_reported and game.score[1] > game.steps and not monitors[row]
        return games

    def _row(self, obs: Any, row: int) -> tuple[bytes, ...]:
        return tuple(to_numpy(leaf[row]).tobytes() for leaf in leaves(obs))


def _masks(info: dict[str, Any]) -> set[str]:
    return info.keys() & {MASK, f"_{MASK}"}


def _with_mask(policy: Policy, info: dict[str, Any], count: int) -> dict[str, Any]:
    """As in training, an env that gives no mask on some step allows everything."""
    if not policy.needs_mask or info.get(MASK) is not None:
        return info
    return {MASK: np.ones((count, policy.agent.actions.mask_size), bool)}


def _report(info: dict[str, Any], row: int) -> Score | None:
    for source in info, info.get("final_info"):
        if isinstance(source, dict) and is_score(source.get(EPISODE)):
            given = source.get(f"_{EPISODE}")
            if given is None or given[row]:
                return float(source[EPISODE]["r"][row]), int(source[EPISODE]["l"][row])
    return None
