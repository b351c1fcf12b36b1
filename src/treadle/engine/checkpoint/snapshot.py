"""A checkpoint's contents, copied to the host so that training can go on while they are written."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import Parameter

from treadle.data.feed import Feed
from treadle.engine.checkpoint.finite import count_non_finite
from treadle.engine.checkpoint.pretrained import Pretrained
from treadle.engine.checkpoint.record import Record
from treadle.engine.context import Context, Progress, Stateful
from treadle.engine.ema import EMA
from treadle.engine.state import State
from treadle.engine.state_io import unsavable_named
from treadle.errors import Diverged
from treadle.runs.checkpoints import EXTRA, FROZEN, RAW, RAW_EXTRA, WEIGHTS, file_name
from treadle.runs.plain import encode
from treadle.runs.weights import has_values, is_sharded, marks_of, named_weights
from treadle.trees import gathered

SHARED, PER_RANK = "shared", "ranks"
MOST_PINNED = 4 << 30  # pinned memory copies faster, but is locked, and rounded up to a power of two
LARGE_FROZEN, LARGE_TENSOR = 4 << 20, 1 << 16
SAFE_TYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.uint8}
SAFE_TYPES |= {torch.int8, torch.int16, torch.int32, torch.int64}


class Snapshot:
    def __init__(
        self,
        context: Context,
        state: State,
        ema: EMA,
        parts: Mapping[tuple[str, str], Stateful],
        progress: Progress,
        feed: Feed,
        record: Record,
        plan: dict[str, Any],
    ) -> None:
        self._ranks, self._say, self._state, self._ema, self._parts = context.ranks, context.say, state, ema, parts
        self._progress, self._feed, self._record, self._plan = progress, feed, record, plan
        self._frozen: dict[str, Any] = {}  # marks of the frozen files in the newest checkpoint
        self._pretrained: dict[str, Pretrained] = {}
        self._buffers: dict[str, Tensor] = {}  # kept, because fresh memory is several times slower to fill
        self._masks, self._finite_at = count_non_finite(state), 0  # a mask may hold infinities from the start

    def check_finite(self) -> None:
        step, first = self._progress.step, self._finite_at + 1
        self._finite_at = step
        gained = [name for name, count in count_non_finite(self._state).items() if count > self._masks.get(name, 0)]
        for names in filter(None, self._ranks.gather(gained)):
            when = f"between steps {first} and {step}" if first < step else f"at step {step}"
            raise Diverged(f"{names[0]} stopped being finite {when}", step)

    def state(self, notes: dict[str, Any]) -> dict[str, Any]:
        """All but the weights."""
        shared = self._progress.state_dict() | notes | {"plan": self._plan}
        shared |= {"identity": self._record.identity(), "record": self._record.state_dict()}
        own = {"feed": self._feed.state_dict()}
        for (scope, name), part in self._parts.items():
            (shared if scope == SHARED else own)[name] = part.state_dict()
        with unsavable_named(self._state.values):
            own = encode(own, "state", self._copy)
        return {SHARED: encode(shared, "shared", self._copy), PER_RANK: self._ranks.gather(own)}

    def continue_from(self, checkpoint: Path | None) -> None:
        self._finite_at = self._progress.step
        for name in self._state.modules if checkpoint else ():
            frozen = self._split(name, self._ema.averages())[1]
            if frozen and checkpoint and _same_keys(checkpoint / file_name(name, FROZEN), frozen):
                self._frozen[name] = marks_of(frozen)

    def release(self) -> None:
        self._buffers.clear()

    def weights(self, newest: Path | None) -> tuple[dict[str, Any], dict[str, Path], list[str]]:
        """The modules' files, those that are the same as in the `newest` checkpoint, and the modules' names."""
        files: dict[str, Any] = {}
        linked: dict[str, Path] = {}
        averages = self._ema.averages()
        with self._ema.optimizers_in_eval() as switched:
            trained = {tensor: tensor for tensor in averages} | switched
            for name in self._state.modules:
                entries, frozen = self._split(name, trained)
                marks, tensors = marks_of(frozen), {key: v for key, v in entries.items() if isinstance(v, Tensor)}
                if frozen and newest and self._frozen.get(name) == marks:
                    linked[file_name(name, FROZEN)] = newest
                elif frozen:
                    files[file_name(name, FROZEN)] = {key: self._copy("", value, True) for key, value in frozen.items()}
                self._frozen[name] = marks
                shown = entries | {key: averages[value] for key, value in tensors.items() if value in averages}
                raw = {key: trained[value] for key, value in tensors.items() if value in trained}
                files |= self._files(name, shown, WEIGHTS, EXTRA) | self._files(name, raw, RAW, RAW_EXTRA)
        for name in self._state.modules:
            self._pretrained[name].complete(files, list(self._frozen[name]), self._ema.applied)
        return files, linked, list(self._state.modules)

    def _split(self, name: str, trained: dict[Tensor, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Of the entries that are stored, those that each checkpoint writes, and those that are written once."""
        entries = {key: value for key, value in named_weights(self._state.modules[name]).items() if has_values(value)}
        fixed = {
            key: value
            for key, value in entries.items()
            if _is_safe(value) and not (value.requires_grad or value in trained or is_sharded(value))
        }
        if name not in self._pretrained:
            self._pretrained[name] = Pretrained(name, self._state.modules, self._ranks.rank == 0, self._say)
        entries, fixed = self._pretrained[name].stored(entries, fixed)
        frozen: dict[str, Tensor] = {key: value for key, value in fixed.items() if isinstance(value, Parameter)}
        frozen = frozen if sum(value.nbytes for value in frozen.values()) >= LARGE_FROZEN else {}
        return {key: value for key, value in entries.items() if key not in frozen}, frozen

    def _files(self, name: str, entries: dict[str, Any], suffix: str, extra_suffix: str) -> dict[str, Any]:
        """What safetensors cannot hold goes in a second file."""
        safe = {key: self._copy(f"{name}{suffix}/{key}", v, True) for key, v in entries.items() if _is_safe(v)}
        files = {file_name(name, suffix): safe} if safe or suffix == WEIGHTS else {}
        if extra := {key: value for key, value in entries.items() if key not in safe}:
            files[file_name(name, extra_suffix)] = encode(extra, name + extra_suffix, self._copy)
        return files

    def _copy(self, path: str, tensor: Tensor, contiguous: bool = False) -> Tensor:
        tensor = tensor.detach()
        tensor = gathered(tensor)
        if self._ranks.rank and not path.startswith("state."):
            return torch.empty(0)  # rank 0 writes what all share
        layout = torch.contiguous_format if contiguous else torch.preserve_format
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.nbytes < LARGE_TENSOR or not path:
            return tensor.to("cpu", copy=True, **({"memory_format": layout} if tensor.layout == torch.strided else {}))  # type: ignore[call-overload]
        buffer = self._buffers.get(path)
        if (
            buffer is None
            or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype)
            or not (contiguous or buffer.stride() == tensor.stride())
        ):
            pins = tensor.is_cuda and tensor.nbytes + sum(each.nbytes for each in self._buffers.values()) < MOST_PINNED
            buffer = self._buffers[path] = torch.empty_like(tensor, device="cpu", memory_format=layout, pin_memory=pins)
        return buffer.copy_(tensor)


def _is_safe(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value.dtype in SAFE_TYPES


def _same_keys(file: Path, frozen: dict[str, Tensor]) -> bool:
    from safetensors import safe_open

    if not file.exists():
        return False
    with safe_open(file, "pt") as stored:
        return set(stored.keys()) == frozen.keys()
