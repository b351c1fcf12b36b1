"""Torch-Pruning's documented methods, each at the pruning ratio that comes nearest to a budget, even from above."""

import copy

import torch
import torch_pruning as tp
from torch.utils.flop_counter import FlopCounterMode

ISOMORPHIC = {"global_pruning": True, "isomorphic": True, "max_pruning_ratio": 0.9}
METHODS = {
    "magnitude": (tp.importance.GroupMagnitudeImportance, {}),
    "Taylor, isomorphic": (tp.importance.GroupTaylorImportance, ISOMORPHIC),
    "LAMP, global": (tp.importance.LAMPImportance, {"global_pruning": True, "max_pruning_ratio": 0.9}),
    "sparse training, global": (tp.importance.GroupMagnitudeImportance, ISOMORPHIC | {"isomorphic": False}),
}


def macs(model, example):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.eval()(example)
    return counter.get_total_flops() // 2


def pruned(model, example, method, budget, **options):
    """For Taylor's importance, the model's parameters hold gradients."""
    importance, own = METHODS[method]
    low, high, most = 0.0, 0.9, budget * macs(model, example)
    miss = float("inf")
    for _ in range(8):
        small, ratio = copy.deepcopy(model).eval(), (low + high) / 2
        for weight, original in zip(small.parameters(), model.parameters(), strict=True):
            weight.grad = None if original.grad is None else original.grad.clone()
        keywords = {"pruning_ratio": ratio, "ignored_layers": [small[-1]], **own, **options}
        tp.pruner.BasePruner(small, example, importance(), **keywords).step()
        excess = macs(small, example) - most
        low, high = (ratio, high) if excess > 0 else (low, ratio)
        if abs(excess) < miss:
            best, miss = small, abs(excess)
    best.zero_grad()
    return best


def sparsifier(model, example):
    """A function for between `backward` and the optimizer's step."""
    importance = tp.importance.GroupMagnitudeImportance()
    pruner = tp.pruner.GroupNormPruner(model, example, importance, reg=5e-4, ignored_layers=[model[-1]])
    return lambda: pruner.regularize(model)
