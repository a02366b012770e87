"""benchmarks/ablation.py: each copy lacks what its name says, and the table compares runs of one task and seed."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks import ablation
from benchmarks.helpers import paired, runs, scripts
from benchmarks.helpers.runs import Record


def record(file, task, seed, score, training=1.0):
    settings = dict(script="sac_plus", file=f"{file}.py", env_id=task, total_timesteps=10)
    return Record(settings, seed, score, np.array([training, np.nan]))


def traits(path):
    script = scripts.load(path)
    agent = script.Agent(3, 2, script.Args(hidden=8))
    return vars(script.Args()) | dict(
        layers=len(agent.critics.net), entropy=agent.target_entropy, normalizer=script.Normalizer.__doc__
    )


@pytest.mark.parametrize("name", ablation.EDITS)
def test_a_copy_differs_only_by_being_like_sac_v2(name):
    plus, own = traits(scripts.OURS["sac_plus"]), traits(ablation.write_copy(name, Path("copies").absolute()))
    v2 = dict(weight_decay=0, n_step=1, recency=1, policy_frequency=1) | traits(scripts.OURS["sac_v2"])
    changed = {key: value for key, value in own.items() if value != plus[key]}
    assert changed and changed == {key: v2[key] for key in changed}


def test_an_edit_that_no_longer_fits_is_an_error(monkeypatch):
    monkeypatch.setattr(ablation, "PLUS", ablation.PLUS.replace("n_step: int", "steps: int"))
    with pytest.raises(SystemExit, match="no_n_step.* 0 places"):
        ablation.write_copy("no_n_step", Path("copies"))


def test_gains_are_paired_and_each_task_weighs_the_same():
    original = [record("sac_plus", "A", 1, 50), record("sac_plus", "A", 2, 150), record("sac_plus", "B", 1, -1000)]
    copy = [record("less", "A", 1, 40, 2), record("less", "A", 2, 130, 2), record("less", "B", 1, -1300, 2)]
    assert paired.table(copy + original) == [
        {"script": "sac_plus", "A": "100", "B": "−1,000"},
        # The gains are −0.1, −0.2 and −0.3, and t is 4.303 for three pairs.
        {"script": "less", "A": "85", "B": "−1,300"}
        | {"final score": "−20% (−45% to +5%)", "return while training": "+100%"},
    ]


def test_runs_of_different_lengths_are_not_paired():
    longer = record("less", "A", 1, 40)
    longer.settings["total_timesteps"] = 20
    with pytest.raises(ValueError, match=r"\[10, 20\] steps"):
        paired.table([record("sac_plus", "A", 1, 50), longer])


def test_the_command_trains_prints_and_keeps_what_its_file_held(monkeypatch, capsys):
    monkeypatch.setattr(ablation, "EDITS", {"no_recency": ablation.EDITS["no_recency"]})
    runs.write_csv(Path("kept.csv"), [record("sac_plus", "A", 1, 50)])
    flags = "--hidden 8 --learning-starts 190 --eval-episodes 1 --device cpu"
    ablation.main((11,), ("pendulum",), 200, flags, csv=Path("kept.csv"))
    assert "| no_recency | −" in capsys.readouterr().out
    kept = [(x.name, x.seed, x.settings.get("recency")) for x in runs.read_csv(Path("kept.csv"))]
    assert kept == [("sac_plus", 1, None), ("sac_plus", 11, 2), ("no_recency", 11, 1)]
