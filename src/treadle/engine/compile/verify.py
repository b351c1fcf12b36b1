"""A compiler can be wrong, so a new graph's first call is compared with the same work done eagerly on copies."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from treadle.data.rng import fork_rng
from treadle.engine.update.fused import Group, fused_step
from treadle.trees import on_tensors, tensors_in

# Relative errors. A ReLU that rounds to its other side moves a gradient far more than the rounding itself.
TOLERANCE, HALF_TOLERANCE, STEP_TOLERANCE = 0.02, 0.3, 1e-3
FLIPS = 0.1  # the share of whole numbers, such as winning classes, that may differ


class Mismatch(Exception):
    """Why an update cannot run compiled."""


def run_checked(
    compiled: Callable[..., Any], eager: Callable[..., Any], inputs: Sequence[Any], stepped: set[int], half: bool
) -> Any:
    """The compiled graph's outputs. The inputs whose ids are in `stepped` are left to `step_checked`."""
    copies = on_tensors(lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), inputs)
    with fork_rng():
        expected = eager(*copies)
    outputs = compiled(*inputs)
    pairs = list(zip(tensors_in(outputs), tensors_in(expected), strict=True))
    sizes = [_size(want.nan_to_num(0, 0, 0)) for _, want in pairs if want.is_floating_point()]
    pairs += [
        (got, want)
        for got, want in zip(inputs, copies, strict=True)
        if isinstance(got, Tensor) and id(got) not in stepped
    ]
    floor, tolerance = statistics.median(sizes or [0]), HALF_TOLERANCE if half else TOLERANCE
    if not all(_close(got, want, floor, tolerance) for got, want in pairs):
        raise Mismatch("the compiled graph gave other values or gradients than the eager one")
    return outputs


@contextmanager
def step_checked(groups: list[Group], numbers: list[tuple[float, ...]]) -> Iterator[list[Any]]:
    """Put the graph's gradients in the list. Torch's own kernel must take them to the same weights and state.

    Eager gradients would not do: Adam turns a gradient that is only rounding noise into a step of full size.
    """
    gradients: list[Any] = []
    copies = on_tensors(lambda tensor: tensor.detach().clone(), groups)
    before = [tensor.clone() for tensor in tensors_in(copies)]
    yield gradients
    if not gradients:
        return
    remaining = iter(gradients)
    for (rule, parameters, columns, counts), own in zip(copies, numbers, strict=True):
        for index, parameter in enumerate(parameters):
            if (gradient := next(remaining)) is not None:
                alone = Group(rule, [parameter], [[column[index]] for column in columns], counts[index : index + 1])
                fused_step(alone, [gradient.clone()], own, parameter.new_ones((), dtype=torch.float32), None)
    for got, want, old in zip(tensors_in(groups), tensors_in(copies), before, strict=True):
        if not _size(got - want) <= STEP_TOLERANCE * _size(want - old) + 4 * torch.finfo(want.dtype).eps * _size(want):
            raise Mismatch("the compiled optimizer step gave other weights than torch's own")


@contextmanager
def undone_on_error(tensors: Sequence[Tensor]) -> Iterator[None]:
    """After an error the tensors and torch's generators are as they were."""
    tensors = [tensor for tensor in tensors if tensor.layout == torch.strided and 0 not in tensor.stride()]
    copies = [tensor.detach().clone() for tensor in tensors]
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    cpu = torch.get_rng_state()
    try:
        yield
    except Exception:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.data.copy_(copy)
        torch.set_rng_state(cpu)
        if cuda is not None:
            torch.cuda.set_rng_state(cuda)
        raise


def _size(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach().double()))


def _close(got: Tensor, want: Tensor, floor: float, tolerance: float) -> bool:
    if not want.is_floating_point():
        return int((got != want).sum()) <= max(1, FLIPS * want.numel())
    if not (finite := want.isfinite()).all():  # a mask or a missing value, or else the finite check has its say
        finite &= got.isfinite()
        got, want = got[finite], want[finite]
    return torch.equal(got, want) or _size(got.double() - want.double()) <= tolerance * (_size(want) + floor)
