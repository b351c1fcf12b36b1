"""Least squares between a layer's input channels: what the others know of each one, and how they can replace it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from treadle.recipes.widths.shrinking.graph import Graph

MOST_COLUMNS = 2048
"""A wider input is cut into blocks, so that time and memory grow only as the width does."""
ROWS_PER_COLUMN = 16
"""From each batch. More positions of the same images add little."""
RIDGE, RIDGE_FOR_FEW_ROWS = 1e-3, 0.1


@dataclass
class Block:
    """Input channels that may stand in for one another."""

    columns: slice
    units: np.ndarray
    moments: Tensor
    """Of each pair of channels, the sum of products."""
    rows: int = 0

    def solve(self) -> None:
        moments = self.moments.cpu().double()
        diagonal = moments.diagonal()
        diagonal += diagonal * (RIDGE + RIDGE_FOR_FEW_ROWS * len(moments) / self.rows) + diagonal.mean() * 1e-8 + 1e-30
        self.precision = torch.cholesky_inverse(torch.linalg.cholesky(moments))
        self.to_residuals = (self.precision / self.precision.diagonal()).to(self.moments)


class Regression:
    """For one layer. A linear layer after a flatten is treated as a convolution over the whole map."""

    def __init__(self, graph: Graph, name: str, weight: Tensor) -> None:
        self.layer, self.weight, units = graph.layers[name], weight, graph.inputs(name)
        runs = np.diff(np.flatnonzero(np.diff(units, prepend=-1, append=-1)))
        self.positions = math.gcd(*runs.tolist()) if weight.ndim == 2 else 1
        self.units = units[:: self.positions]
        width = len(self.units) // self.layer.groups
        size = math.ceil(width / math.ceil(width / MOST_COLUMNS))
        self.blocks = []
        for first in range(0, len(self.units), width):
            for start in range(first, first + width, size):
                columns = slice(start, min(start + size, first + width))
                moments = torch.zeros(2 * [columns.stop - start], dtype=torch.float32, device=weight.device)
                self.blocks.append(Block(columns, self.units[columns], moments))

    def channels_last(self, x: Tensor, axis: int) -> Tensor:
        return x.unflatten(axis, (-1, self.positions)).movedim(axis, -1)

    def observe(self, x: Tensor, axis: int) -> None:
        rows = self.channels_last(x, axis).flatten(0, -2)
        if len(rows) > (most := ROWS_PER_COLUMN * max(64, len(self.units))):
            rows = rows[torch.randint(len(rows), (most,), device=rows.device)]
        for block in self.blocks:
            part = rows[:, block.columns].float()
            block.moments.addmm_(part.T, part)  # in place, which an autocast in the loss leaves alone
            block.rows += len(part)

    def residuals(self, rows: Tensor) -> Tensor:
        """Each channel, less its estimate from the others."""
        return torch.cat([rows[..., block.columns].float() @ block.to_residuals for block in self.blocks], -1)

    @torch.no_grad()
    def repair(self, units: np.ndarray) -> None:
        """Moves the weights on the channels that will go to their estimates from those that stay."""
        grouped = self.weight.unflatten(0, (self.layer.groups, -1))
        grouped = grouped.unflatten(2, (-1, self.positions)) if self.weight.ndim == 2 else grouped
        by_input = grouped.movedim(1 if self.layer.transposed else 2, 1)
        for block in self.blocks:
            gone = torch.from_numpy(np.isin(block.units, units))
            if gone.any():
                estimates = -torch.linalg.solve(block.precision[gone][:, gone], block.precision[gone])
                group, start = divmod(block.columns.start, by_input.shape[1])
                weight = by_input[group, start : start + len(gone)]
                weight += torch.tensordot(estimates.T.to(weight), weight[gone.to(weight.device)], 1)
