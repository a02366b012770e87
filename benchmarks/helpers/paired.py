"""An original beside its copies, over several tasks: each copy's run is compared with the original's of that seed."""

from collections import defaultdict

import numpy as np
from scipy.stats import ttest_1samp

from . import scores, tables
from .runs import Record

Runs = dict[tuple[str, int], Record]  # by task and seed
MEASURES = {"final score": lambda run: run.score, "return while training": lambda run: np.nanmean(run.curve)}


def percent(share: float) -> str:
    return f"{round(100 * share):+}%".replace("-", "−")


def change(copy: Runs, original: Runs, measure: str) -> str:
    """The mean gain, as a share of the original's mean on each task, with a 95% t interval over the pairs."""
    value, gains = MEASURES[measure], []
    for task, seed in copy.keys() & original.keys():
        usual = np.mean([value(run) for run in original.values() if run.task == task])
        gains.append((value(copy[task, seed]) - value(original[task, seed])) / abs(usual))
    mean = percent(float(np.mean(gains)))
    if not np.std(gains):
        return mean
    return "{} ({} to {})".format(mean, *map(percent, ttest_1samp(gains, 0).confidence_interval()))


def table(records: list[Record]) -> tables.Rows:
    if len(lengths := {record.steps for record in records}) > 1:
        raise ValueError(f"runs of {sorted(lengths)} steps cannot be paired: keep each length in a file of its own")
    found: dict[str, Runs] = defaultdict(dict)
    for record in sorted(records, key=lambda record: (record.is_a_copy, record.name, record.task)):
        found[record.name][record.task, record.seed] = record
    rows, original = [], next(iter(found.values()))
    for name, own in found.items():
        row = {"script": name}
        for task in dict.fromkeys(task for task, _ in own):
            row[task] = scores.number(scores.finished([run for run in own.values() if run.task == task]).mean())
        rows.append(row | {measure: change(own, original, measure) for measure in MEASURES if own is not original})
    return rows
