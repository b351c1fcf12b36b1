"""Which of the reference's tensors make up each of the recipe's, so that both can be given the same weights."""

import torch
from torch import nn

from treadle.recipes.cells.derivation import edge_rows
from treadle.recipes.cells.genotype import CONVOLUTIONS, SEARCHED, SKIP
from treadle.recipes.cells.supernet import Supernet


def counterparts(ours, plain):
    """Pairs of a parameter or running statistic of ours and the reference's tensors that, joined, equal it."""
    if not isinstance(ours, Supernet):
        yield from _pairs(ours, [plain])
        return
    yield from _pairs(ours.stem, [plain.stem])
    yield from _pairs(ours.classifier, [plain.classifier])
    for cell, other in zip(ours.cells, plain.cells, strict=True):
        yield from _pairs(cell.before, [other.before])
        yield from _pairs(cell.last, [other.last])
        for source, fan in enumerate(cell.fans):
            edges = [other.edges[row] for (_, start), row in edge_rows(other.nodes).items() if start == source]
            for name, module in (*fan.pools.items(), *fan.convolutions.items(), (SKIP, fan.skip or nn.Identity())):
                shared = name not in (*CONVOLUTIONS, SKIP)
                readers = edges[:1] if shared else edges
                yield from _pairs(module, [edge.operations[SEARCHED.index(name)] for edge in readers])


@torch.no_grad()
def copy_weights(ours, plain):
    """From ours into the reference."""
    for tensor, parts in counterparts(ours, plain):
        for part, chunk in zip(parts, tensor.chunk(len(parts)), strict=True):
            part.copy_(chunk)


def _pairs(ours, others):
    def tensors(module):
        return [*module.parameters(), *(buffer for buffer in module.buffers() if buffer.is_floating_point())]

    for tensor, *parts in zip(tensors(ours), *map(tensors, others), strict=True):
        yield tensor, parts
