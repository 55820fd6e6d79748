"""The functions that are compiled round an env's own: one env's step, and a batch's step over a table of addresses.

Each closes over facts about the env, such as whether it has a mask. Numba drops the branches that those rule out.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from a2c_runtime.envs.native.compiler import array_at, constants_at
from a2c_runtime.envs.native.physics import Physics
from a2c_runtime.spaces import action_groups


class Arrays(NamedTuple):
    """What a batch of envs keeps, a row an env."""

    state: Any
    rng: Any
    elapsed: Any
    actions: Any
    obs: Any
    rewards: Any
    terminated: Any
    truncated: Any
    mask: Any
    info: Any  # float64, a column a key


class Copy(NamedTuple):
    """A result that a linked step hands to the step function."""

    source: np.ndarray  # a view of one of the Arrays, whose rows may lie apart
    dtype: np.dtype


# A kernel's table is these words, in order.
COUNT, LIMIT, CURRENT, PARAMS = range(4)  # CURRENT is the env being stepped, to name it if it fails
STATE, RNG, ELAPSED, ACTIONS, OBS, REWARDS, TERMINATED, TRUNCATED, MASKS, INFO = range(4, 14)  # the Arrays' addresses
VALID, LOG_REWARD, LOG_ENDED, LOG_VALID = range(14, 18)  # where a linked step writes; 0 in any other
COPIES = 18  # from here on, the addresses of each Copy's source and target


def advance_one(physics: Physics) -> Callable:
    """The function that moves env `i` on: a step, or a reset if its episode has ended."""
    reset, step, action_mask = physics.reset, physics.step, physics.action_mask or _allow_all
    has_params, has_info, has_mask = bool(physics.params), bool(physics.info_keys), bool(physics.action_mask)

    def take_step(state: Any, action: Any, obs: Any, rng: Any, params: Any, info: Any) -> tuple[float, bool]:
        if has_params:
            if has_info:
                return step(state, action, obs, rng, params, info)
            return step(state, action, obs, rng, params)
        if has_info:
            return step(state, action, obs, rng, info)
        return step(state, action, obs, rng)

    def advance(i: int, arrays: Any, params: Any, limit: int) -> None:
        """`arrays` are the Arrays, and then `info` again as a record for each env."""
        state, rng, elapsed, actions, obs, rewards, terminated, truncated, mask, info, records = arrays
        if has_info:
            fill(info[i], 0.0)
        if terminated[i] or truncated[i]:
            fill(state[i], 0.0)
            if has_params:
                reset(state[i], obs[i], rng[i], params)
            else:
                reset(state[i], obs[i], rng[i])
            elapsed[i], rewards[i], terminated[i], truncated[i] = 0, 0.0, False, False
        else:
            rewards[i], terminated[i] = take_step(state[i], actions[i], obs[i], rng[i], params, records[i])
            elapsed[i] += 1
            truncated[i] = elapsed[i] == limit
        if has_mask:
            fill(mask[i], True)
            if not terminated[i]:
                if has_params:
                    action_mask(state[i], mask[i], params)
                else:
                    action_mask(state[i], mask[i])

    return advance


def _allow_all(*_: Any) -> None:
    pass


def fill(row: Any, value: Any) -> None:
    for column in range(len(row)):
        row[column] = value


def cpu_kernel(
    physics: Physics, arrays: Arrays, params: Any, copies: Sequence[Copy], mask_copy: int | None
) -> Callable:
    """The function that moves some envs on. It takes the address of a table, so that machine code can call it."""
    advance, read_params = advance_one(physics), _params_reader(params)
    hand_over = _in_turn(
        [*(_copier(COPIES + 2 * n, copy) for n, copy in enumerate(copies)), *_checks(physics, mask_copy)]
    )
    state_size, mask_size, info_size = arrays.state.shape[1], arrays.mask.shape[1], arrays.info.shape[1]
    action_shape, action_type = arrays.actions.shape[1:], arrays.actions.dtype
    obs_shape, obs_type, info_type = arrays.obs.shape[1:], arrays.obs.dtype, physics.info_type()
    words = COPIES + 2 * len(copies)

    def advance_many(address: int) -> int:
        table = array_at(address, (words,), np.int64)
        count, limit, is_linked = table[COUNT], table[LIMIT], table[VALID] != 0
        rewards = array_at(table[REWARDS], (count,), np.float64)
        terminated = array_at(table[TERMINATED], (count,), np.bool_)
        truncated = array_at(table[TRUNCATED], (count,), np.bool_)
        own = (
            array_at(table[STATE], (count, state_size), np.float64),
            array_at(table[RNG], (count, 1), np.uint64),
            array_at(table[ELAPSED], (count,), np.int64),
            array_at(table[ACTIONS], (count, *action_shape), action_type),
            array_at(table[OBS], (count, *obs_shape), obs_type),
            rewards,
            terminated,
            truncated,
            array_at(table[MASKS], (count, mask_size), np.bool_),
            array_at(table[INFO], (count, info_size), np.float64),
            array_at(table[INFO], (count,), info_type),
        )
        values = read_params(table[PARAMS])
        valid, ended = array_at(table[VALID], (count,), np.bool_), array_at(table[LOG_ENDED], (count,), np.bool_)
        for i in range(count * is_linked):
            valid[i] = not (terminated[i] | truncated[i])
        for i in range(count):
            table[CURRENT] = i
            advance(i, own, values, limit)
        if is_linked:
            for i in range(count):
                ended[i] = terminated[i] | truncated[i]
            _write(table[LOG_REWARD], rewards, np.float32)
            _write(table[LOG_VALID], valid, np.bool_)
            hand_over(table)
        return 0

    return advance_many


def _write(address: int, values: np.ndarray, dtype: Any) -> None:
    target = array_at(address, values.shape, dtype)
    for i in range(len(values)):
        target[i] = values[i]


def _copier(word: int, copy: Copy) -> Callable:
    size, given, stored = copy.source[0].size, copy.source.dtype, copy.dtype
    stride = copy.source.strides[0]

    def at_once(table: np.ndarray) -> None:
        _write(table[word + 1], array_at(table[word], (table[COUNT] * size,), given), stored)

    row_bytes = size * stored.itemsize

    def row_by_row(table: np.ndarray) -> None:
        for i in range(table[COUNT]):
            _write(table[word + 1] + i * row_bytes, array_at(table[word] + i * stride, (size,), given), stored)

    return at_once if stride == size * given.itemsize else row_by_row


def _checks(physics: Physics, mask_copy: int | None) -> list[Callable]:
    """What TensorEnvs checks after a step. If one fails, the rollout is taken again step by step, which says why."""
    keys, mask_word = len(physics.info_keys), COPIES + 2 * (mask_copy or 0) + 1
    groups = action_groups(physics.action_space)
    bounds = np.cumsum([0, *(options for count, options in groups for _ in range(count))])
    largest = float(np.finfo(np.float32).max)

    def info_is_finite(table: np.ndarray) -> None:
        numbers = array_at(table[INFO], (table[COUNT] * keys,), np.float64)
        for i in range(len(numbers)):
            if not abs(numbers[i]) <= largest:
                raise ValueError

    def each_choice_has_an_option(table: np.ndarray) -> None:
        mask = array_at(table[mask_word], (table[COUNT], bounds[-1]), np.bool_)
        ended = array_at(table[LOG_ENDED], (table[COUNT],), np.bool_)
        for i in range(len(mask)):
            for choice in range(len(bounds) - 1):
                can_act = ended[i]
                for option in range(bounds[choice], bounds[choice + 1]):
                    can_act |= mask[i, option]
                if not can_act:
                    raise ValueError

    return [info_is_finite] * bool(keys) + [each_choice_has_an_option] * (mask_copy is not None)


def _in_turn(functions: Sequence[Callable]) -> Callable:
    """Compiled code cannot loop over functions, so they become a tree of calls."""
    if len(functions) == 1:
        return functions[0]
    first, second = _in_turn(functions[: len(functions) // 2]), _in_turn(functions[len(functions) // 2 :])

    def both(table: np.ndarray) -> None:
        first(table)
        second(table)

    return both


def params_table(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Each parameter's address, and then its shape."""
    return np.array([word for array in arrays for word in (array.ctypes.data, *array.shape)], np.int64)


def _params_reader(params: Any) -> Callable:
    """The function from the address of a `params_table` to the named tuple."""
    if not params:
        return lambda address: 0
    readers, word = [], 0
    for array in map(np.asarray, params):
        readers.append(_param_reader(word, array.ndim, array.dtype))
        word += 1 + array.ndim
    named, read = type(params), _joined(readers)
    return lambda address: named(*read(array_at(address, (word,), np.int64)))


def _param_reader(word: int, axes: int, dtype: np.dtype) -> Callable:
    if not axes:
        return lambda table: (array_at(table[word], (1,), dtype)[0],)
    read_shape = _joined([_word_reader(word + 1 + axis) for axis in range(axes)])
    return lambda table: (constants_at(table[word], read_shape(table), dtype),)


def _word_reader(word: int) -> Callable:
    return lambda table: (table[word],)


def _joined(readers: Sequence[Callable]) -> Callable:
    """Each reader gives a tuple, and this gives them end to end."""
    if len(readers) == 1:
        return readers[0]
    first, second = _joined(readers[: len(readers) // 2]), _joined(readers[len(readers) // 2 :])
    return lambda table: first(table) + second(table)
