"""Where Soft Q-learning and DDPG go on the multi-goal task. Train both multi-goal recipes first.

python -m benchmarks.multi_goal SOFT_Q_RUN DDPG_RUN --picture docs/multi-goal.png
"""

from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
import tyro

from algos import ddpg, soft_q
from benchmarks.envs import MultiGoal


def rollout(policy: Callable, env: gym.Env, seed: int) -> tuple[np.ndarray, int | None]:
    """The path, and the goal at which it ended, if any."""
    path, over = [env.reset(seed=seed)[0]], False
    while not over:
        obs, _, terminated, truncated, info = env.step(policy(path[-1]))
        path.append(obs)
        over = terminated or truncated
    return np.array(path), info.get("goal")


def main(soft_q_run: Path, ddpg_run: Path, /, rollouts: int = 200, picture: Path = Path("multi-goal.png")) -> None:
    """Print each goal's share of the rollouts, and draw the paths."""
    import matplotlib.pyplot as plt

    env = gym.make("MultiGoal-v0")
    policies = {"Soft Q-learning": soft_q.load_policy(soft_q_run, env), "DDPG": ddpg.load_policy(ddpg_run, env)}
    panels = plt.subplots(1, 2, figsize=(8, 4.2), layout="constrained")[1]
    for axes, (name, policy) in zip(panels, policies.items(), strict=True):
        paths, goals = zip(*(rollout(policy, env, seed) for seed in range(rollouts)), strict=True)
        shares = [goals.count(goal) / rollouts for goal in range(4)]
        print(f"{name}: {sum(shares):.1%} reach a goal;", ", ".join(f"{share:.1%}" for share in shares))
        for path in paths:
            axes.plot(*path.T, color="tab:blue", alpha=0.2, linewidth=0.8)
        for (x, y), share in zip(MultiGoal.goals, shares, strict=True):
            axes.add_patch(plt.Circle((x, y), 1, color="tab:orange", alpha=0.4))
            axes.text(x * 1.05, y * 1.05, f"{share:.0%}", ha="center", va="center")
        axes.set(title=name, xlim=(-7, 7), ylim=(-7, 7), aspect=1)
    plt.savefig(picture, dpi=90)


if __name__ == "__main__":
    tyro.cli(main)
