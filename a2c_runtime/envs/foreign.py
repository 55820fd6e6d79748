"""Vector envs that others have written: an env's own vector class, and EnvPool."""

import copy
import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from a2c_runtime.base.masks import MASK, as_array
from a2c_runtime.envs import atari
from a2c_runtime.envs.adopt import Adopted, adopt
from a2c_runtime.envs.autoreset import declared_mode
from a2c_runtime.envs.config import EPISODE, Transitions
from a2c_runtime.envs.single import Recipe
from a2c_runtime.envs.tidy import asks_for_masks, failure, is_score
from a2c_runtime.errors import UserError, require


def entry_point(recipe: Recipe, num_envs: int, threads: int) -> "Foreign":
    config, spec = recipe.config, recipe.spec
    assert spec is not None
    if spec.vector_entry_point is None:
        raise UserError(f"{config.env_id} has no vector class of its own: use --vector auto")
    kwargs = _options(recipe)
    if recipe.is_atari:
        kwargs = atari.vector_kwargs(config, threads)
    elif "ale_py" in str(spec.vector_entry_point):
        raise UserError("ale-py's vector class always preprocesses the screen: with obs_type, use --vector auto")
    try:
        envs = gym.make_vec(spec, num_envs, "vector_entry_point", **kwargs)
    except Exception as error:
        raise failure(f"the vector class of {config.env_id} could not be created", error) from error
    try:
        adopted = adopt(envs)
        if declared_mode(adopted) is not AutoresetMode.NEXT_STEP:
            raise UserError(f"the vector class of {config.env_id} does not use next-step autoreset: use --vector auto")
        return Foreign(adopted, recipe, num_envs, adopted.single_observation_space, adopted.single_action_space)
    except UserError:
        envs.close()
        raise


def envpool(recipe: Recipe, num_envs: int, threads: int, seed: int) -> gym.vector.VectorEnv:
    config, spec = recipe.config, recipe.spec
    assert spec is not None
    library = require("envpool", "envpool")
    task, kwargs = spec.id.removeprefix("ALE/"), spec.kwargs | _options(recipe)
    if task not in library.list_all_envs() or not str(spec.entry_point).startswith(("gymnasium.", "ale_py.")):
        raise UserError(f"EnvPool has no version of {config.env_id}: use --vector auto")
    if recipe.is_atari:
        kwargs = atari.envpool_kwargs(spec, config)
    elif spec.max_episode_steps:
        kwargs.setdefault("max_episode_steps", spec.max_episode_steps)
    try:
        with warnings.catch_warnings(action="ignore"):  # about the precision of its spaces, which are not used
            envs = library.make_gymnasium(task, num_envs=num_envs, num_threads=threads, seed=seed, **kwargs)
            spaces = envs.observation_space, envs.action_space
    except Exception as error:
        raise failure(f"EnvPool could not create {config.env_id}", error) from error
    return Foreign(envs, recipe, num_envs, *spaces, takes_seed=False)


def _options(recipe: Recipe) -> dict[str, Any]:
    limit = recipe.config.max_episode_steps
    return recipe.config.env_kwargs | ({"max_episode_steps": limit} if limit else {})


class Foreign(gym.vector.VectorEnv):
    """Holds someone else's vector env to what the other backends promise."""

    def __init__(
        self, envs: Any, recipe: Recipe, num_envs: int, obs: gym.Space, action: gym.Space, takes_seed: bool = True
    ):
        self.envs, self.num_envs = envs, num_envs
        self.asks_for_masks = isinstance(envs, Adopted) and envs.read_masks is not None
        if recipe.spec and recipe.spec.entry_point:  # the policy will be evaluated on the single env
            with recipe.build() as single:
                if (obs.shape, action.shape) != (single.observation_space.shape, single.action_space.shape):
                    raise UserError(f"this backend gives {recipe.config.env_id} other spaces: use --vector auto")
                if asks_for_masks(single) and not self.asks_for_masks and MASK not in envs.reset()[1]:
                    raise UserError(f"this backend drops {recipe.config.env_id}'s action_masks(): use --vector auto")
                obs, action = single.observation_space, single.action_space
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = obs, action
        self.observation_space, self.action_space = batch_space(obs, num_envs), batch_space(action, num_envs)
        self._name, self._keys, self._takes_seed = recipe.config.env_id, (MASK, *recipe.config.log_info), takes_seed
        self._everyone = np.ones(num_envs, bool)
        self._raw_info: dict[str, Any] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        try:
            obs, info = self.envs.reset(seed=seed) if self._takes_seed else self.envs.reset()
        except Exception as error:
            raise failure(f"{self._name} failed in reset()", error) from error
        return obs, self._short_info(info)

    def step(self, actions: Any) -> Transitions:
        try:
            obs, rewards, terminated, truncated, info = self.envs.step(copy.deepcopy(actions))
        except Exception as error:
            raise failure(f"{self._name} failed in step()", error) from error
        return obs, np.asarray(rewards, np.float64), terminated, truncated, self._short_info(info)

    def forward_info(self, key: str) -> dict[str, Any]:
        if key in self._raw_info:
            self._numbers(key)  # refuses it before it is kept
        if key not in self._keys:
            self._keys = (*self._keys, key)
        return self._short_info(self._raw_info)

    def info_keys(self) -> list[str]:
        return sorted(key for key in self._raw_info if not (key.startswith("_") and key[1:] in self._raw_info))

    def _short_info(self, info: dict[str, Any]) -> dict[str, Any]:
        self._raw_info = info = info or {}
        short = {}
        for key in self._keys:
            if key in info:
                short[key] = info[key] if key == MASK else self._numbers(key)
                short[f"_{key}"] = info.get(f"_{key}", self._everyone)
        if is_score(info.get(EPISODE)):
            short[EPISODE], short[f"_{EPISODE}"] = info[EPISODE], info.get(f"_{EPISODE}", self._everyone)
        return short

    def _numbers(self, key: str) -> np.ndarray:
        try:
            return as_array(self._raw_info[key]).astype(np.float64).reshape(self.num_envs)
        except (TypeError, ValueError):
            raise UserError(f"{self._name}: info[{key!r}] must be one number for each env") from None

    def close_extras(self, **kwargs: Any) -> None:
        (self.envs.env if isinstance(self.envs, Adopted) else self.envs).close()
