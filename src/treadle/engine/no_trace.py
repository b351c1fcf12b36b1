"""Training that leaves no trace. The user's objects are lent copies of their contents, and get their own back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from treadle.data.base import Source
from treadle.data.generators import generators_of
from treadle.data.rng import fork_rng
from treadle.engine.containers import refill
from treadle.engine.state import State
from treadle.engine.state_io import put, take
from treadle.engine.undo import restorer
from treadle.runs.weights import is_sharded


@contextmanager
def undone(state: State, source: Source, loss: Any, *others: Any) -> Iterator[list[str]]:
    """Afterwards the state, the data, the loss, the `others` (modules and optimizers) and all generators are as before.

    It yields what cannot be undone, in words.
    """
    left = []
    if source.caveat:
        left.append("the data is a one-shot iterator, which this would use up: give a list of some of its batches")
    originals, values = state.on_entry, state.values
    parts = [*state.originals.values(), loss, *others]
    parts += [each for path in originals.buffers for each in originals.inside[path].values()]
    modules = {inner for part in parts if isinstance(part, nn.Module) for inner in part.modules()}
    held = [value for module in modules for value in (*vars(module).values(), *module.buffers(recurse=False))]
    held += [parameter for module in modules for parameter in module.parameters(recurse=False)]
    tensors = {id(value): value for value in (*parts, *held) if isinstance(value, Tensor)}
    if any(map(is_lazy, tensors.values())):
        left.append("the model has lazy parameters, which could not be unmade: run one batch through it first")
    optimizers = {part for part in parts if isinstance(part, Optimizer)}
    shared = tensors | {id(part): part for part in (*modules, *optimizers)}
    with ExitStack() as undo:
        undo.enter_context(fork_rng(*(g for owner in (loss, source, *modules) for g in generators_of(owner).values())))
        undo.callback(source.load_state_dict, deepcopy(source.state_dict()))
        for tensor in tensors.values():
            if not tensor.is_leaf or is_lazy(tensor):
                continue
            if is_sharded(tensor) or not (tensor.is_cpu or tensor.is_meta):  # a device may have no room for a copy
                undo.callback(_copy_back, tensor, tensor.detach().to("cpu", copy=True), tensor.grad)
                tensor.grad = None
            else:
                undo.callback(_give_back, tensor, tensor.data, tensor.grad)
                tensor.data, tensor.grad = tensor.data.clone(), None
        for value in (value for module in modules for value in vars(module).values()):
            if isinstance(value, dict | list | set):  # a module's buffers and parameters among them
                undo.callback(refill, value, copy(value))
        for optimizer in optimizers:
            undo.callback(refill, vars(optimizer), dict(vars(optimizer)))
            vars(optimizer).update(deepcopy(vars(optimizer), dict(shared)))
        for name in values:
            try:
                undo.callback(put, deepcopy(take({name: values[name]}, originals), dict(shared)), values)
            except (TypeError, RuntimeError):
                left.append(f"state[{name!r}] cannot be copied")
        undo.callback(restorer(modules, [each for each in parts if isinstance(each, list | dict)]))
        yield left


def _give_back(tensor: Tensor, data: Tensor, gradient: Tensor | None) -> None:
    tensor.grad = None
    tensor.data = data
    tensor.grad = gradient


def _copy_back(tensor: Tensor, kept: Tensor, gradient: Tensor | None) -> None:
    refill(tensor, kept.to(tensor.device) if is_sharded(tensor) else kept)
    tensor.grad = gradient
