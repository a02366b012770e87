"""Kill one run many times at random moments, and compare its end with that of an unbroken run.

python -m benchmarks.kills
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import tyro

FLAGS = "--hidden 32 --batch-size 32 --learning-starts 300 --checkpoint-every 150 --eval-every 500 --eval-episodes 1"


def outcome(folder: Path) -> tuple[list, list[str]]:
    weights = torch.load(folder / "checkpoint.pt", weights_only=True)["agent"]
    rows = (folder / "metrics.csv").read_text().splitlines()
    return [x.tolist() for x in weights.values()], [row for row in rows if "charts/SPS" not in row]


def main(script: str = "sac_v2", kills: int = 20) -> None:
    """Exit with an error if the weights or the metric rows differ, or if the run ended before all the kills."""
    command = [sys.executable, "-m", f"algos.{script}", *FLAGS.split(), "--total-timesteps", str(500 * kills)]
    with tempfile.TemporaryDirectory() as folder:
        broken, unbroken = Path(folder, "broken"), Path(folder, "unbroken")
        start = time.perf_counter()
        subprocess.run([*command, "--run-dir", unbroken], check=True, stdout=subprocess.DEVNULL)
        window = (time.perf_counter() - start) / kills
        for _ in range(kills):
            with subprocess.Popen([*command, "--run-dir", broken], stdout=subprocess.PIPE, text=True) as process:
                print(process.stdout and process.stdout.readline(), end="")  # it has opened the folder
                time.sleep(random.uniform(0, window))
                process.kill()
            if (broken / "result.json").exists():
                sys.exit("The run ended before all the kills.")
        subprocess.run([*command, "--run-dir", broken], check=True, stdout=subprocess.DEVNULL)
        if (result := outcome(broken)) != outcome(unbroken):
            sys.exit("The two runs differ.")
        print(f"After {kills} kills, the weights and all {len(result[1])} metric rows equal the unbroken run's.")


if __name__ == "__main__":
    tyro.cli(main)
