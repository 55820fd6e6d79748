"""The README's chart and the three studies, drawn from stored results."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import real_work, speed
from benchmarks.learning import STUDIES, STUDY_ENVS
from benchmarks.results import Results
from benchmarks.suite import OURS
from benchmarks.tables import group, median, number
from benchmarks.workload import Workload

CHART = [
    ("core", Workload(), "CartPole, Gymnasium's Python env"),
    ("envs", Workload("LunarLander-v3"), "LunarLander"),
    ("envs", Workload("HalfCheetah-v5"), "HalfCheetah"),
    ("work", speed.PONG, "Pong"),
    ("work", real_work.ANT, "Ant, PPO with wide networks"),
    ("work", real_work.UNEVEN, "a simulator with uneven waits"),
    ("jax", Workload(), "CartPole, compiled env"),
    ("jax", Workload("Pendulum-v1", num_steps=5), "Pendulum, compiled env"),
]


def save(figure: Figure, path: Path) -> Path:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
    return path


def draw_speed(results: Results, folder: Path) -> list[Path]:
    panels = [
        (f"{title} ({workload.num_envs} envs × {workload.num_steps} steps)", contenders)
        for suite, workload, title in CHART
        if (contenders := group(results.rows(suite)).get(str(workload)))
    ]
    if not panels:
        return []
    figure = Figure((11, 0.5 + 1.9 * -(-len(panels) // 2)), layout="constrained")
    figure.suptitle("Training steps per second with the same network, by A2C unless named (median and range)")
    for index, (title, contenders) in enumerate(panels):
        axes = figure.add_subplot(-(-len(panels) // 2), 2, index + 1)
        rates = {name: median(contenders[name], "steps_per_second") for name in contenders if "bare" not in name}
        for name in sorted(rates, key=rates.__getitem__):
            values = [sample["steps_per_second"] for sample in contenders[name]]
            axes.barh(name, rates[name], 0.7, color="tab:blue" if name.startswith(OURS) else "silver")
            axes.hlines(name, min(values), max(values), "black", linewidth=1)
            axes.text(max(values), name, f"  {number(rates[name])}", va="center")  # type: ignore[arg-type]
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.margins(x=0.15)
        axes.set_xticks([])
        axes.spines["bottom"].set_visible(False)
    return [save(figure, folder / "speed.png")]


def draw_studies(results: Results, folder: Path) -> list[Path]:
    cells, drawn = group(results.rows("studies")), []
    for study, variants in STUDIES.items():
        env_ids = [env_id for env_id in STUDY_ENVS if f"{OURS} {next(iter(variants))}" in cells.get(env_id, {})]
        if not env_ids:
            continue
        figure = Figure((5.5 * len(env_ids), 4), layout="constrained")
        for axes, env_id in zip(figure.subplots(1, len(env_ids), squeeze=False)[0], env_ids, strict=True):
            for name in variants:
                samples = cells[env_id][f"{OURS} {name}"]
                curves = np.array([sample["curve"] for sample in samples], float)
                steps = np.linspace(0, samples[0]["steps"] / 1000, curves.shape[1] + 1)[1:]
                (line,) = axes.plot(steps, np.median(curves, 0), label=name)
                axes.fill_between(steps, curves.min(0), curves.max(0), color=line.get_color(), alpha=0.15, linewidth=0)
            title = f"{env_id}: median and range of {len(curves)} seeds"
            axes.set(title=title, xlabel="thousand steps", ylabel="mean return of the last 100 episodes")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
        drawn.append(save(figure, folder / f"study-{study}.png"))
    return drawn
