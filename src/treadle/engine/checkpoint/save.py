"""Taking checkpoints. The loop waits only for a copy in memory; a thread writes it."""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from treadle._torch import eager
from treadle.data.feed import Feed
from treadle.engine.best import Best
from treadle.engine.checkpoint.finite import count_non_finite
from treadle.engine.checkpoint.record import Record
from treadle.engine.context import Context, Progress, Stateful
from treadle.engine.ema import EMA
from treadle.engine.options import Options
from treadle.engine.state import State
from treadle.engine.status import Status
from treadle.errors import Diverged
from treadle.runs import checkpoints, holds
from treadle.runs.checkpoints import EXTRA, FROZEN, RAW, RAW_EXTRA, START, STATE, WEIGHTS, file_name
from treadle.runs.files import sync
from treadle.runs.folder import Folder
from treadle.runs.plain import encode
from treadle.runs.run import FORMAT
from treadle.runs.weights import is_sharded, named_weights

SHARED, PER_RANK = "shared", "ranks"
MOST_PINNED = 4 << 30  # pinned memory copies faster, but is locked, and rounded up to a power of two
LARGE_FROZEN, LARGE_TENSOR = 4 << 20, 1 << 16
WRITER_NICENESS = 5  # a quarter of a busy core; at half, every parallel kernel would take twice as long
SAFE_TYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.uint8}
SAFE_TYPES |= {torch.int8, torch.int16, torch.int32, torch.int64}
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Saver:
    def __init__(
        self,
        context: Context,
        options: Options,
        progress: Progress,
        folder: Folder,
        state: State,
        ema: EMA,
        best: Best,
        record: Record,
        feed: Feed,
        plan: dict[str, Any],
        parts: Mapping[tuple[str, str], Stateful],
        sync_device: Callable[[], None],
        status: Status,
    ) -> None:
        self._ranks, self._writes, self._progress, self._folder = (
            context.ranks,
            options.run is not False,
            progress,
            folder,
        )
        self._state, self._ema, self._best, self._record, self._feed = state, ema, best, record, feed
        self._plan, self._parts, self._sync_device, self._paused = plan, parts, sync_device, status.paused
        self._timer = context.timer
        self.step: int | None = None
        """That of the newest checkpoint."""
        self.owes = False
        """Whether that one was taken before its step's validation, and is to be replaced."""
        self._newest: Path | None = None
        self._frozen: dict[str, Any] = {}  # marks of the frozen files in the newest checkpoint
        self._buffers: dict[str, Tensor] = {}  # kept, because fresh memory is several times slower to fill
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._masks, self._finite_at = count_non_finite(state), 0  # a mask may hold infinities from the start

    def save(self, *, start: bool = False, partial: bool = False, ending: Any = None, owed: Any = None) -> None:
        """A `partial` checkpoint holds weights alone."""
        with self._timer.span("saving"), self._paused():
            self._check()
            if not self._writes:
                return
            self.wait()
            files, linked = self._module_files()
            if not partial:
                files[STATE] = self._state_file({"ending": ending, "owed": owed})
                self.step, self.owes = None if start else self._progress.step, bool(owed)
        if (run := self._folder.path) is not None:
            self._folder.check()
            step, modules = self._progress.step, list(self._state.modules)
            target = run / checkpoints.FOLDER / START if start else checkpoints.place(run, step)
            facts = {"format": FORMAT, "step": step, "modules": modules, "best": self._best.found}
            arguments = run, target, files, linked, facts | ({"partial": True} if partial else {})
            self._thread = threading.Thread(target=self._write, args=arguments, name="treadle-save")
            self._thread.start()

    def _check(self) -> None:
        self._sync_device()
        step, first = self._progress.step, self._finite_at + 1
        self._finite_at = step
        gained = [name for name, count in count_non_finite(self._state).items() if count > self._masks.get(name, 0)]
        for names in filter(None, self._ranks.gather(gained)):
            when = f"between steps {first} and {step}" if first < step else f"at step {step}"
            raise Diverged(f"{names[0]} stopped being finite {when}", step)

    def _state_file(self, notes: dict[str, Any]) -> dict[str, Any]:
        record, folder = self._record, self._folder
        shared = self._progress.state_dict() | notes | {"history": folder.history.size, "outputs": folder.outputs()}
        shared |= {"identity": record.identity(), "record": record.state_dict(), "plan": self._plan}
        own = {"feed": self._feed.state_dict()}
        for (scope, name), part in self._parts.items():
            (shared if scope == SHARED else own)[name] = part.state_dict()
        own = encode(own, "state", self._copy)
        return {SHARED: encode(shared, "shared", self._copy), PER_RANK: self._ranks.gather(own)}

    def continue_from(self, checkpoint: Path, is_start: bool, owes: bool) -> None:
        """The state has just been loaded from here."""
        self._finite_at, self._newest, self.owes = self._progress.step, checkpoint, owes
        self.step = None if is_start else self._progress.step
        for name, module in self._state.modules.items():
            frozen = _large_frozen(named_weights(module), self._ema.averages())
            if frozen and self._folder.path and _same_keys(checkpoint / file_name(name, FROZEN), frozen):
                self._frozen[name] = _marks(frozen)

    def _module_files(self) -> tuple[dict[str, Any], dict[str, Path]]:
        files: dict[str, Any] = {}
        linked: dict[str, Path] = {}
        averages = self._ema.averages()
        with self._ema.optimizers_in_eval() as switched:
            trained = {tensor: tensor for tensor in averages} | switched
            for name, module in self._state.modules.items():
                entries = {key: value for key, value in named_weights(module).items() if _has_values(value)}
                frozen = _large_frozen(entries, trained)
                marks, tensors = _marks(frozen), {key: v for key, v in entries.items() if isinstance(v, Tensor)}
                if frozen and self._newest and self._frozen.get(name) == marks:
                    linked[file_name(name, FROZEN)] = self._newest
                elif frozen:
                    files[file_name(name, FROZEN)] = {key: self._copy("", value, True) for key, value in frozen.items()}
                self._frozen[name] = marks
                shown = entries | {key: averages[value] for key, value in tensors.items() if value in averages}
                raw = {key: trained[value] for key, value in tensors.items() if value in trained}
                files |= self._files(name, {key: shown[key] for key in shown if key not in frozen}, WEIGHTS, EXTRA)
                files |= self._files(name, raw, RAW, RAW_EXTRA)
        return files, linked

    def _files(self, name: str, entries: dict[str, Any], suffix: str, extra_suffix: str) -> dict[str, Any]:
        """What safetensors cannot hold goes in a second file."""
        safe = {key: self._copy(f"{name}{suffix}/{key}", v, True) for key, v in entries.items() if _is_safe(v)}
        files = {file_name(name, suffix): safe} if safe or suffix == WEIGHTS else {}
        if extra := {key: value for key, value in entries.items() if key not in safe}:
            files[file_name(name, extra_suffix)] = encode(extra, name + extra_suffix, self._copy)
        return files

    def _copy(self, path: str, tensor: Tensor, contiguous: bool = False) -> Tensor:
        tensor = tensor.detach()
        tensor = tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]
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

    def _write(
        self, run: Path, target: Path, files: dict[str, Any], linked: dict[str, Path], facts: dict[str, Any]
    ) -> None:
        try:
            if sys.platform == "linux" and hasattr(os, "nice"):  # elsewhere it would apply to the whole process
                os.nice(WRITER_NICENESS)
            sync(self._folder.history.path or run)  # the checkpoint counts on these rows
            checkpoints.write(target, files, linked, facts, self._folder.check)
            self._newest = target
            while self._folder.partial:
                if (place := self._folder.partial.pop()) != target:
                    checkpoints.remove(place)
            if target.name != START and "partial" not in facts:
                self._prune(run, {best["step"] for best in facts["best"].values()})
        except Exception as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            self._error = OSError(getattr(cause, "errno", None), f"could not save {target}: {cause}")
            self._error.__cause__ = error

    def _prune(self, run: Path, best: set[int]) -> None:
        steps, keep = checkpoints.steps(run), self._record.keep
        old = [] if keep == "all" else [step for step in steps[:-keep] if step not in best]
        held = holds.held_steps(run, steps) if old else set()
        gone = [checkpoints.place(run, step) for step in old if step not in held]
        for place in [run / checkpoints.FOLDER / START, *gone]:
            if place.exists():
                checkpoints.remove(place)

    def wait_for_start(self) -> None:
        """No row comes before it, so a history without any checkpoint shows that they were deleted."""
        if self._newest is None:
            self.wait()

    def release(self) -> None:
        self._buffers.clear()

    def wait(self, block: bool = True) -> None:
        """Raise the writer's error, if it had one."""
        if self._thread and (block or not self._thread.is_alive()):
            with self._timer.span("saving"):
                self._thread.join()
            error, self._thread, self._error = self._error, None, None
            if error:
                raise error


