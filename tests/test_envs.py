import dataclasses
import itertools
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
import untidy_envs
from gymnasium import spaces
from numpy.testing import assert_array_equal, assert_equal
from untidy_envs import Fixed, Walk, env_id, rollout

from a2c_runtime.agent.actions import Actions
from a2c_runtime.base import machine
from a2c_runtime.base.masks import mask_size
from a2c_runtime.envs import EnvConfig, atari, make_env, make_envs
from a2c_runtime.envs import choose as backends
from a2c_runtime.envs.python import probe
from a2c_runtime.errors import UserError

BOX = spaces.Box(-9, 9, (2,), np.float32)


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(backends, "cores", lambda: 2)
    monkeypatch.setattr(backends.Load, "free_cores", lambda self: 2)


def fixed(*args, config=None, **kwargs):
    return make_env(EnvConfig("Fixed", factory=lambda: Fixed(*args, **kwargs), **(config or {})))


def chosen(config, **kwargs):
    envs = make_envs(config, 4, **kwargs)
    envs.vector_env.close()
    return envs.backend


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "Taxi"])
@pytest.mark.filterwarnings("ignore:.*latest versioned")
def test_sync_gives_what_gymnasiums_own_does(name):
    ours = rollout(make_envs(EnvConfig(name), 3, "sync").vector_env, 220)
    theirs = rollout(gym.vector.SyncVectorEnv([lambda: gym.make(name)] * 3), 220)
    for *_, info in theirs:
        info.pop("prob", None), info.pop("_prob", None)
    assert_equal(ours, theirs)
    assert any((step[2] | step[3]).any() for step in ours[1:-1])


@pytest.mark.parametrize("backend", ["sync", "pool", "async"])
def test_an_untidy_env_gives_what_its_tidy_twin_does(backend):
    untidy = EnvConfig(env_id("UntidyWalk"), log_info=("success",), frame_stack=2)
    tidy = gym.vector.SyncVectorEnv([lambda: gym.wrappers.FrameStackObservation(Walk(), 2)] * 3)
    expected = rollout(tidy)
    for *_, info in expected:
        info.pop("unused", None), info.pop("_unused", None)
    assert_equal(rollout(make_envs(untidy, 3, backend).vector_env), expected)


@pytest.mark.parametrize(
    ("space", "obs", "expected"),
    [
        (BOX, torch.tensor([1.0, 2.0], requires_grad=True), [1, 2]),
        (BOX, (1, 2), [1, 2]),
        (spaces.Box(0, 9, (1,)), 3, [3]),
        (spaces.Box(0, 9, (2, 2)), [1, 2, 3, 4], [[1, 2], [3, 4]]),
        (spaces.Discrete(3, start=5), np.array([6.0]), 6),
        (spaces.MultiBinary(2), [True, False], [1, 0]),
    ],
)
def test_loose_observations_are_put_in_their_space(space, obs, expected):
    got = fixed(space, obs).reset(seed=0)[0]
    assert got.dtype == space.dtype and got.shape == space.shape
    assert_array_equal(got, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((spaces.Box(0, 255, (2,), np.uint8), [0.5, 1.0]), "holds 0.5"),
        ((spaces.Box(0, 255, (2,), np.uint8), [1, 300]), "holds 300"),
        ((spaces.Discrete(2), np.nan), "holds nan"),
        ((BOX, 1.0), r"shape \(\)"),
        ((spaces.Box(0, 1, (3, 4, 5)), np.zeros((4, 5, 3))), r"shape \(4, 5, 3\)"),
        ((BOX, [0, 0], [1, 2]), "reward must be one number"),
        ((BOX, [0, 0], None), "reward must be one number"),
        ((BOX, [0, 0], 0, {"action_mask": [1, 1, 1]}), "3 entries"),
        ((spaces.Dict(words=spaces.Text(5)), {}), r"observation\['words'\] is a Text.*--obs-keys"),
        ((BOX, [0, 0], 0, None, spaces.Sequence(BOX)), "action is a Sequence"),
    ],
)
def test_what_would_be_silently_wrong_is_refused(arguments, message):
    with pytest.raises(UserError, match=f"Fixed.*{message}"):
        fixed(*arguments).step(0)


