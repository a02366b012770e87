"""The same training job for plainrl and for each peer, through their public interfaces.

Settings go by the names of our flags; for a peer, "algorithm", "layers" and its "own" arguments can be given too.
Each library is imported only when it is used, so that the time it takes counts.
"""

import atexit
import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

LIBRARIES = {"SB3": "stable_baselines3", "SBX": "sbx"}
ALGORITHMS = {"sac_v2": "SAC", "ddpg": "DDPG", "soft_q": "DQN", "ac": "A2C"}


@dataclass
class Contender:
    name: str  # "SB3", "SBX", "rltools", or "plainrl", "plainrl@REVISION" or "plainrl/SCRIPT" with any flags
    script: str
    settings: dict[str, Any]
    steps: int
    seed: int = 1
    device: str = "cpu"

    def train(self, make_env: Callable[[], gym.Env]) -> int | None:
        """Return the number of updates, if the library tells. Meanwhile, self.act gives a batch's greedy actions."""
        use_cores(self.settings["threads"])
        if self.name.startswith("plainrl"):
            return self.train_ours(make_env)
        if self.name in LIBRARIES:
            return self.train_baselines(make_env)
        self.train_rltools(make_env)
        return None

    def train_ours(self, make_env: Callable[[], gym.Env]) -> int:
        import torch
        import tyro

        name, *flags = self.name.split()
        if revision := name.partition("@")[2]:
            module: Any = script_at(revision, self.script)
        else:
            module = importlib.import_module(f"algos.{name.partition('/')[2] or self.script}")

            class Watched(module.Run):  # type: ignore[name-defined]
                def begin(run, settings: dict) -> None:
                    super().begin(settings)
                    policy = torch.no_grad()(run.policy)
                    convert = run.envs[0].action
                    self.act = lambda obs: [*map(convert, policy(torch.from_numpy(obs).float()).numpy())]

            module.Run = Watched
        run = dict(total_timesteps=self.steps, seed=self.seed, run_dir=Path("run"), eval_episodes=1)
        defaults = module.Args(**self.settings, **run, device=self.device)
        args = tyro.cli(module.Args, args=flags, default=defaults) if flags else defaults
        return module.train(args, make_env)["updates"]

    def train_baselines(self, make_env: Callable[[], gym.Env]) -> int:
        import torch
        from stable_baselines3.common.noise import NormalActionNoise
        from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

        given, layers = self.settings, self.settings.get("layers") or [self.settings["hidden"]] * 2
        torch.set_num_threads(given["threads"])
        env: Any = DummyVecEnv([make_env] * given.get("num_envs", 1))
        if given.get("normalize"):
            env = VecNormalize(env)
        same = "batch_size", "learning_starts", "buffer_size"
        options = {name: given[name] for name in same if name in given} | dict(learning_rate=given.get("q_lr", 3e-4))
        policy: dict[str, Any] = dict(net_arch=layers)
        if self.script == "ac":
            options |= dict(n_steps=1, use_rms_prop=False)
            policy |= dict(activation_fn=torch.nn.ReLU)
        else:
            options |= dict(train_freq=1, gradient_steps=1) | given.get("own", {})
        if self.script == "ddpg":
            zero = np.zeros(env.action_space.shape)
            options["action_noise"] = NormalActionNoise(zero, zero + 0.1)
        if self.script == "soft_q":
            options |= dict(exploration_initial_eps=0.05, exploration_final_eps=0.05, target_update_interval=200)
        if pixels := "frames" in given:
            env = VecFrameStack(env, given["frames"])
            policy |= dict(
                features_extractor_class=our_encoder(), share_features_extractor=True, normalize_images=False
            )
        library = importlib.import_module(LIBRARIES[self.name])
        algorithm = getattr(library, given.get("algorithm", ALGORITHMS[self.script]))
        kind = "CnnPolicy" if pixels else "MlpPolicy"
        model = algorithm(kind, env, policy_kwargs=policy, seed=self.seed, device=self.device, **options)
        as_trained = env.normalize_obs if given.get("normalize") else np.asarray
        self.act = lambda obs: model.predict(as_trained(obs), deterministic=True)[0]
        return model.learn(self.steps)._n_updates

    def train_rltools(self, make_env: Callable[[], gym.Env]) -> None:
        from rltools import SAC

        given = self.settings
        options = dict(GAMMA=0.99, OPTIMIZER_ALPHA=3e-4, STEP_LIMIT=self.steps)
        for network in "ACTOR", "CRITIC":
            options[f"{network}_BATCH_SIZE"], options[f"{network}_HIDDEN_DIM"] = (given["batch_size"], given["hidden"])
            options[f"{network}_POLYAK"] = 0.995

        def scaled() -> gym.Env:
            env = gym.wrappers.RescaleAction(make_env(), np.float32(-1), np.float32(1))  # type: ignore[arg-type]
            env.reset(seed=self.seed)
            return env

        sac = SAC(scaled, enable_evaluation=False, N_WARMUP_STEPS=given["learning_starts"], **options)
        state = sac.State(self.seed)
        while not state.step():
            pass


def script_at(revision: str, script: str) -> Any:
    """A script as it was at a git revision, imported from a copy in the current folder."""
    command = ["git", "-C", str(Path(__file__).parent), "show", f"{revision}:algos/{script}.py"]
    Path("earlier.py").write_bytes(subprocess.check_output(command))
    sys.path.insert(0, os.getcwd())
    return importlib.import_module("earlier")


def our_encoder() -> type:
    from algos.ddpg import Encoder

    class Extractor(Encoder):
        features_dim = Encoder.features

        def __init__(self, space: gym.Space) -> None:
            super().__init__(*space.shape or ())

    return Extractor


def use_cores(count: int) -> None:
    """JAX has no setting for threads: it uses the cores that it is given."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def launch(job: Callable[..., Any], *arguments: Any) -> tuple[Any, Connection]:
    """Start job(pipe, time of birth, *arguments) in a new process, with an empty folder and empty compiler caches."""
    context, folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
    pipe, far_end = context.Pipe()
    process: Any = context.Process(target=live, args=(folder.name, job, far_end, time.time(), *arguments), daemon=True)
    process.start()
    process.folder = folder  # removed with the process
    atexit.register(process.kill)  # even if the benchmark fails
    far_end.close()
    return process, pipe


def live(folder: str, job: Callable[..., Any], *arguments: Any) -> None:
    os.chdir(folder)
    os.environ.update(TMPDIR=folder, JAX_PLATFORMS="cpu")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{folder}/cache")
    tempfile.tempdir = folder
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    job(*arguments)
