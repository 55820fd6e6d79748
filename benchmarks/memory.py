"""The suites for recurrent policies: their speed, and what they learn."""

from a2c_runtime.base.machine import cores
from benchmarks.harness import Contender
from benchmarks.learning import QUICK_STEPS
from benchmarks.speed import JAX, NATIVE, SPEED, SYNC, THREADS, backends, peer
from benchmarks.suite import OURS, RoundSuite, SeedSuite
from benchmarks.workload import Workload

MEMORIES = "gru", "lstm"
RECURRENT_PPO = "RecurrentPPO"

# The RL Baselines3 Zoo's benchmark.md: (score, steps) of one tuned run of recurrent PPO.
GOALS = [
    ("CartPoleNoVel-v1", 500, 100_000),
    ("PendulumNoVel-v1", -218, 100_000),
    ("MountainCarContinuousNoVel-v0", 91, 300_000),
    ("PendulumNoVel-v1", -218, 250_000),  # our preset's length, not the Zoo's
]
POPGYM = "RepeatFirstEasy", "CountRecallEasy", "MultiarmedBanditEasy"
UNTUNED_STEPS = 150_000


def memory(quick: bool) -> RoundSuite:
    """Recurrent PPO: native envs beside JAX, and Gymnasium's own env beside sb3-contrib's RecurrentPPO."""
    seconds, cells = 0.3 if quick else 1.0, {}
    for num_envs, num_steps in [(16, 32)] if quick else [(16, 32), (64, 128)]:
        for kind in MEMORIES:
            work = Workload(num_envs=num_envs, num_steps=num_steps, algo="ppo", memory=kind)
            can_shard = cores() > 1 and num_envs % (cores() * work.num_minibatches) == 0
            choices = THREADS + [{"shards": cores()}] * can_shard
            cells[str(work)] = [*backends(work, seconds, "native"), peer(JAX, "jax_recurrent", work, seconds, choices)]
            if kind == "lstm":  # RecurrentPPO has no GRU
                cells[str(work)] += backends(work, seconds, "sync")
                cells[str(work)] += [peer(RECURRENT_PPO, "recurrent_ppo", work, seconds, THREADS)]
    return RoundSuite(cells, SPEED, [(NATIVE, JAX), (SYNC, RECURRENT_PPO)], rounds=2 if quick else 3)


def recall(quick: bool) -> SeedSuite:
    """Recurrent PPO's scores: presets with velocities hidden, and the defaults on a delayed cue and on POPGym."""
    cells, notes = {}, {}
    for env_id, score, steps in GOALS:
        kwargs = {"env_id": env_id, "algo": "ppo", "budget": QUICK_STEPS if quick else steps}
        cell = f"{env_id} within {steps // 1000}k"
        cells[cell], notes[cell] = [Contender(OURS, "ours:preset_score", kwargs)], {"to reach": f"{score} (published)"}

    def untuned(name: str, env_id: str, **args: object) -> Contender:
        steps = QUICK_STEPS if quick else UNTUNED_STEPS
        return Contender(
            f"{OURS} {name}", "ours:own_score", {"env_id": env_id, "algo": "ppo", "total_timesteps": steps, **args}
        )

    cells["cue after 30 steps"] = [untuned(kind, "benchmarks.cue:Cue-v0", memory=kind) for kind in MEMORIES]
    for task in POPGYM:
        env_id = f"popgym:popgym-{task}-v0"
        cells[task] = [untuned(kind, env_id, memory=kind) for kind in MEMORIES]
        cells[task] += [untuned("4 frames", env_id, frame_stack=4)]
    return SeedSuite(cells, ["score"], notes=notes, fewer_seeds=dict.fromkeys(cells.keys() - notes.keys(), 3))