@pytest.mark.parametrize("mask", [([1, 0], [0, 1, 1]), np.array([1, 0, 0, 1, 1]), torch.tensor([1, 0, 0, 1, 1])])
def test_multi_discrete_masks_arrive_flat(mask):
    env = fixed(BOX, [0, 0], info={"action_mask": mask}, action_space=spaces.MultiDiscrete([2, 3]))
    assert env.step([0, 1])[-1]["action_mask"].tolist() == [True, False, False, True, True]


@pytest.mark.parametrize("highest", [1, 63, 64])
def test_masks_are_as_wide_as_the_action_heads_expect(highest):
    space = spaces.Tuple([untidy_envs.Nested.action_space, spaces.Box(0, highest, (2,), np.int64)])
    assert mask_size(space) == Actions(space).mask_size


def test_an_env_that_takes_no_seed_is_still_seeded():
    env = fixed(BOX, [0, 0])
    env.reset(seed=4)
    assert env.unwrapped.np_random.random() == np.random.default_rng(4).random()


def test_obs_keys_keep_the_mask_and_frame_stack_leaves_it_alone():
    space = spaces.Dict(a=BOX, words=spaces.Text(5), action_mask=spaces.MultiBinary(2))
    obs = {"a": [1, 2], "words": "hello", "action_mask": [0, 1]}
    env = fixed(space, obs, config={"obs_keys": ("a",), "frame_stack": 3})
    got = env.reset()[0]
    assert got in env.observation_space
    assert_equal(got, {"a": np.array([[1, 2]] * 3), "action_mask": np.array([0, 1])})


def test_kwargs_wrappers_and_time_limit_apply():
    config = EnvConfig("CartPole-v1", {"sutton_barto_reward": True}, ("untidy_envs:doubled_reward",))
    rewards = np.array([step[1] for step in rollout(make_envs(config, 2, "sync").vector_env, 60)[1:-1]])
    assert set(rewards.ravel()) == {0, -2}
    for config in EnvConfig("Pendulum-v1"), EnvConfig("mine", factory=lambda: gym.make("Pendulum-v1")):
        envs = make_envs(dataclasses.replace(config, max_episode_steps=3), 1, "sync")
        assert envs.time_limit == 3
        assert [step[3][0] for step in rollout(envs.vector_env, 7)[1:-1]] == [0, 0, 1, 0, 0, 0, 1]


def test_a_module_in_the_current_folder_is_found(monkeypatch):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    Path("local_env.py").write_text("import gymnasium\ngymnasium.register('Local-v0', 'untidy_envs:Walk')")
    assert len(rollout(make_envs(EnvConfig("local_env:Local-v0"), 2, "pool").vector_env, 3)) == 5


@pytest.mark.parametrize(
    ("config", "backend", "message"),
    [
        (EnvConfig("CartPol-v1"), "auto", "unknown env id.*Did you mean"),
        (EnvConfig("no_module:Env-v0"), "auto", "no_module could not be imported"),
        (EnvConfig("CartPole-v1", {"mass": 1}), "auto", "could not be created.*mass"),
        (EnvConfig("CartPole-v1", wrappers=("untidy_envs:nothing",)), "auto", "--wrappers"),
        (EnvConfig("CartPole-v1", obs_keys=("a",)), "auto", "needs a Dict"),
        (EnvConfig(env_id("Nested"), obs_keys=("imag",)), "auto", "keys are.*image"),
        (EnvConfig("one", factory=lambda env=Walk(): env), "auto", "same env twice"),  # noqa: B008
        (EnvConfig("CartPole-v1"), "threads", "must be one of"),
        (EnvConfig("Taxi"), "native", "no native version"),
        (EnvConfig("Taxi"), "entry-point", "no vector class"),
        (EnvConfig("CartPole-v1", frame_stack=2), "native", "cannot honour --frame-stack"),
        (EnvConfig("CartPole-v1", {"sutton_barto_reward": True}), "native", "cannot honour --env-kwargs"),
        (EnvConfig("CartPole-v1", wrappers=("untidy_envs:doubled_reward",)), "envpool", "cannot honour --wrappers"),
        (EnvConfig("mine", factory=Walk), "entry-point", "cannot honour an env factory"),
    ],
)
def test_bad_requests_get_one_line(config, backend, message):
    with pytest.raises(UserError, match=message) as caught:
        make_envs(config, 2, backend)
    assert "\n" not in str(caught.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "minigrid", None)
    with pytest.raises(UserError, match=r"\[minigrid\]"):
        make_env(EnvConfig("MiniGrid-Unregistered-v0"))


