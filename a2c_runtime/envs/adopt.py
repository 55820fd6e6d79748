"""Take on a vector env that the user has already made, whichever library it is from."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from a2c_runtime.base.masks import MASK, MASK_METHOD, MASK_METHOD_NAME, as_array, mask_size, masks_are_asked_for
from a2c_runtime.envs.autoreset import FINAL_OBSERVATION_KEYS, declared_mode, observed_mode
from a2c_runtime.envs.config import EPISODE, Envs, Transitions
from a2c_runtime.envs.tidy import checked_mask, failure, is_score, mask_method
from a2c_runtime.errors import UserError
from a2c_runtime.settings.schema import RunArgs, flag

MaskReader = Callable[[np.ndarray], Any]  # from which envs act next, to a mask or None for each env


def is_vector_env(thing: Any) -> bool:
    """Whether this is meant as a ready batch of envs. `ready_envs` says why if it cannot serve as one."""
    is_batch = hasattr(thing, "num_envs") or hasattr(thing, "possible_agents")
    return isinstance(thing, VectorEnv) or (is_batch and hasattr(thing, "step") and not isinstance(thing, type))


def ready_envs(args: RunArgs, envs: Any, has_eval_env: bool = False) -> Envs:
    """With `has_eval_env`, evaluation needs no copy of these envs."""
    untouched = type(args)()  # type: ignore[call-arg]
    need_copies = () if has_eval_env else ("eval_every", "capture_video")
    for name in ("env_kwargs", "wrappers", "frame_stack", "obs_keys", "vector", *need_copies):
        if getattr(args, name) != getattr(untouched, name):
            raise UserError(f"{flag(name)} cannot apply to a ready VectorEnv: pass a function that makes one env")
    _refuse_other_interfaces(envs)
    time_limit = _time_limit(envs)
    if args.max_episode_steps and args.max_episode_steps != time_limit:
        raise UserError("--max-episode-steps cannot apply to a ready VectorEnv: give its envs a TimeLimit")
    adopted = adopt(envs)
    asks = isinstance(adopted, Adopted) and adopted.read_masks
    return Envs(adopted, "given", time_limit, mask_function=MASK_METHOD_NAME if asks else None)


def adopt(envs: Any) -> VectorEnv:
    """`envs` itself if it keeps to Gymnasium's interface, and otherwise an adapter."""
    adapter = Adopted(envs)
    # SuperSuit's metadata is that of the game inside, and says nothing of the batch.
    mode = AutoresetMode.SAME_STEP if _is_from("supersuit", envs) else declared_mode(envs)
    if mode is None:
        try:
            mode = observed_mode(adapter)
        except UserError:
            raise
        except Exception as error:
            raise failure("the VectorEnv failed while its autoreset mode was being worked out", error) from error
        if mode is AutoresetMode.NEXT_STEP and not adapter.saw_lists:  # it lacked only the declaration
            envs.metadata = adapter.metadata | {"autoreset_mode": mode}
    adapter.metadata["autoreset_mode"] = mode
    is_plain = isinstance(envs, VectorEnv) and hasattr(envs, "single_action_space") and declared_mode(envs) is mode
    gives_lists = any(isinstance(layer, gym.wrappers.vector.DictInfoToList) for layer in _layers(envs))
    is_foreign = gives_lists or _is_from("supersuit", envs) or _is_from("envpool", envs)
    return envs if is_plain and not (is_foreign or adapter.read_masks) else adapter


