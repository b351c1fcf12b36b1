"""The tasks of one srun: those that name the same run become its ranks, and the others stay independent."""

import hashlib
import json
import os
import re
import socket
import sys
import time
import warnings
from contextlib import ExitStack, suppress
from typing import Any

import torch.distributed as dist

from treadle.errors import UsageError
from treadle.runs.files import URL

Task = dict[str, Any]
WAIT, MET = "TREADLE_SRUN_WAIT", "TREADLE_SRUN_MET"
"""Variables: the seconds for which tasks wait for each other, and how a task came out of that."""


def tasks() -> int:
    """SLURM_NTASKS will not do: a batch script has it too, and is one process. With --pty, only one task runs."""
    return 1 if "SLURM_PTY_PORT" in os.environ else int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def has_own_gpus(visible: int) -> bool:
    """Whether SLURM shows this task only its own GPUs, as with --gpus-per-task. torchrun's ranks share a task."""
    each = re.search(r"\d+$", os.environ.get("SLURM_GPUS_PER_TASK", ""))
    is_task = "SLURM_LOCALID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
    return is_task and visible <= (int(each[0]) if each else 1)


def join(run: str | os.PathLike[str]) -> None:
    """At the first run that a task names, set torchrun's variables if other tasks name it too."""
    if tasks() == 1 or not dist.is_available():
        return
    where = os.fspath(run) if URL.match(os.fspath(run)) else os.path.realpath(os.path.expanduser(run))
    name = hashlib.sha256(os.fsencode(where.rstrip("/"))).hexdigest()  # a URL may hold a password
    if dist.is_initialized():
        names = [name] * dist.get_world_size()
        if os.environ.get(MET) == "joined":
            dist.all_gather_object(names, name)
        if len(set(names)) > 1:
            raise UsageError("these tasks trained a run together and now name different ones: give those another srun")
    elif MET not in os.environ and "WORLD_SIZE" not in os.environ:
        os.environ[MET] = "alone"  # in the environment, so that child processes do not come as this task again
        _become_rank([task for task in _meet(name) if task["run"] == name])


def _become_rank(peers: list[Task]) -> None:
    if len(peers) > 1:
        os.environ.update(
            {MET: "joined"},
            RANK=str([task["id"] for task in peers].index(int(os.environ["SLURM_PROCID"]))),
            WORLD_SIZE=str(len(peers)),
            LOCAL_RANK=os.environ.get("SLURM_LOCALID", "0"),
            MASTER_ADDR=peers[0]["host"],
            MASTER_PORT=str(peers[0]["port"]),
        )


def _meet(run: str) -> list[Task]:
    """The tasks that came in time, in order. Each offers a free port, in case it is the first of its run."""
    env = os.environ
    one_node = env.get("SLURM_STEP_NUM_NODES", "1") == "1"
    first = "127.0.0.1" if one_node else env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"])
    job, step = int(env.get("SLURM_JOB_ID", 0)), int(env.get("SLURM_STEP_ID", 0))
    port = int(env.get("MASTER_PORT") or 20000 + (job * 101 + step) % 10000)
    seconds, number = float(env.get(WAIT, 120)), int(env["SLURM_PROCID"])
    host = first if one_node or not number else env.get("SLURMD_NODENAME") or socket.gethostname()
    listens_on = first if one_node else ""
    with socket.create_server((listens_on, 0)) as spare:
        own = {"step": [job, step], "id": number, "run": run, "host": host, "port": spare.getsockname()[1]}
        try:
            came = _call(own, (first, port), seconds) if number else _collect(own, (listens_on, port), seconds)
        except (OSError, ValueError) as error:
            came, reason = [own], f"at {first}:{port} ({error}; MASTER_PORT gives another port)"
        else:
            reason = f"in {seconds:g} seconds"
    if len(came) < tasks():
        warnings.warn(
            f"only {len(came)} of srun's {tasks()} tasks met {reason}, so the rest cannot be ranks of this run. "
            f"Raise {WAIT} to wait longer, or set WORLD_SIZE=1 for tasks that never share a run",
            stacklevel=1,
        )
    return came


def _collect(own: Task, address: tuple[str, int], seconds: float) -> list[Task]:
    came, callers, clock = {0: own}, [], _Clock(seconds)
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server(address, backlog=socket.SOMAXCONN))
        server.settimeout(0.2)
        while len(came) < tasks() and clock.has_time():
            with suppress(OSError, ValueError, LookupError, TypeError), ExitStack() as stranger:
                caller = stranger.enter_context(server.accept()[0])
                caller.settimeout(5)
                with caller.makefile("rb") as lines:
                    task = json.loads(lines.readline(4096))
                if task["step"] == own["step"]:
                    came[task["id"]] = task
                    callers.append(caller)
                    stack.push(stranger.pop_all())
        ordered = [came[number] for number in sorted(came)]
        for caller in callers:
            with suppress(OSError):
                caller.sendall(json.dumps(ordered).encode() + b"\n")
    return ordered


def _call(own: Task, address: tuple[str, int], seconds: float) -> list[Task]:
    clock = _Clock(seconds)
    while True:
        try:
            with socket.create_connection(address, 5) as first, first.makefile("rb") as lines:
                first.settimeout(seconds + 10)  # the first task's wait may have only just begun
                first.sendall(json.dumps(own).encode() + b"\n")
                return list(json.loads(lines.readline()))
        except (OSError, ValueError):
            if not clock.has_time():
                raise
            time.sleep(0.1)


class _Clock:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._began, self._said = seconds, time.monotonic(), False

    def has_time(self) -> bool:
        waited = time.monotonic() - self._began
        if waited > 10 and not self._said:
            self._said = True
            print(f"Waiting up to {self._seconds:g} seconds for srun's other tasks to name a run.", file=sys.stderr)
        return waited < self._seconds


def first_host(nodes: str) -> str:
    """Of a list such as "gpu[03-06,09],login1"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]
