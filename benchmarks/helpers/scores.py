"""Tables of final scores: each group's mean beside published ones, and the differences between groups."""

import json
import os
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.stats import sem, t, ttest_ind

from . import runs, tables
from .runs import Record

PUBLISHED = tables.read(Path(__file__).parent.with_name("results") / "published.csv")


def interval(scores: np.ndarray) -> tuple[float, float]:
    """Student's 95% interval of the mean. A bootstrap's, from three seeds, would hold it only 75% of the time."""
    margin = t.ppf(0.975, len(scores) - 1) * sem(scores)
    return scores.mean() - margin, scores.mean() + margin


def published(record: Record) -> tables.Rows:
    """Scores of the same algorithm, task, task arguments and length. Those of the Zoo's own lengths go with any."""
    key = record.settings["script"], record.task.rpartition("-v")[0], record.settings.get("env_kwargs") or {}
    same = [row for row in PUBLISHED if (row["script"], row["task"], json.loads(row["env_kwargs"] or "{}")) == key]
    return [] if record.settings.get("make_env") else [row for row in same if row["steps"] in ("", str(record.steps))]


def number(value: float) -> str:
    text = f"{value:,.0f}" if abs(value) >= 10 else f"{value:.3f}" if abs(value) >= 0.1 else f"{value:.3g}"
    return text.replace("-", "−")


def finished(group: list[Record]) -> np.ndarray:
    return np.array([record.score for record in group if record.score is not None])


def table(records: list[Record]) -> tables.Rows:
    grouped, rows = runs.groups(records), []
    for group, label in zip(grouped, runs.labels(grouped), strict=True):
        scores = finished(group)
        mean = number(scores.mean()) if len(scores) else ""
        mean += " ({} to {})".format(*map(number, interval(scores))) if len(scores) > 1 else ""
        seeds = [f"{x.seed}: {'unfinished' if x.score is None else number(x.score)}" for x in group]
        others = [f"{row['source']} {number(float(row['score']))}" for row in published(group[0])]
        row = {"task": group[0].task, "steps": f"{group[0].steps:,}", "script": label, "mean (95% interval)": mean}
        row |= {"by seed": "; ".join(seeds), "published": "; ".join(others)}
        if " code=" in label and (folders := [x.folder.absolute() for x in group if x.folder]):
            row["folder"] = Path(os.path.commonpath(folders)).name  # a checksum alone says little
        rows.append(row)
    return rows


def differences(records: list[Record]) -> tables.Rows:
    """Each group less the baseline of its task and length, with Welch's 95% interval."""
    grouped, rivals, rows = runs.groups(records), defaultdict(list), []
    for group, label in zip(grouped, runs.labels(grouped), strict=True):
        if len(finished(group)) > 1:
            rivals[group[0].task, group[0].steps].append((group[0], label, finished(group)))
    for (task, steps), entries in rivals.items():
        entries.sort(key=lambda entry: (entry[0].is_a_copy, not entry[0].has_our_code))  # an original comes first
        (_, baseline, theirs), *others = entries
        for _, label, own in others:
            low = high = gap = own.mean() - theirs.mean()
            if own.std() or theirs.std():
                low, high = ttest_ind(own, theirs, equal_var=False).confidence_interval()
            row = {"task": task, "steps": f"{steps:,}", "script": label, "less": baseline}
            row["difference (95% interval)"] = f"{number(gap)} ({number(low)} to {number(high)})"
            rows.append(row | {"verdict": "better" if low > 0 else "worse" if high < 0 else "not shown to differ"})
    return rows
