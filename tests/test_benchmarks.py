from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import gae
from a2c_runtime import envs
from benchmarks import scoring, speed
from benchmarks.__main__ import SUITES, main
from benchmarks.harness import Arena, Contender
from benchmarks.peers import eager, estimators, network, scalar
from benchmarks.results import Results, Row
from benchmarks.suite import OURS, SeedSuite
from benchmarks.tables import tables
from benchmarks.workload import Stopwatch, Workload


@pytest.fixture(autouse=True)
def _restore_torch_settings():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    torch.distributions.Distribution.set_default_validate_args(True)


def greedy_return(act, env_id="CartPole-v1"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(scoring.EPISODES, env_id, 3)
        return scoring.score(act, env_id)


def test_scalar_baseline_learns():
    assert greedy_return(scalar.train(Workload(learning_rate=3e-3), lambda steps: steps < 5_000)) > 100  # random: 22


def test_eager_loop_learns():
    assert greedy_return(eager.train(Workload(learning_rate=3e-3), lambda steps: steps < 20_000)) > 100


@pytest.mark.slow
@pytest.mark.parametrize(
    "workload, steps, at_least",
    [
        (Workload(), 300_000, 300),
        (Workload(algo="ppo"), 100_000, 300),
        (Workload("Pendulum-v1", algo="ppo", gamma=0.9), 1_000_000, -500),  # random: -1200
    ],
    ids=str,
)
def test_jax_peer_learns_what_gymnasium_can_score(workload, steps, at_least):
    pytest.importorskip("gymnax")
    from benchmarks.peers import jax_gymnax

    assert greedy_return(jax_gymnax.train(workload, lambda done: done < steps), workload.env_id) > at_least


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_recurrent_jax_peer_learns_a_cue_and_has_autodiffs_gradient(memory):
    gymnax, jax = pytest.importorskip("gymnax"), pytest.importorskip("jax")
    from benchmarks.peers import jax_recurrent as peer

    workload = Workload("MemoryChain-bsuite", algo="ppo", learning_rate=3e-3, memory=memory)
    actor = peer.train(workload, lambda steps: steps < 15_000)
    env, params = gymnax.make(workload.env_id)
    obs, state = jax.vmap(env.reset_env, (0, None))(jax.random.split(jax.random.key(1), 32), params)
    step = jax.jit(jax.vmap(env.step_env, (None, 0, 0, None)))
    remembered = (np.zeros((32, 64), np.float32),) * (2 if memory == "lstm" else 1)
    for _ in range(params.memory_length + 1):
        remembered, logits = jax.jit(peer.think)(actor, remembered, obs)
        obs, state, reward, done, _ = step(jax.random.key(0), state, logits.argmax(1), params)
    assert done.all() and (reward == 1).all() and len(np.unique(state.context)) == 2

    rng = np.random.default_rng(0)
    inputs, dones = np.float32(rng.normal(size=(6, 32, len(actor["recurrent"][1])))), rng.random((6, 32)) < 0.3

    def gradient(recur):
        total = jax.grad(lambda *args: (recur(*args, dones)[0] ** 2).sum(), (0, 1, 2))
        return jax.tree.leaves(jax.jit(total)(actor["recurrent"], remembered, inputs))

    for by_hand, automatic in zip(gradient(peer.recur), gradient(peer.recur.fun), strict=True):
        np.testing.assert_allclose(by_hand, automatic, atol=1e-4, rtol=1e-4)


def test_recurrent_ppo_has_our_networks_parameters():
    pytest.importorskip("sb3_contrib")
    from benchmarks import ours
    from benchmarks.peers import recurrent_ppo

    workload = Workload(num_envs=4, num_steps=4, width=24, algo="ppo", memory="lstm")
    theirs = recurrent_ppo.train(workload, lambda steps: False).policy
    result = ours.train(runner="eager", vector="sync", total_timesteps=16, **ours.as_args(workload))
    assert sorted(p.shape for p in theirs.parameters()) == sorted(p.shape for p in result.policy.agent.parameters())


@pytest.mark.parametrize(
    "env_id, hidden", [("CartPoleNoVel-v1", [1, 3]), ("PendulumNoVel-v1", [2]), ("MountainCarContinuousNoVel-v0", [1])]
)
def test_tasks_without_velocities_hide_them_and_nothing_else(env_id, hidden):
    masked, stock = scoring.make_env(env_id), gym.make(env_id.replace("NoVel", ""))
    assert masked.spec.max_episode_steps == stock.spec.max_episode_steps
    masked.reset(seed=0), stock.reset(seed=0)
    action = stock.action_space.sample()
    expected = stock.step(action)[0]
    expected[hidden] = 0
    np.testing.assert_array_equal(masked.step(action)[0], expected)

    batch = envs.make_envs(envs.EnvConfig(env_id), 2)
    with closing(batch.vector_env) as vector:
        assert batch.backend == "native" and not vector.reset(seed=0)[0][:, hidden].any()
        assert list(np.flatnonzero(vector.step(vector.action_space.sample())[0][0] == 0)) == hidden


class CountedCartPole(gym.Wrapper):
    steps = 0

    def step(self, action):
        CountedCartPole.steps += 1
        return super().step(action)


gym.register("CountedCartPole-v0", lambda **_: CountedCartPole(gym.make("CartPole-v1")))


@pytest.mark.parametrize(
    "peer, settings",
    [
        ("scalar", {}),
        ("eager", {}),
        ("sb3", {}),
        ("stepping", {"vector": "gymnasium"}),
        ("stepping", {"vector": "sync"}),
    ],
)
def test_every_peer_counts_the_steps_that_the_envs_really_took(peer, settings):
    CountedCartPole.steps, counts = 0, []

    def keep_going(steps):
        counts.append((steps, CountedCartPole.steps))
        return steps < 300

    pytest.importorskip(f"benchmarks.peers.{peer}").train(Workload("CountedCartPole-v0", 4), keep_going, **settings)
    assert len(counts) > 2 and all(reported == taken for reported, taken in counts)


def test_stopwatch_leaves_out_the_first_update():
    stopwatch = Stopwatch(2, iter([50, 51, 52.5]).__next__)
    assert [stopwatch(steps) for steps in (100, 200, 300)] == [True, True, False]
    assert stopwatch.steps_per_second == 200 / 2.5


@pytest.mark.parametrize(
    "method",
    ["torch", "numpy", *(pytest.param(f"torchrl-{k}", marks=pytest.mark.slow) for k in ("loop", "vectorised"))],
)
def test_gae_peers_compute_the_same_thing(method):
    if "torchrl" in method:
        pytest.importorskip("torchrl")
    tensors = estimators.rollout(128, 16, "cpu")
    assert tensors[3].any() and tensors[4].any()
    expected = gae.gae(*tensors, gamma=estimators.GAMMA, lam=estimators.LAMBDA)
    torch.testing.assert_close(estimators.prepare(method, tensors)(), expected, atol=1e-4, rtol=1e-4)


def test_score_uses_fixed_seeds_and_a_time_limit():
    assert greedy_return(lambda obs: 0, "CliffWalking-v1") == -200  # walks up into the wall for ever
    assert len({greedy_return(lambda obs: int(obs[2] > 0)) for _ in range(3)}) == 1


def test_random_baseline_keeps_to_the_action_mask(monkeypatch):
    monkeypatch.setitem(scoring.EPISODES, "Taxi-v4", 5)
    assert scoring.random_score("Taxi-v4", seed=0)["score"] >= -200  # each illegal action would cost 10


def test_our_contender_trains_the_peers_network():
    from benchmarks import ours

    workload, env = Workload(width=24), gym.make("CartPole-v1")
    result = ours.train(runner="eager", vector="sync", **ours.lasting(2000), **ours.as_args(workload))
    peer = network.ActorCritic(workload, env.observation_space, env.action_space)
    assert [p.shape for p in result.policy.agent.network.parameters()] == [p.shape for p in peer.parameters()]
    assert ours.rate(result.run_dir)["steps_per_second"] > 0


def test_arena_takes_turns_with_the_fastest_choice():
    class Recorded(Arena):
        def turn(self, contender, choice):
            turns.append(contender.name)
            return {"steps_per_second": choice.get("speed", 1)}

    turns, choices = [], [{"speed": 2}, {"speed": 5}, {"speed": 3}]
    with closing(Recorded()) as arena:
        measured = list(arena.interleave([Contender("a", "", {}), Contender("b", "", {}, choices)], rounds=2))
    assert "".join(turns) == "bbb" + "abab"
    assert measured[1] == ("b", {"speed": 5}, [{"steps_per_second": 5}] * 2)


def row(cell, contender, *values, metric="steps_per_second", suite="core", seed=None, **others):
    return Row(suite, cell, contender, seed, {}, [{metric: value, **others} for value in values])


def test_merge_replaces_only_the_rows_measured_again(tmp_path):
    results = Results(tmp_path / "results.json")
    results.merge([row("x", "a", 1), row("x", "b", 2), row("x", "a", 3, suite="jax")])
    results.merge([row("x", "a", 9)])
    setups, rows = results.read()
    assert [stored.samples[0]["steps_per_second"] for stored in rows] == [9, 2, 3]
    assert setups[rows[0].setup]["versions"]["torch"].startswith(torch.__version__.split("+")[0])


def test_tables_give_medians_ranges_and_ratios():
    text = tables([row("x", "a", 10_000, 90_000, 30_000), row("x", "b", 1500)], ["steps_per_second"], [("a", "b")], {})
    assert "| x | 30k (10k to 90k, n=3) | 1,500 |" in text and "| x | 20.00x |" in text


@pytest.mark.parametrize("solved, expected", [((1, 1), "5.00x"), ((1, 0), "at least 5.00x"), ((0, 1), "unsolved")])
def test_a_run_that_did_not_solve_is_not_reported_as_a_time(solved, expected):
    rows = [row("x", *run, metric="seconds", solved=s) for run, s in zip([("a", 2), ("b", 10)], solved, strict=True)]
    assert tables(rows, ["seconds"], [("a", "b")], {}).endswith(f"| x | {expected} |\n")


def test_seed_suite_resumes_and_redo_keeps_the_peers_runs(tmp_path):
    results = Results(tmp_path / "results.json")
    contenders = [Contender(name, "workload:import_only", {"module": "json"}) for name in (OURS, "peer")]
    suite = SeedSuite({"x": contenders}, ["seconds"], seeds=range(2))
    results.merge([row("x", name, -1, metric="seconds", seed=0) for name in (OURS, "peer")])

    def measured():
        return {(stored.contender, stored.seed) for stored in results.rows("core") if stored.samples[0]["seconds"] > 0}

    suite.run("core", ["x"], results)
    assert measured() == {(OURS, 1), ("peer", 1)}
    suite.run("core", ["x"], results, redo=True)
    assert measured() == {(OURS, 0), (OURS, 1), ("peer", 1)}


@pytest.mark.parametrize(
    "argv, message",
    [(["nope"], "no suite named nope"), (["--only", "nope"], "matches no cell"), (["--tables"], "no such results")],
)
def test_bad_requests_get_one_line(argv, message):
    with pytest.raises(SystemExit, match=message):
        main([*argv, "--results", "results.json"])


def test_stored_results_are_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    curves = [
        row("CartPole-v1", f"{OURS} {name}", [1, 2], [3, 5], metric="curve", suite="studies", steps=9)
        for name in ("separate", "shared")
    ]
    Results(tmp_path / "results.json").merge([row(str(Workload()), OURS, 1, 2), *curves])
    main(["--plots", "--results", "results.json"])
    assert {path.name for path in tmp_path.glob("*.png")} == {"speed.png", "study-networks.png"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["core", "gae"])
def test_quick_suite_from_the_command_line(name, capsys):
    pytest.importorskip("stable_baselines3" if name == "core" else "torchrl")
    main([name, "--quick"])
    rows = Results(Path("runs/benchmarks/results.json")).rows(name)
    assert len(rows) == sum(map(len, SUITES[name](True).cells.values()))
    assert "times as fast" in capsys.readouterr().out


@pytest.mark.slow
def test_cuda_suite_runs_on_the_cpu(tmp_path):
    pytest.importorskip("gymnax")
    results, suite = Results(tmp_path / "results.json"), speed.cuda(quick=True, device="cpu")
    suite.run("cuda", list(suite.cells), results)
    assert {stored.cell for stored in results.rows("cuda")} == set(suite.cells)
