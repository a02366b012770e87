"""The scripts as users start them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ALL_RL, OFF_POLICY, checkpoint, command, each, flags, main, shell, tiny

from algos import sac_v2, siamese
from benchmarks import recipe

MY_ENV = """
import gymnasium as gym

def make(base, flag=True):
    assert flag is False
    return gym.make(base).unwrapped

gym.register("space/Mine-v0", make, max_episode_steps=10)
"""


@each(ALL_RL)
def test_a_lone_copy_trains_on_a_module_in_the_current_folder(script):
    Path("elsewhere").mkdir()
    Path("mine.py").write_text(MY_ENV)
    words = flags(script, env_id="mine:space/Mine-v0", env_kwargs=f'{{"base": "{script.Args.env_id}", "flag": false}}')
    done = shell([sys.executable, shutil.copy(script.__file__, "elsewhere"), *words])
    assert done.returncode == 0, done.stderr
    assert "steps 40 |" in done.stdout and checkpoint()["updates"] >= 20
    names = {"args.json", "metrics.csv", "checkpoint.pt", "policy.pt", "result.json", "lock"}
    assert {path.name for path in Path("run").iterdir()} == names


def test_the_progress_line(capsys, monkeypatch):
    seconds = iter(range(1000))
    monkeypatch.setattr(sac_v2.time, "perf_counter", lambda: next(seconds))
    sac_v2.train(tiny(sac_v2, env_kwargs='{"max_episode_steps": 10}'))
    lines = capsys.readouterr().out.splitlines()
    assert lines[1] == "step 6 | return - | 1 steps/s | 34 s left"
    assert float(lines[2].split()[4]) < 0


def test_help_prints_in_a_windows_encoding():
    variables = os.environ | {"PYTHONIOENCODING": "cp1252"}
    words = [sys.executable, sac_v2.__file__, "--help"]
    done = subprocess.run(words, env=variables, capture_output=True)
    assert done.returncode == 0 and b"--target-entropy" in done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit -v")
@pytest.mark.parametrize(
    "settings", [dict(buffer_size=10**10, total_timesteps=10**10), dict(hidden=10**5), dict(batch_size=10**10)]
)
def test_too_little_memory_gets_one_line(settings):
    done = shell(["bash", "-c", 'ulimit -v 20000000; exec "$@"', "-", *command(sac_v2, **settings)])
    [line] = done.stderr.splitlines()
    assert "--" + next(iter(settings)).replace("_", "-") in line and "0000 bytes" in line


BAD = {
    "--env-id Nothing-v0": "Nothing",
    "--env-id nowhere:Env-v0": "nowhere",
    "--env-kwargs {flag:False}": "JSON",
    "--env-kwargs [1]": "JSON object",
    "--device cuda:99": "--device",
    "--device gpu": "--device",
    "--gamma 1.5": "--gamma",
    "--gamma nan": "--gamma",
    "--hidden 0": "--hidden",
    "--total-timesteps -1": "--total-timesteps",
    "--init-from nowhere": "nowhere",
    "--tensorboard": "pip install tensorboard",
    "--capture-video": "pip install moviepy",
    **({} if torch.cuda.is_available() else {"--device cuda": "--device"}),
}


@pytest.mark.parametrize(
    "script, words, cause",
    [(x, *case) for x in ALL_RL for case in BAD.items()] + [(x, "--batch-size 0", "--batch-size") for x in OFF_POLICY],
)
def test_bad_input_gets_one_line(script, words, cause, monkeypatch):
    monkeypatch.setattr(script, "find_spec", lambda name: None)
    message = main(script, *words.split())
    assert cause in message and "\n" not in message
    assert not list(Path().iterdir())


def test_tensorboard():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    sac_v2.train(tiny(sac_v2, tensorboard=True, total_timesteps=200))
    tags = events.EventAccumulator("run").Reload().Tags()["scalars"]
    assert {"charts/episodic_return", "charts/SPS", "losses/qf1_loss", "losses/actor_loss", "losses/alpha"} <= set(tags)


def test_video_needs_no_display(monkeypatch):
    pytest.importorskip("moviepy"), pytest.importorskip("pygame")
    monkeypatch.delenv("DISPLAY", raising=False)
    sac_v2.train(tiny(sac_v2, capture_video=True, env_kwargs='{"max_episode_steps": 5}'))
    assert [path.stat().st_size > 1000 for path in Path("run/videos/step-40").glob("*.mp4")] == [True]


@pytest.mark.parametrize("name, task", [(name, task) for name in recipe.RECIPES for task in recipe.RECIPES[name]])
def test_recipes_are_valid_flags(name, task):
    script = {script.SCRIPT: script for script in [*ALL_RL, siamese]}[name]
    args = script.tyro.cli(script.Args, args=recipe.flags(name, task))
    parsed = vars(args) | dict(env_kwargs=json.loads(getattr(args, "env_kwargs", "{}")))
    assert all(parsed[key.replace("-", "_")] == value for key, value in recipe.RECIPES[name][task].items())


def test_a_recipe_prints_its_command_and_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["recipe", "soft_q", "multi-goal", "--total-timesteps", "5", "--run-dir", "run"])
    monkeypatch.delitem(sys.modules, "algos.soft_q")
    recipe.main()
    assert capsys.readouterr().out.startswith(
        "python algos/soft_q.py --env-id benchmarks.envs:MultiGoal-v0 --no-normalize --alpha"
    )
    assert checkpoint()["step"] == 5
