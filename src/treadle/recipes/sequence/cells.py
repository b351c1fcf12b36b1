"""The recurrent cells: one update of each, and its derivative. Tensors are (features, rows)."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.recipes.sequence.affine import Affine

Tensors = tuple[Tensor, ...]
sigmoid_back = torch.ops.aten.sigmoid_backward.default


class Activation(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    back: Callable[[Tensor, Tensor], Tensor]
    """The gradient of its input, from the gradient and value of its output."""


ACTIVATIONS = {
    "tanh": Activation(torch.tanh, torch.ops.aten.tanh_backward.default),
    "elu": Activation(F.elu, lambda delta, y: torch.ops.aten.elu_backward.default(delta, 1, 1, 1, True, y)),
    "identity": Activation(lambda x: x, lambda delta, y: delta),
}


class Map(NamedTuple):
    """The shape of one of a cell's affine maps. Its own argument comes first, and is as wide as the cell."""

    offsets: tuple[float, ...]
    """One for each block of outputs: a constant added to its bias."""
    reads_inputs: bool = True
    has_own_argument: bool = True


class Cell:
    MAPS: ClassVar[tuple[Map, ...]]
    STATES: ClassVar[int] = 1
    """Tensors in the state. The first is the output."""

    def __init__(self, maps: Sequence[Affine], activation: Activation) -> None:
        self.maps, self.phi, self.phi_back = maps, *activation

    @staticmethod
    def initialize(*weights: Tensor) -> None:
        """Change the maps' random first weights, where those do not suit the cell."""

    def step(self, state: Tensors, inputs: Sequence[Tensor]) -> tuple[Tensors, Tensors]:
        """The new state, and what `back` needs."""
        raise NotImplementedError

    def back(self, deltas: Tensors, saved: Tensors) -> tuple[Tensors, Tensor]:
        """The gradients of the old state and of the joined inputs, from those of the new state."""
        raise NotImplementedError

    def through(self, index: int, *deltas: Tensor) -> Sequence[Tensor]:
        """The gradients of a map's first argument and of the others, from those of its blocks."""
        joined = self.maps[index].back(torch.cat(deltas) if len(deltas) > 1 else deltas[0])
        return joined.tensor_split((deltas[0].shape[0],))


class RNN(Cell):
    """h' = φ(A(h, x))"""

    MAPS = (Map((0,)),)

    def step(self, state: Tensors, inputs: Sequence[Tensor]) -> tuple[Tensors, Tensors]:
        h = self.phi(self.maps[0](state[0], *inputs))
        return (h,), (h,)

    def back(self, deltas: Tensors, saved: Tensors) -> tuple[Tensors, Tensor]:
        dh, dx = self.through(0, self.phi_back(deltas[0], saved[0]))
        return (dh,), dx


class LSTM(Cell):
    """(i, f, j, o) = A(h, x);  m' = σ(f + 1) m + σ(i) φ(j);  h' = σ(o) φ(m')"""

    MAPS = (Map((0, 1, 0, 0)),)
    STATES = 2

    def step(self, state: Tensors, inputs: Sequence[Tensor]) -> tuple[Tensors, Tensors]:
        h, m = state
        i, f, j, o = self.maps[0](h, *inputs).chunk(4)
        i, f, j, o = i.sigmoid(), f.sigmoid(), self.phi(j), o.sigmoid()
        memory = (f * m).addcmul_(i, j)
        shown = self.phi(memory)
        return (o * shown, memory), (i, f, j, o, m, shown)

    def back(self, deltas: Tensors, saved: Tensors) -> tuple[Tensors, Tensor]:
        (dh, dm), (i, f, j, o, m, shown) = deltas, saved
        dm = self.phi_back(dh * o, shown).add_(dm)
        di, df, do = sigmoid_back(dm * j, i), sigmoid_back(dm * m, f), sigmoid_back(dh * shown, o)
        dh, dx = self.through(0, di, df, self.phi_back(dm * i, j), do)
        return (dh, dm * f), dx


class GRU(Cell):
    """r = σ(A(h, x) - 1);  (g, z) = A(r h, x);  h' = (1 - σ(z)) h + σ(z) φ(g)"""

    MAPS = (Map((-1,)), Map((0, 0)))

    def step(self, state: Tensors, inputs: Sequence[Tensor]) -> tuple[Tensors, Tensors]:
        (h,) = state
        r = self.maps[0](h, *inputs).sigmoid_()
        g, z = self.maps[1](r * h, *inputs).chunk(2)
        g, z = self.phi(g), z.sigmoid()
        return (h.lerp(g, z),), (h, r, g, z)

    def back(self, deltas: Tensors, saved: Tensors) -> tuple[Tensors, Tensor]:
        (delta,), (h, r, g, z) = deltas, saved
        taken = delta * z
        drh, dx = self.through(1, self.phi_back(taken, g), sigmoid_back((g - h).mul_(delta), z))
        dh, more = self.through(0, sigmoid_back(drh * h, r))
        return (dh.addcmul_(drh, r).add_(delta).sub_(taken),), dx.add_(more)


class Residual(Cell):
    """(i, g) = A(h, x);  h' = h + σ(i) A(φ(g))"""

    MAPS = (Map((0, 0)), Map((0,), reads_inputs=False))

    @staticmethod
    def initialize(*weights: Tensor) -> None:
        """To h' = h - σ(i) φ(h + A(x)), which decays. With random weights, a carried state grows without bound."""
        gates, change = weights
        width = len(change)
        gates[width:, :width] = torch.eye(width)
        change.copy_(-torch.eye(width))

    def step(self, state: Tensors, inputs: Sequence[Tensor]) -> tuple[Tensors, Tensors]:
        (h,) = state
        i, g = self.maps[0](h, *inputs).chunk(2)
        i, g = i.sigmoid(), self.phi(g)
        change = self.maps[1](g)
        return (h.addcmul(i, change),), (i, g, change)

    def back(self, deltas: Tensors, saved: Tensors) -> tuple[Tensors, Tensor]:
        (delta,), (i, g, change) = deltas, saved
        dg = self.phi_back(self.maps[1].back(delta * i), g)
        dh, dx = self.through(0, sigmoid_back(delta * change, i), dg)
        return (dh.add_(delta),), dx


class MinGRU(Cell):
    """(g, z) = A(x);  h' = (1 - σ(z)) h + σ(z) φ(g)"""

    MAPS = (Map((0, 0), has_own_argument=False),)

    def step(self, state: Tensors, inputs: Sequence[Tensor]) -> tuple[Tensors, Tensors]:
        g, z = self.maps[0](*inputs).chunk(2)
        g, z = self.phi(g), z.sigmoid()
        return (state[0].lerp(g, z),), (state[0], g, z)

    def back(self, deltas: Tensors, saved: Tensors) -> tuple[Tensors, Tensor]:
        (delta,), (h, g, z) = deltas, saved
        taken = delta * z
        dx = self.maps[0].back(torch.cat([self.phi_back(taken, g), sigmoid_back((g - h).mul_(delta), z)]))
        return (delta - taken,), dx


CELLS: dict[str, type[Cell]] = {"rnn": RNN, "lstm": LSTM, "gru": GRU, "residual": Residual, "mingru": MinGRU}
