"""Workers on this machine."""

import os

import torch

from treadle.catalog.jobfile import Job
from treadle.jobs.attempt import Attempt, Task, reap


def visible_gpus() -> list[str]:
    count = torch.cuda.device_count()  # asks NVML, so CUDA can still start in a forked job
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return names.split(",")[:count] if names else [str(index) for index in range(count)]


class Local:
    def __init__(self, workers: int | None, threads: int | None) -> None:
        self._gpus = visible_gpus()
        self.workers = workers or len(self._gpus) or 1
        self._threads = threads or max(1, torch.get_num_threads() // self.workers)
        self._attempts: dict[Attempt, str | None] = {}
        self._passed: list[Job] = []

    def start(self, task: Task) -> None:
        gpu = min(self._gpus, key=list(self._attempts.values()).count, default=None)
        if attempt := Attempt.start(task, self._threads, gpu):
            self._attempts[attempt] = gpu
        else:
            self._passed.append(task.job)

    def collect(self) -> list[tuple[Job, bool]]:
        if self._passed:
            return [(self._passed.pop(), False)]
        ended = reap(list(self._attempts))
        for attempt in ended:
            del self._attempts[attempt]
        return [(attempt.job, True) for attempt in ended]

    def stop(self) -> None:
        for attempt in self._attempts:
            attempt.stop()