def test_godot_has_no_single_env():
    with pytest.raises(UserError, match="Godot"):
        make_env(EnvConfig("godot:game.x86_64"))


def test_importing_envs_loads_neither_torch_nor_numba():
    code = "import sys, a2c_runtime.envs; sys.exit('torch' in sys.modules or 'numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])


def test_auto_takes_native_only_for_an_untouched_env(monkeypatch):
    assert chosen(EnvConfig("CartPole-v1")) == "native"
    for changed in [
        {"env_kwargs": {"sutton_barto_reward": True}},
        {"wrappers": ("untidy_envs:doubled_reward",)},
        {"max_episode_steps": 50},
        {"factory": lambda: gym.make("CartPole-v1")},
    ]:
        assert chosen(EnvConfig("CartPole-v1", **changed), in_process=True) == "sync"
    stock = gym.spec("CartPole-v1")
    for changed in [{"max_episode_steps": 50}, {"kwargs": {"sutton_barto_reward": True}}, {"entry_point": Walk}]:
        monkeypatch.setitem(gym.registry, "CartPole-v1", dataclasses.replace(stock, **changed))
        assert chosen(EnvConfig("CartPole-v1"), in_process=True) == "sync"
    monkeypatch.setitem(gym.registry, "CartPole-v1", stock)
    monkeypatch.setattr("gymnasium.envs.classic_control.cartpole.CartPoleEnv.step", lambda self, action: None)
    assert chosen(EnvConfig("CartPole-v1"), in_process=True) == "sync"


def test_auto_takes_a_pool_for_a_slow_env_without_changing_its_run():
    config = EnvConfig(env_id("Walk"), {"delay": 0.001})
    envs = make_envs(config, 4)
    assert envs.backend == "pool"
    assert_equal(rollout(envs.vector_env), rollout(make_envs(config, 4, "sync").vector_env))


@pytest.mark.parametrize(
    ("computing", "waiting", "is_global", "threads", "free_cores", "processes"),
    [
        (5e-6, 0, False, 0, 2, 1),
        (100e-6, 0, False, 0, 2, 2),
        (100e-6, 0, False, 0, 1, 1),
        (100e-6, 0, True, 0, 2, 1),
        (10e-6, 5e-3, False, 0, 1, 16),
        (10e-6, 5e-3, False, 3, 2, 3),
        (10e-6, 5e-3, True, 0, 2, 16),
        (1e-3, 1e-3, False, 0, 2, 8),
    ],
)
def test_auto_takes_a_process_for_each_free_core_and_more_for_waits(
    computing, waiting, is_global, threads, free_cores, processes, monkeypatch
):
    monkeypatch.setattr(backends, "memory_bytes", lambda: 2**34)
    findings = probe.Findings("", computing, waiting, is_global)
    assert backends._worthwhile_processes(findings, 16, threads, free_cores) == processes


