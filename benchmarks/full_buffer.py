"""What a full buffer of a million HalfCheetah transitions costs in time and memory. It reads Linux's /proc.

python -m benchmarks.full_buffer
"""

import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from algos import sac_v2


def private_mb() -> float:
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1e3


def measure(action: Callable[[], Any]) -> tuple[Any, float, float]:
    """The action's result, its seconds, and the peak growth of private memory in MB."""
    done, readings = threading.Event(), [private_mb()]

    def watch() -> None:
        while not done.wait(0.002):
            readings.append(private_mb())

    threading.Thread(target=watch).start()
    start, result = time.perf_counter(), action()
    done.set()
    return result, time.perf_counter() - start, max(*readings, private_mb()) - readings[0]


def open_run(folder: Path, stack: ExitStack) -> tuple[sac_v2.Run, sac_v2.Edge]:
    args = sac_v2.Args(env_id="HalfCheetah-v5", total_timesteps=2_000_000, run_dir=folder, device="cpu")
    device = sac_v2.set_up(args, args.batch_size, stack)
    edge = sac_v2.Edge(stack.enter_context(closing(sac_v2.open_env(args, None))), args)
    buffer = sac_v2.Buffer(args, device, torch.zeros(edge.obs_size), edge.random_action())
    agent = sac_v2.Agent(edge.obs_size, edge.action_size, args)
    return sac_v2.Run(args, {}, args.total_timesteps, agent, buffer, stack), edge


def fill(run: sac_v2.Run, rows: int) -> None:
    run.step = run.buffer.added = rows
    for part in run.buffer.filled()[:4]:
        part.normal_()
    run.buffer.filled()[4].zero_()


def seconds_per_step(run: sac_v2.Run, edge: sac_v2.Edge, steps: int = 100) -> float:
    obs, start = edge.reset(0), time.perf_counter()
    for _ in range(steps):
        next_obs, reward, terminated, _ = edge.step(action := run.agent.act(obs))
        run.buffer.add(obs, action, reward, obs := next_obs, terminated)
        run.agent.update(*run.buffer.sample(run.args.batch_size))
    return (time.perf_counter() - start) / steps


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        (small, _), (full, edge) = open_run(Path(folder, "small"), stack), open_run(Path(folder, "full"), stack)
        size = sum(part.nbytes for part in full.buffer.parts) / 1e6
        print(f"Storing 100,000 transitions takes {measure(lambda: fill(small, 100_000))[2]:.0f} MB of {size:.0f} MB.")
        fill(full, 1_000_000)
        pairs = [(seconds_per_step(full, edge), seconds_per_step(small, edge)) for _ in range(15)]
        low, median, high = statistics.quantiles([a / b for a, b in pairs])
        print(f"A step with 1M stored takes {median:.2f} ({low:.2f} to {high:.2f}) times as long as with 100k.")
        interval = statistics.median(a for a, _ in pairs) * full.args.checkpoint_every
        _, seconds, growth = zip(*(measure(full.save) for _ in range(5)), strict=True)
        save = statistics.median(seconds)
        print(f"Saving takes {save:.2f} s, {save / interval:.2%} of an interval, and {max(growth):.0f} MB more memory.")
        (run, _), taken, grown = measure(lambda: open_run(full.dir, stack))
        print(f"Continuing from step {run.step:,} takes {taken:.2f} s and {grown:.0f} MB, the buffer included.")


if __name__ == "__main__":
    main()
