"""A model of sequences of symbols: an input network, the recurrent core, and an output network."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.recipes.sequence.core import Core, linear
from treadle.recipes.sequence.layout import Layout
from treadle.recipes.sequence.unroll import State

ENCODED_AT_ONCE = 16
"""Steps before the cut are encoded in blocks, so that memory does not grow with their number."""


def mlp(sizes: Sequence[int], activation: str) -> nn.Sequential:
    kind = {"elu": nn.ELU, "gelu": nn.GELU}[activation]
    return nn.Sequential(*(layer for pair in pairwise(sizes) for layer in (linear(*pair), kind())))


def embed(classes: int, chunk: int, features: int) -> nn.Linear:
    """Of a one-hot chunk: the sum of its elements' vectors, with unit variance as in `nn.Embedding`."""
    layer = nn.Linear(classes * chunk, features, bias=False)
    nn.init.normal_(layer.weight, std=chunk**-0.5)
    return layer


class Model(nn.Module):
    """Reads `chunk` elements at each step, and predicts the next `chunk`. Elements are classes, as (rows, time)."""

    def __init__(
        self,
        classes: int,
        layout: Layout,
        *,
        cell: str = "lstm",
        activation: str = "tanh",
        io_sizes: Sequence[int] = (),
        io_activation: str = "elu",
        embedding: int | None = None,
        chunk: int = 1,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.classes, self.layout, self.chunk, self.dropout = classes, layout, chunk, dropout
        inward = [classes * chunk, *io_sizes]
        outward = [sum(layout.widths) + (classes * chunk if chunk > 1 else 0), *io_sizes]
        self.encoder = embed(classes, chunk, embedding) if embedding else mlp(inward, io_activation)
        self.core = Core(layout, embedding or inward[-1], cell, activation)
        self.decoder = mlp(outward, io_activation).append(linear(outward[-1], classes))

    def forward(self, segment: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Logits, (rows, targets, classes), for the segment's last elements, and the final state.

        The targets are all but the first chunk; with gradients on, only those from the bottom layer's cut.
        """
        cut = self.layout.cuts[0] if torch.is_grad_enabled() else 0
        hidden, state = self.read(segment[:, : -self.chunk], state, cut)
        if self.training and self.dropout:
            hidden = hidden * F.dropout(torch.ones_like(hidden[0]), self.dropout)  # one mask for all steps is cheap
        before = segment[:, cut * self.chunk : -1].unfold(1, self.chunk, 1).transpose(0, 1)
        if self.chunk > 1:
            hidden = hidden.repeat_interleave(self.chunk, dim=0)
        return self.predict(hidden, before).transpose(0, 1), state

    def read(self, elements: Tensor, state: State | None, cut: int = 0) -> tuple[Tensor, State]:
        """The core's outputs, (steps, rows, features), from step `cut` on, and its final state."""
        chunks = elements.unflatten(1, (-1, self.chunk)).transpose(0, 1)
        # With few classes, it is cheaper to push each through the input network and the core's weights just once.
        folds = self.chunk == 1 and self.classes < min(self.core.inputs, elements.numel())
        table = self.encoder(self.one_hot(torch.arange(self.classes, device=chunks.device)[:, None])) if folds else None

        def encode(block: Tensor) -> Tensor:
            return self.one_hot(block).mT if folds else self.encoder(self.one_hot(block)).mT

        def early() -> Iterator[Tensor]:
            for start in range(0, cut, ENCODED_AT_ONCE):
                yield from encode(chunks[start : min(start + ENCODED_AT_ONCE, cut)]).contiguous()

        outputs, state = self.core(encode(chunks[cut:]).contiguous(), state, early(), table)
        return outputs.mT, state

    def predict(self, hidden: Tensor, before: Tensor) -> Tensor:
        """Logits from the core's output and the `chunk` elements just before the target."""
        return self.decoder(torch.cat([hidden, self.one_hot(before)], dim=-1) if self.chunk > 1 else hidden)

    def one_hot(self, chunks: Tensor) -> Tensor:
        zeros = next(self.parameters()).new_zeros(*chunks.shape, self.classes)
        return zeros.scatter_(-1, chunks[..., None], 1).flatten(-2)