def test_auto_leaves_cores_that_other_programs_hold(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(backends, "cores", lambda: 2)
    monkeypatch.setattr(machine, "_allowed", lambda: {0, 2})
    monkeypatch.setattr(probe._Clock, "means", lambda *_: (1e-3, 0))
    clock = SimpleNamespace(perf_counter=itertools.count().__next__, process_time=lambda: 0, sleep=lambda _: None)
    monkeypatch.setattr(machine, "time", clock)
    for held, backend in (0, "sync"), (1, "pool"):  # core 1 is not one of ours
        readings = ([SimpleNamespace(user=at * (n == held), system=0) for n in range(3)] for at in (0, 2))
        monkeypatch.setattr("psutil.cpu_times", lambda percpu, readings=readings: next(readings))
        assert chosen(EnvConfig(env_id("Walk"))) == backend


def test_auto_keeps_an_env_that_shares_state_in_this_process(monkeypatch):
    slow = {"delay": 0.001}
    assert chosen(EnvConfig(env_id("Walk"), slow), in_process=True) == "sync"
    assert chosen(EnvConfig("mine", slow, factory=Walk)) == "sync"
    assert chosen(EnvConfig(env_id("Counted"), slow)) == "sync"
    np.random.seed(0)
    assert chosen(EnvConfig(env_id("GlobalNoise"), slow), threads=2) == "sync"
    assert np.random.random() == np.random.RandomState(0).random()
    monkeypatch.setattr(untidy_envs, "SET_BY_THE_SCRIPT", 1, raising=False)
    assert chosen(EnvConfig(env_id("Walk"), slow)) == "sync"


@pytest.mark.parametrize("backend", ["entry-point", "envpool"])
def test_other_peoples_vector_envs_reset_on_the_next_step(backend):
    if backend == "envpool":
        pytest.importorskip("envpool")

    def run(seed):
        return rollout(make_envs(EnvConfig("CartPole-v1", max_episode_steps=3), 2, backend, seed).vector_env, 8, seed)

    steps = run(1)[1:-1]
    assert [step[1][0] for step in steps] == [1, 1, 1, 0] * 2
    assert [step[3][0] for step in steps] == [0, 0, 1, 0] * 2
    assert_equal(run(1), run(1))
    assert not np.array_equal(run(1)[0][0], run(5)[0][0])


def test_atari_shows_the_same_pixels_and_true_score_in_training_and_evaluation(monkeypatch):
    pytest.importorskip("ale_py")
    monkeypatch.setattr(atari, "NOOP_MAX", 0)  # the two draw their random starts and sticky actions differently
    config = EnvConfig("ALE/SpaceInvaders-v5", {"repeat_action_probability": 0.0})
    envs = make_envs(config, 1, "entry-point")
    assert envs.clip_rewards and chosen(EnvConfig("ALE/Pong-v5")) == "entry-point"
    ours = rollout(envs.vector_env, 200)
    assert_equal(ours, rollout(make_envs(config, 1, "sync").vector_env, 200))
    assert ours[0][0].shape == (1, 4, 84, 84)
    assert max(step[1][0] for step in ours[1:-1]) >= 5


def test_minigrid_needs_its_mission_dropped():
    pytest.importorskip("minigrid")
    with pytest.raises(UserError, match="mission.*--obs-keys"):
        make_env(EnvConfig("MiniGrid-Empty-5x5-v0"))
    assert list(make_env(EnvConfig("MiniGrid-Empty-5x5-v0", obs_keys=("image",))).reset(seed=0)[0]) == ["image"]


def test_too_many_forwarded_keys_are_refused():
    envs = make_envs(EnvConfig("CartPole-v1"), 1, "sync").vector_env
    for number in range(16):
        envs.forward_info(f"key{number}")
    with pytest.raises(UserError, match="at most 16 keys"):
        envs.forward_info("another")


def test_ataris_vector_class_honours_threads_and_forwards_info(monkeypatch):
    pytest.importorskip("ale_py")
    asked, make_vec = [], gym.make_vec
    monkeypatch.setattr(gym, "make_vec", lambda *args, **kwargs: asked.append(kwargs) or make_vec(*args, **kwargs))
    envs = make_envs(EnvConfig("ALE/Breakout-v5"), 2, threads=1).vector_env
    assert asked[0]["num_threads"] == 1
    assert envs.reset(seed=0)[1] == {} and "lives" in envs.info_keys()
    expected = {"lives": [5, 5], "_lives": [True, True]}
    assert_equal(envs.forward_info("lives"), expected)
    assert_equal(envs.step(np.zeros(2, int))[-1], expected)
    envs.close()
