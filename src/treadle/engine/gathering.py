"""`all_gather`: every rank's rows inside a loss, with their gradients, as a contrastive loss needs for negatives."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.errors import UsageError


class CannotGather(UsageError):
    """The ranks are not each running their share of one batch, or its gradients would be weighed wrongly."""


class Share:
    """This rank's share of the batch that runs inside the `with`."""

    def __init__(self, samples: int | None, gather: Callable[[Any], list[Any]]) -> None:
        self.is_filler, self.gather, self.gathered = samples == 0, gather, False

    def __enter__(self) -> Self:
        _running.append(self)
        return self

    def __exit__(self, *error: Any) -> None:
        _running.pop()


_running: list[Share] = []


def all_gather(tensor: Tensor) -> Tensor:
    """All ranks' rows of a tensor, in the batch's order. Gradients flow back to each. Alone, it is the tensor."""
    if not isinstance(tensor, Tensor) or not tensor.ndim:
        raise UsageError("all_gather takes a tensor that has a row for each sample")
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return tensor
    if not _running:
        raise CannotGather(
            "all_gather works inside a loss or score that Treadle calls on a whole batch: not with micro_batch_size, "
            "nor before a backward pass of your own. To save memory, checkpoint the model on chunks of the batch"
        )
    share = _running[-1]
    share.gathered = True
    own = tensor[: 0 if share.is_filler else None]
    shapes = share.gather(tuple(own.shape))
    if len({shape[1:] for shape in shapes}) > 1:
        raise UsageError(f"all_gather needs rows of one shape, but the ranks' tensors have the shapes {shapes}")
    return _AllGather.apply(own, [shape[0] for shape in shapes])


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, sizes: list[int]) -> Tensor:
        context.sizes, padded = sizes, own.new_zeros(max(sizes), *own.shape[1:])
        padded[: len(own)] = own
        dist.all_gather(shares := [torch.empty_like(padded) for _ in sizes], padded)
        return torch.cat([share[:size] for share, size in zip(shares, sizes, strict=True)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        dist.all_reduce(summed := gradient.clone(memory_format=torch.contiguous_format))
        return summed.split(context.sizes)[dist.get_rank()], None
