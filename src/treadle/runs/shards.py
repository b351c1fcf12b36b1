"""Sharded tensors in a checkpoint. Each rank stores its own pieces, and a marker stands where the tensor was.

A marker says how the tensor was cut, so any part of it can be read from the pieces that overlap that part.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from treadle.runs.plain import KIND, SCALARS, decode
from treadle.runs.subclasses import is_wrapper, joined, plain_values
from treadle.runs.weights import is_sharded

SHARDED = "sharded"
MOST_MAPPED = 32 << 20  # what has been read of a file counts as the process's memory until the file is closed
Box = tuple[range, ...]
"""A part of a tensor: its indices along each axis."""
Layout = tuple[tuple[int, ...], tuple[int, ...], tuple[int | None, ...]]
"""A mesh's shape, its ranks in order, and for each of its axes the tensor's axis that is cut there, if any."""


def layout_of(tensor: Any) -> Layout | None:
    """None if a rank holds anything but one box of the values."""
    from torch.distributed.tensor import Replicate, Shard

    if not {*map(type, tensor.placements)} <= {Shard, Replicate}:
        return None
    ranks, axes = tensor.device_mesh.mesh, tuple(getattr(each, "dim", None) for each in tensor.placements)
    return tuple(ranks.shape), tuple(ranks.flatten().tolist()), axes


def whole_on(rank: int) -> Layout:
    return (1,), (rank,), (None,)


@lru_cache(256)
def boxes(shape: tuple[int, ...], layout: Layout, stored: bool = False) -> dict[int, Box]:
    """Each rank's box, as `torch.chunk` cuts. Of ranks that hold the same box, only the first has it `stored`."""
    (sizes, ranks, axes), found = layout, {}
    for rank, place in zip(ranks, product(*map(range, sizes)), strict=True):
        box = [range(length) for length in shape]
        for index, size, axis in zip(place, sizes, axes, strict=True):
            if axis is not None:
                length = -(-len(box[axis]) // size)
                box[axis] = box[axis][index * length : (index + 1) * length]
        if not (stored and any(index and axis is None for index, axis in zip(place, axes, strict=True))):
            found[rank] = tuple(box)
    return found


def marker(stem: str, key: str, tensor: Tensor, layout: Layout, like: str) -> dict[str, Any]:
    """The pieces are under `key` in the files named by `stem`. They are read back sharded as `like` then is."""
    described = {"shape": tuple(tensor.shape), "dtype": tensor.dtype, "layout": layout}
    return {KIND: SHARDED, "value": key, "stem": stem, "like": like, **described}


class Reader:
    def __init__(self, file_of: Callable[[str, int, str], Path | None], held: Mapping[str, Any] | None) -> None:
        """`file_of` takes a stem, a rank and a suffix. `held` has what markers name as `like`; None reads nothing."""
        self._file_of, self._held = file_of, held
        self._open: dict[Path, Any] = {}
        self._others: dict[Path, dict[str, Any]] = {}
        self._mapped = 0

    def filled(self, tree: Any) -> Any:
        """Encoded state, with a tensor on the host for each marker."""
        if type(tree) in (list, tuple):
            return type(tree)(item if type(item) in SCALARS else self.filled(item) for item in tree)
        if type(tree) is not dict:
            return tree
        return self._read(tree) if tree[KIND] == SHARDED else tree | {"value": self.filled(tree["value"])}

    def _read(self, marker: dict[str, Any]) -> Tensor:
        from torch.distributed.tensor import DTensor

        if self._held is None:
            return torch.empty(0)
        shape, like = marker["shape"], self._held.get(marker["like"])
        layout = layout_of(like) if is_sharded(like) else None
        if like is None or layout is None or any(axis and axis >= len(shape) for axis in layout[2]):
            return self._box(marker, tuple(map(range, shape)))
        local = self._box(marker, boxes(shape, layout)[like.device_mesh.get_rank()])
        whole = torch.empty(shape, device="meta")
        return DTensor.from_local(
            local, like.device_mesh, like.placements, shape=whole.shape, stride=whole.stride()
        ).cpu()

    def _box(self, marker: dict[str, Any], box: Box) -> Tensor:
        found = []
        for rank, stored in boxes(marker["shape"], marker["layout"], True).items():
            common = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, stored, strict=True)]
            if all(common):
                piece = self._piece(marker["stem"], rank, marker["value"])
                if stored == box and is_wrapper(piece):
                    return piece
                found.append((piece, _within(stored, common), _within(box, common), stored[1:] == box[1:]))
        if any(is_wrapper(each[0]) for each in found) and all(each[-1] for each in found):
            return joined([(piece, source[0]) for piece, source, *_ in found])
        values = torch.empty([*map(len, box)], dtype=marker["dtype"], device="cpu")
        for piece, source, target, _ in found:
            values[target] = plain_values(piece)[source]
        self._mapped += values.nbytes
        if self._mapped > MOST_MAPPED:
            self._open, self._mapped = {}, 0
        return values

    def _piece(self, stem: str, rank: int, key: str) -> Tensor:
        if path := self._file_of(stem, rank, ".pt"):  # what safetensors cannot hold
            if path not in self._others:
                self._others[path] = torch.load(path, map_location="cpu", weights_only=True)
            if key in self._others[path]:
                return decode(self._others[path][key], torch.device("cpu"))
        path = self._file_of(stem, rank, ".safetensors")
        assert path, f"rank {rank} stored nothing of {key}"
        if path not in self._open:
            self._open[path] = safe_open(path, "pt")
        return self._open[path].get_tensor(key)  # mapped, so only the part that is used is read


def _within(outer: Box, inner: list[range]) -> tuple[slice, ...]:
    return tuple(slice(b.start - a.start, b.stop - a.start) for a, b in zip(outer, inner, strict=True))
