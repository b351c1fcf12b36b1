"""DARTS written the plain way, in the form its authors gave it: a module per operation, run one after another.

The tests check the recipe against this, and the benchmark times against it. It shares no code with the recipe.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

SEARCHED = (
    "none",
    "max_pool_3x3",
    "avg_pool_3x3",
    "skip_connect",
    "sep_conv_3x3",
    "sep_conv_5x5",
    "dil_conv_3x3",
    "dil_conv_5x5",
)


class Zero(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.stride = stride

    def forward(self, x):
        return x[:, :, :: self.stride, :: self.stride] * 0.0


class Reduce(nn.Module):
    def __init__(self, inputs, outputs, affine):
        super().__init__()
        self.even = nn.Conv2d(inputs, outputs // 2, 1, 2, bias=False)
        self.odd = nn.Conv2d(inputs, outputs // 2, 1, 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs, affine=affine)

    def forward(self, x):
        x = F.relu(x)
        return self.norm(torch.cat([self.even(x), self.odd(x[:, :, 1:, 1:])], 1))


def adapter(inputs, outputs, affine):
    return nn.Sequential(nn.ReLU(), nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs, affine=affine))


def unit(c, k, stride, dilation, affine):
    depthwise = nn.Conv2d(c, c, k, stride, dilation * (k // 2), dilation, groups=c, bias=False)
    return [nn.ReLU(), depthwise, nn.Conv2d(c, c, 1, bias=False), nn.BatchNorm2d(c, affine=affine)]


def operation(name, c, stride, affine):
    if name == "none":
        return Zero(stride)
    if name == "skip_connect":
        return nn.Identity() if stride == 1 else Reduce(c, c, affine)
    if name == "max_pool_3x3":
        return nn.MaxPool2d(3, stride, 1)
    if name == "avg_pool_3x3":
        return nn.AvgPool2d(3, stride, 1, count_include_pad=False)
    if name == "conv_7x1_1x7":
        wide = nn.Conv2d(c, c, (1, 7), (1, stride), (0, 3), bias=False)
        tall = nn.Conv2d(c, c, (7, 1), (stride, 1), (3, 0), bias=False)
        return nn.Sequential(nn.ReLU(), wide, tall, nn.BatchNorm2d(c, affine=affine))
    k = int(name[-1])
    if name.startswith("dil"):
        return nn.Sequential(*unit(c, k, stride, 2, affine))
    return nn.Sequential(*unit(c, k, stride, 1, affine), *unit(c, k, 1, 1, affine))


class Mixed(nn.Module):
    def __init__(self, c, stride):
        super().__init__()
        self.operations = nn.ModuleList()
        for name in SEARCHED:
            op = operation(name, c, stride, affine=False)
            self.operations.append(nn.Sequential(op, nn.BatchNorm2d(c, affine=False)) if "pool" in name else op)

    def forward(self, x, weights):
        return sum(weight * op(x) for weight, op in zip(weights, self.operations, strict=True))


class SearchCell(nn.Module):
    def __init__(self, before, last, c, reduces, after_reduction, nodes):
        super().__init__()
        self.reduces, self.nodes = reduces, nodes
        self.before = Reduce(before, c, False) if after_reduction else adapter(before, c, False)
        self.last = adapter(last, c, False)
        strides = [2 if reduces and source < 2 else 1 for node in range(nodes) for source in range(node + 2)]
        self.edges = nn.ModuleList(Mixed(c, stride) for stride in strides)

    def forward(self, before, last, weights):
        states, first = [self.before(before), self.last(last)], 0
        for _ in range(self.nodes):
            node = sum(self.edges[first + i](state, weights[first + i]) for i, state in enumerate(states))
            first += len(states)
            states.append(node)
        return torch.cat(states[2:], 1)


class SearchNetwork(nn.Module):
    def __init__(self, c, layers, inputs=3, classes=10, nodes=4):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(inputs, 3 * c, 3, padding=1, bias=False), nn.BatchNorm2d(3 * c))
        self.cells = nn.ModuleList()
        before, last, reduced = 3 * c, 3 * c, False
        for index in range(layers):
            reduces = index in (layers // 3, 2 * layers // 3)
            c *= 2 if reduces else 1
            self.cells.append(SearchCell(before, last, c, reduces, reduced, nodes))
            before, last, reduced = last, nodes * c, reduces
        self.classifier = nn.Linear(last, classes)

    def forward(self, x, normal, reduce):
        before = last = self.stem(x)
        for cell in self.cells:
            before, last = last, cell(before, last, (reduce if cell.reduces else normal).softmax(-1))
        return self.classifier(F.adaptive_avg_pool2d(last, 1).flatten(1))


class Cell(nn.Module):
    def __init__(self, nodes, concat, before, last, c, reduces, after_reduction):
        super().__init__()
        self.before = Reduce(before, c, True) if after_reduction else adapter(before, c, True)
        self.last = adapter(last, c, True)
        edges = [edge for node in nodes for edge in node]
        self.sources, self.concat = [source for _, source in edges], concat
        self.edges = nn.ModuleList(operation(op, c, 2 if reduces and source < 2 else 1, True) for op, source in edges)

    def forward(self, before, last, drop):
        states = [self.before(before), self.last(last)]
        for first in range(0, len(self.edges), 2):
            pair = []
            for op, source in zip(self.edges[first : first + 2], self.sources[first : first + 2], strict=True):
                h = op(states[source])
                if self.training and drop and not isinstance(op, nn.Identity):
                    h = h.div_(1 - drop).mul_(torch.rand(len(h), 1, 1, 1, device=h.device) >= drop)
                pair.append(h)
            states.append(pair[0] + pair[1])
        return torch.cat([states[i] for i in self.concat], 1)


class Network(nn.Module):
    """The auxiliary head is the authors' own, so it fits 32x32 inputs only."""

    def __init__(self, genotype, c, layers, inputs=3, classes=10, auxiliary=True):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(inputs, 3 * c, 3, padding=1, bias=False), nn.BatchNorm2d(3 * c))
        self.cells = nn.ModuleList()
        before, last, reduced = 3 * c, 3 * c, False
        for index in range(layers):
            reduces = index in (layers // 3, 2 * layers // 3)
            c *= 2 if reduces else 1
            plan = genotype.reduce if reduces else genotype.normal
            self.cells.append(Cell(plan.nodes, plan.concat, before, last, c, reduces, reduced))
            before, last, reduced = last, len(plan.concat) * c, reduces
            if index == 2 * layers // 3:
                tapped = last
        self.classifier = nn.Linear(last, classes)
        self.head = None
        if auxiliary:
            self.head = nn.Sequential(
                *(nn.ReLU(), nn.AvgPool2d(5, 3), nn.Conv2d(tapped, 128, 1, bias=False), nn.BatchNorm2d(128)),
                *(nn.ReLU(), nn.Conv2d(128, 768, 2, bias=False), nn.BatchNorm2d(768)),
                *(nn.ReLU(), nn.Flatten(), nn.Linear(768, classes)),
            )

    def forward(self, x, drop=0.0):
        before = last = self.stem(x)
        auxiliary = None
        for index, cell in enumerate(self.cells):
            before, last = last, cell(before, last, drop)
            if self.head is not None and self.training and index == 2 * len(self.cells) // 3:
                auxiliary = self.head(last)
        return self.classifier(F.adaptive_avg_pool2d(last, 1).flatten(1)), auxiliary


def search_step(network, alphas, sgd, adam, train, valid, second_order, clip=5):
    """One step of a search, with the passes that the authors' code makes."""
    weights, group = list(network.parameters()), sgd.param_groups[0]

    def loss(model, batch):
        return F.cross_entropy(model(batch[0], *alphas), batch[1])

    adam.zero_grad()
    if second_order:
        ahead = copy.deepcopy(network)
        gradients = torch.autograd.grad(loss(network, train), weights)
        with torch.no_grad():
            for w, g, copied in zip(weights, gradients, ahead.parameters(), strict=True):
                velocity = sgd.state[w].get("momentum_buffer", 0.0)
                copied -= group["lr"] * (group["momentum"] * velocity + g + group["weight_decay"] * w)
        ahead.zero_grad()
        loss(ahead, valid).backward()
        v = [w.grad for w in ahead.parameters()]
        epsilon = 0.01 / torch.cat([part.flatten() for part in v]).norm()

        def shift(distance):
            for w, part in zip(weights, v, strict=True):
                w.data.add_(distance * part)

        shift(epsilon)
        (above,) = torch.autograd.grad(loss(network, train), alphas)
        shift(-2 * epsilon)
        (below,) = torch.autograd.grad(loss(network, train), alphas)
        shift(epsilon)
        alphas.grad -= group["lr"] * (above - below) / (2 * epsilon)
    else:
        loss(network, valid).backward()
    adam.step()
    descend(network, sgd, loss(network, train), clip)


def retraining_step(network, sgd, batch, drop):
    logits, auxiliary = network(batch[0], drop)
    descend(network, sgd, F.cross_entropy(logits, batch[1]) + 0.4 * F.cross_entropy(auxiliary, batch[1]))


def descend(network, sgd, loss, clip=5):
    sgd.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(network.parameters(), clip)
    sgd.step()
