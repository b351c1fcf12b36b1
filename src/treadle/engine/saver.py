"""Taking checkpoints. The loop waits only for a copy in memory; a thread writes it."""

import os
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from treadle.engine import private
from treadle.errors import Diverged
from treadle.runs import checkpoints, holds
from treadle.runs.checkpoints import EXTRA, FROZEN, RAW, START, STATE, WEIGHTS, file_name
from treadle.runs.files import sync
from treadle.runs.plain import encode
from treadle.runs.run import FORMAT
from treadle.runs.weights import is_sharded

if TYPE_CHECKING:
    from treadle.engine.session import Session

LARGE_FROZEN, LARGE_TENSOR = 4 << 20, 1 << 16
WRITER_NICENESS = 5  # a quarter of a busy core; at half, every parallel kernel would take twice as long
SAFE_TYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.uint8}
SAFE_TYPES |= {torch.int8, torch.int16, torch.int32, torch.int64}
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Saver:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self.step: int | None = None
        """That of the newest checkpoint."""
        self._newest: Path | None = None
        self._frozen: dict[str, Any] = {}  # marks of the frozen files in the newest checkpoint
        self._buffers: dict[str, Tensor] = {}  # kept, because fresh memory is several times slower to fill
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def save(self, ending: dict[str, Any] | None = None, start: bool = False) -> None:
        session = self._session
        self._check()
        if session.options.run is False:
            return
        with session.status.paused():
            self.wait()
            files, linked = self._module_files()
            shared, own = session.state_dict()
            own = encode(own, "state", self._copy)
            files[STATE] = {
                "shared": encode(shared | {"ending": ending}, "shared", self._copy),
                "ranks": session.ranks.gather(own),
            }
        self.step = None if start else session.number
        if (run := session.folder.path) is not None:
            target = run / checkpoints.FOLDER / START if start else checkpoints.place(run, session.number)
            facts = {
                "format": FORMAT,
                "step": session.number,
                "modules": list(session.state.modules),
                "best": session.recorder.best.found,
            }
            self._thread = threading.Thread(
                target=self._write, args=(run, target, files, linked, facts), name="treadle-save"
            )
            self._thread.start()

    def _check(self) -> None:
        session = self._session
        session.updates.guard.settle(session.number)
        fault = None
        try:
            session.state.check_finite(session.number)
        except Diverged as error:
            fault = str(error)
        for message in filter(None, session.ranks.gather(fault)):
            raise Diverged(message, session.number)

    def continue_from(self, checkpoint: Path, step: int | None) -> None:
        """The state has just been loaded from here."""
        self.step, self._newest = step, checkpoint
        for name, module in self._session.state.modules.items():
            frozen = _large_frozen(module.state_dict(keep_vars=True), self._session.average.of)
            if frozen and self._session.folder.path and _same_keys(checkpoint / file_name(name, FROZEN), frozen):
                self._frozen[name] = _marks(frozen)

    def _module_files(self) -> tuple[dict[str, Any], dict[str, Path]]:
        files: dict[str, Any] = {}
        linked: dict[str, Path] = {}
        averages = self._session.average.of
        for name, module in self._session.state.modules.items():
            entries = {key: value for key, value in module.state_dict(keep_vars=True).items() if not is_lazy(value)}
            tensors = {key: value for key, value in entries.items() if _is_safe(value)}
            frozen = _large_frozen(tensors, averages)
            groups = {WEIGHTS: {key: averages.get(value, value) for key, value in tensors.items() if key not in frozen}}
            groups[RAW] = {key: value for key, value in tensors.items() if value in averages and key not in frozen}
            marks = _marks(frozen)
            if frozen and self._newest and self._frozen.get(name) == marks:
                linked[file_name(name, FROZEN)] = self._newest
            else:
                groups[FROZEN] = frozen
            self._frozen[name] = marks
            for suffix, group in groups.items():
                if group or suffix == WEIGHTS:
                    kept = suffix != FROZEN
                    files[file_name(name, suffix)] = {
                        key: self._copy(f"{name}{suffix}/{key}" * kept, value, True) for key, value in group.items()
                    }
            if extra := {key: value for key, value in entries.items() if key not in tensors}:
                files[file_name(name, EXTRA)] = encode(extra, name, self._copy)
        return files, linked

    def _copy(self, path: str, tensor: Tensor, contiguous: bool = False) -> Tensor:
        tensor = tensor.detach()
        tensor = tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]
        if self._session.ranks.rank and not path.startswith("state"):
            return torch.empty(0)  # the first rank writes what all share
        layout = torch.contiguous_format if contiguous else torch.preserve_format
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.nbytes < LARGE_TENSOR or not path:
            return tensor.to("cpu", copy=True, **({"memory_format": layout} if tensor.layout == torch.strided else {}))  # type: ignore[call-overload]
        buffer = self._buffers.get(path)
        if (
            buffer is None
            or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype)
            or not (contiguous or buffer.stride() == tensor.stride())
        ):
            buffer = self._buffers[path] = torch.empty_like(
                tensor, device="cpu", memory_format=layout, pin_memory=tensor.is_cuda
            )
        return buffer.copy_(tensor)

    def _write(
        self, run: Path, target: Path, files: dict[str, Any], linked: dict[str, Path], facts: dict[str, Any]
    ) -> None:
        try:
            if sys.platform == "linux":  # elsewhere it would apply to the whole process
                os.nice(WRITER_NICENESS)
            sync(self._session.folder.history.path or run)  # the checkpoint counts on these rows
            checkpoints.write(target, files, linked, facts)
            self._newest = target
            if target.name != START:
                self._prune(run, {best["step"] for best in facts["best"].values()})
        except Exception as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            self._error = OSError(getattr(cause, "errno", None), f"could not save {target}: {cause}")
            self._error.__cause__ = error

    def _prune(self, run: Path, best: set[int]) -> None:
        steps, keep = checkpoints.steps(run), self._session.record.keep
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
            self._thread.join()
            error, self._thread, self._error = self._error, None, None
            if error:
                raise error


def _is_safe(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value.dtype in SAFE_TYPES


def _large_frozen(entries: dict[str, Any], averages: dict[Tensor, Tensor]) -> dict[str, Tensor]:
    frozen: dict[str, Tensor] = {
        key: value
        for key, value in entries.items()
        if isinstance(value, torch.nn.Parameter)
        and not value.requires_grad
        and value not in averages
        and _is_safe(value)
        and not is_sharded(value)
    }
    return frozen if sum(value.nbytes for value in frozen.values()) >= LARGE_FROZEN else {}


def _marks(frozen: dict[str, Tensor]) -> dict[str, Any]:
    """A change made through `.data` leaves the version alone, so the bits are summed too."""
    bits = {key: value.detach().view(WORDS[value.dtype.itemsize]) for key, value in frozen.items()}
    return {key: (private.version(frozen[key]), words.sum(dtype=torch.int64).item()) for key, words in bits.items()}


def _same_keys(file: Path, frozen: dict[str, Tensor]) -> bool:
    from safetensors import safe_open

    if not file.exists():
        return False
    with safe_open(file, "pt") as stored:
        return set(stored.keys()) == frozen.keys()
