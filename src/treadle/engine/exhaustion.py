"""When a GPU runs out of memory: what would fit, as a note on torch's own error."""

import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from math import ceil
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from treadle.data.batches import count_samples, parts_of
from treadle.data.rng import fork_rng
from treadle.data.streams import Stream
from treadle.engine import hardware
from treadle.engine.recorder import Recorder
from treadle.engine.step import OWN, Step
from treadle.metrics.values import Carry, as_values
from treadle.runs.weights import is_sharded
from treadle.trees import on_tensors, tensors_in

if TYPE_CHECKING:
    from treadle.engine.session import Session

START = "Treadle: the GPU ran out of memory"
UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
USABLE = 0.85  # the rest is lost to fragments and to kernels' workspaces
COPIES = {"Adam": 2, "AdamW": 2, "NAdam": 2, "RAdam": 2, "Adamax": 2, "Adadelta": 2, "Adagrad": 1, "RMSprop": 1}
TRIAL_ROWS = 2  # BatchNorm refuses one


@contextmanager
def explained(session: "Session") -> Iterator[None]:
    """What the GPU holds on entry, beside the state, is taken to stay there."""
    there = [tensor for tensor in _state_tensors(session) if tensor.is_cuda]
    others = torch.cuda.memory_allocated(session.device) - _bytes(there) if session.device.type == "cuda" else 0
    try:
        yield
    except torch.OutOfMemoryError as error:
        if not any(note.startswith(START) for note in getattr(error, "__notes__", ())):  # a run inside this one
            with suppress(Exception):  # nothing may hide the error itself
                error.add_note(_advice(session, error, max(0, others)))
        raise


def figures(device: torch.device) -> tuple[int, int]:
    """The bytes that this process can have, and those that its tensors take."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(allowed, free + torch.cuda.memory_reserved(device)), torch.cuda.memory_allocated(device)


def _advice(session: "Session", error: BaseException, others: int) -> str:
    (capacity, taken), fixed = figures(session.device), _fixed_bytes(session) + others
    room = capacity - fixed
    known = f"Of {_size(capacity)}, the weights, gradients, optimizer state and other tensors need {_size(fixed)}."
    if room <= 0:
        return (
            f"{START}. {known} So no batch_size fits: free the GPU, freeze or shard part of the model, "
            "or take an optimizer with less state."
        )
    frames = {frame.f_code.co_qualname: frame for frame, _ in traceback.walk_tb(error.__traceback__)}
    if Recorder.validate.__qualname__ in frames:
        return (
            f"{START} in validation, so accumulate would not help. "
            "Give valid= as a DataLoader with smaller batches than it has now, or lower batch_size."
        )
    step = session.updates.step if hasattr(session, "updates") else None
    if step is None or step.batch is None:
        return f"{START}, but not in a step on a batch, so batch_size may not be the cause. {known}"
    call = frames.get("Step.update") or frames.get("Step.gradients")
    samples = count_samples(parts_of(step.batch)[0]) or step.samples or 1
    asked = re.search(rf"Tried to allocate ([\d.]+) ({'|'.join(UNITS)})", str(error))
    seen = taken + (float(asked[1]) * UNITS[asked[2]] if asked else 0) - fixed
    counted = call and _counted_bytes(session, step, call.f_locals["loss"], call.f_locals["batch"], samples)
    need = max(seen, room, counted or 0)
    known += f" A batch of {samples} needs {'about' if need == counted else 'at least'} {_size(need)} more."
    most = int(USABLE * room / need * samples) * session.ranks.size
    if need != counted:  # only a bound is known, and small steps down would each fail again
        most = min(most, samples // 2 * session.ranks.size)
    if not most:
        return f"{START}. {known} Even one sample may not fit: try bf16, activation checkpointing or smaller inputs."
    return f"{START}. {known} {_settings(session, most, samples, bool(call))}"


def _settings(session: "Session", most: int, samples: int, in_update: bool) -> str:
    options, source = session.options, session.feed.source
    loaded = isinstance(source, Stream) or getattr(source, "loader", None) is not None
    made = loaded or source.batch_size or not options.batch_size  # by the data, whatever batch_size says
    whole = ((source.batch_size if made else options.batch_size) or samples * session.ranks.size) * options.accumulate
    # An exact split, unless that takes much smaller batches than would fit.
    size = next((size for size in range(most, most // 3, -1) if whole % size == 0), ceil(whole / ceil(whole / most)))
    count = ceil(whole / size)
    advice = f"Have the data make batches of {size}" if made else f"Try batch_size={size}"
    changes = ["data" if made else "batch_size"]
    if not in_update:
        advice += ". To keep the step as large, take it with step.update and accumulate."
    elif session.state.carried:
        advice += ". Steps are then smaller too, since carried state rules out accumulate."
    else:
        same = "the same" if size * count == whole else f"{size * count}, not"
        advice += f" with accumulate={count}: a step then has {same} {whole} samples."
        changes.append("accumulate")
    if session.saver.step is not None:
        advice += f" To continue this run, add allow={changes}; its unfinished epoch then starts again."
    return advice


def _state_tensors(session: "Session") -> set[Tensor]:
    state = session.state
    kept = tensors_in([list(optimizer.state.values()) for optimizer in state.optimizers.values()])
    return {tensor for tensor in (*state.parameters().values(), *state.buffers(), *kept) if not is_lazy(tensor)}


def _fixed_bytes(session: "Session") -> int:
    """An optimizer's state is made at its first step, so before that it is foretold from its kind."""
    total = _bytes(_state_tensors(session))
    for optimizer in session.state.optimizers.values():
        for group in optimizer.param_groups:
            trained = [p for p in group["params"] if p.requires_grad and not is_lazy(p)]
            copies = COPIES.get(type(optimizer).__name__, bool(group.get("momentum"))) + bool(group.get("amsgrad"))
            total += _bytes(trained) * (2 if session.options.average else 1)
            total += _bytes(p for p in trained if not optimizer.state.get(p)) * copies
    return total


