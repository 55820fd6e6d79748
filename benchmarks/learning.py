"""The learning suites. Their seeds, from 101 on, are never used for tuning."""

from typing import Any

from benchmarks.harness import Contender
from benchmarks.speed import COLD, SB3, WARM
from benchmarks.suite import OURS, SeedSuite

ALGORITHMS = "a2c", "ppo"
MUJOCO = "HalfCheetah-v5", "Hopper-v5", "InvertedDoublePendulum-v5", "Reacher-v5"
QUICK_STEPS = 10_000
SOLVE_CAP_SECONDS = 150

# The RL Baselines3 Zoo's benchmark.md: (score, steps) of one tuned run, for A2C and for PPO.
# It ran LunarLander-v2, HalfCheetah-v3 and Hopper-v3. PPO on MuJoCo is in defaults.py.
PUBLISHED = {
    "CartPole-v1": [(500, 500_000), (500, 100_000)],
    "Acrobot-v1": [(-83, 500_000), (-74, 1_000_000)],
    "MountainCar-v0": [(-111, 1_000_000), (-110, 1_000_000)],
    "MountainCarContinuous-v0": [(91, 100_000), (88, 20_000)],
    "Pendulum-v1": [(-163, 1_000_000), (-172, 100_000)],
    "LunarLander-v3": [(156, 200_000), (242, 1_000_000)],
    "HalfCheetah-v5": [(3041, 1_000_000)],
    "Hopper-v5": [(733, 1_000_000)],
}

STUDY_ENVS = {"CartPole-v1": 300_000, "Acrobot-v1": 300_000}
STUDIES: dict[str, dict[str, dict[str, Any]]] = {
    "algorithms": {"REINFORCE": {"algo": "reinforce"}, "A2C": {}, "PPO": {"algo": "ppo"}},
    "estimators": {f"GAE, lambda {lam}": {"gae_lambda": lam} for lam in (0, 0.9, 0.95, 1)}
    | {"5-step": {"advantage": "n-step", "n_step": 5}},
    "networks": {"separate": {"shared_backbone": False}, "shared": {"shared_backbone": True}},
}


def three_on_mujoco(cells: dict[str, list[Contender]]) -> dict[str, int]:
    return {cell: 3 for cell in cells if cell.startswith(MUJOCO)}


def scores(quick: bool) -> SeedSuite:
    """Final scores with the preset if there is one, beside the published ones and within their step budgets."""
    goals: list[tuple[str, str, int, str, dict[str, Any]]] = [
        (env_id, algo, steps, f"{score} (published)", {})
        for env_id, published in PUBLISHED.items()
        for algo, (score, steps) in zip(ALGORITHMS, published, strict=False)
    ]
    goals += [
        ("LunarLander-v3", "a2c", 1_000_000, "200", {}),
        ("MiniGrid-DoorKey-5x5-v0", "ppo", 1_000_000, "0.9", {}),
        ("CartPole-v1", "a2c", 500_000, "475", {"shared_backbone": True, "hidden_sizes": (128, 128)}),
    ]
    cells, notes = {}, {}
    for env_id, algo, steps, goal, args in goals:
        cell = f"{env_id} {algo}{' shared 2x128' if args else ''} within {steps // 1000}k"
        kwargs = {"env_id": env_id, "algo": algo, "budget": QUICK_STEPS if quick else steps, **args}
        cells[cell], notes[cell] = [Contender(OURS, "ours:preset_score", kwargs)], {"to reach": goal}
    return SeedSuite(cells, ["score", "steps"], notes=notes, fewer_seeds=three_on_mujoco(cells))


def default(quick: bool) -> SeedSuite:
    """The command with no flags, on ten seeds."""
    metrics = ["score", "best_mean_of_100", "updates_to_200", "steps_to_200"]
    return SeedSuite({"CartPole-v1": [Contender(OURS, "ours:default_run", {})]}, metrics, seeds=range(101, 111))


def solve(quick: bool) -> SeedSuite:
    """Whole-process time until the last 100 training episodes reach the env's threshold, beside the Zoo's settings."""
    cells = {
        f"{env_id} {algo}": [
            *(Contender(name, "ours:solve", kwargs) for name in (COLD, WARM)),
            Contender(SB3, "peers.sb3:solve", kwargs | {"cap_seconds": 15 if quick else SOLVE_CAP_SECONDS}),
        ]
        for env_id in ("CartPole-v1", "Acrobot-v1", "LunarLander-v3")
        for algo in ALGORITHMS
        for kwargs in [{"env_id": env_id, "algo": algo}]
    }
    return SeedSuite(cells, ["seconds", "steps"], [(WARM, SB3), (COLD, SB3)], seeds=range(101, 104), timed=True)


def pixels(quick: bool) -> SeedSuite:
    """PPO's Atari preset on Pong, stopped once the last 100 training games average 0, and then scored."""
    kwargs = {"env_id": "ALE/Pong-v5", "algo": "ppo", "target_return": 0.0}
    kwargs |= {"total_timesteps": QUICK_STEPS} if quick else {}
    return SeedSuite(
        {"ALE/Pong-v5": [Contender(OURS, "ours:own_score", kwargs)]}, ["score", "steps"], seeds=range(101, 102)
    )


def studies(quick: bool) -> SeedSuite:
    """Algorithms, advantage estimators and shared networks, with all else at its default; drawn to docs/."""
    cells = {
        env_id: [
            Contender(f"{OURS} {name}", "ours:curve", {"env_id": env_id, "total_timesteps": steps, **args})
            for variants in STUDIES.values()
            for name, args in variants.items()
        ]
        for env_id, steps in (dict.fromkeys(STUDY_ENVS, QUICK_STEPS) if quick else STUDY_ENVS).items()
    }
    return SeedSuite(cells, ["mean_over_run", "final_return"])


def graphs(quick: bool, device: str = "cuda") -> SeedSuite:
    """On one GPU: whether captured and eager runs learn alike."""
    kwargs = {"env_id": "CartPole-v1", "device": device, "budget": QUICK_STEPS if quick else 500_000}
    runners = [
        Contender(f"{OURS} {runner}", "ours:preset_score", kwargs | {"runner": runner}) for runner in ("auto", "eager")
    ]
    return SeedSuite({"CartPole-v1 a2c": runners}, ["score"], seeds=range(101, 104))
