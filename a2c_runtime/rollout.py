"""T steps of N envs in fixed buffers, whatever the backend, device or autoreset mode."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from a2c_runtime.agent.actions import Actions
from a2c_runtime.agent.observations import Observations, Stored
from a2c_runtime.base.machine import memory_bytes
from a2c_runtime.base.trees import with_leaves
from a2c_runtime.envs import Envs
from a2c_runtime.envs.buffers import Buffer, ObservationBuffer, all_finite, to_numpy
from a2c_runtime.envs.episodes import Episodes
from a2c_runtime.envs.info_log import InfoLog
from a2c_runtime.errors import UserError
from a2c_runtime.exploration import Exploration
from a2c_runtime.spaces import storage_dtype

Act = Callable[[Stored, Tensor], tuple[Tensor, tuple[Tensor, ...]]]


class Outcomes(NamedTuple):
    """What came of each step, as [T, N] tensors."""

    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor  # 1 for a transition; 0 for the reset that follows an episode's end, and for padding


class Rollout:
    """The steps of the last `collect`.

    `obs` and `actions` hold the T * N steps. `all_obs` adds those that only need a value: its
    first T * N rows are `obs`, and its last T * N rows are the observations that the steps led to.
    """

    def __init__(
        self,
        envs: Envs,
        observations: Observations,
        actions: Actions,
        num_steps: int,
        *,
        name: str,
        device: torch.device,
        seeds: tuple[int, int],
        whole_episodes: bool = False,
        noise_correlation: float = 0.0,
        log_info: tuple[str, ...] = (),
    ) -> None:
        self.envs, self.name, self.device, self.heads = envs.vector_env, name, device, actions
        self.whole_episodes, self.log_info = whole_episodes, log_info
        if whole_episodes and not envs.time_limit:
            raise UserError(
                f"whole-episode returns need a time limit and {name} has none: pass --max-episode-steps, or use GAE"
            )
        self.num_steps = steps = envs.time_limit if whole_episodes and envs.time_limit else num_steps
        self.num_envs = count = self.envs.num_envs
        self.same_step = autoreset_mode(self.envs) is AutoresetMode.SAME_STEP
        self.clip_rewards, self.native = envs.clip_rewards, envs.backend == "native"
        rows = 2 * steps + 1 if self.same_step else steps + 1
        refuse_oversized(rows, count, _bytes_per_step(observations, actions), device)

        first_obs, info = self.envs.reset(seed=seeds[0])
        sample = observations.parts[0].pick(first_obs)
        self.tensor_device = sample.device if isinstance(sample, Tensor) else None
        self.on_gpu = self.tensor_device is not None and self.tensor_device.type != "cpu"
        place = device, self.tensor_device is not None
        self.seen = ObservationBuffer(observations, actions, (rows, count), *place)
        self.rewards, self.valid = (Buffer((steps, count), torch.float32, *place) for _ in range(2))
        self.terminated, self.truncated = (Buffer((steps, count), torch.bool, *place) for _ in range(2))
        self.taken = Buffer((rows, count, actions.action_size), torch.float32, device, place[1] or device.type != "cpu")
        self.live = Buffer((steps + 1, count), torch.bool, *place).array  # row t: whether step t is a transition
        self.generator = torch.Generator("cuda" if device.type == "cuda" else "cpu").manual_seed(seeds[1])
        self.exploration = Exploration(actions, (steps, count), noise_correlation, device, self.generator)
        self.noise = self.exploration.noise

        self.outcomes = Outcomes(*(b.tensor for b in (self.rewards, self.terminated, self.truncated, self.valid)))
        self.all_actions, self.actions = self.taken.tensor.flatten(0, 1), self.taken.tensor[:steps].flatten(0, 1)
        self.episodes = Episodes(count)
        self._info_log = InfoLog(log_info, self.episodes, name, self.same_step)
        self.collecting, self._uploads = False, self.rewards.host is not None
        self._floats = [buffer.array for buffer in self.seen.buffers if buffer.tensor.is_floating_point()]
        self._acted: Any = None
        self._shares_memory = device.type == (self.tensor_device or torch.device("cpu")).type  # with the envs
        self._replay: tuple[int, Callable[[], None]] | None = None  # with the version of `act` that it is for
        self._make_views()
        self._begin_episodes(first_obs, info)

    def collect(self, act: Act) -> None:
        """Take T steps, each with the actions that `act(observations, noise)` gives."""
        self.collecting = True
        self.exploration.draw()
        self._begin()
        self._take_steps(lambda t: act(*self._inputs[t]))
        self._end()
        self.collecting = False

    def _begin(self) -> None:
        if self.whole_episodes and not self.live[-1].any():
            self.episodes.abandon_unfinished()
            self._begin_episodes(*self.envs.reset())
        self.seen.copy_row(self.num_steps, 0)
        self.live[0] = self.live[-1]
        for buffer in self.seen.all() if self._uploads else ():
            buffer.upload(0)

    def _take_steps(self, act_at: Callable[[int], Any]) -> None:
        step, write, taken = self.envs.step, self.seen.write, self.taken.array
        rewards, terminated, truncated = self.rewards.array, self.terminated.array, self.truncated.array
        for t in range(self.num_steps):
            if self.whole_episodes and not self.live[t].any():
                self.live[t:] = False
                break
            acted = act_at(t)
            if acted is not self._acted or not self._shares_memory:  # a captured function returns the same tensors
                self._convert(acted)
            taken[t] = self._taken
            obs, rewards[t], terminated[t], truncated[t], info = step(self._sent)
            write(t + 1, obs, info)
            self._finish_step(t, obs, info)

    def _end(self) -> None:
        ended = self.terminated.array | self.truncated.array
        copy: Any = np.array if self.tensor_device is None else torch.clone
        if self.whole_episodes:
            self.live[-1] = False
        else:
            self.live[1:] = True if self.same_step else ~ended
        self.valid.array[...] = self.live[:-1]
        if self.tensor_device is None:
            self.check_finite(0, self.num_steps)
        self.episodes.add(copy(self.rewards.array), ended, copy(self.live[:-1]))
        if self.clip_rewards:
            np.sign(self.rewards.array, out=self.rewards.array)
        if self._uploads:
            for buffer in (self.rewards, self.terminated, self.truncated, self.valid):
                buffer.upload()
            for buffer in self.seen.buffers if self.same_step else ():
                buffer.upload(slice(self.num_steps + 1, None))

    def check_finite(self, start: int, stop: int) -> None:
        """Raise if steps start to stop met a NaN or an infinity."""
        for array in self._floats:
            self._refuse_non_finite("observation", array[start : None if stop == self.num_steps else stop + 1])
        self._refuse_non_finite("reward", self.rewards.array[start:stop])

    def _refuse_non_finite(self, what: str, rows: Any) -> None:
        if not all_finite(rows := rows if self.tensor_device is None else to_numpy(rows)):
            raise UserError(f"{self.name} (env {np.argwhere(~np.isfinite(rows))[0][1]}) gave a NaN or infinite {what}")

    def _make_views(self) -> None:
        self._inputs = [(self.seen.stored(t), self.noise[t]) for t in range(self.num_steps)]
        self.obs, self.all_obs = self.seen.stored(slice(self.num_steps)), self.seen.stored(slice(None))

    def _begin_episodes(self, obs: Any, info: dict[str, Any]) -> None:
        """Leave the first observations in the last row, where a rollout picks up from."""
        self.seen.write(self.num_steps, obs, info)
        self.live[-1] = True
        self._check_mask(self.num_steps, self.live[-1])
        if self.tensor_device is None:
            self.check_finite(self.num_steps, self.num_steps)

    def _convert(self, acted: tuple[Tensor, tuple[Tensor, ...]]) -> None:
        action, env_action = acted
        if self.tensor_device is not None:
            parts: list[Any] = [part.to(self.tensor_device) for part in env_action]
        else:
            parts = [part.cpu().numpy() for part in env_action]
        self._sent = with_leaves(self.heads.skeleton, parts)
        self._taken: Any = action if isinstance(self.taken.array, Tensor) else action.numpy()
        self._acted = acted

    def _finish_step(self, t: int, obs: Any, info: dict[str, Any]) -> None:
        if self.same_step or self.whole_episodes or self.seen.mask or self.log_info:
            ended = self.terminated.array[t] | self.truncated.array[t]
            self.live[t + 1] = self.live[t] & ~ended if self.whole_episodes else True if self.same_step else ~ended
            self._check_mask(t + 1, self.live[t + 1])
            if self.same_step:
                self._keep_next_observations(t, obs, info)
            if self.log_info:
                self._info_log.note(to_numpy(self.live[t]), to_numpy(ended), info)
        if not self.native and self.tensor_device is None and self.heads.log_stds:
            self.check_finite(t, t + 1)  # now, or a NaN observation would come back as a NaN action
        for buffer in self.seen.all() if self._uploads else ():
            buffer.upload(t + 1)

    def _check_mask(self, row: int, acting: Any) -> None:
        if self.seen.mask:
            if self.obs.mask is None:
                self._replay = None
                self.seen.mask.upload()
                self._make_views()
            if self.tensor_device is None and (stuck := self.seen.without_actions(row) & acting).any():
                raise UserError(f"{self.name} (env {stuck.argmax()}) masked every action before its episode ended")

    def _keep_next_observations(self, t: int, obs: Any, info: dict[str, Any]) -> None:
        """A same-step env has already moved on, and gives the final observation on the side."""
        row = self.num_steps + 1 + t
        self.seen.copy_row(t + 1, row)
        for index in np.flatnonzero(to_numpy(self.truncated.array[t] & ~self.terminated.array[t])):
            if "final_obs" not in info:
                raise UserError(f"{self.name} resets in the same step but gave no info['final_obs'] on truncation")
            final = info["final_obs"]
            for part, buffer in zip(self.seen.parts, self.seen.buffers, strict=True):
                value = part.pick(final)[index] if isinstance(final, dict | tuple) else part.pick(final[index])
                buffer.array[row, index] = value if isinstance(value, Tensor) else np.reshape(value, part.space.shape)


def autoreset_mode(envs: VectorEnv) -> AutoresetMode:
    # The attribute comes first: Gymnasium's vector envs can share one metadata dict.
    mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode", "NextStep")
    if AutoresetMode(mode) is AutoresetMode.DISABLED:
        raise UserError("the VectorEnv has autoreset disabled: make it with next-step or same-step autoreset")
    return AutoresetMode(mode)


def _bytes_per_step(observations: Observations, actions: Actions) -> int:
    stored = sum(math.prod(part.space.shape) * storage_dtype(part.space).itemsize for part in observations.parts)
    statistics = 32 * len(observations.standardiser.mean) if observations.standardiser else 0
    return stored + statistics + 4 * (actions.action_size + actions.output_size)


def refuse_oversized(rows: int, num_envs: int, bytes_per_step: int, device: torch.device) -> None:
    # The estimators' temporaries take up to 1 kB a step while they are recorded, and each row has its bindings.
    needed = rows * (num_envs * (bytes_per_step + 1000) + 8192)
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else memory_bytes()
    if needed > free:
        raise UserError(
            f"a rollout of {num_envs:,} envs by {rows - 1:,} steps needs {needed / 2**30:,.1f} GiB and "
            f"{free / 2**30:,.1f} GiB are free: lower --num-envs or --num-steps"
        )
