"""What Hugging Face datasets, torchdata and webdataset need beyond their protocols. None of them is imported."""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from treadle._torch.loader import iterates_as
from treadle.data.collate import Counted, collate_counted
from treadle.data.generators import generators_of, objects_in
from treadle.data.rng import derive

ONE_FOR_ONE = ("_map", "_map_dict", "_map_tuple", "_to_tuple", "_rename", "_rename_keys", "_extract_keys")
"""The stages of a webdataset pipeline that give one item for each item."""


def _base(value: Any, package: str, name: str) -> type | None:
    bases = (kind for kind in type(value).__mro__ if kind.__name__ == name)
    return next((kind for kind in bases if kind.__module__.partition(".")[0] == package), None)


def is_a(value: Any, package: str, name: str) -> bool:
    return _base(value, package, name) is not None


def is_hugging_face(value: Any) -> bool:
    return is_a(value, "datasets", "DatasetInfoMixin")


def has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_stock_loader(value: Any) -> bool:
    """Whether it is a loader that hands on whatever its collate function returns."""
    base = _base(value, "torchdata", "StatefulDataLoader") or DataLoader
    return isinstance(value, DataLoader) and iterates_as(value, base)


def state_is_whole(stream: Any) -> bool:
    """Whether its `state_dict` holds all that the rest of an epoch depends on."""
    if any(is_a(part, "datasets", "BufferShuffledExamplesIterable") for part in objects_in(stream)):
        return False  # the samples in the shuffle buffer would be lost
    if not is_stock_loader(stream):
        return True
    unsaved = [stream.generator, stream.collate_fn, None if has_state(stream.dataset) else stream.dataset]
    return not generators_of(unsaved) and (has_state(stream.dataset) or not isinstance(stream.dataset, IterableDataset))


def forget_position(stream: Any) -> None:
    """A Hugging Face stream keeps a loaded state, and would skip to it whenever that epoch is read again."""
    for part in objects_in(stream):
        if is_a(part, "datasets", "IterableDataset"):
            part.load_state_dict({})


def drawn_seeds(stream: Any) -> list[dict[str, Any]]:
    """The dicts that hold the `seed` of a WebDataset and its stages. If not given, each process draws another."""
    parts = [part for part in objects_in(stream) if type(part).__module__.startswith("webdataset")]
    holders = [vars(part).get("kw", vars(part)) for part in parts]
    return [holder for holder in holders if holder.get("seed") is not None]


def prepare_pipeline(pipeline: Any, prepare: Callable[[Any, bool], Any], counts: bool, seed: int) -> Any:
    """A copy of a webdataset pipeline that shuffles by the seed, not by the clock, and if it `counts` yields `Counted`.

    `prepare(stage, counts)` does the same for a loader or a pipeline inside it.
    """
    names = [getattr(getattr(stage, "f", None), "__name__", None) for stage in pipeline.pipeline]
    last = max(index for index, name in enumerate(names) if name not in ONE_FOR_ONE)
    prepared = copy.copy(pipeline)
    prepared.pipeline = []
    for index, (stage, name) in enumerate(zip(pipeline.pipeline, names, strict=True)):
        if name in ("_shuffle", "_batched"):
            call = inspect.signature(stage.f).bind(None, *stage.args, **stage.kw)
            call.apply_defaults()
            settings = dict(list(call.arguments.items())[1:])
            if name == "_shuffle" and settings["rng"] is settings["seed"] is None:
                settings["seed"] = derive(seed, index)
            if name == "_batched" and counts and index == last:
                settings["collation_fn"] = partial(collate_counted, settings["collation_fn"] or list)
            stage = type(stage)(stage.f, **settings)
        elif counts and index > last:
            stage = partial(_keeping_counts, stage)
        else:
            stage = prepare(stage, counts and index == last)
        prepared.pipeline.append(stage)
    return prepared


def _keeping_counts(stage: Any, items: Iterator[Any]) -> Iterator[Any]:
    for item in items:
        counted = item if type(item) is Counted else Counted(item, None)
        yield from (counted._replace(batch=batch) for batch in stage(iter([counted.batch])))
