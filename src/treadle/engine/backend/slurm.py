"""The tasks of one srun: those that name the same run become its ranks, and the others stay independent."""

import hashlib
import json
import os
import re
import socket
import sys
import time
import warnings
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist

from treadle.errors import UsageError
from treadle.runs.files import URL, cache_folder, write_bytes
from treadle.runs.lease import process_facts

Task = dict[str, Any]
WAIT, MET = "TREADLE_SRUN_WAIT", "TREADLE_SRUN_MET"
"""Variables: the seconds for which tasks wait for each other, and how a task came out of that."""
_unnamed = 0
"""The runs without a name that this task has begun."""


def tasks() -> int:
    """SLURM_NTASKS will not do: a batch script has it too, and is one process. With --pty, only one task runs."""
    return 1 if "SLURM_PTY_PORT" in os.environ else int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def has_own_gpus(visible: int) -> bool:
    """Whether SLURM shows this task only its own GPUs, as with --gpus-per-task. torchrun's ranks share a task."""
    each = re.search(r"\d+$", os.environ.get("SLURM_GPUS_PER_TASK", ""))
    is_task = "SLURM_LOCALID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
    return is_task and visible <= (int(each[0]) if each else 1)


def join(run: str | os.PathLike[str] | Literal[False] | None) -> None:
    """At the first run that a task names, set torchrun's variables if other tasks name it too."""
    global _unnamed
    if tasks() == 1 or not dist.is_available():
        return
    is_open = not (dist.is_initialized() or MET in os.environ or "WORLD_SIZE" in os.environ)
    if not run:
        _unnamed += 1
        return _leave_note(_unnamed) if is_open else None
    where = os.fspath(run) if URL.match(os.fspath(run)) else os.path.realpath(os.path.expanduser(run))
    name = hashlib.sha256(os.fsencode(where.rstrip("/"))).hexdigest()  # a URL may hold a password
    if dist.is_initialized():
        names = [name] * dist.get_world_size()
        if os.environ.get(MET) == "joined":
            dist.all_gather_object(names, name)
        if len(set(names)) > 1:
            raise UsageError("these tasks trained a run together and now name different ones: give those another srun")
    elif is_open:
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
    wait, number = _Wait(float(env.get(WAIT, 120))), int(env["SLURM_PROCID"])
    host = first if one_node or not number else env.get("SLURMD_NODENAME") or socket.gethostname()
    listens_on, reason = first if one_node else "", ""
    with socket.create_server((listens_on, 0)) as spare:
        own = {"step": [job, step], "id": number, "run": run, "host": host, "port": spare.getsockname()[1]}
        came: list[Task] = []
        while not came:
            try:
                collected = (one_node or not number) and _collect(own, (listens_on, port), wait)
                came = collected or _call(own, (first, port), wait.seconds)
            except (OSError, ValueError) as error:
                if not wait.goes_on([number]):
                    came, reason = [own], f" at {first}:{port} ({error}; MASTER_PORT gives another port)"
                time.sleep(0.1)
    if _is_awaited([task["id"] for task in came]):
        warnings.warn(
            f"only {len(came)} of srun's {tasks()} tasks met in {wait.seconds:g} seconds{reason}, so the rest are no "
            f"ranks of this run. Raise {WAIT} to wait longer, or set WORLD_SIZE=1 for tasks that never share a run",
            stacklevel=1,
        )
    if len(came) < tasks():
        _leave_note(sys.maxsize)
    return came


def _collect(own: Task, address: tuple[str, int], wait: "_Wait") -> list[Task]:
    """Empty if the port is taken, as by a task that came sooner."""
    came, callers = {own["id"]: own}, []
    with ExitStack() as stack:
        try:
            server = stack.enter_context(socket.create_server(address, backlog=socket.SOMAXCONN))
        except OSError:
            return []
        server.settimeout(0.2)
        while wait.goes_on(came):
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
    with socket.create_connection(address, 5) as first, first.makefile("rb") as lines:
        first.settimeout(seconds + 10)  # the other task's wait may have only just begun
        first.sendall(json.dumps(own).encode() + b"\n")
        return list(json.loads(lines.readline()))


class _Wait:
    def __init__(self, seconds: float) -> None:
        self.seconds, self._began, self._said = seconds, time.monotonic(), False

    def goes_on(self, came: Collection[int]) -> bool:
        waited = time.monotonic() - self._began
        if waited > 10 and not self._said:
            self._said = True
            print(f"Waiting up to {self.seconds:g} seconds for srun's other tasks to name a run.", file=sys.stderr)
        return waited < self.seconds and _is_awaited(came)


def _notes() -> Path:
    """Where a task says how many runs without a name it has begun, or that it has gone on without the others."""
    step = [os.environ.get(f"SLURM_{name}") for name in ("CLUSTER_NAME", "JOB_ID", "RESTART_COUNT", "STEP_ID")]
    return cache_folder() / "srun" / hashlib.sha256(ascii([*step, sys.argv[0]]).encode()).hexdigest()[:16]


def _leave_note(runs: int) -> None:
    with suppress(OSError):  # it only spares the others a wait
        _notes().mkdir(parents=True, exist_ok=True)
        write_bytes(_notes() / os.environ["SLURM_PROCID"], b"%d" % runs, durable=False)


def _is_awaited(came: Collection[int]) -> bool:
    """Whether a task may yet come. One that has ended will not, nor one that began more unnamed runs than this one."""
    others = ended = 0
    with suppress(OSError, ValueError):
        started = int(process_facts("self")[19]) / os.sysconf("SC_CLK_TCK")
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - started  # an older note is from an earlier process
        notes = [note for note in _notes().glob("[0-9]*") if int(note.name) not in came]
        others = sum(note.stat().st_mtime > time.time() - age and int(note.read_text()) > _unnamed for note in notes)
    with suppress(OSError, KeyError):
        daemon = Path("/proc", process_facts(os.environ["SLURM_TASK_PID"])[1])
        if os.environ["SLURM_STEP_NUM_NODES"] == "1" and (daemon / "comm").read_text() == "slurmstepd\n":
            alive = sum(len(each.read_text().split()) for each in daemon.glob("task/*/children"))
            ended = alive and tasks() - alive
    return len(came) + max(others, ended) < tasks()


def first_host(nodes: str) -> str:
    """Of a list such as "gpu[03-06,09],login1"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]
