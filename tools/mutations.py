"""Check that the tests bite: put one classic mistake at a time into a copy of a script, and expect a failure.

python -m tools.mutations
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
MISTAKES = [  # name, scripts, the right text, the wrong text
    ("no terminal mask", "ac ddpg soft_q sac_v1 sac_v2", " * (1 - d)", ""),
    ("entropy's sign", "sac_v2", "- alpha * next_log_pi", "+ alpha * next_log_pi"),
    ("entropy's sign", "sac_v1", ".amin(0) - log_pi", ".amin(0) + log_pi"),
    ("entropy's sign", "soft_q", "- 2 * offset / h", "+ 2 * offset / h"),
    ("entropy's sign", "ac", "+ self.config.ent_coef", "- self.config.ent_coef"),
    ("max for min", "sac_v1 sac_v2", ".amin(0)", ".amax(0)"),
    ("min for max", "soft_q", ".amax(-1)", ".amin(-1)"),
    ("detached sample", "sac_v1 sac_v2", "(s, new_a)", "(s, new_a.detach())"),
    ("detached sample", "ddpg", "(s, self.actor(s))", "(s, self.actor(s).detach())"),
    ("detached sample", "soft_q", "* moving)", "* moving.detach())"),
]


def caught(script: str, right: str, wrong: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        for name in "algos", "tests":
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("__pycache__"))
        path = Path(folder, "algos", f"{script}.py")
        path.write_text(path.read_text(encoding="utf-8").replace(right, wrong), encoding="utf-8")
        command = [sys.executable, "-m", "pytest", "-x", "tests/test_updates.py", "-k", script]
        return subprocess.run(command, cwd=folder, capture_output=True).returncode == 1


def main() -> None:
    missed = 0
    for name, scripts, right, wrong in MISTAKES:
        for script in scripts.split():
            missed += not (found := caught(script, right, wrong))
            print(f"{script}.py, {name}: {'caught' if found else 'MISSED'}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
