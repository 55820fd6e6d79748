"""What a step function sees of the envs, against steps worked out by hand."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tiny_envs import Corridor, Doors
from training import train

from a2c_runtime.base.trees import map_leaves
from a2c_runtime.capture import Capturer
from a2c_runtime.envs import EnvConfig, Envs, make_envs
from a2c_runtime.envs.tensors import TensorEnvs
from a2c_runtime.errors import UserError


class Tolls(Corridor):
    """Truncated after three steps. Each costs ten times its position, and the second has a bonus."""

    def __init__(self):
        super().__init__(3, terminates=False, truncates=True)

    def reset(self, **options):
        return super().reset(**options)[0], {"cost": 99.0}

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"cost": 10.0 * self.position} | ({"bonus": 7} if self.position == 2 else {})


def open_envs(kind, make=Tolls):
    if kind == "same step":
        return Envs(SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP), "given", None)
    return make_envs(EnvConfig("Tolls", factory=make), 2, kind, 0)


def eight_steps(kind, runner, read, make=Tolls):
    """What `read(outcome)` gives for each env, over four rollouts, so that most are replayed."""

    def step(envs, obs):
        out = envs.step([torch.zeros(2, dtype=torch.int64)])
        return out.obs, read(out)

    opened = open_envs(kind, make)
    with closing(opened.vector_env), closing(Capturer(runner, say=pytest.fail)) as capture:
        envs = TensorEnvs(opened, "Tolls", torch.device("cpu"), 0, whole_episodes=False)
        collect, obs, rollouts = capture.scan(step, envs, length=2), envs.reset(), []
        for _ in range(4):
            obs, records = collect(obs)
            rollouts.append(map_leaves(torch.clone, records))
    return {name: torch.cat([records[name] for records in rollouts]).transpose(0, 1).tolist() for name in rollouts[0]}


NEXT_STEP = {
    "obs": [1, 2, 3, 0, 1, 2, 3, 0],
    "reward": [1, 1, 1, 0, 1, 1, 1, 0],
    "truncated": [0, 0, 1, 0, 0, 0, 1, 0],
    "valid": [1, 1, 1, 0, 1, 1, 1, 0],
    "first": [0, 0, 0, 1, 0, 0, 0, 1],
    "cost": [10, 20, 30, 0, 10, 20, 30, 0],
    "bonus": [-1, 7, -1, 0, -1, 7, -1, 0],
}
SAME_STEP = {
    "obs": [1, 2, 0, 1, 2, 0, 1, 2],
    "final_obs": [1, 2, 3, 1, 2, 3, 1, 2],
    "reward": [1] * 8,
    "truncated": [0, 0, 1, 0, 0, 1, 0, 0],
    "valid": [1] * 8,
    "first": [0, 0, 1, 0, 0, 1, 0, 0],
    "cost": [10, 20, 30, 10, 20, 30, 10, 20],
    "bonus": [-1, 7, -1, -1, 7, -1, -1, 7],
}


@pytest.mark.parametrize("runner", ["eager", "onnx"])
@pytest.mark.parametrize("kind, expected", [("sync", NEXT_STEP), ("pool", NEXT_STEP), ("same step", SAME_STEP)])
def test_the_outcome_of_each_step(kind, expected, runner):
    def read(out):
        seen = {name: getattr(out, name) for name in ("reward", "truncated", "valid", "first")}
        seen |= {"obs": out.obs.parts[0], "cost": out.info["cost"], "bonus": out.info.get("bonus", -1)}
        return seen | ({"final_obs": out.final_obs.parts[0]} if out.final_obs else {})

    assert eight_steps(kind, runner, read) == {name: [steps, steps] for name, steps in expected.items()}


@pytest.mark.parametrize("kind", ["sync", "pool", "same step"])
def test_a_key_that_a_step_lacks_is_an_error_that_lists_the_keys(kind):
    with pytest.raises(UserError, match=r"no info\['bonus'\].*'cost'.*info.get\('bonus'"):
        eight_steps(kind, "onnx", lambda out: {"bonus": out.info["bonus"]})


class OddTolls(Tolls):
    def __init__(self, cost):
        super().__init__()
        self.cost = cost

    def step(self, action):
        return *super().step(action)[:4], {"cost": self.cost}


@pytest.mark.parametrize("cost, words", [(np.nan, "NaN or infinite info"), (np.ones(3), "one number")])
def test_a_cost_that_is_no_number_is_an_error(cost, words):
    with pytest.raises(UserError, match=words):
        eight_steps("sync", "onnx", lambda out: {"cost": out.info["cost"]}, partial(OddTolls, cost))


class LateDoors(Doors):
    """Every door is open, and there is no mask, for its first 40 observations."""

    looks = 0

    def _observe(self):
        obs, info = super()._observe()
        self.looks += 1
        if self.looks > 40:
            return obs, info
        self.open[:] = 1
        return obs, {}


@pytest.mark.parametrize("vector", ["sync", "pool"])
def test_a_mask_that_begins_in_mid_run_is_obeyed(vector):
    open_doors = []
    result = train(
        LateDoors, lambda run: open_doors.append(run.rollout.obs.mask[:, 0].sum(1)), total_timesteps=400, vector=vector
    )
    assert torch.cat(open_doors)[:44].tolist() == [6] * 40 + [2, 2, 2, 0]
    assert result.policy.was_masked and result.summary["eager_functions"] == []


def test_a_replayed_scan_that_is_cut_off_records_zeros_where_longer_ones_wrote(monkeypatch):
    def step(total):
        return total + 1, total + 1

    def until():
        return next(stops)

    with closing(Capturer("auto", say=pytest.fail)) as capture:
        collect, total, seen = capture.scan(step, length=4, until=until), torch.zeros(()), []
        for n, length in enumerate([4, 4, 4, 4, 1, 3, 2]):
            if n == 1:
                monkeypatch.setattr(collect, "step_by_step", None)  # the slow way
            stops = iter([False] * (length - 1) + [True])
            total, records = collect(total)
            seen.append(records.tolist())
    assert seen[3:] == [[13, 14, 15, 16], [17, 0, 0, 0], [18, 19, 20, 0], [21, 22, 0, 0]]
    assert total == 22


def test_torchs_own_kernel_can_read_what_the_envs_gave_in_every_replay():
    def step(envs, obs):
        out = envs.step([torch.zeros(2, dtype=torch.int64)])
        return out.obs, out.truncated.sort().values

    opened = open_envs("sync")
    with closing(opened.vector_env), closing(Capturer("onnx")) as capture:
        envs = TensorEnvs(opened, "Tolls", torch.device("cpu"), 0, whole_episodes=False)
        collect = capture.scan(step, envs, length=8)
        assert collect(envs.reset())[1][:, 0].tolist() == NEXT_STEP["truncated"]
        assert (collect.step.recordings, collect.step.report()["torch_operations"]) == (1, ["sort"])
