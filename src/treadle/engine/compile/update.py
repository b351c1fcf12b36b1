"""An update through graphs, as its plan says. Whatever fails here, the update goes on eagerly."""

from collections.abc import Callable
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle._torch import dynamo, eager
from treadle.data.batches import clone_batch
from treadle.engine.backend.device import HALF_TYPES, is_oom
from treadle.engine.backend.memory import POOLS, retried_without_pools
from treadle.engine.compile import shapes
from treadle.engine.compile.graph import Graphs, reason_for
from treadle.engine.compile.kernel import Call, Kernel
from treadle.engine.compile.policy import steps_in_graph
from treadle.engine.compile.stages import Outcome, Work, stages
from treadle.engine.compile.tape import Player
from treadle.engine.compile.verify import Mismatch
from treadle.engine.context import Context
from treadle.engine.update.backward import Backward, Loss, Piece, key_of
from treadle.engine.update.fused import Fused
from treadle.engine.update.plan import Fallback, Plan, cannot_resume
from treadle.metrics.aggregates import Aggregate
from treadle.metrics.values import JOINABLE
from treadle.trees import on_tensors, tensors_in

MOST_GRAPHS = 4
MOST_MISSES = 8
BYTES_A_CALL = 256 << 20
LOGGED = (*JOINABLE, NoneType)
Numbers = list[tuple[float, ...]]


class Ready(NamedTuple):
    """For several steps in a call."""

    player: Player
    outcome: Outcome
    """Shows the player's latest batch."""
    kernel: Kernel
    still_serves: Callable[[], bool]
    """Check the guards again, and bring the inputs up to date."""
    follow_settings: Callable[[], Tensor]


