"""Six edits to a2c_vec.py, each a patch in this folder, and the flags with which each shows its point."""

import re
from pathlib import Path

FOLDER = Path(__file__).parent
_ENV = "--env-id examples.edits.envs:"
_PPO = "--no-preset --algo ppo --num-steps 32 --update-epochs 4 --num-minibatches 4"

FLAGS = {
    "curiosity": f"{_ENV}Lock-v0 {_PPO} --learning-rate 1e-3 --ent-coef 0.05 --total-timesteps 250000",
    "lagrangian": f"{_ENV}Throttle-v0 --vector entry-point {_PPO} --gamma 0.8 --no-norm-reward --total-timesteps 80000",
    "squashed": f"{_ENV}Ledge-v0 {_PPO} --gamma 0 --ent-coef 0.1 --learning-rate 2e-3 --total-timesteps 30000",
    "adaptive_rate": f"--env-id CartPole-v1 {_PPO} --learning-rate 1e-6 --total-timesteps 40000",
    "privileged_critic": f"{_ENV}Windfall-v0 {_PPO} --gamma 0 --learning-rate 1e-3 --total-timesteps 20000",
    "trust_region_critic": "--env-id CartPole-v1 --no-preset --total-timesteps 60000",
}


def edited(name: str) -> str:
    """The text of a2c_vec.py with this edit. Hunks are found by their text, wherever that has moved to."""
    script, start = (FOLDER.parents[1] / "a2c_vec.py").read_text(), 0
    for hunk in re.split(r"^@@.*\n", (FOLDER / f"{name}.patch").read_text(), flags=re.MULTILINE)[1:]:
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        if (start := script.find(old, start)) < 0:
            raise ValueError(f"{name}.patch does not apply, as a2c_vec.py no longer has:\n{old}")
        script = script[:start] + new + script[start + len(old) :]
        start += len(new)
    return script