class Adopted(VectorEnv):
    """Gymnasium's interface: single spaces, bool flags, and one `info` with the masks and final observations."""

    def __init__(self, envs: Any) -> None:
        self.env, self.num_envs = envs, envs.num_envs
        self.metadata = dict(getattr(envs, "metadata", None) or {})
        self.render_mode = getattr(envs, "render_mode", None)
        for role in ("observation_space", "action_space"):
            single = getattr(envs, f"single_{role}" if hasattr(envs, f"single_{role}") else role, None)
            if not isinstance(single, gym.Space):
                raise UserError(f"{type(envs).__name__} has no single_{role} that is one of Gymnasium's spaces")
            setattr(self, f"single_{role}", single)
            setattr(self, role, batch_space(single, self.num_envs))
        self.saw_lists = False
        self.read_masks = _mask_reader(envs, self.single_observation_space, self.single_action_space)
        self._mask_size, self._takes_seed = mask_size(self.single_action_space), not _is_from("envpool", envs)

    def __getattr__(self, name: str) -> Any:
        """A callback reaches the user's own methods through this."""
        if name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        arguments: dict[str, Any] = {"seed": seed if self._takes_seed else None, "options": options}
        result = self.env.reset(**{name: value for name, value in arguments.items() if value is not None})
        if not isinstance(result, tuple) or len(result) != 2:
            raise UserError(f"{type(self.env).__name__}.reset() must return (observations, info)")
        obs, info = result
        if isinstance(info, list) and info and isinstance(info[0], list):  # SuperSuit's processes' (row, info) pairs
            starts = self.unwrapped.idx_starts
            by_row = {start + row: one for start, pairs in zip(starts, info, strict=False) for row, one in pairs}
            info = [by_row.get(row, {}) for row in range(self.num_envs)]
        return obs, self._info(info, np.zeros(self.num_envs, bool))

    def step(self, actions: Any) -> Transitions:
        result = self.env.step(actions.copy() if isinstance(actions, np.ndarray) else copy.deepcopy(actions))
        if len(result) != 5:
            raise UserError(f"{type(self.env).__name__}.step() must return (obs, rewards, terminated, truncated, info)")
        obs, rewards, terminated, truncated, info = result
        if not hasattr(terminated, "detach"):
            terminated, truncated = np.asarray(terminated, bool), np.asarray(truncated, bool)
        return obs, rewards, terminated, truncated, self._info(info, terminated | truncated)

    def _info(self, info: Any, ended: Any) -> dict[str, Any]:
        if isinstance(info, list | tuple):
            info, self.saw_lists = self._merged(info, as_array(ended)), True
        elif "final_observation" in (info := info or {}) or "terminal_observation" in info:
            final = next(info[key] for key in FINAL_OBSERVATION_KEYS if key in info)
            last = info.get("final_info", info)
            last = last if isinstance(last, dict) else self._merged([one or {} for one in last], as_array(ended))
            info = info | {"final_obs": final, "final_info": last}
        if self.read_masks and MASK not in info:
            resets_next = self.metadata.get("autoreset_mode") is AutoresetMode.NEXT_STEP
            try:
                info = info | self._masks(self.read_masks(~(as_array(ended) & resets_next)))
            except Exception as error:
                raise failure(f"the VectorEnv failed in {MASK_METHOD_NAME}", error) from error
        return info

    def _merged(self, infos: Sequence[dict[str, Any]], ended: np.ndarray) -> dict[str, Any]:
        """From an info for each env to Gymnasium's one. What is not a number stays as it is, in an array of objects."""
        merged: dict[str, Any] = {}
        for row, info in enumerate(infos):
            for key, value in info.items():
                if key == EPISODE and is_score(value):
                    self._add_info(merged, {key: {name: float(value[name]) for name in "rl"}}, row)  # type: ignore[arg-type]
                elif key != MASK and value is not None:
                    key = "final_obs" if key in FINAL_OBSERVATION_KEYS else str(key)
                    if key not in merged:
                        merged[key], merged[f"_{key}"] = np.zeros(len(infos), object), np.zeros(len(infos), bool)
                    is_number = key != "final_obs" and getattr(value, "size", 0) == 1
                    merged[key][row], merged[f"_{key}"][row] = value.item() if is_number else value, True
        if ended.any() and "final_info" not in merged:
            merged["final_info"] = dict(merged)  # what comes with an end is about the episode that ended
        return merged | self._masks([info.get(MASK) for info in infos]) if self._mask_size else merged

    def _masks(self, masks: Any) -> dict[str, Any]:
        if hasattr(masks, "shape") and masks.dtype != object:
            return {MASK: masks}
        if all(mask is None for mask in masks):
            return {}
        return {MASK: np.stack([checked_mask(mask, self.single_action_space, self._mask_size) for mask in masks])}


def _mask_reader(envs: Any, observations: gym.Space, actions: gym.Space) -> MaskReader | None:
    """How to call `action_masks()`: on the batch, if it has one, or on each env."""
    if not masks_are_asked_for(observations, actions):
        return None
    for layer in _layers(envs):
        if callable(method := getattr(layer, MASK_METHOD, None)):
            return lambda acting: method()
    if isinstance(layer, gym.vector.SyncVectorEnv):
        methods = [mask_method(env) for env in layer.envs]
        if any(methods):
            return lambda acting: [ask() if ask and acts else None for ask, acts in zip(methods, acting, strict=True)]
    if isinstance(layer, gym.vector.AsyncVectorEnv) and all(layer.call("has_wrapper_attr", MASK_METHOD)):
        return lambda acting: layer.call(MASK_METHOD)
    return None


def _layers(envs: Any) -> Iterator[Any]:
    """From the outermost wrapper to the envs themselves."""
    yield envs
    while isinstance(envs, gym.vector.VectorWrapper):
        yield (envs := envs.env)


def _is_from(package: str, envs: Any) -> bool:
    *_, innermost = _layers(envs)
    return any(cls.__module__.partition(".")[0] == package for cls in type(innermost).__mro__)


def _refuse_other_interfaces(envs: Any) -> None:
    if _is_from("stable_baselines3", envs):
        raise UserError(
            f"{type(envs).__name__} is Stable-Baselines3's VecEnv, which has another interface: pass the function that "
            "makes one env, or from SuperSuit ask for base_class='gymnasium'"
        )
    if not hasattr(envs, "num_envs"):
        raise UserError(
            "a PettingZoo env must become a vector env first: pass supersuit.pettingzoo_env_to_vec_env_v1(parallel_env)"
        )
    if _is_from("envpool", envs):
        if not isinstance(envs, VectorEnv):
            raise UserError("this pool does not have Gymnasium's interface: make it with envpool.make_gymnasium")
        config = envs.unwrapped.config  # type: ignore[attr-defined]
        if config["batch_size"] not in (0, envs.num_envs) or config["max_num_players"] > 1:
            raise UserError("an EnvPool must step all its envs at once, one player each: leave batch_size out")


def _time_limit(envs: Any) -> int | None:
    *_, innermost = _layers(envs)
    if _is_from("envpool", envs):
        limit = innermost.config["max_episode_steps"]
        return limit if limit < 2**31 - 1 else None
    specs = [getattr(env, "spec", None) for env in getattr(innermost, "envs", None) or [envs]]
    limits = [getattr(spec, "max_episode_steps", None) or 0 for spec in specs]
    return max(limits) if all(limits) else None
