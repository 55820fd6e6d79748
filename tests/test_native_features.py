"""What a real problem needs of a native env: Dict observations, masks, info, parameters and distributions."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from test_native_rollout import forbid_linking, links  # noqa: F401
from training import train

from a2c_runtime.base.trees import leaves
from a2c_runtime.capture import Capturer
from a2c_runtime.envs import EnvConfig, make_envs, native
from a2c_runtime.envs.native import compiler
from a2c_runtime.envs.native.rng import counters
from a2c_runtime.envs.native.vector import NativeEnvs
from a2c_runtime.envs.tensors import TensorEnvs
from a2c_runtime.errors import UserError

INVENTORY = "examples.inventory:Inventory-v0"


def test_the_inventory_compiles_to_what_it_does_as_python():
    config = EnvConfig(INVENTORY, {"demand": [3, 40, 9], "capacity": 60}, max_episode_steps=9, log_info=("cost",))
    compiled, python = make_envs(config, 3), make_envs(config, 3, "sync")
    assert compiled.backend == "native"
    pair, forbidden = (compiled.vector_env, python.vector_env), 0
    (_, info), _ = (envs.reset(seed=4) for envs in pair)
    for _ in range(25):
        largest = info["action_mask"].sum(1) - 1
        forbidden += (largest < 7).sum()
        (*ours, info), (*theirs, their_info) = (envs.step(largest) for envs in pair)
        for got, expected in zip(leaves(ours), leaves(theirs), strict=True):
            assert_allclose(got, expected, atol=1e-5)
        assert_array_equal(info["action_mask"], their_info["action_mask"])
        assert_allclose(info["cost"], their_info.get("cost", 0))
        assert (ours[0]["stock"][:, 0] + ours[0]["on_order"].sum(1) <= 60).all()
        assert set(ours[0]["forecast"].ravel()) == {3, 40, 9}
    assert forbidden


def test_other_values_and_tables_run_on_the_same_code(monkeypatch):
    make_envs(EnvConfig(INVENTORY), 2)
    monkeypatch.setattr(compiler, "_compile", None)
    Path("sales.csv").write_text("units\n0\n0\n")
    envs = make_envs(EnvConfig(INVENTORY, {"demand": "sales.csv", "holding_cost": 3, "spoilage": 0}), 2).vector_env
    stock = envs.reset(seed=0)[0]["stock"][:, 0].copy()
    assert stock.any()
    assert_allclose(envs.step([0, 1])[1], -3 * stock - [0, 6 + 4])


@pytest.mark.parametrize("vector", ["auto", "sync"])
@pytest.mark.parametrize(
    "kwargs, message",
    [({"prize": 1}, "no parameter 'prize'"), ({"demand": 3}, "array with 1 axes"), ({"price": "a"}, "only numbers")],
)
def test_unfit_parameters_are_refused(vector, kwargs, message):
    with pytest.raises(UserError, match=message):
        make_envs(EnvConfig(INVENTORY, kwargs), 2, vector)


def test_a_function_may_make_the_physics_and_the_mask_may_be_observed(links):  # noqa: F811
    def reset(state, obs, rng, params):
        state[0] = obs["inner"]["row"][0] = native.integer(rng, 0, len(params.pay))
        for option in range(params.pay.shape[1]):
            obs["action_mask"][option] = params.pay[int(state[0]), option] >= 0

    def step(state, action, obs, rng, params):
        return params.pay[int(state[0]), action], True

    def make(pay):
        inner, options = spaces.Dict(row=spaces.Discrete(len(pay))), len(pay[0])
        seen = spaces.Dict(inner=inner, action_mask=spaces.MultiBinary(options))
        return native.Physics(reset, step, 1, seen, spaces.Discrete(options), {"pay": pay})

    native.register("Pay-v0", make)
    rewards, pay = [], [[2, -9, 0], [-9, 0, 2]]
    settings = {"env_id": "Pay-v0", "env_kwargs": {"pay": pay}, "vector": "auto", "eval_episodes": 5}
    result = train(None, lambda run: rewards.append(run.rollout.reward.min().item()), **settings)
    assert min(rewards) == 0 and result.summary["eval_return_mean"] == 2 and links and all(links)
    assert gym.make("Pay-v0", pay=pay).action_space == spaces.Discrete(3)


def costs_and_orders(runner, rollouts=3):
    def env_step(envs, obs):
        order = obs.mask.sum(1) - 1
        out = envs.step([order])
        return out.obs, (out.info["cost"], order, out.valid)

    config = EnvConfig(INVENTORY, {"holding_cost": 0}, max_episode_steps=5)
    envs = TensorEnvs(make_envs(config, 70), "Inventory", torch.device("cpu"), 0, False, ("cost",))
    assert envs.describe_masks() == ["action masks: from the env's action_mask function"]
    capture = Capturer(runner, 1, print)
    collect, obs, kept = capture.scan(env_step, envs, length=4), envs.reset(), []
    for _ in range(rollouts):
        obs, steps = collect(obs)
        kept.append([x.clone() for x in steps])
    capture.close()
    return *map(torch.cat, zip(*kept, strict=True)), envs.episodes.take_means()


def test_info_reaches_the_step_function_and_the_log_in_one_call(links):  # noqa: F811
    costs, orders, valid, means = costs_and_orders("onnx")
    assert links == [True] * 2 and not valid.all()
    assert torch.equal(costs, (6.0 * orders + 4 * (orders > 0)) * valid)
    assert means["info/cost"] == pytest.approx(costs[valid].mean().item())
    assert means["info/cost_at_end"] == pytest.approx(costs[[4, 10]].mean().item())


def test_a_linked_rollout_reports_a_mask_that_leaves_nothing(links):  # noqa: F811
    def step(state, action, obs, rng):
        state[0] += 1
        return 0.0, False

    def action_mask(state, mask):
        mask[2:] = state[0] < 40

    spaces_ = spaces.Discrete(2), spaces.MultiDiscrete([2, 3])
    native.register(
        "Stuck-v0", native.Physics(lambda state, obs, rng: None, step, 1, *spaces_, action_mask=action_mask)
    )
    with pytest.raises(UserError, match="masked every action"):
        train(env_id="Stuck-v0", vector="native")
    assert links == [True, False]


def test_a_compile_error_names_the_call_that_numba_lacks():
    def step(state, action, obs, rng):
        return len(action == 1), False

    with pytest.raises(UserError, match=r"signature: len\(bool\)"):
        NativeEnvs("Mine", native.Physics(lambda *_: None, step, 1, spaces.Discrete(2), spaces.Discrete(2)), 1, None)


WEIGHTS = np.array([1.0, 0.0, 3.0, 4.0, 0.0])
LAWS = [
    stats.expon(scale=3),
    stats.lognorm(0.5, scale=np.e),
    stats.weibull_min(1.5),
    stats.triang(0.25, 1, 4),
    stats.gamma(0.3, scale=2),
    stats.gamma(7),
    stats.beta(0.5, 3),
    stats.bernoulli(0.2),
    stats.poisson(2.5),
    stats.poisson(10),
    stats.poisson(4000),
    stats.binom(9, 0.3),
    stats.binom(5000, 0.02),
    stats.geom(0.2),
    stats.nbinom(2.5, 0.1),
    stats.rv_discrete(values=(range(5), WEIGHTS / 8)),
    stats.randint(0, 5),
]


def draw_each(state, obs, rng):
    obs[0], obs[1] = native.exponential(rng, 3), native.lognormal(rng, 1, 0.5)
    obs[2], obs[3] = native.weibull(rng, 1.5), native.triangular(rng, 1, 2, 5)
    obs[4], obs[5], obs[6] = native.gamma(rng, 0.3, 2.0), native.gamma(rng, 7.0, 1.0), native.beta(rng, 0.5, 3.0)
    obs[7], obs[8] = native.bernoulli(rng, 0.2), native.poisson(rng, 2.5)
    obs[9], obs[10] = native.poisson(rng, 10), native.poisson(rng, 4000.0)
    obs[11], obs[12] = native.binomial(rng, 9, 0.3), native.binomial(rng, 5000, 0.02)
    obs[13], obs[14] = native.geometric(rng, 0.2), native.negative_binomial(rng, 2.5, 0.1)
    for i in range(5):
        state[i] = i
    native.shuffle(rng, state)
    obs[15], obs[16] = native.choice(rng, WEIGHTS), state[0]


@np.errstate(over="ignore")
def test_draws_follow_scipys_distributions_compiled_and_as_python():
    count, seen = 100_000, spaces.Box(0, np.inf, (len(LAWS),), np.float64)
    physics = native.Physics(draw_each, lambda state, action, obs, rng: (0.0, False), 5, seen, spaces.Discrete(2))
    draws = NativeEnvs("Draws", physics, count, None).reset(seed=0)[0]
    for law, column in zip(LAWS, draws.T, strict=True):
        points = law.ppf(np.linspace(0.001, 0.999, 200))
        found = np.sort(column).searchsorted(points, "right") / count
        assert np.abs(found - law.cdf(points)).max() < 2 / count**0.5, law.dist.name
    for expected, rng in zip(draws, counters(0, 20), strict=False):
        draw_each(np.zeros(5), obs := np.zeros(len(LAWS)), rng)
        assert_allclose(obs, expected)


@pytest.mark.parametrize(
    "draw, arguments",
    [(native.poisson, [np.nan]), (native.gamma, [0, 1]), (native.binomial, [3, 2]), (native.choice, [np.zeros(2)])],
)
def test_a_draw_with_impossible_parameters_fails(draw, arguments):
    with pytest.raises(ValueError, match=draw.__name__):
        draw(counters(0, 1)[0], *arguments)
