"""What can be done with a batch of any class: count, compare, copy, split and move it."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from enum import Enum
from functools import cache
from hashlib import blake2b
from itertools import pairwise
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset

from treadle._torch.eager import has_float64
from treadle.errors import UsageError
from treadle.trees import walk

ARRAYS = (torch.Tensor, np.ndarray)
SEQUENCES = (list, tuple)
ATOMS = (*ARRAYS, str, bytes, int, float, np.generic, type(None))
NOT_DATA = (type, Enum, ModuleType, FunctionType, MethodType, torch.nn.Module, Dataset, DataLoader)
"""What a batch may refer to without owning it."""
CPU = torch.device("cpu")
SIDE_STREAM_BYTES = 1 << 16


class Batches(list[Any]):
    """The batches that one step joins, when `accumulate` is above 1."""


def parts_of(batch: Any) -> list[Any]:
    """The separate batches of a step. A tuple of `Batches`, as `Zip` gives, is walked in step."""
    if type(batch) is Batches:
        return batch
    if type(batch) is tuple and batch and type(batch[0]) is Batches:
        return list(zip(*batch, strict=True))
    return [batch]


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's attributes, whether in its `__dict__` or in slots."""
    found = dict(getattr(value, "__dict__", ()))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is MemberDescriptorType and hasattr(value, name):
                found[name] = getattr(value, name)
    return found


