"""What the defaults learn, with no preset: on MuJoCo, on short budgets and from sparse rewards."""

from typing import Any

from benchmarks.harness import Contender
from benchmarks.learning import ALGORITHMS, QUICK_STEPS
from benchmarks.speed import SB3
from benchmarks.suite import OURS, SeedSuite

THREE_SEEDS, MUJOCO_EPISODES = range(111, 114), 30  # seed 101 was seen while these defaults were chosen

# At 1M steps, the higher of Tianshou's MuJoCo benchmark and the RL Baselines3 Zoo's, on the v3 envs: for PPO, and for
# any on-policy method. Then Tianshou's A2C at 3M.
BEST_PUBLISHED = {
    "Ant-v5": (3258, 4982, 5237),
    "HalfCheetah-v5": (5819, 5819, None),
    "Hopper-v5": (2609, 3618, 1609),
    "Walker2d-v5": (3589, 4933, 1805),
    "Swimmer-v5": (282, 366, None),
    "Humanoid-v5": (787, 810, None),
    "Reacher-v5": (-4.1, -4.1, None),
    "InvertedDoublePendulum-v5": (9231, 9243, None),
}
WITH_PRESETS = ("Swimmer-v5",)
SHORT_ENVS = (
    *("CartPole-v1", "LunarLander-v3", "InvertedPendulum-v5"),
    *("CliffWalking-v1", "Hopper-v5", "Reacher-v5"),
)
# The budget, and the best known score. FrozenLake's are the chances of the best policy, by value iteration.
SPARSE_ENVS = {
    "FrozenLake-v1": (300_000, 0.744),
    "FrozenLake8x8-v1": (500_000, 0.913),
    "benchmarks.stand_ins:Rooms-v0": (200_000, 1.0),
    "benchmarks.stand_ins:Goal-v0": (200_000, 1.0),
    "MiniGrid-Empty-5x5-v0": (30_000, 0.955),
}


def mujoco(quick: bool) -> SeedSuite:
    """PPO at 1M steps and A2C at 3M on MuJoCo, beside the best published scores."""
    cells, notes = {}, {}

    def add(cell: str, env_id: str, algo: str, steps: int, published: dict[str, Any], preset: bool = False) -> None:
        kwargs = {"env_id": env_id, "algo": algo, "total_timesteps": QUICK_STEPS if quick else steps, "preset": preset}
        cells[cell] = [
            Contender(OURS, "ours:own_score", kwargs | {"episodes": 300 if "Reacher" in env_id else MUJOCO_EPISODES})
        ]
        notes[cell] = {name: str(score) for name, score in published.items()}

    for env_id, (ppo, best, a2c) in BEST_PUBLISHED.items():
        add(f"{env_id} ppo defaults", env_id, "ppo", 10**6, {"published": ppo, "any on-policy": best})
        if env_id in WITH_PRESETS:
            add(f"{env_id} ppo preset", env_id, "ppo", 10**6, {"published": ppo, "any on-policy": best}, preset=True)
        if a2c:
            add(f"{env_id} a2c defaults", env_id, "a2c", 3 * 10**6, {"published": a2c})
    return SeedSuite(cells, ["score"], notes=notes, seeds=THREE_SEEDS)


def short(quick: bool) -> SeedSuite:
    """PPO's defaults beside Stable-Baselines3's, at 20k and at 100k steps."""
    cells = {
        f"{env_id} {steps // 1000}k": [
            Contender(OURS, "ours:final_score", kwargs | {"preset": False}),
            Contender(SB3, "peers.sb3:default_score", kwargs),
        ]
        for steps in (20_000, 100_000)
        for env_id in SHORT_ENVS
        for kwargs in [{"env_id": env_id, "algo": "ppo", "total_timesteps": QUICK_STEPS if quick else steps}]
    }
    return SeedSuite(cells, ["score"], seeds=THREE_SEEDS)


def sparse(quick: bool) -> SeedSuite:
    """Ten seeds of each algorithm's defaults, on small envs that pay only at a goal."""
    cells, notes = {}, {}
    for env_id, (steps, best) in SPARSE_ENVS.items():
        kwargs = {"env_id": env_id, "total_timesteps": QUICK_STEPS if quick else steps, "best": best}
        cell = f"{env_id.rpartition(':')[2]} {steps // 1000}k"
        cells[cell] = [Contender(f"{OURS} {algo}", "ours:gains", kwargs | {"algo": algo}) for algo in ALGORITHMS]
        notes[cell] = {"best known": str(best)}
    return SeedSuite(cells, ["seeds_past_80_percent", "median_gain", "worst_gain"], notes=notes, seeds=range(101, 102))
