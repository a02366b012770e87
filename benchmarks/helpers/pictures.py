"""Learning curves of groups of runs and of a race, and a picture of all that one run logged."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy.stats import bootstrap

from . import runs, standings
from .runs import Record
from .scores import published
from .tables import Rows

COLOURS = {"sac_v2": "C0", "sac_v1": "C1", "ddpg": "C2", "soft_q": "C3", "sac_plus": "C4"}
rcParams["text.parse_math"] = False  # names of tasks are text


def panels(titles: list[str]) -> tuple[Figure, list[Any]]:
    columns = 2 if len(titles) == 4 else min(len(titles), 3)
    figure = Figure((4.4 * columns, 3 * math.ceil(len(titles) / columns)), layout="constrained")
    axes = [figure.add_subplot(math.ceil(len(titles) / columns), columns, index + 1) for index in range(len(titles))]
    for axis, title in zip(axes, titles, strict=True):
        axis.set(title=title, xlabel="steps")
        axis.xaxis.set_major_formatter(EngFormatter(sep=""))
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.25)
    return figure, axes


def band(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The percentile-bootstrap interval of the mean curve. It stays within the returns that the seeds had."""
    found = bootstrap([curves], np.mean, n_resamples=2_000, method="percentile", rng=np.random.default_rng(0))
    return found.confidence_interval


def curves(records: list[Record]) -> Figure:
    grouped = runs.groups(records)
    tasks = list(dict.fromkeys((group[0].task, group[0].steps) for group in grouped))
    figure, axes = panels([task for task, _ in tasks])
    for group, label in zip(grouped, runs.labels(grouped), strict=True):
        first, values = group[0], np.array([record.curve for record in group])
        axis, known = axes[tasks.index((first.task, first.steps))], np.isfinite(values).all(0)  # where all have data
        steps, values = ((np.arange(runs.POINTS) + 0.5) * first.steps / runs.POINTS)[known], values[:, known]
        taken = [line.get_color() for line in axis.lines]
        wishes = [COLOURS.get(first.name, "C1"), *(f"C{index}" for index in range(len(taken) + 1))]
        colour = next(colour for colour in wishes if colour not in taken)  # a script keeps its colour if it can
        axis.plot(steps, values.mean(0), color=colour, label=f"{label} (n = {len(group)})")
        if len(group) > 1 and known.any():
            axis.fill_between(steps, *band(values), color=colour, alpha=0.2, linewidth=0)
        if others := [float(row["score"]) for row in published(first)]:
            axis.scatter([first.steps] * len(others), others, s=24, color=colour, marker="x", clip_on=False)
        axis.set_ylabel("loss" if first.settings["script"] == "siamese" else "training return (×: published)")
        axis.legend(fontsize="small", frameon=False)
    return figure


def race(rows: Rows) -> Figure:
    """A line for each run, with a dot where it arrived."""
    tasks, entries = (list(dict.fromkeys(row[name] for row in rows)) for name in ("task", "contender"))
    figure, axes = panels(tasks)
    for task, axis in zip(tasks, axes, strict=True):
        axis.axhline(standings.TARGETS[task], color="grey", linestyle=":")
        for index, entry in enumerate(entries):
            for number, lap in enumerate(standings.laps(rows, task, entry)):
                seconds, _, returns = np.array(lap.tests).T
                style = dict(color=f"C{index}", linewidth=1, marker="o" if lap.arrived else "", markevery=[-1])
                axis.plot(seconds / 60, returns, label=None if number else entry, **style)
        axis.set(xlabel="minutes on one core", ylabel="return")
        axis.legend(fontsize="small", frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.25))
    return figure


def one_run(folder: Path) -> Figure:
    series = runs.metrics(folder)
    names = sorted(series, key=lambda name: ("return" not in name, name))
    figure, axes = panels(names or ["nothing is logged yet"])
    for axis, name in zip(axes, names, strict=False):
        axis.plot(*series[name].T, linewidth=0.8, marker="." if len(series[name]) < 30 else "")
    return figure
