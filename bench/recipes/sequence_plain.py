"""The recurrent models written plainly: step by step, under autograd. A peer in timings, and the tests' oracle."""

import torch
import torch.nn.functional as F

PHI = {"tanh": torch.tanh, "elu": F.elu, "identity": lambda x: x}


def rnn(maps, phi, state, x):
    return (phi(maps[0](torch.cat([state[0], *x], 1))),)


def lstm(maps, phi, state, x):
    h, m = state
    i, f, j, o = maps[0](torch.cat([h, *x], 1)).chunk(4, 1)
    m = torch.sigmoid(f + 1) * m + torch.sigmoid(i) * phi(j)
    return torch.sigmoid(o) * phi(m), m


def gru(maps, phi, state, x):
    (h,) = state
    r = torch.sigmoid(maps[0](torch.cat([h, *x], 1)) - 1)
    g, z = maps[1](torch.cat([r * h, *x], 1)).chunk(2, 1)
    z = torch.sigmoid(z)
    return ((1 - z) * h + z * phi(g),)


def residual(maps, phi, state, x):
    (h,) = state
    i, g = maps[0](torch.cat([h, *x], 1)).chunk(2, 1)
    return (h + torch.sigmoid(i) * maps[1](phi(g)),)


def mingru(maps, phi, state, x):
    g, z = maps[0](torch.cat(x, 1)).chunk(2, 1)
    z = torch.sigmoid(z)
    return ((1 - z) * state[0] + z * phi(g),)


CELLS = {"rnn": rnn, "lstm": lstm, "gru": gru, "residual": residual, "mingru": mingru}


class Plain:
    """Computes with the weights of a recipe's `Model`, and with none of its code.

    With `batched`, only the recurrence goes step by step: the input and output networks take all steps at once.
    """

    def __init__(
        self, model, *, cell, boundaries, periods=(), activation="tanh", vskip=False, carry=True, batched=False
    ):
        self.batched = batched
        self.model, self.vskip, self.carry, self.wayback = model, vskip, carry, bool(periods)
        self.cell, self.phi = CELLS[cell], PHI[activation]
        self.depth = len(model.core.maps)
        self.every = torch.tensor(periods or [1] * self.depth).cumprod(0).tolist()
        reach = [b * p for b, p in zip(boundaries, self.every, strict=True)] if periods else [0] * self.depth
        self.cuts = [reach[-1] - steps for steps in reach]

    def __call__(self, segment, states=None):
        model, chunk = self.model, self.model.chunk
        one_hot = F.one_hot(segment, model.classes).to(model.decoder[-1].weight.dtype)
        chunks = one_hot[:, :-chunk].reshape(len(segment), -1, chunk * model.classes)
        inputs = model.encoder(chunks).unbind(1) if self.batched else map(model.encoder, chunks.unbind(1))
        if states is None:
            parts = 2 if self.cell is lstm else 1
            states = [(one_hot.new_zeros(len(segment), width),) * parts for width in model.layout.widths]
        states, outputs = list(states), []
        first = self.cuts[0] if torch.is_grad_enabled() else 0
        for t, x in enumerate(inputs):
            for i in range(self.depth):
                if t <= self.cuts[i]:
                    states[i] = tuple(part.detach() for part in states[i])
            for i in reversed(range(self.depth)) if self.wayback else range(self.depth):
                if t % self.every[i] == 0:
                    states[i] = self.update(i, t, x, states)
            if t >= first:
                for k in range(t * chunk, (t + 1) * chunk):
                    before = [one_hot[:, k : k + chunk].flatten(1)] if chunk > 1 else []
                    hidden = torch.cat([*(state[0] for state in states), *before], 1)
                    outputs.append(hidden if self.batched else model.decoder(hidden))
        stacked = torch.stack(outputs, 1)
        return model.decoder(stacked) if self.batched else stacked, states

    def update(self, i, t, x, states):
        maps, state = self.model.core.maps[i], states[i]
        if not self.carry and i + 1 < self.depth and t % self.every[i + 1] == 0:
            state = F.elu(maps[-1](states[i + 1][0])).chunk(len(state), 1)
        others = range(self.depth) if self.vskip else (i - 1, i + 1) if self.wayback else (i - 1,)
        read = [states[j][0] for j in others if j != i and 0 <= j < self.depth]
        return self.cell(maps, self.phi, state, read if i else [x, *read])
