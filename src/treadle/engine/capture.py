"""An update as one compiled graph: forward, backward, clipping and the optimizer's arithmetic."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from hashlib import blake2b
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.data.rng import fork_rng
from treadle.data.workers import shielded
from treadle.engine import compiler, private
from treadle.engine.checking import Mismatch, run_checked, step_checked, undone_on_error
from treadle.engine.gradients import clip_factor, objective_of
from treadle.engine.optimizers import Group, traced_step
from treadle.engine.plan import Plan
from treadle.metrics.aggregates import Aggregate
from treadle.metrics.torchmetrics import is_metric
from treadle.metrics.values import Carry, Values, as_values, frozen
from treadle.trees import on_tensors, tensors_in, walk

MOST_GRAPHS = 4
MOST_MISSES = 8
LONGEST_UNROLLED, MOST_ROWS_UNROLLED, LARGEST_UNROLLED = 64, 256, 32768

Numbers = list[tuple[float, ...]]
Outcome = tuple[Values, Tensor, Any, list[Any], Any]
"""The values, the loss and its count as `objective_of` gives them, the gradients, and their norm."""


class Work(NamedTuple):
    """What the graph is to do with the loss."""

    device: str
    half: torch.dtype | None
    parameters: list[Tensor]
    joined: bool = False
    groups: list[Group] | None = None
    """If given, the graph also clips and steps."""
    clip: float | None = None


def _update(loss: Callable[[Any], Any], batch: Any, work: Work, numbers: Tensor) -> Outcome:
    """`numbers` holds each group's settings. Without groups, it holds the weights of a total and of a mean."""
    with torch.autocast(work.device, work.half, enabled=work.half is not None):
        values = as_values(loss(batch))
    objective, count = objective_of(values, work.joined)
    values = {name: _copied(value) for name, value in values.items()}
    scaled = objective if work.groups else objective * numbers[0, int(count is None)].to(objective.dtype)
    found = torch.autograd.grad(scaled, work.parameters, allow_unused=True)
    with torch.no_grad():
        gradients = [
            g if g is None else torch.empty_like(p).copy_(g) for p, g in zip(work.parameters, found, strict=True)
        ]
        if work.groups is None:
            return values, _copied(objective), _copied(count), gradients, None
        norm = sum(g.square().sum() for g in gradients if g is not None).sqrt()  # type: ignore[union-attr]
        if work.clip is not None:
            gradients = [g if g is None else g * clip_factor(norm, work.clip) for g in gradients]
        good, first = (norm + objective).isfinite(), 0
        for index, group in enumerate(work.groups):
            traced_step(group, gradients[first : first + len(group.parameters)], numbers[index], good)
            first += len(group.parameters)
        return values, _copied(objective), None, gradients, norm


def _copied(value: Any) -> Any:
    """As `frozen` does, in a way that can be traced."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, Aggregate):
        return value.of([_copied(part) for part in value.parts], value.then)
    if is_metric(value):
        raise Mismatch("a torchmetrics metric keeps its state outside the graph")
    return Carry(on_tensors(_copied, value.value)) if isinstance(value, Carry) else value


class Capture:
    def __init__(
        self,
        plan: Plan,
        device: torch.device,
        deterministic: bool,
        compiling: Callable[[], Any],
        function: Any = _update,
    ) -> None:
        """`compiling` gives a context that is entered for each compile."""
        self._plan, self._device, self._deterministic, self._compiling = plan, device, deterministic, compiling
        self._graphs = compiler.Graphs(function)
        self._unchecked: set[str] = set()
        self._tables: dict[bool, tuple[Numbers, Tensor]] = {}
        self._new_process = True
        self._enter: Callable[..., Any] | None = None  # stands between a graph's guards and its code, while it is new

    def __call__(
        self, step: int, loss: Callable[[Any], Any], batch: Any, work: Work, numbers: Numbers
    ) -> Outcome | None:
        """None if the update must run eagerly. Nothing has changed then."""
        plan = self._plan
        if plan.compile_from is None or step < plan.compile_from or private.has_gradient_hooks(work.parameters):
            return None
        if not plan.covers(batch):
            if not plan.widen(step, batch):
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
            compiler.keep_address(tensor)

        def stop(*_: Any) -> None:
            raise compiler.Traced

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
        eager = copy.deepcopy(graph)
        compiled = compiler.generate_code(graph, inputs, self._device, self._deterministic)
        return lambda *tensors: self._enter(mark, compiled, eager, tensors) if self._enter else compiled(*tensors)

    def _first_call(self, given: dict[str, Any], numbers: Numbers) -> Outcome | None:
        """It is checked, and undone if anything fails."""
        graph, work = self._graphs.find(given), given["work"]
        if graph is None:
            return None

        def enter(mark: str, compiled: Callable[..., Any], eager: Callable[..., Any], tensors: Any) -> Any:
            undo.enter_context(undone_on_error(tensors_in(tensors)))
            if mark not in self._unchecked:
                return compiled(*tensors)
            outputs = run_checked(
                compiled, eager, tensors, set(map(id, tensors_in(work.groups))), work.half is not None
            )
            self._unchecked.remove(mark)
            self._plan.graphs.append(mark)
            return outputs

        self._enter = enter
        with ExitStack() as undo, step_checked(work.groups or [], numbers) as gradients:
            outcome: Outcome = graph(**given)
            if work.groups and (outcome[1] + outcome[4]).isfinite():
                gradients += outcome[3]
        return outcome

    def close(self) -> None:
        self._graphs.clear()
        self._unchecked.clear()


def _unrolls(shapes: list[list[int]], work: Work) -> bool:
    """Torch traces a recurrent layer step by step, which pays only if it is small and no axis can be a long time."""
    rows, others = ([size for shape in shapes for size in shape[axes]] for axes in (slice(1), slice(1, None)))
    short = max(rows, default=0) <= MOST_ROWS_UNROLLED and max(others, default=0) <= LONGEST_UNROLLED
    return short and work.device == "cpu" and all(each.numel() <= LARGEST_UNROLLED for each in work.parameters)


def _example(batch: Any, plan: Plan) -> Any:
    """A blank batch of the plan's shape. What is one tensor under two names, as labels often are, stays one."""
    layouts = zip(tensors_in(batch), plan.shape, plan.varying, strict=True)
    blanks = {tensor: compiler.blank_like(tensor, shape, axes) for tensor, shape, axes in layouts}
    return on_tensors(blanks.__getitem__, batch)


def _reason(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return lines[0][:200] if isinstance(error, Mismatch) else f"it cannot be compiled: {lines[0][:200]}"


def _owned(outcome: Outcome) -> Outcome:
    """A CUDA graph writes its next results over these."""
    values, loss, count, gradients, norm = outcome
    copies = iter(private.scaled_each([g for g in gradients if g is not None], 1) if gradients else ())
    gradients = [g if g is None else next(copies) for g in gradients]
    return walk(frozen, values), frozen(loss), frozen(count), gradients, frozen(norm)
