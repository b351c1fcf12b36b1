"""A function as compiled graphs. A call that fails has changed nothing."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from treadle._torch import dynamo, eager, inductor
from treadle.data.rng import fork_rng, global_state, rng_restorer
from treadle.data.workers import shielded
from treadle.engine.backend.device import is_oom
from treadle.engine.compile.kernel import Call, Kernel, digest_of
from treadle.engine.compile.tape import Tape
from treadle.engine.compile.verify import Mismatch
from treadle.trees import tensors_in

LONGEST_UNROLLED, MOST_ROWS_UNROLLED = 64, 256
MOST_LEFT = 8
LEFT: dict[Any, "Graphs"] = {}


class Reached(BaseException):
    """A graph raises it in place of running, which ends the call before any of the function's effects in Python."""


class Graphs:
    def __init__(
        self, function: Callable[..., Any], device: torch.device, deterministic: bool, admit: Callable[[str], Any]
    ) -> None:
        """`function` must give None unless it is being traced. `admit` may refuse a new graph, given its digest."""
        self._function, self._device = dynamo.Function(function, self._backend), device
        self._deterministic, self._admit = deterministic, admit
        self.kernels: list[Kernel] = []
        self._tracing = self._draws = False
        self._admitted: set[Kernel] = set()
        self._peeked: list[Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        """None if no graph that has been rehearsed serves these arguments."""
        restore_rng = self._draws and rng_restorer()
        try:
            return self._function.run(*arguments)
        except (Exception, Reached) as error:
            if restore_rng:
                restore_rng()
            if isinstance(error, Reached):
                return None
            raise

    def tapes(self) -> list[Tape]:
        """Those whose steps can be taken without the function."""
        return [kernel.tape for kernel in self.kernels if kernel.tape and kernel.tape.calls and kernel.only_computes]

    def peek(self, *arguments: Any) -> Any:
        """Check the guards and run nothing. Gives the graph, its inputs, and the result made of its tape's buffers."""
        peeked: list[Any] = []
        self._peeked = peeked
        try:
            return (result := self._function.run(*arguments)) and (*peeked, result)
        except Reached:
            return None
        finally:
            self._peeked = None

    def trace(self, arguments: Sequence[Any], call: Call) -> None:
        """Make a graph for these arguments, unless there is one."""
        with shielded():  # before tracing, so that the compiler gets ready meanwhile
            self._generate = partial(_generator(self._device), deterministic=self._deterministic)
        with inductor.settings_kept():
            if not self._reach(lambda: self._function.trace(*arguments, unrolls=self._unrolls(call))):
                raise Mismatch("torch's compiler is turned off")

    def rehearse(self, arguments: Sequence[Any], call: Call, checked: list[str]) -> bool:
        """Whether a graph serves them. It is checked against eager unless its digest is listed, as it then is."""
        if not (reached := self._reach(lambda: self._function.run(*arguments))):
            return False
        kernel, inputs = reached
        if not kernel.ready:
            if kernel not in self._admitted:  # it counts as it would in a process that had to trace it
                self._admit(kernel.digest)
                self._admitted.add(kernel)
            kernel.rehearse(inputs, call, check=kernel.digest not in checked)
            checked += {kernel.digest} - {*checked}
            self._draws |= kernel.draws
        return True

    def _reach(self, call: Callable[[], Any]) -> Any:
        """The graph that a call comes to, and its inputs."""
        with fork_rng(), shielded():  # a stop signal must not reach the C++ compiler
            self._tracing, before = True, global_state()
            try:
                call()
            except Reached as reached:
                self._draws |= global_state() != before  # Python's random numbers are drawn before a graph runs
                return reached.args
            finally:
                self._tracing = False
        return None

    def _backend(self, graph: Any, inputs: list[Any]) -> Callable[..., Any]:
        self._admit(digest_of(graph, inputs))
        self.kernels.append(kernel := Kernel(graph, inputs, self._device, self._generate))
        self._admitted.add(kernel)

        def enter(*inputs: Any) -> Any:
            if self._tracing or not kernel.ready:
                raise Reached(kernel, inputs)
            if self._peeked is None:
                return kernel(inputs)
            if not (kernel.only_computes and kernel.tape and kernel.tape.serves(inputs)):
                raise Reached(kernel, inputs)
            self._peeked += kernel, inputs
            return kernel.tape.outputs

        return enter

    def _unrolls(self, call: Call) -> bool:
        """Torch traces a recurrent layer step by step, which pays only if it is small and no axis can be long."""
        shapes = [tensor.shape for tensor in tensors_in(call.batch)]
        rows, others = ([size for shape in shapes for size in shape[axes]] for axes in (slice(1), slice(1, None)))
        short = max(rows, default=0) <= MOST_ROWS_UNROLLED and max(others, default=0) <= LONGEST_UNROLLED
        return short and self._device.type == "cpu" and all(p.numel() <= eager.GRAIN_SIZE for p in call.parameters)

    def changing(self) -> str:
        """Names the Python value for whose sake the latest graph was traced."""
        return f"a Python value that keeps changing: {self._function.changed_value()}".removesuffix(": ")

    def clear(self) -> None:
        while self.kernels:
            self.kernels.pop().close()
        self._function.clear()
        self._admitted.clear()

    @classmethod
    def reused(cls, key: Any, *arguments: Any) -> "Graphs":
        """Those that an earlier run has left under this key, or else new ones. Their guards tell if they serve."""
        graphs = LEFT.pop(key, None) or cls(*arguments)
        graphs._admit = arguments[-1]
        return graphs

    def leave(self, key: Any) -> None:
        """For a later run of a sweep or a cross-validation."""
        for kernel in self.kernels:
            kernel.close()
        self._admit, self._admitted = bool, set()
        if key in LEFT or not 0 < len(self.kernels) <= MOST_LEFT:
            return self.clear()
        LEFT[key] = self
        if len(LEFT) > MOST_LEFT:
            LEFT.pop(next(iter(LEFT))).clear()


def _generator(device: torch.device) -> Callable[..., Callable[..., Any]]:
    """What generates code for the device."""
    if device.type == "cpu":
        with suppress(ImportError):
            from treadle.engine.compile import cpu

            cpu.private.prepare_compiler()
            return cpu.generate_code
    return inductor.generate_code


def reason_for(error: BaseException) -> str:
    """Why the function runs eagerly after this error."""
    error = dynamo.cause_of(error)
    if is_oom(error):
        return "the compiled graph ran out of memory"
    line = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
    return line if isinstance(error, Mismatch) else f"it cannot be compiled: {line}"
