"""A trained model as a function of one element and a state, for `treadle export`."""

import torch
from torch import Tensor, nn

import treadle
from treadle.recipes.sequence.model import Model
from treadle.recipes.sequence.task import Task
from treadle.recipes.sequence.unroll import Unrolling

EXAMPLES = 32


class Stepper(nn.Module):
    """Reads one class for each row, and gives the logits of the next.

    A row of the state begins as zeros. It holds a clock, the last `chunk` classes and each layer's tensors. A traced
    program cannot branch on the clock, so every layer is updated at every call, and keeps the result if it was due.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.each = model, model.core.cell.STATES
        self.sizes = [1, model.chunk, *(width for width in model.layout.widths for _ in range(self.each))]

    def forward(self, symbols: Tensor, state: Tensor) -> dict[str, Tensor]:
        model, layout = self.model, self.model.layout
        clock, window, *parts = state.T.split(self.sizes)
        window = torch.cat([window[1:].long(), symbols[None]])
        states = [tuple(parts[start : start + self.each]) for start in range(0, len(parts), self.each)]
        x = model.encoder(model.one_hot(window.T)).T
        layers = model.core.layers(model.core.weights(None), x.dtype, symbols.shape[0])
        unrolling = Unrolling(layout, layers, (0, ()), [1] * len(layers))
        clock = clock.long()
        due = [clock % (model.chunk * period) == model.chunk - 1 for period in layout.periods]
        for index in layout.due(0):
            new = unrolling.update(index, 0, 0, x, states)
            if layout.restarts(index):  # at time 0 it was restarted, and at time 1 it goes on
                new = _chosen(due[index + 1], new, unrolling.update(index, 0, 1, x, states))
            states[index] = _chosen(due[index], new, states[index])
        logits = model.predict(torch.cat([own[0] for own in states]).T, window.T)
        clock = (clock + 1) % (model.chunk * layout.periods[-1])
        parts = [clock.to(x.dtype), window.to(x.dtype), *(part for own in states for part in own)]
        return {"logits": logits, "next_state": torch.cat(parts).T}


def _chosen(rows: Tensor, new: tuple[Tensor, ...], old: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(torch.where(rows, *pair) for pair in zip(new, old, strict=True))


@torch.no_grad()
def with_example(run: "treadle.Run", checkpoint: str | int, raw: bool) -> tuple[Stepper, tuple[Tensor, Tensor]]:
    """The example's rows are the moments of one sequence, so that they differ in which layers are due."""
    stepper = Stepper(run.load(Task.of(run).model(), checkpoint, raw=raw)).eval()
    symbols = torch.randint(stepper.model.classes, (EXAMPLES,), generator=torch.Generator().manual_seed(0))
    states = [torch.zeros(1, sum(stepper.sizes))]
    for symbol in symbols[:-1]:
        states.append(stepper(symbol[None], states[-1])["next_state"])
    return stepper, (symbols, torch.cat(states))
