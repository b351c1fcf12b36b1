"""The weights that are validated, saved and left in the model: an EMA's, or those of an optimizer in eval mode."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from treadle._torch import eager
from treadle.engine.context import Resume
from treadle.engine.modes import with_modes
from treadle.engine.state import State
from treadle.errors import UsageError
from treadle.runs.subclasses import is_wrapper, unwrapped
from treadle.runs.weights import is_sharded, local, named_weights, sharded_like

STATISTICS = ("running_mean", "running_var")  # a norm layer's must fit the weights, so they are averaged with them


class EMA:
    """With no decay it holds nothing."""

    def __init__(self, decay: float | None, state: State) -> None:
        self.decay, self._state, self._optimizers = decay, state, list(state.optimizers.values())
        self._parameters: dict[Tensor, Tensor] = {}
        """Each one's average. It begins as a copy after its first step."""
        self._statistics: dict[tuple[nn.Module, str], Tensor] = {}  # by name, since a buffer may be replaced
        self._sizes: list[int] | None = None
        self.spare_memory: Callable[[], list[Tensor]] = list
        """Gives tensors on the host that may be overwritten."""
        for tensor in filter(is_wrapper, state.trained() if decay else ()):
            if tensor.requires_grad and any(inner.itemsize == 1 for inner in unwrapped(tensor)):
                kind = type(local(tensor)).__name__
                raise UsageError(f"a trained {kind} is quantized, so it cannot hold an average: leave out average=")

    def averages(self) -> dict[Tensor, Tensor]:
        return self._parameters | {getattr(*place): average for place, average in self._statistics.items()}

    @torch.no_grad()
    def update(self, skipped: Tensor | None) -> None:
        """`skipped` is a flag, in fp16."""
        assert self.decay is not None
        if skipped is not None and skipped.is_cpu and skipped:
            return
        weight = 1 - self.decay
        for sharded in (False, True) if self._state.is_sharded else (None,):
            pairs = [(a, t) for t, a in self.averages().items() if sharded is None or is_sharded(t) == sharded]
            averages, now = [a for a, _ in pairs], [t if t.dtype == a.dtype else t.to(a.dtype) for a, t in pairs]
            if skipped is not None and not skipped.is_cpu:
                for average, tensor in zip(averages, now, strict=True):
                    average.add_((tensor - average) * (~skipped * weight).to(average.device))
            elif pairs:
                eager.foreach_lerp_(averages, now, weight)
        if self._sizes != (sizes := [len(g["params"]) for each in self._optimizers for g in each.param_groups]):
            self._sizes = sizes
            frozen = set(filter(_is_frozen, self._state.in_first_groups()))
            self._adopt(lambda tensor: None if tensor in frozen else tensor)

    def adopt_unfrozen(self) -> None:
        """Before a step. A frozen parameter is its own average, and needs no copy until it is about to move."""
        if self._parameters:
            self._adopt({each: each for each in self._state.in_first_groups() if not _is_frozen(each)}.get)

    def _adopt(self, start: Any) -> None:
        """Begin to average each trained tensor and statistic for which `start` gives a value."""

        def begun(tensor: Tensor) -> Tensor:
            wide = tensor.detach().to(torch.float32 if tensor.itemsize < 4 else tensor.dtype, copy=True)
            return wide.copy_(sharded_like(tensor, start(tensor)))  # half precision cannot take a thousandth of a step

        trained = self._state.trained()
        for tensor in trained:
            if is_lazy(tensor):
                self._sizes = None
            elif tensor not in self._parameters and start(tensor) is not None:
                self._parameters[tensor] = begun(tensor)
        models = [module for module in self._state.modules.values() if not set(trained).isdisjoint(module.parameters())]
        for place in ((part, name) for module in models for part in module.modules() for name in STATISTICS):
            buffer: Any = dict(place[0].named_buffers(recurse=False)).get(place[1])
            is_new = buffer is not None and not is_lazy(buffer) and place not in self._statistics
            if is_new and buffer.is_floating_point() and start(buffer) is not None:
                self._statistics[place] = begun(buffer)

    def state_dict(self) -> dict[str, Tensor]:
        """The averages of tensors outside modules. A module's are its saved weights."""
        return {name: self._parameters[t] for name, t in self._state.of_type(Tensor).items() if t in self._parameters}

    def load_state_dict(self, state: dict[str, Tensor], resume: Resume) -> None:
        self._load(self._state.of_type(Tensor), state)

    def load_module(self, name: str, averages: dict[str, Any]) -> None:
        self._load(named_weights(self._state.modules[name]), averages)

    @torch.no_grad()
    def _load(self, tensors: dict[str, Any], averages: dict[str, Any]) -> None:
        if self.decay and averages:
            self._adopt({tensors[key]: average for key, average in averages.items() if key in tensors}.get)

    @contextmanager
    def optimizers_in_eval(self) -> Iterator[dict[Tensor, Tensor]]:
        """Yields copies of the training weights. They come back exactly, which `train` alone would not do."""
        optimizers = with_modes(self._optimizers)
        changed = [parameter for each in optimizers for group in each.param_groups for parameter in group["params"]]
        with _restored([parameter for parameter in changed if not is_lazy(parameter)]) as trained:
            for optimizer in optimizers:
                optimizer.eval()
            try:
                yield trained
            finally:
                for optimizer in optimizers:
                    optimizer.train()

    @contextmanager
    def applied(self, borrows: bool = True) -> Iterator[None]:
        """If it `borrows`, the training weights wait in spare memory."""
        averages = self.averages()
        with self.optimizers_in_eval(), _restored(list(averages), self.spare_memory() if averages and borrows else ()):
            _copy_into(averages)
            yield

    def apply(self) -> None:
        """For good, as a run ends."""
        for optimizer in with_modes(self._optimizers):
            optimizer.eval()
        _copy_into(self.averages())


def _is_frozen(tensor: Tensor) -> bool:
    return not tensor.requires_grad and tensor.grad is None


@contextmanager
def _restored(tensors: list[Tensor], spare: Iterable[Tensor] = ()) -> Iterator[dict[Tensor, Tensor]]:
    """The copies wait on the host, since a device's memory is scarcer."""
    free, copies = defaultdict(list), {}
    for buffer in spare:
        free[buffer.shape, buffer.dtype].append(buffer)
    for tensor in tensors:
        own = local(tensor)
        if not is_wrapper(own) and (fitting := free[own.shape, own.dtype]):
            copies[tensor] = fitting.pop().copy_(own.detach())
        else:
            copies[tensor] = tensor.detach().to("cpu", copy=True)
    try:
        yield copies
    finally:
        _copy_into(copies)


@torch.no_grad()
def _copy_into(values: dict[Tensor, Tensor]) -> None:
    for tensor, value in values.items():
        (tensor if is_sharded(value) else local(tensor)).copy_(value)
