"""What each of sac_plus.py's changes is worth: train copies that each lack one, and compare them seed by seed.

python -m benchmarks.ablation --seeds 11 12 --flags=--compile
"""

import re
import shlex
import sys
from pathlib import Path

import tyro

from benchmarks import sweep
from benchmarks.helpers import paired, runs, scripts, tables
from benchmarks.helpers.jobs import run_here

PLUS, V2 = (scripts.OURS[name].read_text(encoding="utf-8") for name in ("sac_plus", "sac_v2"))
NORMALIZER = r"(?s)class Normalizer.*?(?=\ndef )"
EDITS = {  # for each copy, patterns in sac_plus.py, and the text that makes each as in sac_v2.py
    "no_renormalisation": {r" +for place in 3, 1:.*\n.*\n.*\n": ""},
    "no_weight_decay": {r"weight_decay: float = \S+": "weight_decay: float = 0.0"},
    "no_n_step": {r"n_step: int = \S+": "n_step: int = 1"},
    "no_recency": {r"recency: float = \S+": "recency: float = 1.0"},
    "no_delayed_actor": {
        r"policy_frequency: int = \S+": "policy_frequency: int = 1",
        r"tau: float = \S+": "tau: float = 0.005",
    },
    "no_new_temperature": {r"alpha: float = \S+": "alpha: float = 1.0", r"-action_size / 2": "-action_size"},
    "no_full_standardisation": {NORMALIZER: re.findall(NORMALIZER, V2)[0]},
    "no_higher_gamma": {r"gamma: float = \S+": "gamma: float = 0.99"},
}


def write_copy(name: str, folder: Path) -> Path:
    text = PLUS
    for pattern, replacement in EDITS[name].items():
        text, count = re.subn(pattern, replacement, text)
        if count != 1:
            sys.exit(f"error: for {name}, {pattern!r} is in {count} places of sac_plus.py, not in one")
    path = folder / f"{name}.py"
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def main(
    seeds: tuple[int, ...] = (11, 12),
    recipes: tuple[str, ...] = ("walker", "hopper", "half-cheetah"),
    steps: int = 50_000,
    flags: str = "",
    cores: int = 2,
    out: Path = Path("runs/ablation"),
    csv: Path | None = None,
) -> None:
    """Train sac_plus.py and its copies, and print what each copy lost. Repeat the command to go on.

    Args:
        seeds: those above 10 are for tuning
        recipes: sac_plus.py's, in recipes.toml
        steps: the length of each run
        flags: more flags for every run, as one word
        cores: runs at a time
        out: where the copies and their runs go
        csv: also keep the scores and curves in this file, beside those that it holds
    """
    names = ("sac_plus", *(str(write_copy(name, out / "copies")) for name in EDITS))
    words = ["--total-timesteps", str(steps), *shlex.split(flags)]
    # One task and seed at a time, so that a command that is stopped early leaves whole pairs.
    rounds = [sweep.Sweep(None, names, (recipe,), (seed,), out) for seed in seeds for recipe in recipes]
    jobs = [job for one in rounds for job in sweep.plan(one, words)]
    run_here([job for job in jobs if not job.is_finished()], max(cores, 1))
    if failed := [job for job in jobs if not job.is_finished()]:
        sys.exit(f"error: {len(failed)} runs failed. See {failed[0].folder / 'log.txt'}")
    records = runs.read_folders([job.folder for job in jobs])
    print(tables.markdown(paired.table(records)))
    if csv:
        runs.write_csv(csv, (runs.read_csv(csv) if csv.exists() else []) + records)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
