import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from untidy_envs import rollout

from a2c_runtime.envs import EnvConfig, make_envs, native
from a2c_runtime.envs.native import compiler
from a2c_runtime.envs.native.rng import counters
from a2c_runtime.envs.native.vector import NativeEnvs
from a2c_runtime.errors import UserError

ROOT = Path(__file__).parents[1]
STATE_RANGES = {  # wide enough to reach every limit, wall and goal
    "CartPole-v1": ([-2.5, -3, -0.22, -3], [2.5, 3, 0.22, 3]),
    "Acrobot-v1": ([-3.14, -3.14, -12.5, -28], [3.14, 3.14, 12.5, 28]),
    "Pendulum-v1": ([-20, -8], [20, 8]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
}


def make(name, count, **options):
    return make_envs(EnvConfig(name, **options), count, "native").vector_env


def from_functions(step, reset=lambda state, obs, rng: None, count=2):
    envs = NativeEnvs("Mine", native.Physics(reset, step, 2, spaces.Discrete(9), spaces.Discrete(2)), count, None)
    envs.reset(seed=0)
    return envs


@pytest.mark.parametrize("name", STATE_RANGES)
def test_the_same_state_and_action_give_what_gymnasium_gives(name):
    count, rng = 1000, np.random.default_rng(0)
    envs, theirs = make(name, count), gym.make(name).unwrapped
    assert (envs.single_observation_space, envs.single_action_space) == (theirs.observation_space, theirs.action_space)
    envs.reset(seed=0)
    states = rng.uniform(*STATE_RANGES[name], (count, len(STATE_RANGES[name][0])))
    envs.state[:] = np.column_stack([states, np.sin(states[:, 0])]) if name == "Pendulum-v1" else states
    envs.action_space.seed(0)
    actions = envs.action_space.sample()
    if actions.dtype.kind == "f":
        actions *= 1.5  # beyond the bounds too
    expected = []
    for state, action in zip(states, actions, strict=True):
        theirs.reset()
        theirs.state = state.copy()
        expected.append(theirs.step(action)[:3])
    obs, rewards, terminated = map(np.array, zip(*expected, strict=True))
    got = envs.step(actions)
    assert_allclose(got[0], obs, atol=2e-6, rtol=1e-6)
    assert_allclose(got[1], rewards, atol=1e-6)
    assert_array_equal(got[2], terminated)
    assert name == "Pendulum-v1" or 0 < terminated.sum() < count


@pytest.mark.parametrize("name", STATE_RANGES)
def test_episodes_start_and_are_cut_as_gymnasiums_are(name):
    envs = make_envs(EnvConfig(name), 2000)
    theirs = gym.make(name)
    starts = np.array([theirs.reset(seed=seed)[0] for seed in range(2000)])
    ours = envs.vector_env.reset(seed=0)[0]
    quantiles = [0, 0.25, 0.75, 1]
    error = np.abs(np.quantile(ours, quantiles, axis=0) - np.quantile(starts, quantiles, axis=0))
    assert (error <= 0.05 * np.ptp(starts, axis=0)).all()
    assert (envs.backend, envs.time_limit) == ("native", theirs.spec.max_episode_steps)


def test_the_step_after_a_time_limit_is_a_reset():
    steps = rollout(make("CartPole-v1", 2, max_episode_steps=3), 8)[1:-1]
    assert [step[1][0] for step in steps] == [1, 1, 1, 0] * 2
    assert [step[3][0] for step in steps] == [0, 0, 1, 0] * 2
    assert np.abs(steps[3][0]).max() < 0.05 < np.abs(steps[2][0]).max()


def test_env_i_is_seeded_with_seed_plus_i():
    envs = make("CartPole-v1", 4)
    first, again, later = (envs.reset(seed=seed)[0].copy() for seed in (7, None, 8))
    assert_array_equal(first[1:], later[:-1])
    assert len(np.unique([first, again])) == 32


@np.errstate(over="ignore")
def test_the_generator_is_splitmix64_and_its_draws_have_their_distributions():
    # The first output of the reference implementation from state 0.
    assert native.uniform(np.zeros(1, np.uint64), 0, 1) == (0xE220A8397B1DCDAF >> 11) / 2**53
    rng = counters(0, 1)[0]
    draws = np.array([native.normal(rng, 1, 2) for _ in range(5000)])
    assert_allclose([draws.mean(), draws.std()], [1, 2], atol=0.1)
    assert {native.integer(rng, -1, 2) for _ in range(100)} == {-1, 0, 1}


def test_the_example_compiles_to_what_it_does_as_python():
    config = EnvConfig("examples.puck:Puck-v0")
    envs = make_envs(config, 3)
    assert envs.backend == "native"
    compiled, python = rollout(envs.vector_env, 210), rollout(make_envs(config, 3, "sync").vector_env, 210)
    for ours, theirs in zip(compiled[1:-1], python[1:-1], strict=True):
        assert_allclose(np.column_stack(ours[:4]), np.column_stack(theirs[:4]), atol=1e-5)


def test_a_step_may_make_arrays():
    def step(state, action, obs, rng):
        state += np.ones(2) * action
        obs[0] = state.sum()
        return np.sqrt(state).sum(), False

    assert_equal(from_functions(step).step(np.array([0, 1]))[:2], ([0, 2], [0, 2]))


def test_writing_outside_the_state_names_the_env():
    def step(state, action, obs, rng):
        state[1 + action] = 1.0
        return 0.0, False

    with pytest.raises(UserError, match=r"Mine \(env 1\).*IndexError"):
        from_functions(step).step(np.array([0, 1]))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda state, action, obs, rng: (state.missing, False), "does not compile.*missing.*test_native.py"),
        (lambda state, action, obs, rng: (np.random.random(), False), "ignores the run's seed"),
    ],
)
def test_unfit_functions_get_one_line(step, message):
    with pytest.raises(UserError, match=message) as caught:
        from_functions(step)
    assert "\n" not in str(caught.value)


