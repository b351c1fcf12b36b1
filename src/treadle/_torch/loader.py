"""The private names of torch's DataLoader. Where one is missing, loading goes on without what it gave."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

SAMPLER_SETTINGS = ("indices", "weights", "num_samples", "_num_samples", "replacement")
"""The attributes by which torch's random samplers draw."""


def loader_with(loader: Any, **settings: Any) -> Any:
    """A copy with other settings, and no iterator of the original's."""
    changed = copy.copy(loader)
    vars(changed).update(settings, _iterator=None)
    return changed


def iterates_as(loader: Any, base: type) -> bool:
    """Whether its class leaves iteration to `base`. Those of PyTorch Geometric override the private half."""
    return all(getattr(type(loader), name, None) is getattr(base, name, None) for name in ("__iter__", "_get_iterator"))


@contextmanager
def iterators_made_by(make: Callable[[Callable[[Any], Any], Any], Any]) -> Iterator[None]:
    """Every DataLoader starts by `make(start, loader)`. No public hook reaches a loader that we are not given."""
    start = getattr(DataLoader, "_get_iterator", None)
    if start is None:
        yield
        return
    DataLoader._get_iterator = lambda self: make(start, self)  # type: ignore[method-assign]
    try:
        yield
    finally:
        DataLoader._get_iterator = start  # type: ignore[method-assign]


def workers_of(iterator: Any) -> list[Any]:
    return list(getattr(iterator, "_workers", ()))


def end_workers(iterator: Any) -> None:
    """End the processes behind a DataLoader's iterator now, and not when it is collected."""
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()
        for worker in workers_of(iterator):
            worker.kill()  # torch ends a stuck one with SIGTERM, which ours ignore
            worker.join()


def forget_kept_workers(loader: Any) -> Any:
    """Take away the iterator that the loader keeps, so that its next epoch starts new workers."""
    if (iterator := getattr(loader, "_iterator", None)) is not None:
        loader._iterator = None
    return iterator


def set_worker_dataset(dataset: Any) -> None:
    """What `get_worker_info().dataset` gives in this worker. The field is frozen."""
    object.__setattr__(get_worker_info(), "dataset", dataset)