def _counted_bytes(session: "Session", step: Step, loss: Any, batch: Any, samples: int) -> float | None:
    """What the batch would keep for its backward pass, from forward passes of a few rows that keep nothing."""
    batch = parts_of(step.batch if batch is OWN else batch)[0]
    if samples <= 2 * TRIAL_ROWS or count_samples(batch) != samples:
        return None
    buffers = {buffer: buffer.to("cpu", copy=True) for buffer in session.state.buffers()}
    try:
        few, more = (_kept_bytes(session, loss, batch, rows) for rows in (TRIAL_ROWS, 2 * TRIAL_ROWS))
    except Exception:  # the loss may not take part of a batch, or that may not fit either
        return None
    finally:
        for buffer, before in buffers.items():
            buffer.detach().copy_(before)
    return few + (more - few) * (samples / TRIAL_ROWS - 1)


def _kept_bytes(session: "Session", loss: Any, batch: Any, rows: int) -> int:
    batch = on_tensors(lambda tensor: tensor[:rows].clone() if tensor.ndim else tensor, batch)
    seen = WeakSet(tensor.untyped_storage() for tensor in _state_tensors(session))
    sizes = [0]

    def count(tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            sizes.append(storage.nbytes())

    hooks = torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0))
    with fork_rng(), hardware.autocast(session.device, session.precision), hooks:
        values = as_values(loss(batch))
    session.state.carried |= {name for name, value in values.items() if type(value) is Carry}  # if no step has ended
    return sum(sizes) + 2 * max(sizes)  # the backward pass holds the gradients on both sides of a layer


def _bytes(tensors: Iterable[Any]) -> int:
    local = [tensor.to_local() if is_sharded(tensor) else tensor for tensor in tensors]
    return sum(tensor.nbytes for tensor in local if tensor.layout == torch.strided)


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.3g} MiB"
