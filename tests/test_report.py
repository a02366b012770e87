"""benchmarks/report.py, and the published tables."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import Toy, edited, tiny, train, train_toy

pytest.importorskip("matplotlib")
pytest.importorskip("scipy")

from algos import sac_v2  # noqa: E402
from benchmarks import publish, recipe, report  # noqa: E402
from benchmarks.helpers import pictures, runs, scores  # noqa: E402


def stored(name, seed, score, **settings):
    """A run of 4,000 steps whose episodes last 50 steps and return score + step."""
    (folder := Path("runs", name)).mkdir(parents=True)
    usual = dict(script="sac_v2", env_id="Pendulum-v1", total_timesteps=4000, gamma=0.99, threads=1, bf16=False)
    (folder / "args.json").write_text(json.dumps(usual | dict(seed=seed, run_dir=name) | settings))
    lines = [f"{step},charts/episodic_return,{(score or 0) + step}\n" for step in range(50, 4001, 50)]
    (folder / "metrics.csv").write_text("".join(["step,name,value\n", *lines, "40"]))  # cut off in a row
    if score is not None:
        (folder / "result.json").write_text(json.dumps(dict(steps=4000, eval_return_mean=score)))


def records():
    return runs.read_folders([Path("runs")])


def test_only_runs_with_equal_settings_are_averaged():
    stored("a", 1, 100)
    stored("b", 2, 300, threads=4)
    stored("a copy", 1, 100)
    stored("c", 3, None)
    stored("d", 1, 900, gamma=0.9)
    stored("e", 1, 700, bf16=True)
    rows = {row["script"]: row for row in scores.table(records())}
    assert {name: row["mean (95% interval)"] for name, row in rows.items()} == {
        "sac_v2 gamma=0.99 bf16=False": "200 (−1,071 to 1,471)",
        "sac_v2 gamma=0.9 bf16=False": "900",
        "sac_v2 gamma=0.99 bf16=True": "700",
    }
    assert rows["sac_v2 gamma=0.99 bf16=False"]["by seed"] == "1: 100; 2: 300; 3: unfinished"
    assert len(pictures.curves(records()).axes[0].lines) == 3


def test_format_1_goes_with_runs_that_do_not_normalise():
    stored("a", 1, 100, format=1)
    stored("b", 2, 300, format=2, normalize=False, target_entropy=None, obs_keys="[()]")
    stored("c", 1, 900, format=2, normalize=True, target_entropy=None, obs_keys="[()]")
    assert {row["script"]: row["by seed"] for row in scores.table(records())} == {
        "sac_v2": "1: 100; 2: 300",
        "sac_v2 normalize=True": "1: 900",
    }


def test_a_curve_is_the_mean_return_of_each_span():
    stored("a", 1, 100)
    stored("b", 2, 300)
    steps, values = pictures.curves(records()).axes[0].lines[0].get_data()
    assert steps.tolist() == list(range(50, 4000, 100))
    assert values.tolist() == list(range(275, 4200, 100))


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_the_interval_holds_the_true_mean_95_times_in_100(seeds):
    experiments = np.random.default_rng(1).normal(5, 2, (1000, seeds))
    held = [low < 5 < high for low, high in map(scores.interval, experiments)]
    assert np.mean(held) == pytest.approx(0.95, abs=0.02)


def test_the_band_is_that_of_the_mean():
    samples = np.random.default_rng(1).normal(5, 2, 400)
    low, high = pictures.band(samples)
    assert low < samples.mean() < high and high - low == pytest.approx(2 * 1.96 * 2 / 20, rel=0.15)


def test_published_scores_need_the_same_task_and_length():
    stored("a", 1, None, env_id="Hopper-v5", total_timesteps=100_000)
    stored("b", 1, None, env_id="Hopper-v5", total_timesteps=50_000)
    stored("c", 1, None, env_id="Hopper-v5", total_timesteps=100_000, env_kwargs={"healthy_reward": 0})
    assert [row["published"] for row in scores.table(records())] == ["", "SimbaV2's SAC 1,103; Tianshou 2,613", ""]


def test_ant_has_a_published_score_only_with_the_published_observations():
    stored("a", 1, None, env_id="Ant-v5", total_timesteps=300_000, env_kwargs={})
    no_contacts = recipe.RECIPES["sac_v2"]["ant-300k"]["env-kwargs"]
    stored("b", 1, None, env_id="Ant-v5", total_timesteps=300_000, env_kwargs=no_contacts)
    assert [row["published"] for row in scores.table(records())] == ["", "SimbaV2's SAC 3,533"]


def test_an_extended_run_does_not_keep_its_old_score():
    stored("a", 1, 100, total_timesteps=8000)
    assert records()[0].score is None


def test_a_csv_file_gathers_runs_and_gives_the_same_report():
    stored("a", 1, 100)
    stored("b", 2, None, env_id="$\\x$|")
    for name in "ab":
        report.report([Path("runs", name)], csv=Path("kept.csv"))
    kept = runs.read_csv(Path("kept.csv"))
    assert scores.table(kept) == scores.table(records()) and len(kept) == 2
    assert np.array_equal(kept[1].curve, records()[0].curve)
    report.report([Path("kept.csv")], Path("new/all.png"))
    assert Path("new/all.png").read_bytes().startswith(b"\x89PNG")


def test_one_run_gives_a_picture_of_all_that_it_logged(capsys):
    train_toy(sac_v2, total_timesteps=100)
    report.report([Path("run")])
    assert "1: 3.000" in capsys.readouterr().out and Path("report.png").exists()
    titles = [axis.get_title() for axis in pictures.one_run(Path("run")).axes]
    assert titles[0] == "charts/episodic_return" and "losses/alpha" in titles


@pytest.mark.parametrize("name, cause", [("nowhere", "does not exist"), (".", "give one"), ("other.csv", "not as")])
def test_other_paths_are_refused(name, cause):
    Path("other.csv").write_text("a,b\n1,2\n")
    with pytest.raises(SystemExit, match=cause):
        report.report([Path(name)])


@pytest.mark.parametrize("name", ["mine.py", "sac_v2.py"])
@pytest.mark.parametrize("seed", [1, 2])
def test_an_edited_copy_is_never_merged_with_its_original(name, seed):
    train(sac_v2, "runs/original")
    train(edited(sac_v2, (".amin(0)).mean()", ".mean(0)).mean()"), name=name), "runs/edited", seed=seed)
    rows = scores.table(records())
    assert len({row["script"] for row in rows}) == 2 == len(pictures.curves(records()).axes[0].lines)
    assert [row.get("folder") or row["script"] for row in rows] in (["mine", "sac_v2"], ["edited", "original"])


def test_runs_that_name_no_code_are_kept_apart_if_a_seed_ended_in_two_ways():
    for seed in 1, 2:
        stored(f"theirs/{seed}", seed, 100)
        stored(f"mine/{seed}", seed, 200)
    assert [row["by seed"] for row in scores.table(records())] == ["1: 200; 2: 200", "1: 100; 2: 100"]


def test_a_repeated_seed_is_named(capsys):
    stored("a", 1, 100)
    stored("b", 1, 100)
    assert len(scores.table(records())) == 1 and "runs/a and runs/b" in capsys.readouterr().err


@pytest.mark.parametrize("names, count", [(["Pendulum-v1"] * 2, 2), (["short", "long"], 2), (["toy"] * 2, 1)])
def test_make_env_runs_are_averaged_only_under_a_name_that_the_user_gave(names, count, capsys):
    for seed, name in enumerate(names):
        sac_v2.train(tiny(sac_v2, run_dir=f"runs/{seed}", seed=seed, env_id=name), lambda: Toy(sac_v2))
    rows = scores.table(records())
    assert len(rows) == count and all(row["task"] != "Pendulum-v1" for row in rows)
    assert ("name the task" in capsys.readouterr().err) == ("Pendulum-v1" in names)


@pytest.mark.parametrize(
    "own, cell, verdict",
    [
        ([900, 1000, 1100], "800 (573 to 1,027)", "better"),  # 800 ± 2.776 × 100 √(2/3), for 4 degrees of freedom
        ([200, 300, 400], "100 (−127 to 327)", "not shown to differ"),
        ([-300, -200, -100], "−400 (−627 to −173)", "worse"),
    ],
)
def test_the_difference_from_the_original(own, cell, verdict):
    for seed, score in enumerate(own, 1):
        stored(f"a/{seed}", seed, score, file="mine.py")
        stored(f"b/{seed}", seed, 100 * seed, file="sac_v2.py")
        stored(f"c/{seed}", seed, score, env_id="Another-v0")
    (row,) = scores.differences(records())
    assert list(row.values())[2:] == ["mine", "sac_v2", cell, verdict]


def test_an_unfinished_rerun_does_not_erase_a_kept_score():
    stored("a", 1, 100)
    stored("b", 1, None)
    for name in "ab":
        report.report([Path("runs", name)], csv=Path("kept.csv"))
    assert [record.score for record in runs.read_csv(Path("kept.csv"))] == [100]


def test_a_full_disk_leaves_the_csv_file_whole():
    resource = pytest.importorskip("resource")
    stored("a", 1, 100)
    runs.write_csv(Path("kept.csv"), records())
    before, limits = Path("kept.csv").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(SystemExit, match="cannot write .*kept.csv"):
            runs.write_csv(Path("kept.csv"), records())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path("kept.csv").read_bytes() == before and not list(Path().glob("*.tmp"))


@pytest.mark.parametrize("foreign", ['{"model": "bert"}', "[]", "not json"])
def test_a_linked_folder_is_read_and_a_foreign_one_is_named(foreign, capsys):
    stored("a", 1, 100)
    stored("../elsewhere", 2, 300)
    Path("runs/linked").symlink_to("../elsewhere")
    Path("runs/a/up").symlink_to("../..")
    Path("runs/other").mkdir()
    Path("runs/other/args.json").write_text(foreign)
    report.report([Path("runs")])
    out, err = capsys.readouterr()
    assert "1: 100; 2: 300" in out and "runs/other is skipped" in err and err.count("note") == 1


def test_the_docs_show_what_the_csv_files_hold():
    page = "\n".join(path.read_text(encoding="utf-8") for path in publish.PAGES)
    assert page.count("<!-- table: ") == 8 and publish.with_tables(page) == page
