"""From the Godot plugin's JSON to Gymnasium's spaces and arrays. What does not fit raises one of MISFITS."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

MISFITS = (ValueError, TypeError, LookupError, AttributeError, OverflowError)
MOST_ELEMENTS = 2**24  # in one agent's observation or action
BYTES_PER_NUMBER = 32


class Interface(NamedTuple):
    agents: int
    observation_space: spaces.Dict
    action_space: spaces.Dict

    def observation_bytes(self) -> int:
        """The most that one step's observations take as JSON."""
        parts = self.observation_space.values()
        return self.agents * sum(math.prod(s.shape or ()) * (2 if is_image(s) else BYTES_PER_NUMBER) for s in parts)


def read_interface(env_info: dict[str, Any], planar_images: bool) -> Interface:
    # As lists of pairs, since a plain dict would be sorted and the plugin reads a model's heads in declared order.
    observations = [(key, _observation(key, part, planar_images)) for key, part in _shared(env_info, "observation")]
    actions = [(key, _action(key, head)) for key, head in _shared(env_info, "action")]
    return Interface(_count(env_info["n_agents"], "n_agents"), spaces.Dict(observations), spaces.Dict(actions))


def is_image(space: spaces.Space) -> bool:
    return space.dtype == np.uint8


def stack(values: list[Any], key: str, space: Any) -> np.ndarray:
    """One key of each agent's observation, as [agents, ...]."""
    try:
        if is_image(space):
            array = np.array([np.frombuffer(bytes.fromhex(text), np.uint8) for text in values])
        else:
            array = np.array(values, space.dtype)
        array = array.reshape(len(values), *space.shape)
    except MISFITS as error:
        unit = "hex-encoded bytes" if is_image(space) else "numbers"
        raise ValueError(f"get_obs()[{key!r}] must be the {math.prod(space.shape)} {unit} declared ({error})") from None
    if isinstance(space, spaces.Discrete) and (array.min() < 0 or array.max() >= space.n):
        raise ValueError(f"get_obs()[{key!r}] must be from 0 to {space.n - 1}")
    return array


def _shared(env_info: dict[str, Any], role: str) -> list[tuple[str, Any]]:
    declared = env_info[f"{role}_space"]
    first, *others = (list(each.items()) for each in ([declared] if isinstance(declared, dict) else declared))
    if any(other != first for other in others):
        raise ValueError(f"its agents declare different {role} spaces, and all of them must share one policy")
    return first


def _observation(key: str, part: dict[str, Any], planar_images: bool) -> spaces.Space:
    if part["space"] == "discrete":
        return spaces.Discrete(_count(part["size"], key))
    if part["space"] != "box":
        raise ValueError(f"observation {key!r} is a {part['space']!r} space, and must be 'box' or 'discrete'")
    shape = tuple(_count(side, key) for side in np.ravel(part["size"]).tolist())
    _count(math.prod(shape), key)
    if "2d" not in key:
        low, high = (
            np.full(shape, bound, np.float32) for bound in (part.get("low", -np.inf), part.get("high", np.inf))
        )
        return spaces.Box(low, high)
    # The plugin's cameras declare [channels, height, width], but send Image.get_data(), which is pixel by pixel.
    if len(shape) == 3 and shape[0] <= 4 and not planar_images:
        shape = (*shape[1:], shape[0])
    return spaces.Box(0, 255, shape, np.uint8)


def _action(key: str, head: dict[str, Any]) -> spaces.Space:
    size, kind = _count(head["size"], key), head["action_type"]
    if kind not in ("discrete", "continuous"):
        raise ValueError(f"action {key!r} has type {kind!r}, and must be 'discrete' or 'continuous'")
    return spaces.Discrete(size) if kind == "discrete" else spaces.Box(-1.0, 1.0, (size,))


def _count(value: Any, name: str) -> int:
    if not isinstance(value, int | float) or not 1 <= value <= MOST_ELEMENTS or value % 1:
        raise ValueError(f"the size of {name!r} must be a whole number from 1 to {MOST_ELEMENTS:,}, not {value!r:.40}")
    return int(value)
