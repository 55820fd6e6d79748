"""A critic's V over one or two observation dimensions, beside the returns that followed from there."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from a2c_runtime.envs import EnvConfig, make_env
from a2c_runtime.errors import UserError
from a2c_runtime.policy.evaluation import play
from a2c_runtime.policy.policy import Policy
from a2c_tools.figures import figure, write_table
from a2c_tools.states import as_batch, flattened, whole_numbered

BINS, MOST_INTEGERS = 24, 1000
TITLES = ("V, other dimensions at their median", "V of the states visited", "discounted returns seen")


class Grid(NamedTuple):
    """Each array has an axis for each chosen dimension, and NaN where no state was visited."""

    edges: list[np.ndarray]
    sliced: np.ndarray
    predicted: np.ndarray
    seen: np.ndarray
    visits: np.ndarray


def plot_value(policy: Policy, config: EnvConfig, dims: list[int], episodes: int, seed: int, output: Path) -> None:
    size = len(whole_numbered(policy))
    if policy.memory_size:
        raise UserError("--value cannot map a policy that has memory: its V depends on the whole episode so far")
    if policy.agent.observations.image_shapes:
        raise UserError("--value needs observations that are a few numbers, and this run's are images")
    if max(dims) >= size:
        raise UserError(f"--value takes dimensions 0 to {size - 1} of this run's observations, not {max(dims)}")
    policy.value(policy.observation_space.sample())  # without a critic, fail before playing
    states, returns = _visit(policy, config, episodes, seed)
    grid = _grid(policy, states, returns, dims)
    names = [f"observation[{dim}]" for dim in dims]
    if output.suffix.lower() == ".csv":
        columns = [array.ravel().tolist() for array in (*_centres(grid.edges), *grid[1:])]
        write_table(output, (*names, "v_slice", "v_visited", "return_seen", "visits"), zip(*columns, strict=True))
        return
    with figure(output, 1, *((1, (7.0, 4.5)) if len(dims) == 1 else (3, (4.4, 4.0)))) as (drawn, axes):
        drawn.suptitle(f"{config.env_id}: {episodes} sampled episodes, gamma {policy.args.gamma:g}")
        if len(dims) == 1:
            _draw_curves(axes[0], grid, names[0], states[:, dims[0]], returns)
        else:
            _draw_heatmaps(drawn, axes, grid, names)


def _visit(policy: Policy, config: EnvConfig, episodes: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The states of the sampling policy, which is the one that V is of, and the discounted return after each."""
    policy.generator.manual_seed(seed)
    states, returns = [], []
    with make_env(config) as env:
        for episode in range(episodes):
            steps = list(play(policy, env, seed + episode, policy.args.eval_max_steps, greedy=False))
            # A time limit hides the rest of the return, and V stands in for it, as it does in training.
            following = 0.0 if steps[-1].terminated else policy.value(steps[-1].next_obs)
            for step in reversed(steps):
                following = step.reward + policy.args.gamma * following
                states.append(flattened(policy, step.obs))
                returns.append(following)
    return np.array(states), np.array(returns)


def _grid(policy: Policy, states: np.ndarray, returns: np.ndarray, dims: list[int]) -> Grid:
    edges = [_edges(states[:, dim], whole_numbered(policy)[dim]) for dim in dims]
    values = policy.value_batch(as_batch(policy, states))
    visits, predicted, seen = (np.histogramdd(states[:, dims], edges, weights=w)[0] for w in (None, values, returns))
    rows = np.tile(np.quantile(states, 0.5, axis=0, method="lower"), (visits.size, 1))
    rows[:, dims] = np.column_stack([centres.ravel() for centres in _centres(edges)])
    sliced = policy.value_batch(as_batch(policy, np.where(whole_numbered(policy), rows.round(), rows)))
    counts = np.where(visits > 0, visits, np.nan)
    return Grid(edges, sliced.reshape(visits.shape), predicted / counts, seen / counts, visits.astype(int))


def _edges(values: np.ndarray, is_whole: bool) -> np.ndarray:
    if is_whole and np.ptp(values) < MOST_INTEGERS:
        return np.arange(values.min() - 0.5, values.max() + 1)
    return np.histogram_bin_edges(values, BINS)


def _centres(edges: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    return np.meshgrid(*((edge[:-1] + edge[1:]) / 2 for edge in edges), indexing="ij")


def _draw_curves(panel: Any, grid: Grid, name: str, positions: np.ndarray, returns: np.ndarray) -> None:
    shown = np.random.default_rng(0).permutation(len(returns))[:3000]
    panel.scatter(positions[shown], returns[shown], 4, "C2", alpha=0.15, linewidths=0, rasterized=True)
    for values, title, style in zip(grid[1:4], TITLES, ("C0--", "C1.-", "C2.-"), strict=True):
        panel.plot(_centres(grid.edges)[0], values, style, label=title)
    panel.set(xlabel=name, ylabel="discounted return")
    panel.legend(frameon=False)


def _draw_heatmaps(drawn: Any, axes: list[Any], grid: Grid, names: list[str]) -> None:
    scale = {"vmin": np.nanmin(grid[1:4]), "vmax": np.nanmax(grid[1:4])}
    for panel, values, title in zip(axes, grid[1:4], TITLES, strict=True):
        mesh = panel.pcolormesh(*grid.edges, values.T, **scale)
        panel.set(title=title, xlabel=names[0], ylabel=names[1])
    drawn.colorbar(mesh, ax=axes, label="discounted return")
