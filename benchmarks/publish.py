"""Rebuild the tables and pictures of docs/results.md and docs/speed.md from the CSV files in benchmarks/results.

python -m benchmarks.publish
"""

import re
from pathlib import Path

from benchmarks.helpers import paired, pictures, runs, scores, standings, tables

RESULTS, DOCS = Path(__file__).with_name("results"), Path(__file__).parent.parent / "docs"
PAGES = DOCS / "results.md", DOCS / "speed.md"
SIDE_BY_SIDE = {  # for each table, its columns and their files
    "classic": {
        "default": "classic",
        "`--no-normalize`": "classic-raw",
        "`--no-normalize --bf16`": "classic-raw-bf16",
    },
}
LEADING = [  # the rows of speed.csv that the page shows
    ("sac_v2", "standard", "plainrl"),
    ("sac_v2", "standard", "plainrl --bf16"),
    ("ddpg", "standard", "plainrl"),
    ("soft_q", "standard", "plainrl"),
    ("ac", "small", "plainrl"),
]


def side_by_side(columns: dict[str, str]) -> tables.Rows:
    """The same recipes, run in several ways: the mean, then each seed."""
    rows: dict[tuple[str, ...], dict[str, str]] = {}
    for column, name in columns.items():
        grouped = runs.groups(runs.read_csv(RESULTS / f"{name}.csv"))
        for group, label in zip(grouped, runs.labels(grouped), strict=True):
            row = dict(task=group[0].task.rpartition(":")[2], steps=f"{group[0].steps:,}", script=label)
            own = scores.finished(group)
            cell = f"**{scores.number(own.mean())}** ({', '.join(map(scores.number, own))})"
            rows.setdefault(tuple(row.values()), row)[column] = cell
    return list(rows.values())


def rows(name: str) -> tables.Rows:
    if name in SIDE_BY_SIDE:
        return side_by_side(SIDE_BY_SIDE[name])
    found = tables.read(RESULTS / f"{name}.csv")
    if "curves" in found[0]:
        return (paired if name == "ablation" else scores).table(runs.read_csv(RESULTS / f"{name}.csv"))
    if name == "race":
        return standings.table(found)
    if name == "speed":
        by_name = {(row["script"], row["size"], row["contender"]): row for row in found}
        return [by_name[name] for name in LEADING]
    return found


def with_tables(page: str) -> str:
    """Put each table after its mark, <!-- table: NAME -->, in the place of the one that is there."""
    mark = r"(<!-- table: (\w+) -->\n)(\|.*\n)*"
    return re.sub(mark, lambda found: f"{found[1]}{tables.markdown(rows(found[2]))}\n", page)


def main() -> None:
    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
    pictures.curves(runs.read_csv(RESULTS / "papers.csv")).savefig(DOCS / "curves.png", dpi=110)
    pictures.race(tables.read(RESULTS / "race.csv")).savefig(DOCS / "race.png", dpi=110)


if __name__ == "__main__":
    main()
