"""The two ways to score paths. Each gives, by path and held-out image, the cross-entropy and whether it is right."""

import multiprocessing
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle
from math import ceil
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

import treadle
from treadle.recipes.widths.descent import summed_loss, weight_optimizer
from treadle.recipes.widths.network import Slimmable
from treadle.recipes.widths.settings import Search
from treadle.recipes.widths.space import Widths
from treadle.recipes.widths.task import SCORING_BATCH, Batch, Task

FOR_REPLICAS = (
    *("batch_size", "accumulate", "micro_batch_size", "drop_last", "clip"),
    *("compile", "channels_last", "plain", "deterministic"),
)


def answers(network: Slimmable, paths: Sequence[Widths], batch: Batch, precision: Any, **keywords: Any) -> Tensor:
    """They stay on the device until the last is there, since each read makes the host wait."""
    kept = []

    def keep(network: Slimmable, part: Batch) -> None:
        x, labels = part
        each = (network(x, path) for path in paths)
        pairs = [(F.cross_entropy(logits, labels, reduction="none"), logits.argmax(1) == labels) for logits in each]
        kept.append(torch.stack([torch.stack(pair, 1) for pair in pairs]))

    treadle.predict(network, keep, batch, batch_size=SCORING_BATCH, precision=precision, **keywords)
    return torch.cat(kept, 1).cpu().double()


def held_out(task: Task, rows: Sequence[int]) -> Batch:
    return task.images.valid[0][list(rows)], task.images.valid[1][list(rows)]


class Recalibrated:
    """Slices of the supernet, each with BatchNorm statistics measured for it."""

    def __init__(self, task: Task, network: Slimmable, precision: str) -> None:
        self._task, self._network, self._precision = task, network, precision

    def __call__(self, paths: Sequence[Widths], rows: Sequence[int]) -> Tensor:
        batch, keywords = held_out(self._task, rows), self._task.settings.scoring_keywords()
        return answers(self._network, paths, batch, self._precision, **keywords)

    def close(self) -> None:
        pass


class Replicas:
    """Copies of the shared weights, each trained on the uniform widths and one path."""

    def __init__(self, task: Task, settings: Search, network: Slimmable, precision: str, device: torch.device) -> None:
        self._task, self._devices = task, settings.devices or [str(device)]
        # As bytes, which no replica can change and which need no shared memory.
        weights = safetensors.torch.save({key: value.cpu() for key, value in network.state_dict().items()})
        self._shared = ceil(settings.replica_epochs * task.steps_per_epoch), weights, precision
        self._pool = None
        if (workers := settings.workers or min(settings.samples, torch.get_num_threads())) > 1:
            self._pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _begin_worker, (settings,))

    def __call__(self, paths: Sequence[Widths], rows: Sequence[int]) -> Tensor:
        if self._pool:
            scored = self._pool.map(partial(_in_worker, *self._shared, rows), paths, cycle(self._devices))
        else:
            scored = map(partial(_on_one_thread, self._task, *self._shared, rows), paths, cycle(self._devices))
        return torch.tensor(list(scored), dtype=torch.float64)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


class Replica:
    """Its path gets a fresh scale and shift, even a uniform one, or the uniform curve would have a head start.

    The path is not listed, so its statistics are measured after training. Running averages would lag behind the
    weights by more than paths differ.
    """

    def __init__(self, task: Task, weights: dict[str, Tensor], path: Widths) -> None:
        self._task, self._paths = task, task.beside_uniform({"path": path})
        with torch.random.fork_rng(devices=[]):
            self.network = task.network(each for each in self._paths.values() if each != path)
        self.network.adopt({key: value for key, value in weights.items() if not key.endswith((".scale", ".shift"))})

    def train(self, steps: int, **keywords: Any) -> None:
        """All replicas see the same batches, so that only their paths set them apart."""
        task, settings = self._task, self._task.settings
        optimizer = weight_optimizer(self.network, settings)
        loss = partial(summed_loss, self.network, paths=self._paths)
        state, seed = {"model": self.network, "optimizer": optimizer}, treadle.derive(settings.seed, "replica")
        keywords |= {name: getattr(settings, name) for name in FOR_REPLICAS}
        with treadle.Loop(
            task.images.train, state=state, steps=steps, seed=seed, run=False, quiet=True, **keywords
        ) as loop:
            for step in loop:
                step.update(optimizer, loss, task.augmented(step.batch))


def _on_one_thread(
    task: Task, steps: int, weights: bytes, precision: str, rows: Sequence[int], path: Widths, device: str
) -> list[list[float]]:
    """Sums round differently on other numbers of threads, and the result must not depend on the workers."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        replica = Replica(task, safetensors.torch.load(weights), path)
        replica.train(steps, precision=precision, device=device)
        batch, keywords = held_out(task, rows), task.settings.scoring_keywords()
        return answers(replica.network, [path], batch, precision, **keywords)[0].tolist()
    finally:
        torch.set_num_threads(threads)


_worker_task: Task


def _begin_worker(settings: Search) -> None:
    global _worker_task
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _worker_task = Task(settings)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _in_worker(*arguments: Any) -> list[list[float]]:
    return _on_one_thread(_worker_task, *arguments)
