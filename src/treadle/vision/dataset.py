"""Labelled images as a torch dataset, which reads or scales a batch at a time where they do not fit in memory."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from treadle.vision.pictures import conform, read_pictures

MOST_BYTES_KEPT = 2**30
FILES_AT_ONCE = 1024


class LabelledImages(Dataset[tuple[Tensor, Tensor]]):
    """Pairs of a uint8 image with this shape and its label. `sources` holds paths, or images of any size in NCHW."""

    def __init__(self, sources: np.ndarray, labels: np.ndarray, shape: tuple[int, int, int]) -> None:
        self.labels, self.shape = torch.from_numpy(labels), shape
        self._sources = sources.tolist() if sources.dtype == object else sources
        if not isinstance(self._sources, list) or not len(self):
            return
        starts = range(0, len(self), FILES_AT_ONCE)
        if len(self) * math.prod(shape) <= MOST_BYTES_KEPT:
            self._sources = np.concatenate([self._decode(self._sources[at : at + FILES_AT_ONCE]) for at in starts])
        else:
            for at in starts:  # so that an unreadable file is named now, and not hours into the run
                read_pictures(self._sources[at : at + FILES_AT_ONCE], (1, 1))

    def read(self, rows: Sequence[int]) -> Tensor:
        """These images as one batch."""
        if isinstance(self._sources, list):
            return torch.from_numpy(self._decode([self._sources[row] for row in rows]))
        return torch.from_numpy(conform(self._sources[list(rows)], self.shape[1:], self.shape[0]))

    def _decode(self, paths: list) -> np.ndarray:
        return read_pictures(paths, self.shape[1:], grey=self.shape[0] == 1)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return self.read([row])[0], self.labels[row]

    def __getitems__(self, rows: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.read(rows), self.labels[list(rows)], strict=True))