def _has_values(value: Any) -> bool:
    """A lazy parameter has none yet, and an offloaded one's are kept elsewhere."""
    return not (is_lazy(value) or getattr(value, "is_meta", False))


def _is_safe(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value.dtype in SAFE_TYPES


def _large_frozen(entries: dict[str, Any], changed: dict[Tensor, Tensor]) -> dict[str, Tensor]:
    frozen: dict[str, Tensor] = {
        key: value
        for key, value in entries.items()
        if isinstance(value, torch.nn.Parameter)
        and not value.requires_grad
        and value not in changed
        and _has_values(value)
        and _is_safe(value)
        and not is_sharded(value)
    }
    return frozen if sum(value.nbytes for value in frozen.values()) >= LARGE_FROZEN else {}


def _marks(frozen: dict[str, Tensor]) -> dict[str, Any]:
    """A change made through `.data` leaves the version alone, so the bits are summed too."""
    bits = {key: value.detach().view(WORDS[value.dtype.itemsize]) for key, value in frozen.items()}
    return {key: (eager.version(frozen[key]), words.sum(dtype=torch.int64).item()) for key, words in bits.items()}


def _same_keys(file: Path, frozen: dict[str, Tensor]) -> bool:
    from safetensors import safe_open

    if not file.exists():
        return False
    with safe_open(file, "pt") as stored:
        return set(stored.keys()) == frozen.keys()