class CompiledUpdate:
    """`gradients` and `update` give None, and have changed nothing, if the batch must run eagerly."""

    def __init__(
        self,
        backward: Backward,
        fused: Fused,
        clip: float | None,
        context: Context,
        deterministic: bool,
        *,
        compiling: Callable[[], Any],
        snapshot: Callable[[], Callable[[], None]],
        due: Fallback | None,
        fell_back: Callable[[Fallback], None],
    ) -> None:
        """`compiling` gives a context for each compile. `due` is where an earlier process fell back to eager."""
        self._backward, self._plan, self._fused, self._clip = backward, backward.plan, fused, clip
        self._compiling, self._snapshot, self._due, self._fell_back = compiling, snapshot, due, fell_back
        self._device, self._deterministic, self._say = context.device, deterministic, context.say
        self._key: Any = None
        self._graphs = Graphs(stages, context.device, deterministic, self._admit)
        scale = backward.scaler.scale if backward.scaler else None
        half, detaches = HALF_TYPES.get(context.precision), self._plan.differentiates_batch
        self._work = self._whole = Work(context.device.type, half, [], scale=scale, detaches=detaches)
        self._run_gradients, self._run_update = (
            context.timer.timed(f"compiled {part}", self._run) for part in ("gradients", "update")
        )
        self._tables: dict[tuple[bool, int], tuple[Numbers, Tensor]] = {}
        self._stored = set(self._plan.graphs)  # those that an earlier process has trained with
        self._traced: list[str] = []
        self._step = self._calls = 0  # the latest step, and how many of its calls have run compiled
        self._has_lent = self._has_run = False

    @property
    def takes_step(self) -> bool:
        """Whether `update` may be called."""
        return steps_in_graph(self._device, len(self._fused.trainable))

    def close(self) -> None:
        self._graphs.leave(self._key)

    def gradients(self, step: int, loss: Loss, batch: Any, joined: bool, weights: tuple[float, float]) -> Any:
        parameters = self._fused.trainable
        accumulating = [parameter for parameter in parameters if parameter.grad is not None] if POOLS else []
        for parameter in accumulating if self._has_lent else ():  # a CUDA graph writes the next batch's there
            parameter.grad = retried_without_pools(Tensor.clone, parameter.grad)
        self._has_lent = not accumulating
        work = self._work._replace(parameters=parameters, joined=joined)
        return (outcome := self._run_gradients(step, loss, batch, work, [weights])) and outcome[:2]

    def update(self, step: int, loss: Loss, batch: Any) -> Outcome | None:
        """With the clip and the optimizer's step."""
        for parameter in self._fused.every:
            parameter.grad = None
        return self._run_update(step, loss, batch, self._whole_work(), self._fused.numbers())

    def _whole_work(self) -> Work:
        fused = self._fused
        if self._whole.groups is not fused.groups:
            self._whole = self._work._replace(parameters=fused.trainable, groups=fused.groups, clip=self._clip)
        return self._whole

    def repeatable(self, steps: range) -> range:
        """Those of the steps that a player may take. A call stays short, so that a stop signal is soon seen."""
        if not (tapes := self._graphs.tapes()):
            return steps[:0]
        steps = steps[: BYTES_A_CALL // max(tape.size for tape in tapes)]
        return steps[: max(0, self._due.step - steps.start)] if self._due else steps

    def player(self, loss: Loss, block: Any, size: int, extents: list[tuple[int, int]]) -> Ready | None:
        """For batches of `size` that lie end to end in `block`, and are cut from the memory in `extents`."""
        blocks = {}

        def first_of(rows: Tensor) -> Tensor:
            blocks[id(first := rows[:size])] = rows
            return first

        def peek() -> Any:
            work = self._whole_work()
            if self._backward.eager_only or eager.has_gradient_hooks(work.parameters):
                return None
            return self._graphs.peek(loss, batch, work, self._follow_settings())

        def still_serves() -> bool:
            return bool(again := peek()) and again[0] is kernel and tape.fill(again[1], blocks) is not None

        batch = on_tensors(first_of, block)
        if not (peeked := shapes.covers(self._plan, batch) and peek()):
            return None
        kernel, inputs, (found, _, norm) = peeked
        tape, values, checked = kernel.tape, found.values.values(), (found.objective, norm)
        kept = tensors_in(
            [[each.parts if isinstance(each, Aggregate) else each for each in values], found.denominators]
        )
        if not all(isinstance(each, LOGGED) for each in values) or any(tape.changes(*each) for each in extents):
            return None
        if not {*map(id, [*kept, *checked])} <= tape.memory.keys() or (slots := tape.fill(inputs, blocks)) is None:
            return None
        return Ready(Player(tape, slots, checked, kept), peeked[2], kernel, still_serves, self._follow_settings)

    def _follow_settings(self) -> Tensor:
        """Bring the learning rates that the graph reads up to date."""
        return self._table(self._fused.numbers(), self._whole)

    def attempt(self, passes: Callable[[list[Piece]], Any], pieces: list[Piece]) -> Any:
        """Make the passes, and again if an eager one lacked only the memory that a CUDA graph's pool holds."""
        plan, others = self._plan, self._plan.others

        def counted_once(given: list[Piece]) -> Any:
            try:
                return passes(given)
            except Exception:  # a pass that is repeated must not make its shape look more common
                plan.others = min(plan.others, others)
                raise

        if not POOLS or all(samples != 0 and shapes.covers(plan, batch) for batch, samples in pieces):
            return counted_once(pieces)
        undo = self._snapshot()
        return retried_without_pools(lambda given: counted_once([(clone_batch(b), n) for b, n in given]), pieces, undo)

    def _run(self, step: int, loss: Loss, batch: Any, work: Work, numbers: Numbers) -> Outcome | None:
        plan, due = self._plan, self._due
        if plan.compile_from is None or step < plan.compile_from:
            return None
        if step != self._step:
            self._step, self._calls = step, 0
        if due and (step, self._calls) >= (due.step, due.calls):
            return self._fall_back(due.why)
        if why := self._backward.eager_only:
            return self._fall_back(why)
        if eager.has_gradient_hooks(work.parameters):
            return None
        if not shapes.covers(plan, batch):
            if not shapes.widen(plan, step, batch):
                return None
            self._graphs.clear()
            self._stored, self._traced = set(), []
        try:
            batch = on_tensors(Tensor.contiguous, batch) if plan.varying else batch
            arguments = (loss, batch, work, self._table(numbers, work))
            if outcome := self._graphs(*arguments):
                plan.misses = 0
            else:
                outcome = self._missed(*arguments)
            self._calls += outcome is not None
            return outcome
        except Exception as error:  # if the loss is at fault, the eager call raises it with a plain traceback
            why, cause = reason_for(error), dynamo.cause_of(error)
            # A stored graph must be had again. Any other error may be the loss's own.
            not_generated = cause is not error and self._stored.intersection(self._traced[-1:])
            if not_generated or (self._stored and not self._has_run and is_oom(cause)):
                raise cannot_resume(why) from error
        return self._fall_back(why)

    def _missed(self, loss: Loss, batch: Any, work: Work, numbers: Tensor) -> Any:
        plan, arguments = self._plan, (loss, batch, work, numbers)
        # A graph's code and limits follow the sizes that it was traced with, so every process traces the same ones.
        example = _example(batch, plan) if plan.varying else batch
        call = Call(example, work.half is not None, work.parameters, self._fused.optimizer if work.groups else None)
        if not self._traced:
            key = (key_of(loss), self._device, self._deterministic, repr((plan.shape, plan.varying)), _backends())
            self._key, self._graphs = key, Graphs.reused(key, stages, self._device, self._deterministic, self._admit)
            if not self._graphs.kernels:
                self._say("Compiling the update. The first time, that takes from ten seconds to minutes.")
        with self._compiling():
            self._graphs.trace((loss, example, work, numbers), call)
            if not self._graphs.rehearse(arguments, call._replace(batch=batch), plan.graphs):
                return None
        outcome = self._graphs(*arguments)
        self._has_run = True
        return outcome

    def _admit(self, digest: str) -> None:
        plan = self._plan
        # A new process always misses once, which says nothing of the loss unless it was missing step after step.
        plan.misses += bool(self._traced) or not plan.graphs or plan.misses > 1
        self._traced.append(digest)
        if plan.misses > MOST_MISSES:
            raise Mismatch(f"at each step the loss reads or changes {self._graphs.changing()}")
        if len({*plan.graphs, *self._traced}) > MOST_GRAPHS:
            raise Mismatch(f"the loss reads {self._graphs.changing()}; keep that value in a tensor")

    def _fall_back(self, why: str) -> Any:
        self._graphs.clear()
        self._plan.compile_from, self._plan.why = None, why
        self._fell_back(Fallback(self._step, self._calls, why))

    def _table(self, numbers: Numbers, work: Work) -> Tensor:
        """As Python numbers, each new learning rate would be a new graph. A table stays, since a tape may hold it."""
        old, table = self._tables.get(key := (not work.groups, len(numbers)), ((), None))
        if table is None:
            wide = self._device.type == "cpu" or any(each.dtype is torch.float64 for each in work.parameters)
            dtype = torch.float64 if wide else torch.float32
            table = torch.zeros(len(numbers), len(numbers[0]), dtype=dtype, device=self._device)
        elif numbers == old:
            return table
        numbers = [(*map(float, row),) for row in numbers]  # one that is a tensor may be changed in place
        self._tables[key] = numbers, table
        if table.is_cpu:
            table.numpy()[:] = numbers
        else:
            table.copy_(torch.tensor(numbers, dtype=table.dtype), non_blocking=True)
        return table


def _backends() -> tuple[Any, ...]:
    """Torch's choices of kernels, which a graph has built in and no guard checks."""
    backends, cuda = torch.backends, torch.backends.cuda
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    einsum = backends.opt_einsum.enabled, backends.opt_einsum.strategy
    return backends.mkldnn.enabled, backends.cudnn.enabled, cuda.math_sdp_enabled(), attention, einsum


def _example(batch: Any, plan: Plan) -> Any:
    """A blank batch of the plan's shape. What is one tensor under two names, as labels often are, stays one."""
    layouts = zip(tensors_in(batch), plan.shape, plan.varying, strict=True)
    blanks = {tensor: dynamo.blank_like(tensor, shape, axes) for tensor, shape, axes in layouts}
    return on_tensors(blanks.__getitem__, batch)