def leaves(batch: Any, is_leaf: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """All that a batch holds, through containers and the attributes of objects."""
    stack, seen = [batch], set()
    while stack:
        value = stack.pop()
        if isinstance(value, ATOMS) or (is_leaf and is_leaf(value)):
            yield value
        elif isinstance(value, (*SEQUENCES, deque)):
            stack += reversed(value)
        elif isinstance(value, Mapping):
            stack += reversed([*value.values()])
        elif id(value) not in seen:
            seen.add(id(value))
            if held := {} if isinstance(value, NOT_DATA) else attributes_of(value):
                stack += reversed(held.values())
            else:
                yield value


def _map(function: Callable[[Any], Any], batch: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> Any:
    """The batch with `function` of each array, and of each leaf that `is_leaf` picks. The original is untouched."""

    def picked(value: Any) -> bool:
        return isinstance(value, ARRAYS) or is_leaf(value)

    def visit(value: Any) -> Any:
        if picked(value):
            return function(value)
        if isinstance(value, ATOMS) or not any(map(picked, held := list(leaves(value, is_leaf)))):
            return value
        # The class knows best how to copy itself. The memo makes it take our leaves.
        return copy.deepcopy(value, {id(leaf): function(leaf) if picked(leaf) else leaf for leaf in held})

    return walk(visit, batch, is_leaf=lambda v: not isinstance(v, (*SEQUENCES, MutableMapping)) or is_leaf(v))


def _is_plain(batch: Any) -> bool:
    """Whether it is the usual tuple or list of tensors, which needs no walk. A small step feels each microsecond."""
    return type(batch) in SEQUENCES and {*map(type, batch)} == {torch.Tensor}


def clone_batch(batch: Any) -> Any:
    """A copy that in-place edits of the original do not reach."""
    if _is_plain(batch):
        return type(batch)([tensor.clone() for tensor in batch])
    return _map(lambda array: array.copy("K") if isinstance(array, np.ndarray) else array.clone(), batch)


def fingerprint(batch: Any, digest: Any = None) -> str:
    """A short hash of its numbers and text. Runs store these, so the default digest must not change."""
    digest = digest or blake2b(digest_size=6)
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            flat = torch.empty(leaf.numel(), dtype=leaf.dtype, device="cpu").copy_(leaf.detach().flatten())
            digest.update(f"{leaf.dtype}{list(leaf.shape)}".encode())
            digest.update(flat.view(torch.uint8).numpy().data)
        elif isinstance(leaf, torch.Tensor):
            digest.update(fingerprint(leaf.unbind() if leaf.is_nested else sparse_parts(leaf)).encode())
        elif isinstance(leaf, np.ndarray) and leaf.dtype == object:
            digest.update(fingerprint(leaf.tolist()).encode())
        elif isinstance(leaf, str | bytes | int | float | np.number):
            digest.update(repr(leaf.item() if isinstance(leaf, np.generic) else leaf).encode())
        elif isinstance(leaf, np.ndarray):
            digest.update(leaf.tobytes())
    return str(digest.hexdigest())


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    entries = tensor.detach().to_sparse_coo().coalesce()
    return entries.indices().T, entries.values()


def count_samples(batch: Any) -> int | None:
    """The samples in a batch that came without a count, or None if its shape leaves that open."""
    if batch is None:
        return 1
    if _is_plain(batch) and len({tensor.ndim for tensor in batch}) > 1:  # so they are fields, and not samples
        lengths = {tensor.size(0) for tensor in batch if tensor.ndim}
        if len(lengths) == 1:
            return lengths.pop()
    held = list(leaves(batch, _counts_itself))
    lengths = {_own_count(leaf) for leaf in held if _counts_itself(leaf)}
    for kind in ARRAYS:
        lengths = lengths or {leaf.shape[0] for leaf in held if isinstance(leaf, kind) and leaf.ndim}
    if not lengths:
        return field_length(batch)
    if all(map(_is_ragged, fields_of(batch))) and field_length(batch) not in (None, *lengths):
        return None  # lists of pictures, whose first axis is the colours, or groups of columns
    return lengths.pop() if len(lengths) == 1 else None


def field_length(batch: Any) -> int | None:
    """The length that its lists and arrays share, without looking inside them."""
    fields = [field for field in fields_of(batch) if isinstance(field, SEQUENCES) or _shape(field)]
    lengths = {len(field) if isinstance(field, SEQUENCES) else _shape(field)[0] for field in fields}
    return lengths.pop() if len(lengths) == 1 else None


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def _shape(value: Any) -> tuple[int, ...]:
    return (value.size(0),) if getattr(value, "is_nested", False) else tuple(getattr(value, "shape", ()))


def fields_of(batch: Any) -> Any:
    return batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, SEQUENCES) else [batch]


def _is_graphs(value: Any) -> bool:
    return hasattr(type(value), "num_graphs") and hasattr(type(value), "from_data_list")


def _counts_itself(value: Any) -> bool:
    if isinstance(value, ATOMS):
        return isinstance(value, torch.Tensor) and value.is_nested
    return isinstance(value, PackedSequence) or _is_graphs(value)


def _own_count(value: Any) -> int:
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    return int(value.num_graphs if _is_graphs(value) else value.size(0))


def _is_ragged(field: Any) -> bool:
    arrays = isinstance(field, SEQUENCES) and all(isinstance(item, ARRAYS) for item in field)
    return arrays and _alike(field) and len({item.shape for item in field}) > 1


def _alike(items: Any) -> bool:
    return len({tuple((a.ndim, a.dtype) for a in leaves(item) if isinstance(a, ARRAYS)) for item in items}) == 1


def split_batch(batch: Any, samples: int | None, size: int) -> list[tuple[Any, int]]:
    """Nearly equal pieces of at most `size` samples, with their counts. Those of a filler batch count for none."""
    rows = samples or count_samples(batch)
    if rows is None and samples is None:
        raise UsageError("the batch cannot be split, since its tensors share no first dimension")
    if not rows or rows <= size:
        return [(batch, samples if samples is not None else rows or 0)]
    pieces = -(-rows // size)
    bounds = pairwise(-(-rows * piece // pieces) for piece in range(pieces + 1))
    return [(slice_batch(batch, rows, first, end), 0 if samples == 0 else end - first) for first, end in bounds]


def slice_batch(batch: Any, samples: int, first: int, end: int) -> Any:
    """Those of its samples, as views where possible."""
    slicer = _Slicer(batch, samples, first, end)
    piece = slicer.visit(batch)
    if not slicer.sliced:
        raise slicer.refuse("nothing in it has a row for each sample")
    return piece


class _Slicer:
    """Closures that call each other would be a reference cycle, which keeps the batch until garbage is collected."""

    def __init__(self, batch: Any, samples: int, first: int, end: int) -> None:
        self.batch, self.samples, self.first, self.end, self.sliced = batch, samples, first, end, False

    def refuse(self, why: str) -> UsageError:
        return UsageError(f"this batch of {self.samples} samples cannot be split: {why}")

    def has_one_item_a_sample(self, value: Any) -> bool:
        batch, samples = self.batch, self.samples
        if not isinstance(value, SEQUENCES) or hasattr(value, "_fields") or len(value) != samples:
            return False
        if samples not in (count_samples(value), field_length(value)):
            return True
        if not any(isinstance(leaf, ARRAYS) for leaf in leaves(value)):
            return value is not batch
        pair = value is batch and samples == 2 and isinstance(value[0], ARRAYS)
        if _alike(value) and not pair:
            raise self.refuse(
                f"a {type(value).__name__} of {samples} in it may hold samples or fields. Put fields in a dict"
            )
        return False

    def cut(self, value: Any) -> Any:
        samples, first, end = self.samples, self.first, self.end
        if _is_graphs(value) and value.num_graphs == samples:
            followed = [key.removesuffix("_batch") for key in value.keys() if key.endswith("_batch")]  # noqa: SIM118
            piece = value.from_data_list(value[first:end], follow_batch=followed)
            if lost := set(value.keys()) - set(piece.keys()):
                raise self.refuse(f"its {min(lost)} was added after the graphs were collated")
        elif isinstance(value, SEQUENCES):
            piece = value[first:end]
        elif shape := _shape(value):
            if shape[0] != samples:
                raise self.refuse(
                    f"it holds a {type(value).__name__} of shape {list(shape)}, whose first axis is not them"
                )
            is_sparse = isinstance(value, torch.Tensor) and value.is_sparse
            piece = value.narrow_copy(0, first, end - first) if is_sparse else value[first:end]
        elif isinstance(value, ATOMS + NOT_DATA) or count_samples(value) is None is field_length(attributes_of(value)):
            if not isinstance(value, ARRAYS) and any(map(_shape, leaves(value))):
                raise self.refuse(f"the tensors of its {type(value).__name__} share no first dimension")
            return value
        else:
            piece = copy.copy(value)
            for name, field in self.visit(attributes_of(value)).items():
                object.__setattr__(piece, name, field)
            return piece
        self.sliced = True
        return piece

    def visit(self, value: Any) -> Any:
        return walk(
            self.cut, value, is_leaf=lambda v: self.has_one_item_a_sample(v) or not isinstance(v, (*SEQUENCES, Mapping))
        )


def needs_moving(batch: Any, device: torch.device) -> bool:
    if device != CPU:
        return True
    for field in batch if type(batch) in SEQUENCES else (batch,):
        if type(field) is not torch.Tensor or not field.is_cpu:
            return any(isinstance(leaf, torch.Tensor) and not leaf.is_cpu for leaf in leaves(batch))
    return False


def to_device(batch: Any, device: torch.device) -> Any:
    """A class with a `to` method moves itself, since it may keep some tensors on the CPU. The original stays put."""
    if not needs_moving(batch, device):
        return batch

    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _move_tensor(value, device)
        if isinstance(value, np.ndarray):
            return value
        value = copy.copy(value)  # `to` may work in place
        eager = device.type in ("cpu", "mps") or "non_blocking" not in inspect.signature(value.to).parameters
        moved = value.to(device) if eager else value.to(device, non_blocking=True)
        return value if moved is None else moved

    return _map(move, batch, _moves_itself)


def _moves_itself(value: Any) -> bool:
    return inspect.isfunction(getattr(type(value), "to", None)) and not isinstance(value, (Mapping, *NOT_DATA))


def _move_tensor(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type in ("cpu", "meta"):
        return tensor.to(device)
    backend = torch.get_device_module(device)
    if tensor.dtype == torch.float64 and not has_float64(device):
        tensor = tensor.float()
    plain = tensor.is_cpu and tensor.layout == torch.strided and not (tensor.requires_grad or tensor.is_nested)
    if not plain or not hasattr(backend, "Stream"):
        return tensor.to(device)
    pinned = tensor.contiguous().pin_memory()
    if pinned.nbytes <= SIDE_STREAM_BYTES:
        return pinned.to(device, non_blocking=True)
    with backend.stream(copier := _side_stream(device)):  # beside the step that the device is still working on
        moved = pinned.to(device, non_blocking=True)
    consumer = backend.current_stream(device)
    consumer.wait_stream(copier)
    moved.record_stream(consumer)
    return moved


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)
