"""What a checkpoint holds of a run, and how a run takes it back. docs/runs.md lists the entries."""

from typing import TYPE_CHECKING, Any

import torch

from a2c_runtime.run.envs import refuse_other_space
from a2c_runtime.settings.resolving import plain
from a2c_runtime.spaces import describe, rebuild
from a2c_runtime.store.checkpoint import architecture, load_weights

if TYPE_CHECKING:
    from a2c_runtime.run.run import Run

SPACES = ("observation_space", "action_space")


def snapshot(run: "Run") -> dict[str, Any]:
    episodes = run.rollout.episodes
    episodes.mean_100()  # brings the count and the recent returns up to date
    return {
        "script": run.script.name,
        "settings": plain(run.args.settings()),
        "env_from_python": run.env_source is not None,
        "masked": run.rollout.seen.mask is not None,
        **{name: describe(getattr(run, name)) for name in SPACES},
        "architecture": architecture(run.agent),
        "agent": dict(run.agent.state_dict()),
        "optimizer": dict(run.optimizer.state_dict()),
        "counters": {
            "step": run.step,
            "update": run.update,
            "seconds": run.seconds,
            "episodes": episodes.count,
            "recent_returns": list(episodes.recent),
        },
        "random": {
            "device": run.device.type,
            "noise": run.rollout.generator.get_state(),
            "torch": torch.get_rng_state(),
        },
    }


def restore(run: "Run", saved: dict[str, Any]) -> None:
    _load_agent(run, saved, exact=True)
    run.optimizer.load_state_dict(saved["optimizer"])
    run.rollout.episodes.restore(saved["counters"]["episodes"], saved["counters"]["recent_returns"])
    if run.ranks.rank == 0 and saved["random"]["device"] == run.device.type:  # other ranks are seeded by the step
        run.rollout.generator.set_state(saved["random"]["noise"])
        torch.set_rng_state(saved["random"]["torch"])
    if saved["script"] != run.script.name:
        run.say(f"this run was trained by {saved['script']}, and goes on with {run.script.name}")


def initialise_from(run: "Run", saved: dict[str, Any]) -> None:
    if not getattr(run.args, "norm_reward", True):  # the critic will learn raw returns, so they must not be scaled
        saved["agent"] |= run.agent.return_scale.state_dict(prefix="return_scale.")
    _load_agent(run, saved, exact=False)


def _load_agent(run: "Run", saved: dict[str, Any], exact: bool) -> None:
    for name in SPACES:
        refuse_other_space(name, rebuild(saved[name]), rebuild(describe(getattr(run, name))), exact)
    load_weights(run.agent, saved)
