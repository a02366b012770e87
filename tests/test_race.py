"""benchmarks/race.py: when a run stops, which runs are made, and what the table claims."""

import json
import math
from pathlib import Path

import pytest

from benchmarks import race
from benchmarks.helpers import standings, tables
from benchmarks.helpers.contenders import Contender
from benchmarks.helpers.standings import OURS

TUNED, PUBLISHED = "SBX SAC, our settings", "SB3 SAC, published"


def rows(entry, *ends):
    """A run on Hopper for each pair of last seconds and last score."""
    return [
        dict(task="Hopper-v5", contender=entry, seed=seed, tests=json.dumps([[1, 2500, 0], [seconds, 5000, score]]))
        for seed, (seconds, score) in enumerate(ends, 1)
    ]


@pytest.mark.parametrize(
    "target, limit, steps", [(-1e4, math.inf, [2_500]), (0, math.inf, [2_500, 2_600]), (0, 0, [1])]
)
def test_a_run_stops_at_the_target_or_a_limit(target, limit, steps):
    contender = Contender("plainrl", "sac_plus", dict(threads=1, hidden=8, learning_starts=2_590), 2_600)
    tests = race.lap(contender, "Pendulum-v1", target, limit)
    assert [step for _, step, _ in tests] == steps and all(-2000 < score < -500 for _, _, score in tests)


@pytest.mark.parametrize(
    "ends, median, share",
    [
        ([(50, 2500), (80, 2600), (200, 900)], "80", "1.25"),
        ([(50, 2500), (200, 900), (200, 900)], "over 200", "under 0.50"),
        ([(200, 900), (200, 2499)], "over 200", "under 0.50"),
        ([(50, 2500), (200, 900)], "over 200", "under 0.50"),
    ],
)
def test_a_stopped_run_gives_only_a_bound(ends, median, share):
    ours, theirs = standings.table(rows(OURS, (300, 2500), (100, 3000), (90, 2700)) + rows(TUNED, *ends))
    assert (ours["median, s"], theirs["median, s"], theirs["ours ÷ theirs"]) == ("100", median, share)


def test_no_ratio_is_claimed_if_ours_did_not_arrive():
    assert standings.table(rows(OURS, (100, 900)) + rows(TUNED, (200, 900)))[1]["ours ÷ theirs"] == ""


def test_a_race_goes_on_from_its_file_and_stops_peers_that_have_lost(monkeypatch):
    def lap(contender, task, target, limit):
        made.append((contender.name, contender.seed, limit))
        return [[100, 5000, target]] if limit == math.inf else [[limit, 5000, 0]]

    made = []
    monkeypatch.setattr(race, "lap", lap)
    monkeypatch.setattr(race, "enter", lambda entry, task, seed: Contender(entry, "", {}, 0, seed))
    tables.write(Path("race.csv"), rows(OURS, (300, 2500), (120, 2500)))
    for _ in range(2):
        race.main(("Hopper-v5",), (TUNED, PUBLISHED), out=Path("race.csv"))
    assert made == [(OURS, 3, math.inf), (TUNED, 1, 240), (TUNED, 2, 240), (PUBLISHED, 1, 1200), (PUBLISHED, 2, 1200)]


def test_published_settings_get_only_twice_our_time_on_half_cheetah(monkeypatch):
    limits = []
    monkeypatch.setattr(race, "lap", lambda contender, task, target, limit: limits.append(limit) or [[100, 1, target]])
    race.main(("HalfCheetah-v5",), (PUBLISHED,), (1,), Path("race.csv"))
    assert limits == [math.inf, 200]


def test_the_picture_has_a_line_for_each_run():
    pytest.importorskip("matplotlib")
    pytest.importorskip("scipy")
    from benchmarks.helpers import pictures

    [axis] = pictures.race(rows(OURS, (60, 2500), (120, 2600)) + rows(TUNED, (240, 900))).axes
    assert [line.get_xydata()[-1].tolist() for line in axis.lines[1:]] == [[1, 2500], [2, 2600], [4, 900]]
