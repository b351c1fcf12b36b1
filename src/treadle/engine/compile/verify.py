"""A compiler can be wrong, so a new graph is compared with the same work done eagerly. The host does the comparing."""

import statistics

import torch
from torch import Tensor
from torch.optim import Optimizer

# Relative errors. A ReLU that rounds to its other side moves a gradient far more than the rounding itself.
TOLERANCE, HALF_TOLERANCE, STEP_TOLERANCE = 0.02, 0.3, 1e-3
FLIPS = 0.1  # the share of whole numbers, such as winning classes, that may differ


class Mismatch(Exception):
    """Why a function cannot run compiled."""


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(each.detach().flatten().contiguous().view(torch.uint8) for each in (first, second)))


def compare(results: list[Tensor], expected: list[Tensor], inputs: int, half: bool) -> None:
    """The last of them, as many as `inputs`, are inputs that the graph may have changed."""
    outputs = [each for each in expected[: len(expected) - inputs] if _is_inexact(each)]
    floor = statistics.median([_size(_real(each).nan_to_num(0, 0, 0)) for each in outputs] or [0])
    tolerance = HALF_TOLERANCE if half or any(each.itemsize <= 2 for each in outputs) else TOLERANCE
    if not all(_close(got.detach().cpu(), want, floor, tolerance) for got, want in zip(results, expected, strict=True)):
        raise Mismatch("the compiled graph gave other values or gradients than the eager one")


def compare_step(optimizer: Optimizer, gradients: dict[Tensor, Tensor], before: dict[Tensor, Tensor]) -> None:
    """The optimizer's own `step()` must take the graph's gradients from `before` to the same weights and state.

    Eager gradients would not do: Adam turns a gradient that is only rounding noise into a step of full size.
    """
    if not all(gradient.isfinite().all() for gradient in gradients.values()):
        return  # the run is about to end for that
    for settings in optimizer.param_groups:
        for parameter in filter(gradients.__contains__, settings["params"]):
            twin, state = before[parameter].clone(), optimizer.state.get(parameter, {})
            reference = type(optimizer)([twin])  # type: ignore[call-arg]
            reference.param_groups[0].update(settings, params=[twin])
            tensors = {key: value for key, value in state.items() if isinstance(value, Tensor) and value in before}
            reference.state[twin] = state | {key: before[value].clone() for key, value in tensors.items()}
            twin.grad = on_host(gradients[parameter])
            reference.step()
            for got, want in [(parameter, twin), *((tensors[key], reference.state[twin][key]) for key in tensors)]:
                rounding = 4 * torch.finfo(want.dtype).eps * _size(want)
                if not _size(got - want) <= STEP_TOLERANCE * _size(want - before[got]) + rounding:
                    raise Mismatch("the compiled optimizer step gave other weights than the optimizer's own")


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _size(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach().double()))


def _close(got: Tensor, want: Tensor, floor: float, tolerance: float) -> bool:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    if not _is_inexact(want):
        return int((got != want).sum()) <= max(1, FLIPS * want.numel())
    got, want = _real(got), _real(want)
    if not (finite := want.isfinite()).all():  # a mask or a missing value, or else the finite check has its say
        finite &= got.isfinite()
        got, want = got[finite], want[finite]
    return torch.equal(got, want) or _size(got.double() - want.double()) <= tolerance * (_size(want) + floor)
