"""Summing gradients over ranks, once in a step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from treadle._torch import eager
from treadle.engine.backend.device import scalar
from treadle.engine.backend.distributed import Ranks
from treadle.engine.update.gradients import gradients_of, scale_
from treadle.runs.weights import is_sharded

BUCKET_BYTES = 25 << 20
UNUSED, SPARSE, DENSE = 0.0, 1.0, math.inf
"""The sum of several ranks' gradients is of the highest kind, which the sum of these numbers shows too."""


class AllReduce:
    """Gradients travel in flat buckets, which then take their place."""

    def __init__(self, parameters: Sequence[Tensor], ranks: Ranks) -> None:
        self._ranks, self._sharded = ranks, list[Tensor]()
        self._buckets: list[list[Tensor]] = []
        room, kind = 0, None
        for parameter in reversed(parameters):
            if type(parameter) is not Parameter and is_sharded(parameter):
                self._sharded.append(parameter)
                continue
            if room <= 0 or kind != (parameter.dtype, parameter.device):
                self._buckets.append([])
                room, kind = BUCKET_BYTES, (parameter.dtype, parameter.device)
            self._buckets[-1].append(parameter)
            room -= parameter.nbytes
        self.can_overlap = len(self._buckets) > 1
        self._sent: list[tuple[Tensor, Any, list[Tensor]]] = []
        self._kinds: list[float] = []
        self._sparse: dict[Tensor, Tensor] = {}

    @contextmanager
    def overlapped(self) -> Iterator[None]:
        """Around the step's last backward pass: each bucket but the last leaves as soon as it is full."""
        ready: set[Tensor] = set()

        def on_ready(parameter: Tensor) -> None:
            ready.add(parameter)
            while len(self._sent) < len(self._buckets) - 1 and ready.issuperset(self._buckets[len(self._sent)]):
                self._send(self._buckets[len(self._sent)])

        with ExitStack() as hooks:
            for parameter in (parameter for bucket in self._buckets[:-1] for parameter in bucket):
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(on_ready))
            yield

    def finish(self, total: Any, count: Any, device: torch.device) -> tuple[Tensor, Tensor]:
        """Leave the summed gradients in `.grad`, and return the sums of the loss's total and count."""
        parameters = [parameter for bucket in self._buckets for parameter in bucket]
        wide = any(
            parameter.dtype is torch.float64 for parameter in (*(each[0] for each in self._buckets), *self._sharded)
        )
        tail = torch.stack([scalar(n, device, torch.float64 if wide else torch.float32) for n in (total, count)])
        # The two numbers ride with the last bucket, unless its type is too coarse for a count.
        if not parameters or (parameters[-1].dtype, parameters[-1].device) != (tail.dtype, tail.device):
            self._buckets.append([])
        for bucket in self._buckets[len(self._sent) :]:
            self._send(bucket, tail if bucket is self._buckets[-1] else None)
        # So do the kinds, unless reading them would wait for a device.
        kinds = self._ranks.all_reduce_max(*self._kinds) if parameters and not tail.is_cpu else []
        sums: list[Tensor] = []
        for flat, work, shapes in self._sent:
            work.wait()
            sums += eager.unflatten(flat, shapes)
        tail = sums.pop()
        kinds = tail[2:].tolist() if tail.is_cpu else kinds
        for parameter, summed, kind in zip(parameters, sums, kinds, strict=True):
            if kind == DENSE:
                fits = parameter.is_contiguous() and parameter.numel()
                parameter.grad = summed if fits else torch.empty_like(parameter).copy_(summed.view(parameter.shape))
            elif kind != UNUSED:
                parameter.grad = self._as_sparse(parameter, summed)
        scale_(gradients_of(self._sharded), self._ranks.size)  # FSDP has already taken their mean
        return tail[0], tail[1]

    def _send(self, bucket: list[Tensor], tail: Tensor | None = None) -> None:
        parts = []
        for parameter in bucket:
            gradient, parameter.grad = parameter.grad, None
            self._kinds.append(UNUSED if gradient is None else SPARSE if gradient.is_sparse else DENSE)
            if gradient is None:
                gradient = torch.zeros_like(parameter)
            elif gradient.layout != torch.strided or gradient.requires_grad:
                if gradient.is_sparse:
                    self._sparse[parameter] = gradient.coalesce().indices()
                gradient = gradient.detach().to_dense()
            parts.append(gradient)
        tails = [] if tail is None else [torch.cat([tail, tail.new_tensor(self._kinds)]) if tail.is_cpu else tail]
        parts += tails
        flat = eager.flatten(parts) if len(parts) > 1 else parts[0].flatten().clone()  # it is summed in place
        self._sent.append((flat, dist.all_reduce(flat, async_op=True), [*bucket, *tails]))

    def _as_sparse(self, parameter: Tensor, summed: Tensor) -> Tensor:
        """With every row that some rank used, even one whose sum is 0: a sparse optimizer steps just those."""
        own = self._sparse.get(parameter)
        used = [each for each in self._ranks.gather(None if own is None else own.cpu()) if each is not None]
        indices = torch.cat(used, 1).unique(dim=1).to(summed.device)
        return torch.sparse_coo_tensor(indices, summed[tuple(indices)], summed.shape, check_invariants=False)
