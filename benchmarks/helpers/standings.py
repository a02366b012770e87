"""The runs of race.py, and who won by how much."""

import json
from dataclasses import dataclass

from .tables import Rows

OURS = "sac_plus.py"
TARGETS = {"Hopper-v5": 2_500, "Walker2d-v5": 4_000, "HalfCheetah-v5": 8_000}


@dataclass
class Lap:
    seed: int
    tests: list[list[float]]  # the seconds, steps and score of each
    arrived: bool  # or else it was stopped

    @property
    def seconds(self) -> float:
        return self.tests[-1][0]

    def __str__(self) -> str:
        return f"{'' if self.arrived else 'over '}{self.seconds:,.0f} ({self.tests[-1][1] / 1000:.0f}k)"


def laps(rows: Rows, task: str, entry: str) -> list[Lap]:
    own = {int(x["seed"]): json.loads(x["tests"]) for x in rows if (x["task"], x["contender"]) == (task, entry)}
    return [Lap(seed, tests, tests[-1][2] >= TARGETS[task]) for seed, tests in own.items()]


def median(laps: list[Lap]) -> tuple[float, bool]:
    """The median seconds (of an even number, the later), and whether a stopped run makes that a lower bound."""
    earlier = sorted(laps, key=lambda lap: lap.seconds)[: len(laps) // 2 + 1]
    return earlier[-1].seconds, not all(lap.arrived for lap in earlier)


def table(rows: Rows) -> Rows:
    found = []
    for task, entry in dict.fromkeys((row["task"], row["contender"]) for row in rows):
        own = laps(rows, task, entry)
        seconds, bound = median(own)
        ours, our_bound = median(laps(rows, task, OURS))
        share = "" if entry == OURS or our_bound else f"{'under ' * bound}{ours / seconds:.2f}"
        row = {"task": f"{task} to {TARGETS[task]:,}", "contender": entry}
        row["median, s"] = f"{'over ' * bound}{seconds:,.0f}"
        row["s (steps) by seed"] = "; ".join(f"{lap.seed}: {lap}" for lap in own)
        found.append(row | {"ours ÷ theirs": share})
    return found
