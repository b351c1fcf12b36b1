"""Tiny jobs on local workers and on Ray: `python -m bench.checks.jobs overhead`, or `kills`."""

import argparse
import contextlib
import itertools
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench.checks import tiny_job
from bench.checks.sameness import assert_same
from bench.timing import interleaved, show

EXECUTORS = {"local": [], "Ray": ["--ray"]}


def plain_loop(folder: Path, jobs: int) -> None:
    folder.mkdir(exist_ok=True)
    for seed in range(jobs):
        tiny_job.train(folder / f"{seed + 1:04}", seed)


def sweep(folder: Path, jobs: int, *flags: str) -> None:
    """Run the sweep to its end, starting the command again whenever it is killed."""
    words = ["sweep", str(folder), "--script", tiny_job.__file__, "--seeds", str(jobs), "--threads", "1", *flags]
    while True:
        done = subprocess.run([sys.executable, "-m", "treadle", *words], capture_output=True, text=True)
        if done.returncode != -signal.SIGKILL:
            break
    assert done.returncode == 0, done.stdout + done.stderr


def overhead(scratch: Path, jobs: int, rounds: int) -> None:
    starts: dict[str, float] = {}

    def seconds_a_job(name: str) -> float:
        folder, began = Path(tempfile.mkdtemp(dir=scratch)), time.time()
        if name in EXECUTORS:
            sweep(folder, jobs, "kills=false", "--workers", "1", *EXECUTORS[name])
        else:
            plain_loop(folder, jobs)
        ends = [journal.stat().st_mtime for journal in folder.glob("*.journal")]
        starts[name] = min(ends) - began
        return (max(ends) - min(ends)) / (jobs - 1)

    names = ["a plain loop in one process", *EXECUTORS]
    times = interleaved({name: lambda name=name: seconds_a_job(name) for name in names}, rounds)
    rows = [[name, times[name], times[name] - times[names[0]], starts[name]] for name in names]
    header = ["", "seconds a job", "overhead", "seconds until the first has ended"]
    show(f"{jobs} jobs on one worker, median of {rounds}", header, rows)


def kills(scratch: Path, jobs: int) -> None:
    plain_loop(scratch / "undisturbed", jobs)
    rows = []
    for name, flags in EXECUTORS.items():
        folder = scratch / name
        commands = 1 if flags else 2  # a local worker is a command, and the other takes up its job
        with ThreadPoolExecutor() as pool:
            words = ["kills=true", "--workers", str(2 // commands), *flags]
            for command in [pool.submit(sweep, folder, jobs, *words) for _ in range(commands)]:
                command.result()
        journals = sorted(folder.glob("*.journal"))
        assert len(journals) == jobs
        events: Counter[str] = Counter()
        for journal in journals:
            assert_same(journal.with_suffix(""), scratch / "undisturbed" / journal.stem)
            events.update(trained_once(journal))
        rows.append([name, events["killed-job"], events["killed-worker"], events["started"], len(journals)])
    show(f"{jobs} jobs", ["", "jobs killed", "workers killed", "starts", "finished once, bit for bit"], rows)


def trained_once(journal: Path) -> list[str]:
    """The journal's events. No two processes trained at once, and none after the run had finished."""
    lines = [line.split() for line in journal.read_text().splitlines()]
    events = [event for _, event in lines]
    turns = [process for process, _ in itertools.groupby(process for process, event in lines if event == "step")]
    assert len(turns) == len(set(turns)), journal
    assert "step" not in events[events.index("finished") :], journal
    return events


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["overhead", "kills"])
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        plain_loop(Path(scratch, "warm"), 1)
        if flags.part == "kills":
            kills(Path(scratch), flags.jobs)
        else:
            overhead(Path(scratch), flags.jobs, flags.rounds)
