"""Tries each group on a copy of the model. A trace cannot tell a size that was read from one that is in the code."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.recipes.widths.shrinking.calls import Call, Intercepted, mean_loss
from treadle.recipes.widths.shrinking.graph import LEAST_UNITS, Graph
from treadle.recipes.widths.shrinking.resizing import copy_of, remove
from treadle.recipes.widths.shrinking.tracing import trace
from treadle.trees import tensors_in

UNREACHED = "the loss's gradient does not reach it"


def tried(original: nn.Module, run: Callable[[nn.Module], Any]) -> Graph:
    """The model's graph, with those groups kept whole that its code does not let be narrowed or measured."""
    model = copy_of(original)  # train mode moves its statistics
    graph = trace(model, run)
    unreached = {unit: UNREACHED for name in _unreached(model, run, graph) for unit in graph.outputs(name).tolist()}
    graph = replace(graph, whole=unreached | graph.whole)
    expected, whole = _behaviour(model, run), dict(graph.whole)
    passed: list[int] = []

    def attempt(groups: list[np.ndarray]) -> None:
        units = [units[0] for units in groups]
        small = copy_of(model)
        remove(small, graph, np.array(passed + units))
        if not (fault := _fault(small, run, expected, graph)):
            passed.extend(units)
        elif len(groups) == 1:
            whole.update(dict.fromkeys(groups[0].tolist(), fault))
        else:
            attempt(groups[: len(groups) // 2])
            attempt(groups[len(groups) // 2 :])

    whole |= {unit: "it is narrow" for units in graph.groups if len(units) <= LEAST_UNITS for unit in units.tolist()}
    if groups := [units for units in graph.groups if len(units) > LEAST_UNITS]:
        attempt(groups)
    return replace(graph, whole=whole)


def _unreached(model: nn.Module, run: Callable[[nn.Module], Any], graph: Graph) -> list[str]:
    """Layers behind a `detach` or a `no_grad`, whose channels would all seem to be worthless."""
    tensors = model.eval().state_dict(keep_vars=True)
    weights = {name: tensors[name].requires_grad_() for name in graph.layers}
    with torch.enable_grad():
        value = mean_loss(run(model))
    if not weights or not value.requires_grad:
        return list(weights)
    gradients = torch.autograd.grad(value, list(weights.values()), allow_unused=True)
    return [name for name, gradient in zip(weights, gradients, strict=True) if gradient is None]


def _fault(small: nn.Module, run: Callable[[nn.Module], Any], expected: tuple[Any, Any], graph: Graph) -> str | None:
    try:
        shapes, factors = _behaviour(small, run)
        now_whole = trace(small, run).reasons().keys() - graph.reasons().keys()
    except Exception as error:  # the model's own code may raise anything
        return f"the model's code fixes its width ({str(error).strip().partition(chr(10))[0][:100]})"
    if shapes != expected[0] or now_whole:
        return "the model's code fixes its width (other axes change in its place)"
    return "the model's code computes a factor from its width" if factors != expected[1] else None


def _behaviour(model: nn.Module, run: Callable[[nn.Module], Any]) -> tuple[list[torch.Size], list[float]]:
    """The shapes of the outputs, and the plain numbers that tensors are scaled by in eval mode."""
    outputs: list[Tensor] = []
    factors: list[float] = []

    def note(call: Call) -> Any:
        if not model.training and call.name.endswith(("mul", "div")):
            factors.extend(each for each in call.arguments if isinstance(each, int | float))
        return call.run()

    with model.register_forward_hook(lambda _, __, given: outputs.extend(tensors_in(given))), torch.no_grad():
        for training in (True, False):
            model.train(training)
            with Intercepted(note):
                values = run(model)
            outputs.extend(tensors_in(values))
    return [output.shape for output in outputs], factors
