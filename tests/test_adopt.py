"""Masks from `action_masks()`, and vector envs that are not Gymnasium's own."""

import multiprocessing
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from masked_envs import TURNS, Turns, parallel_turns
from training import metric, train

import a2c_vec
from a2c_runtime.envs import EnvConfig, make_env, make_envs
from a2c_runtime.envs.adopt import ready_envs
from a2c_runtime.envs.tensors import TensorEnvs, autoreset_mode
from a2c_runtime.errors import UserError

NEXT, SAME = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
MONITOR = "gymnasium.wrappers:RecordEpisodeStatistics"


def ready(envs):
    return ready_envs(a2c_vec.Args(), envs)


def play(envs, log_info=()):
    """Twelve steps of whatever the mask allows."""
    tensors = TensorEnvs(envs, "Turns", torch.device("cpu"), 0, False, log_info)
    obs, outcomes = tensors.reset(), []
    for _ in range(12):
        outcomes.append(tensors.step([obs.mask.int().argmax(1)]))
        obs = outcomes[-1].obs
    assert tensors.episodes.mean_100() == 5
    return tensors, outcomes


@pytest.mark.parametrize(
    "make",
    [
        *(
            lambda v=v: make_envs(EnvConfig(TURNS, wrappers=(MONITOR,), frame_stack=2), 2, v)
            for v in ("sync", "pool", "async")
        ),
        lambda: ready(SyncVectorEnv([lambda: gym.Wrapper(Turns())] * 2, autoreset_mode=SAME)),
        lambda: ready(gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([Turns] * 2))),
        lambda: ready(AsyncVectorEnv([Turns] * 2, context="spawn")),
    ],
    ids=["sync", "pool", "async", "ready same-step", "ready wrapped", "ready async"],
)
def test_masks_come_from_the_method(make):
    envs = make()
    assert play(envs)[0].describe_masks() == ["action masks: from the env's action_masks()"]
    envs.vector_env.unwrapped.close()


def test_one_env_gives_the_methods_mask_in_info_and_a_wrong_one_is_named():
    env = make_env(EnvConfig(TURNS))
    assert env.reset(seed=0)[1]["action_mask"].tolist() == env.unwrapped.action_masks()
    wrong = type("Wrong", (Turns,), {"action_masks": lambda self: [True]})
    with pytest.raises(UserError, match=r"action_masks\(\).*1 entries"):
        make_env(EnvConfig("mine", factory=wrong)).reset()


@pytest.mark.parametrize("vector", ["sync", "pool"])
def test_a_monitors_score_stays_in_info(vector):
    envs = make_envs(EnvConfig(TURNS, wrappers=(MONITOR,)), 2, vector).vector_env
    info = envs.reset(seed=0)[1]
    for _ in range(5):
        assert "episode" not in info
        info = envs.step(info["action_mask"].argmax(1))[-1]
    assert info["episode"]["r"].tolist() == info["episode"]["l"].tolist() == [5, 5] and info["_episode"].all()
    envs.close()


@pytest.mark.parametrize("cpus", [None, 0, 2])
def test_supersuits_envs_keep_masks_numbers_and_final_observations(cpus):
    supersuit = pytest.importorskip("supersuit")
    envs = supersuit.pettingzoo_env_to_vec_env_v1(parallel_turns())
    envs = envs if cpus is None else supersuit.concat_vec_envs_v1(envs, 2, cpus)
    tensors, outcomes = play(ready(envs), ("cost",))
    assert tensors.describe_masks() == ["action masks: from info['action_mask']"]
    assert all(out.valid.all() for out in outcomes) and outcomes[4].truncated.all()
    assert outcomes[4].final_obs.parts[0].all() and not outcomes[4].obs.parts[0].any()
    assert tensors.episodes.take_means()["info/cost_at_end"] == 2 and (tensors.info.read("cost", None) == 2).all()
    envs.close()


