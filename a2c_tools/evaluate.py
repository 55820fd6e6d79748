"""Score a trained policy, watch it, or ask it about one state."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from a2c_runtime.base.devices import derived_seed, seed_everything
from a2c_runtime.base.trees import map_leaves
from a2c_runtime.envs import EnvConfig
from a2c_runtime.errors import UserError
from a2c_runtime.policy import video
from a2c_runtime.policy.evaluation import Scores, evaluate, play
from a2c_runtime.policy.policy import Policy
from a2c_runtime.store.checkpoint import BEST
from a2c_tools.options import ENV_FLAGS, Parser, count, whole
from a2c_tools.replay import env_of
from a2c_tools.script import load_trained
from a2c_tools.states import as_batch, numbers


def parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser("evaluate", __doc__, ENV_FLAGS)
    add = parser.add_argument
    add("run", help="a run folder or a checkpoint")
    add("--best", action="store_true", help="take the best.pt that --eval-every kept, and not the last policy")
    add("--episodes", type=count, help="how many to play (default: 100, or 3 with --render)")
    add("--sample", action="store_true", help="draw actions from the policy, and not its most likely ones")
    add("--seed", type=whole, default=0, help="episode i is seeded with this + i (default: 0)")
    add("--max-steps", type=count, help="cut an episode short here (default: the run's --eval-max-steps)")
    add("--render", action="store_true", help="show the episodes in a window")
    add("--video", type=Path, metavar="FILE.mp4", help="also film one episode")
    add("--state", type=numbers, nargs="+", metavar="X", help="play nothing: print the policy and V for an observation")
    add("--action-mask", type=numbers, nargs="+", metavar="BIT", help="with --state: 1 for each action that is allowed")
    add("--json", action="store_true", help="print JSON, with every episode's return and length")
    options, env_flags = parser.parse_known_args(argv)
    if options.video and options.video.suffix.lower() != ".mp4":
        parser.error(f"--video writes an .mp4 file, and {options.video} is not one")
    if options.state and (options.video or options.render or env_flags):
        parser.error(f"--state plays no episode, so it takes no {(env_flags or ['--video or --render'])[0]}")
    if options.action_mask and not options.state:
        parser.error("--action-mask goes with --state")
    if options.best and not Path(options.run, BEST).exists():
        raise UserError(f"{options.run} holds no {BEST}: train with --eval-every to keep one")
    return options, env_flags


def main(argv: list[str]) -> None:
    options, env_flags = parse(argv)
    policy = load_trained(str(Path(options.run, BEST)) if options.best else options.run, options.script)
    if options.state:
        mask = np.concatenate(options.action_mask) if options.action_mask else None
        report, lines = _about_state(policy, np.concatenate(options.state), mask)
    else:
        report, lines = _score(policy, env_of(policy, env_flags, held_out=True), options)
    print(json.dumps(report) if options.json else "\n".join(lines))


def _score(policy: Policy, config: EnvConfig, options: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    episodes = options.episodes or (3 if options.render else 100)
    max_steps, greedy = options.max_steps or policy.args.eval_max_steps, not options.sample
    if options.video:
        policy.generator.manual_seed(options.seed)
        video.film(policy, config, options.video, options.seed, max_steps, greedy)
    policy.generator.manual_seed(options.seed)
    seed_everything(derived_seed(options.seed))  # for envs that draw from the global generators
    scores = (_watch if options.render else evaluate)(policy, config, episodes, options.seed, max_steps, greedy)
    returns, lengths = scores.returns, scores.lengths
    arguments = "".join(f" {name}={value!r:.40}" for name, value in config.env_kwargs.items())
    lines = [
        f"return {returns.mean():.5g} ± {returns.std():.3g} over {len(returns)} {'greedy' if greedy else 'sampled'} "
        f"episodes of {config.env_id}{arguments}",
        f"min {returns.min():.5g}, median {np.median(returns):.5g}, max {returns.max():.5g}; "
        f"mean length {lengths.mean():.5g}",
    ]
    lines += scores.remarks(episodes, f"--max-steps {max_steps}")
    if scores.cut and greedy:
        lines.append("--sample scores the policy as it acted in training")
    if options.video:
        lines.append(f"wrote {options.video}")
    report = {"return_mean": returns.mean(), "return_std": returns.std(), "greedy": greedy, "cut": scores.cut}
    return report | {"returns": returns.tolist(), "lengths": lengths.tolist()}, lines


def _watch(policy: Policy, config: EnvConfig, episodes: int, seed: int, max_steps: int, greedy: bool) -> Scores:
    with video.drawing_env(config, "human") as env:
        played = [list(play(policy, env, seed + n, max_steps, greedy)) for n in range(episodes)]
    scores = [steps[-1].report or (sum(step.reward for step in steps), len(steps)) for steps in played]
    returns, lengths = (np.array(column) for column in zip(*scores, strict=True))
    cut = sum(len(steps) >= max_steps and not steps[-1].terminated for steps in played)
    return Scores(returns, lengths, cut, from_monitor=any(steps[-1].report for steps in played))


def _about_state(policy: Policy, state: np.ndarray, mask: np.ndarray | None) -> tuple[dict[str, Any], list[str]]:
    if policy.memory_size:
        raise UserError("--state cannot be used with a policy that has memory: its answer depends on the whole episode")
    if mask is None and policy.needs_mask:
        raise UserError("this policy was trained with action masks: give --state an --action-mask")
    obs = map_leaves(lambda part: part[0], as_batch(policy, state[None]))
    action = map_leaves(lambda part: part.tolist(), policy.act(obs, mask))
    value = policy.value(obs) if policy.agent.has_critic else None
    elements = policy.distribution(obs, mask)
    lines = [f"greedy action: {action}"]
    for index, element in enumerate(elements):
        figures = (f"{name} {' '.join(f'{x:.4g}' for x in np.ravel(xs))}" for name, xs in element.items())
        lines.append(f"action{f'[{index}]' * (len(elements) > 1)}: {', '.join(figures)}")
    lines.append("V: none, as there is no critic" if value is None else f"V: {value:.5g}")
    return {"action": action, "distribution": elements, "value": value}, lines
