"""Envs that take and give tensors, whatever their backend, device or autoreset mode."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from a2c_runtime.base.devices import CPU
from a2c_runtime.base.masks import MASK
from a2c_runtime.base.trees import map_leaves, with_leaves
from a2c_runtime.capture.effects import FixedEffect
from a2c_runtime.envs.autoreset import declared_mode, undeclared
from a2c_runtime.envs.buffers import Mirrored, ObservationBuffer, Stored, to_numpy
from a2c_runtime.envs.config import Envs
from a2c_runtime.envs.episodes import Episodes
from a2c_runtime.envs.gpu_episodes import GpuEpisodes
from a2c_runtime.envs.info import Info, InfoLog, InfoReader
from a2c_runtime.envs.python.pool import PoolEnvs
from a2c_runtime.envs.scout import PoolScout
from a2c_runtime.errors import UserError
from a2c_runtime.spaces import parts_of, skeleton, torch_dtype


class Outcome(NamedTuple):
    """What came of one step, with a row for each env."""

    obs: Stored  # to act on next
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor  # False if the step was no transition: a reset, or padding after a whole episode
    first: Tensor  # whether `obs` begins an episode
    final_obs: Stored | None  # where the step led, if that can differ from `obs`: some envs reset in the same step
    info: Info


class NonFiniteAction(UserError):
    """The agent is at fault, and not the env."""


class TensorEnvs:
    def __init__(
        self,
        envs: Envs,
        name: str,
        device: torch.device,
        seed: int,
        whole_episodes: bool,
        log_info: Sequence[str] = (),
        host_can_act: bool = False,
    ) -> None:
        """With `whole_episodes`, each env's steps stop being valid at the end of its episode, until `reset`.

        With `host_can_act`, a scan over envs of the CPU runs there too, whatever the `device`.
        """
        self.vector_env = vector_env = envs.vector_env
        self.name, self.count, self.device, self.whole_episodes = name, vector_env.num_envs, device, whole_episodes
        self.same_step, self._clip_rewards = autoreset_mode(vector_env) is AutoresetMode.SAME_STEP, envs.clip_rewards
        spaces = vector_env.single_observation_space, vector_env.single_action_space
        self._first = vector_env.reset(seed=seed)
        sample = parts_of(spaces[0], "observation")[0].pick(self._first[0])
        self._env_device = sample.device if isinstance(sample, Tensor) else None
        self.is_acted_on_from_host = host_can_act and device != CPU and self._env_device in (None, CPU)
        self._home = device = CPU if self.is_acted_on_from_host else device  # of the buffers
        self.on_gpu = self._env_device is not None and device != CPU
        place = device, self._env_device is not None
        may_mask = envs.backend != "native" or envs.mask_function is not None
        self.seen = ObservationBuffer(spaces, self.count, may_mask, *place)
        self._mask_source = envs.mask_function or (f"info[{MASK!r}]" if MASK in self._first[1] else None)
        self._final = ObservationBuffer(spaces, self.count, False, *place) if self.same_step else None
        self._reward = Mirrored((self.count,), torch.float32, *place)
        self._flags = [Mirrored((self.count,), torch.bool, *place) for _ in ("terminated", "truncated", "valid")]
        self._outputs = [self._reward, *self._flags, *self.seen.all, *(self._final.buffers if self._final else ())]
        self._uploads = [output for output in self._outputs if output.host is not output.tensor]
        self.episodes = GpuEpisodes(self.count, device) if self.on_gpu else Episodes(self.count)
        self._lacked_final = (
            torch.zeros((), dtype=torch.bool, device=device) if self.on_gpu and self.same_step else None
        )
        self._info_log = InfoLog(log_info, self.episodes, name, self.same_step) if log_info else None
        self.info = InfoReader(vector_env, name, self.same_step, self._flags[2].array, place)

        kinds = [part.space for part in parts_of(spaces[1], "action")]
        actions = [torch.zeros(self.count, *kind.shape, dtype=torch_dtype(kind.dtype), device=device) for kind in kinds]
        linkable = envs.backend == "native" and device.type == "cpu" and not whole_episodes
        linkable = linkable and vector_env.kernel.address is not None  # type: ignore[attr-defined]
        if linkable:
            actions = [torch.from_numpy(vector_env.actions)]  # type: ignore[attr-defined]
        self._step = FixedEffect("envs.step", actions, [output.tensor for output in self._outputs], self._advance)
        if linkable:
            from a2c_runtime.envs.native.linked import LinkedSteps

            arrays = [output.array for output in self._outputs]
            self._step.native = self.info.linked = LinkedSteps(vector_env, arrays, self.episodes, self._info_log)
        self._skeleton = skeleton(spaces[1])
        self._sent = self._for_env() if device.type == "cpu" and not self._env_device else None
        self.on_step: Callable[[], None] | None = None
        self._is_recordable = envs.backend == "native" and self.on_gpu and not (whole_episodes or log_info)
        if self._is_recordable:
            self.info.columns = vector_env.info_columns  # type: ignore[attr-defined]
        self.scout, self._steps_ahead = None, 0
        if isinstance(vector_env, PoolEnvs) and vector_env.can_run_ahead and device.type == "cpu":
            self.scout = self.info.scout = PoolScout(vector_env, self._note_step_ahead)
            self.scout.take_on(self._step)

    def describe_masks(self) -> list[str]:
        """Where action masks come from, for the start of a run. Nothing, if there is no sign of any yet."""
        source = f"the observation's {MASK!r}" if self.seen.mask_is_observed else self._mask_source
        return [f"action masks: from {source}"] if source and self.seen.mask else []

    def own_tensors(self) -> list[Tensor]:
        """What a step changes, where a recording sees that."""
        if not self._is_recordable:
            return []
        return [*self._step.outputs, *self.episodes.state, *self.vector_env.arrays]  # type: ignore[attr-defined]

    def refuse_past_faults(self) -> None:
        """Those that it would have taken a wait for the GPU to see at once."""
        if self._lacked_final is not None and self._lacked_final:
            raise self._no_final_observation()

    def reset(self) -> Stored:
        """Start a new episode in every env. Those under way are not counted."""
        (obs, info), self._first = self._at_home(self._first or self.vector_env.reset()), None  # type: ignore[assignment]
        if self._uploads:
            self._reward.tensor.cpu()  # waits for the last step's uploads, whose memory is about to be written
        self.episodes.abandon_unfinished()
        terminated, truncated, valid = (flag.array for flag in self._flags)
        terminated[...], truncated[...], valid[...] = False, False, True
        self.seen.write(obs, info)
        self._check_masks(valid)
        for buffer in self.seen.all:
            buffer.upload()
        self._check_finite("observation", [buffer.host for buffer in self.seen.buffers])
        return map_leaves(lambda tensor: tensor.to(self.device, copy=True), self.seen.stored)

    def step(self, actions: Sequence[Tensor]) -> Outcome:
        """`actions` has a tensor for each part of the action space, as Actions.to_env gives them."""
        if not all(_is_finite(action) for action in actions):
            raise NonFiniteAction("the policy gave a NaN or infinite action")
        outputs = self._step_in_view(*actions) if self._is_recordable else self._step(*actions)
        if self.is_acted_on_from_host:
            outputs = [tensor.to(self.device) for tensor in outputs]  # in a scan, that stands for the CPU
        reward, terminated, truncated, valid, *rest = outputs
        parts = len(self.seen.buffers)
        obs = Stored(tuple(rest[:parts]), rest[parts] if self.seen.mask else None)
        final_obs = Stored(tuple(rest[-parts:])) if self.same_step else None
        self._check_finite("observation", obs.parts + (final_obs.parts if final_obs else ()))
        self._check_finite("reward", [reward])
        first = terminated | truncated if self.same_step else ~valid
        reward = reward.sign() if self._clip_rewards else reward
        return Outcome(obs, reward, terminated, truncated, valid, first, final_obs, Info(self.info, self.device))

    def are_done(self) -> bool:
        """With whole episodes: whether each has ended."""
        terminated, truncated, valid = (flag.array for flag in self._flags)
        return not (valid & ~(terminated | truncated)).any()

    def _step_in_view(self, actions: Tensor) -> list[Tensor]:
        """As tensor operations and not as an effect, so that a graph holds the step."""
        self._transition(actions)
        return [tensor.clone() for tensor in self._step.outputs]

    def _transition(self, actions: Any) -> tuple[Any, dict[str, Any]]:
        terminated, truncated, valid = self._flags[0].array, self._flags[1].array, self._flags[2].array
        reward = self._reward.array
        if self.whole_episodes:
            valid &= ~(terminated | truncated)
        elif not self.same_step:
            valid[...] = ~(terminated | truncated)
        stepped = self.vector_env.step(actions)
        obs, reward[...], terminated[...], truncated[...], info = (
            self._at_home(stepped) if self._env_device else stepped
        )
        ended = terminated | truncated
        self.seen.write(obs, info)
        self.episodes.add_step(reward, ended, valid)
        return ended, info

    def _at_home(self, results: Any) -> Any:
        """An env's tensors may be on another device than the learner's."""
        if self._env_device in (None, self._home):
            return results
        return map_leaves(lambda x: x.to(self._home) if isinstance(x, Tensor) else x, results)

    def _advance(self) -> None:
        ended, info = self._transition(self._for_env() if self._sent is None else self._sent)
        seen, valid = self.seen, self._flags[2].array
        self.info.latest, self.info.ended = info, ended
        if seen.was_masked:
            acts_next = valid & ~ended if self.whole_episodes else self.same_step or ~ended
            self._check_masks(acts_next)
        if self._final:
            self._keep_final_observations(self._final, info, self._flags[1].array & ~self._flags[0].array)
        if self._info_log:
            self._info_log.note(to_numpy(valid), to_numpy(ended), info)
        if self._uploads:
            self._check_finite("observation", [buffer.host for buffer in seen.buffers])
            self._check_finite("reward", [self._reward.host])
            for output in self._uploads:
                output.upload()
        if self._steps_ahead:
            self._steps_ahead -= 1
        elif self.on_step:
            self.on_step()

    def _note_step_ahead(self) -> None:
        self._steps_ahead += 1
        if self.on_step:
            self.on_step()

    def _for_env(self) -> Any:
        actions, device = self._step.inputs, self._env_device
        return with_leaves(self._skeleton, [x.to(device) if device else x.cpu().numpy() for x in actions])

    def _check_finite(self, what: str, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if not _is_finite(tensor):
                env = int((~tensor.isfinite()).nonzero()[0, 0])
                raise UserError(f"{self.name} (env {env}) gave a NaN or infinite {what}")

    def _check_masks(self, acting: Any) -> None:
        if self.seen.was_masked and not self.on_gpu and (stuck := self.seen.without_actions() & acting).any():
            raise UserError(
                f"{self.name} (env {to_numpy(stuck).argmax()}) masked every action before its episode ended"
            )

    def _keep_final_observations(self, kept: ObservationBuffer, info: dict[str, Any], cut: Any) -> None:
        """A same-step env has already moved on, and gives the final observation on the side."""
        final: Any = info.get("final_obs")
        for part, buffer, latest in zip(kept.parts, kept.buffers, self.seen.buffers, strict=True):
            buffer.array[...] = latest.array
            if isinstance(batch := part.pick(final) if isinstance(final, dict | tuple) else final, Tensor):
                rows = torch.as_tensor(cut).view(-1, *[1] * len(part.space.shape))
                buffer.array[...] = torch.where(rows, batch.view(latest.array.shape), latest.array)  # no wait for a GPU
                continue
            if final is None and self._lacked_final is not None:
                self._lacked_final |= cut.any()
                continue
            for index in np.flatnonzero(to_numpy(cut)):
                if final is None:
                    raise self._no_final_observation()
                value = batch[index] if isinstance(final, dict | tuple) else part.pick(final[index])
                buffer.array[index] = value if isinstance(value, Tensor) else np.reshape(value, part.space.shape)

    def _no_final_observation(self) -> UserError:
        return UserError(f"{self.name} resets in the same step but gave no info['final_obs'] on truncation")


def _is_finite(tensor: Tensor) -> bool:
    """Under capture this is a check in compiled code. Asking a GPU would mean waiting for it."""
    is_checked = tensor.is_cpu and tensor.is_floating_point() and tensor.numel()
    return not is_checked or bool((tensor.abs() < math.inf)._is_all_true())


def autoreset_mode(envs: VectorEnv) -> AutoresetMode:
    if (mode := declared_mode(envs)) is None:
        raise undeclared("it has not been adopted")
    return mode