def test_the_pettingzoo_recipe():
    pytest.importorskip("supersuit")
    page = (Path(__file__).parents[1] / "docs" / "environments.md").read_text(encoding="utf-8")
    (recipe,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "supersuit" in code]
    exec(recipe, names := {"parallel_env": parallel_turns})
    assert set(metric(names["result"], "charts/episodic_return")) == {5}
    assert names["result"].summary["eval_return_mean"] == 5 and names["actions"] == {"a": 0, "b": 1}


@pytest.mark.filterwarnings("ignore:.*precision")
def test_envpools_own_env_trains_with_its_time_limit():
    envpool = pytest.importorskip("envpool")
    result = train(
        envpool.make_gymnasium("CartPole-v1", num_envs=4, max_episode_steps=6), total_timesteps=300, algo="reinforce"
    )
    assert set(metric(result, "charts/episodic_length")) == {6}
    with pytest.raises(UserError, match="batch_size"):
        ready(envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))


def test_other_interfaces_are_refused_by_name():
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    pytest.importorskip("pettingzoo")
    with pytest.raises(UserError, match="DummyVecEnv is Stable-Baselines3's"):
        train(vec_env.DummyVecEnv([Turns]))
    with pytest.raises(UserError, match="pettingzoo_env_to_vec_env_v1"):
        train(parallel_turns())


class Count(gym.Env):
    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(2)

    def __init__(self, pays, shows):
        self.pays, self.shows = pays, shows

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return self.steps * self.shows, float(self.pays or self.steps == 4), self.steps == 4, False, {}


class Silent(VectorEnv):
    """Says nothing of its mode, and gives the final observation under `key`."""

    def __init__(self, mode, key, pays=True, shows=True):
        self.inner, self.key = SyncVectorEnv([lambda: Count(pays, shows)] * 3, autoreset_mode=mode), key
        self.num_envs, self.metadata, self.reset = 3, {}, self.inner.reset
        self.single_observation_space, self.single_action_space = Count.observation_space, Count.action_space

    def step(self, actions):
        *results, info = self.inner.step(actions)
        return *results, {self.key: info["final_obs"]} if "final_obs" in info else {}


@pytest.mark.parametrize(
    "mode, key, pays, shows",
    [
        (NEXT, "", True, False),
        (NEXT, "", False, True),
        (SAME, "final_obs", False, False),
        (SAME, "final_observation", True, True),
    ],
)
def test_an_undeclared_mode_is_worked_out(mode, key, pays, shows):
    assert autoreset_mode(ready(Silent(mode, key, pays, shows)).vector_env) is mode


@pytest.mark.parametrize(
    "mode, pays, shows", [(SAME, True, True), (SAME, False, True), (SAME, False, False), (NEXT, False, False)]
)
def test_a_mode_that_does_not_show_is_refused(mode, pays, shows):
    with pytest.raises(UserError, match=r"metadata\['autoreset_mode'\]"):
        ready(Silent(mode, "other", pays, shows))


def first_masks_of_a_pool():
    envs = make_envs(EnvConfig(TURNS), 2, "pool").vector_env
    masks = envs.reset(seed=0)[1]["action_mask"].copy()
    envs.close()
    return masks


def test_a_pool_works_inside_a_multiprocessing_pool():
    with multiprocessing.get_context("spawn").Pool(1) as outer:
        assert np.array_equal(outer.apply(first_masks_of_a_pool), first_masks_of_a_pool())


@pytest.mark.parametrize("vector", ["sync", "entry-point", "envpool"])
def test_ataris_time_limit_counts_steps_whatever_the_frame_skip(vector):
    pytest.importorskip("envpool" if vector == "envpool" else "ale_py")
    envs = make_envs(EnvConfig("ALE/Pong-v5", {"frameskip": 2}, max_episode_steps=40), 1, vector).vector_env
    envs.reset(seed=0)
    assert [envs.step(np.zeros(1, int))[3][0] for _ in range(40)] == [False] * 39 + [True]
    envs.close()
