"""Workers on Ray. Ray only places the jobs: locks and records stay in the shared folder."""

import logging
import math
import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from treadle.catalog.jobfile import Job
from treadle.errors import UsageError, needs_extra
from treadle.jobs.attempt import POLL, Attempt, Task, reap
from treadle.jobs.local import visible_gpus

with needs_extra("ray"):
    import ray

MAX_LOSSES = 50
"""Workers lost in a row before the cluster is taken to be broken."""
RECOUNT_SECONDS = 2
NODE_SECONDS = 600
"""How long jobs wait for a node that can run them, which an autoscaler may be starting."""


@contextmanager
def on_ray(address: str, workers: int | None, threads: int | None) -> Iterator["Cluster"]:
    """Join the cluster at `address`, or start one if that is "local"."""
    threads = threads or 1
    with ExitStack() as stack:
        options = _keep_private(stack, workers and workers * threads) if address == "local" else {}
        stack.callback(ray.shutdown)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
        except (ConnectionError, ValueError) as error:
            raise UsageError(f"cannot use Ray at {address}: {error}") from error
        yield Cluster(workers, threads)


def _keep_private(stack: ExitStack, cpus: int | None) -> dict[str, Any]:
    """Make a local Ray listen on loopback and contact nothing else. If Ray renames a patched name, this raises."""
    # With clusters enabled, Ray swaps 127.0.0.1 for the address that routes to a public DNS server, and listens there.
    stack.enter_context(patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"))
    stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
    # Even with the dashboard and usage reporting off, this server starts and queries three clouds' metadata addresses.
    stack.enter_context(patch("ray._private.node.Node.start_api_server"))
    return {
        "include_dashboard": False,
        "num_cpus": cpus,
        "num_gpus": len(visible_gpus()),
        "resources": {"TPU": 0},  # finding a TPU also leads to a metadata query
        "object_store_memory": 100 * 2**20,  # nothing large passes through Ray
    }


class Cluster:
    """Nodes come and go, so they are counted again and again."""

    def __init__(self, workers: int | None, threads: int) -> None:
        # max_calls=0 keeps a GPU worker, and so its imports, from one job to the next.
        self._remote = ray.remote(num_cpus=threads, max_retries=0, max_calls=0)(_attempt)
        self._wanted, self._threads, self._losses = workers, threads, 0
        self._jobs: dict[Any, Job] = {}
        self._broken: Exception | None = None
        self._share, self._no_room_since = 0.0, math.inf
        nodes = self._count()
        # A head without CPUs is waiting for its autoscaler, which starts nodes only once jobs ask for them.
        if self._no_room_since < math.inf and any(node.get("CPU") for node in nodes):
            raise self._no_room(nodes)

    def _count(self) -> list[dict[str, float]]:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._counted, had_gpus = time.monotonic(), bool(self._share)
        needs_gpu = had_gpus or any(node.get("GPU") for node in nodes)  # jobs never fall back to the CPU
        fit = [node for node in nodes if node.get("CPU", 0) >= self._threads and (node.get("GPU") or not needs_gpu)]
        gpus = sum(int(node.get("GPU", 0)) for node in fit)
        self.workers = self._wanted or gpus or max(1, sum(int(node["CPU"]) // self._threads for node in fit))
        self._share = 1 / math.ceil(self.workers / gpus) if gpus else self._share or float(needs_gpu)
        if needs_gpu and not had_gpus and self._no_room_since < math.inf:
            self.stop()  # the jobs that waited for a first node have asked for no GPU
        self._no_room_since = math.inf if fit else min(self._no_room_since, self._counted)
        return nodes

    def _no_room(self, nodes: list[dict[str, float]]) -> UsageError:
        sizes = sorted({f"{node.get('CPU', 0):g} CPUs and {node.get('GPU', 0):g} GPUs" for node in nodes})
        return UsageError(
            f"a job needs {self._threads} CPUs{' and a GPU' if self._share else ''} on one node, and Ray's nodes have "
            f"{'; '.join(sizes)}: lower --threads, or add such a node"
        )

    def start(self, task: Task) -> None:
        if self._broken:
            raise self._broken
        self._jobs[self._remote.options(num_gpus=self._share).remote(task, self._threads)] = task.job

    def collect(self) -> list[tuple[Job, bool]]:
        if time.monotonic() - self._counted > RECOUNT_SECONDS and not self._broken:
            nodes = self._count()
            if self._counted - self._no_room_since > NODE_SECONDS:
                self._broken = self._no_room(nodes)
                self.stop()
        if not self._jobs:
            time.sleep(POLL)
            return []
        ready, _ = ray.wait(list(self._jobs), timeout=POLL)
        return [(self._jobs.pop(reference), self._tried(reference)) for reference in ready]

    def _tried(self, reference: Any) -> bool:
        try:
            tried: bool = ray.get(reference)
        except ray.exceptions.RayError as error:
            self._losses += 1
            if self._broken or isinstance(error, ray.exceptions.TaskCancelledError):
                return False
            if isinstance(error, UsageError):
                self._broken = getattr(error, "cause", error)
            elif isinstance(error, ray.exceptions.RayTaskError) or self._losses >= MAX_LOSSES:
                self._broken = error
            return False
        self._losses = 0
        return tried

    def stop(self) -> None:
        for reference in self._jobs:
            ray.cancel(reference)


def _attempt(task: Task, threads: int) -> bool:
    for path in (task.job.path.parent, task.directory):
        if not os.path.isdir(path):
            raise UsageError(f"the Ray node {socket.gethostname()} cannot see {path}, which all nodes must share")
    task.prepare(task.job)  # so that each fork finds the recipe imported
    cancelled: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: cancelled.append(number))  # how Ray cancels a task
    try:
        attempt = Attempt.start(task, threads)
        while attempt and not reap([attempt]):
            if cancelled:
                attempt.stop()
    finally:
        signal.signal(signal.SIGINT, before)
    return attempt is not None