ENV = """
import gymnasium, helpers
from a2c_runtime.envs import native
def reset(state, obs, rng): pass
def step(state, action, obs, rng): return helpers.reward(), False
space = gymnasium.spaces.Discrete(2)
native.register("Mine-v0", native.Physics(reset, step, 1, space, space))
"""
HELPERS = """
import numba, numpy
TABLE = numpy.array([{}])
def reward(): return inner() + {}
@numba.njit
def inner(): return TABLE[0]
"""
RUN = """
import sys
from a2c_runtime.envs import EnvConfig
from a2c_runtime.envs import make_envs
from a2c_runtime.envs.native import compiler
if sys.argv[1] == "cached":
    compiler._compile = None
for name in sys.argv[2:]:
    envs = make_envs(EnvConfig(name), 1, "native").vector_env
    envs.reset(seed=0)
    print(envs.step([0])[1][0])
"""


def test_new_processes_load_the_cache_until_a_helper_is_edited():
    def rewards(*arguments):
        env = os.environ | {"PYTHONPATH": str(ROOT), "A2C_VEC_CACHE": "cache"}
        output = subprocess.check_output([sys.executable, "-B", "-c", RUN, *arguments], env=env, text=True)
        return [float(line) for line in output.split()]

    Path("mine.py").write_text(ENV)
    Path("helpers.py").write_text(HELPERS.format(1.0, 10.0))
    assert rewards("any", "mine:Mine-v0") == [11]
    Path("helpers.py").write_text(HELPERS.format(2.0, 10.0))
    assert rewards("any", "mine:Mine-v0") == [12]
    # Two envs with functions of the same names, compiled by different processes and loaded into one.
    Path("other.py").write_text(ENV.replace("Mine", "Other").replace("return helpers", "return 2 * helpers"))
    assert rewards("any", "other:Other-v0") == [24]
    assert rewards("cached", "mine:Mine-v0", "other:Other-v0", "mine:Mine-v0") == [12, 24, 12]


def test_the_key_covers_whatever_a_function_can_reach():
    def key(source):
        exec(source + "\ndef step(): return helper()", namespace := {"np": np})
        linker = compiler.Linker(lambda function: function)
        linker.copy(namespace["step"])
        return linker.digest.hexdigest() if linker.cacheable else None

    sources = [
        "def helper(): return {}",
        "def helper(x={}): return x",
        "K = (0, (1, {}))\ndef helper(): return K",
        "K = np.zeros(5000); K[2500] = {}\ndef helper(): return K",
        "helper = (lambda k: lambda: k)({})",
        "import math\nf = [math.sin, math.cos, math.tan][{}]\ndef helper(): return f(1)",
        "m = type(np)('m'); m.m = m; m.k = {}\ndef helper(): return m.m.k",
    ]
    for source in sources:
        assert key(source.format(1)) == key(source.format(1)) != key(source.format(2))
    assert key("class K: gain = 1\ndef helper(): return K.gain") is None


def test_a_damaged_or_unwritable_cache_does_no_harm(monkeypatch):
    def reward():
        return from_functions(lambda state, action, obs, rng: (3.0, False)).step(np.array([0, 1]))[1][0]

    monkeypatch.setenv("A2C_VEC_CACHE", "cache")
    reward()
    (path,) = Path("cache/native").iterdir()
    content = path.read_bytes()
    path.write_bytes(content[:2000] + bytes(500) + content[2500:])
    assert reward() == 3
    monkeypatch.setenv("A2C_VEC_CACHE", str(path))  # a file, so no folder can be made in it
    assert reward() == 3
