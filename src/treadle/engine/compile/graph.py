"""A function of a batch as compiled graphs, each checked against eager at its first call."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from hashlib import blake2b
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle._torch import dynamo, eager
from treadle.data.rng import fork_rng
from treadle.data.workers import shielded
from treadle.engine.compile import shapes
from treadle.engine.compile.verify import Mismatch, run_checked, step_checked, undone_on_error
from treadle.engine.update.fused import Group
from treadle.engine.update.plan import Plan
from treadle.metrics.values import frozen
from treadle.trees import on_tensors, tensors_in, walk

MOST_GRAPHS = 4
MOST_MISSES = 8
LONGEST_UNROLLED, MOST_ROWS_UNROLLED, LARGEST_UNROLLED = 64, 256, 32768

Numbers = list[tuple[float, ...]]
Outcome = tuple[Any, list[Any], Any]
"""The pass, the gradients, and their norm."""


class Work(NamedTuple):
    """What the graph is to do with the loss."""

    device: str
    half: torch.dtype | None
    parameters: list[Tensor]
    joined: bool = False
    scale: Tensor | None = None
    """Of the loss, in fp16."""
    groups: list[Group] | None = None
    """If given, the graph also clips and steps."""
    clip: float | None = None


class Graph:
    def __init__(
        self,
        plan: Plan,
        device: torch.device,
        deterministic: bool,
        compiling: Callable[[], Any],
        function: Any,
    ) -> None:
        """`compiling` gives a context that is entered for each compile."""
        self._plan, self._device, self._deterministic, self._compiling = plan, device, deterministic, compiling
        self._graphs = dynamo.Graphs(function)
        self._unchecked: set[str] = set()
        self._tables: dict[bool, tuple[Numbers, Tensor]] = {}
        self._new_process = True
        self._enter: Callable[..., Any] | None = None  # stands between a graph's guards and its code, while it is new

    def __call__(
        self, step: int, loss: Callable[[Any], Any], batch: Any, work: Work, numbers: Numbers
    ) -> Outcome | None:
        """None if the update must run eagerly. Nothing has changed then."""
        plan = self._plan
        if plan.compile_from is None or step < plan.compile_from or eager.has_gradient_hooks(work.parameters):
            return None
        if not shapes.covers(plan, batch):
            if not shapes.widen(plan, step, batch):
                return None
            self.close()
        if on_gpu := work.device == "cuda":
            torch.compiler.cudagraph_mark_step_begin()
        if plan.varying:
            batch = on_tensors(Tensor.contiguous, batch)
        given = {"loss": loss, "batch": batch, "work": work, "numbers": self._table(numbers, not work.groups)}
        if not self._unchecked and (graph := self._graphs.find(given)):
            plan.misses = 0
            outcome = graph(**given)
        else:
            outcome = self._missed(given, numbers)
        return _owned(outcome) if on_gpu and outcome else outcome

    def _table(self, numbers: Numbers, kind: bool) -> Tensor:
        """As Python numbers, each new rate would be a new graph."""
        old, table = self._tables.get(kind, ((), None))
        if table is None or len(old) != len(numbers):
            table = torch.zeros(len(numbers), len(numbers[0]), dtype=torch.float64, device=self._device)
        elif numbers == old:
            return table
        numbers = [(*map(float, row),) for row in numbers]  # one that is a tensor may be changed in place
        self._tables[kind] = numbers, table
        if table.is_cpu:
            table.numpy()[:] = numbers
        else:
            table.copy_(torch.tensor(numbers, dtype=torch.float64), non_blocking=True)
        return table

    def _missed(self, given: dict[str, Any], numbers: Numbers) -> Outcome | None:
        plan = self._plan
        # A graph's code and limits follow the sizes that it was traced with, so every process traces the same ones.
        example = given | {"batch": _example(given["batch"], plan)} if plan.varying else given
        known = self._graphs.find(example)
        if known and not self._graphs.find(given):
            return None
        with self._compiling(), shielded():  # a stop signal must not reach the C++ compiler
            try:
                if not known:
                    self._compile(example)
                return self._first_call(given, numbers)
            except Exception as error:  # if the loss is at fault, the eager call raises it with a plain traceback
                plan.compile_from, plan.why = None, _reason(getattr(error, "inner_exception", error))
                return None
            finally:
                self._enter = None

    def _compile(self, example: dict[str, Any]) -> None:
        plan, work = self._plan, example["work"]
        # A new process always misses once, which says nothing of the loss unless it was missing step after step.
        plan.misses += not self._new_process or not plan.graphs or plan.misses > 1
        if plan.misses > MOST_MISSES:
            raise Mismatch("the loss reads or changes a Python value that differs at each step")
        for tensor in tensors_in([work.parameters, work.groups, example["numbers"]]) if work.device == "cuda" else ():
            dynamo.keep_address(tensor)

        def stop(*_: Any) -> None:
            raise dynamo.Traced

        self._new_process, self._enter = False, stop
        with fork_rng():  # Python's random numbers are drawn before a graph runs
            self._graphs.add(example, self._generate, _unrolls(plan.shape, work))

    def _generate(self, graph: Any, inputs: list[Any]) -> Callable[..., Any]:
        kinds = [(each.shape, each.stride(), each.dtype) for each in tensors_in(inputs) if each.layout == torch.strided]
        mark = blake2b(f"{graph.code}{kinds}".encode(), digest_size=6).hexdigest()
        if mark not in self._plan.graphs:
            if len(self._plan.graphs) + len(self._unchecked) >= MOST_GRAPHS:
                raise Mismatch("the loss reads a Python value that keeps changing; keep that value in a tensor")
            self._unchecked.add(mark)
        from treadle.engine.compile.inductor import generate_code  # Inductor takes a second to import

        reference = copy.deepcopy(graph)
        compiled = generate_code(graph, inputs, self._device, self._deterministic)
        return lambda *tensors: self._enter(mark, compiled, reference, tensors) if self._enter else compiled(*tensors)

    def _first_call(self, given: dict[str, Any], numbers: Numbers) -> Outcome | None:
        """It is checked, and undone if anything fails."""
        graph, work = self._graphs.find(given), given["work"]
        if graph is None:
            return None

        def enter(mark: str, compiled: Callable[..., Any], reference: Callable[..., Any], tensors: Any) -> Any:
            undo.enter_context(undone_on_error(tensors_in(tensors)))
            if mark not in self._unchecked:
                return compiled(*tensors)
            outputs = run_checked(
                compiled, reference, tensors, set(map(id, tensors_in(work.groups))), work.half is not None
            )
            self._unchecked.remove(mark)
            self._plan.graphs.append(mark)
            return outputs

        self._enter = enter
        with ExitStack() as undo, step_checked(work.groups or [], numbers) as gradients:
            outcome: Outcome = graph(**given)
            if work.groups and (outcome[0].objective + outcome[2]).isfinite():
                gradients += outcome[1]
        return outcome

    def close(self) -> None:
        self._graphs.clear()
        self._unchecked.clear()


def _unrolls(sizes: list[list[int]], work: Work) -> bool:
    """Torch traces a recurrent layer step by step, which pays only if it is small and no axis can be a long time."""
    rows, others = ([size for shape in sizes for size in shape[axes]] for axes in (slice(1), slice(1, None)))
    short = max(rows, default=0) <= MOST_ROWS_UNROLLED and max(others, default=0) <= LONGEST_UNROLLED
    return short and work.device == "cpu" and all(each.numel() <= LARGEST_UNROLLED for each in work.parameters)


def _example(batch: Any, plan: Plan) -> Any:
    """A blank batch of the plan's shape. What is one tensor under two names, as labels often are, stays one."""
    layouts = zip(tensors_in(batch), plan.shape, plan.varying, strict=True)
    blanks = {tensor: dynamo.blank_like(tensor, shape, axes) for tensor, shape, axes in layouts}
    return on_tensors(blanks.__getitem__, batch)


def _reason(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return lines[0][:200] if isinstance(error, Mismatch) else f"it cannot be compiled: {lines[0][:200]}"


def _owned(outcome: Outcome) -> Outcome:
    """A CUDA graph writes its next results over these."""
    found, gradients, norm = outcome
    copies = iter(eager.foreach_mul([g for g in gradients if g is not None], 1) if gradients else ())
    gradients = [g if g is None else next(copies) for g in gradients]
    return walk(frozen, found), gradients, frozen(norm)
