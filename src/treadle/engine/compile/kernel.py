"""One traced graph as generated code, which is rehearsed before it trains and changes nothing if it fails."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from treadle._torch import dynamo, eager, inductor
from treadle.data.rng import global_state, rng_restorer
from treadle.engine.backend.memory import retried_without_pools
from treadle.engine.compile.replay import Replay
from treadle.engine.compile.tape import Tape
from treadle.engine.compile.verify import Mismatch, compare, compare_step, on_host, same_bits
from treadle.trees import tensors_in

ALWAYS_BACKED_UP = 16 << 20  # bytes


@torch.compiler.allow_in_graph
def mark_gradients(gradients: list[Any]) -> None:
    """Tells which of a graph's outputs are the gradients. All that follows it is the optimizer's step."""


class Call(NamedTuple):
    """What is known of the call that a graph is rehearsed for."""

    batch: Any
    half: bool
    parameters: Sequence[Tensor] = ()
    optimizer: Optimizer | None = None
    """If the graph takes its step."""


def digest_of(graph: GraphModule, inputs: list[Any]) -> str:
    kinds = [(each.shape, each.stride(), each.dtype) for each in tensors_in(inputs) if each.layout == torch.strided]
    return blake2b(f"{graph.code}{kinds}".encode(), digest_size=6).hexdigest()


class Kernel:
    def __init__(self, graph: GraphModule, inputs: list[Any], device: torch.device, generate: Any) -> None:
        nodes = list(dynamo.nodes_in(graph))
        if any(map(dynamo.is_reentrant_checkpoint, nodes)):
            raise Mismatch("reentrant checkpointing is not compiled")
        self.digest, self.ready, self.draws, self._device = digest_of(graph, inputs), False, False, device
        self._reference, self._gradients = _split(graph)
        self._may_write = _inputs_that_may_change(graph)
        # A CUDA graph repeats what the device did, and nothing that the host did for it.
        values = tensors_in([*map(dynamo.fake_value, nodes)])
        self._may_replay = bool(self._gradients) and all(isinstance(each, Tensor) for each in inputs)
        self._may_replay &= all(each.device.type == device.type and type(each.numel()) is int for each in values)
        self._may_replay &= not any(map(dynamo.is_custom_operator, nodes))
        self.only_computes = dynamo.only_computes()
        self.reads_settings = self.only_computes and any(map(_holds_settings, dynamo.objects_read()))
        """Whether the loss reads what a schedule sets, as one that logs the learning rate does."""
        self._code = generate(graph, inputs)
        self.tape: Tape | None = None
        self._replay: Replay | None = None
        self._written: list[int] = []
        """The inputs that it changes, but for those that the optimizer's step does. That comes last."""

    def rehearse(self, inputs: Sequence[Any], call: Call, check: bool) -> None:
        """Run it as it will train, and undo that. Copies are kept on the host, and only of what may change."""
        before, restore_rng = {inputs[index]: on_host(inputs[index]) for index in self._may_write}, rng_restorer()
        stepped = {*call.parameters, *tensors_in([*call.optimizer.state.values()])} if call.optimizer else set()
        others = [tensor for tensor in before if tensor not in stepped]

        def undo() -> None:
            restore_rng()
            for tensor, old in before.items():
                tensor.data.copy_(old)

        try:
            if check:
                with torch.set_grad_enabled(torch.is_grad_enabled()):  # it ends where the step would turn that back
                    expected = [*map(on_host, tensors_in([self._reference(*inputs), others]))]
                undo()
            versions = [eager.version(inputs[index]) for index in self._may_write]
            rng = self._rng_state()
            outputs = self._code(*inputs)
            self.draws = self._rng_state() != rng
            changed = [i for i, old in zip(self._may_write, versions, strict=True) if eager.version(inputs[i]) != old]
            self._written = [index for index in changed if inputs[index] not in stepped]
            self._refuse_large_writes(inputs, call)
            if self._may_replay and hasattr(self._code, "watched"):
                outputs = self._rehearse_tape(inputs, call, changed, outputs, undo)
            elif self._may_replay and self._device.type == "cuda":
                del outputs
                self._prepare_replay(inputs, call)
                undo()
                outputs = self(inputs)
            if check:
                compare(tensors_in([outputs, others]), expected, len(others), call.half)
            if check and call.optimizer:
                gradients = {call.parameters[place]: outputs[index] for place, index in self._gradients.items()}
                compare_step(call.optimizer, gradients, before)
        finally:
            undo()
        self.ready = True

    def _rng_state(self) -> tuple[bytes, Any]:
        return global_state(), self._device.type == "cuda" and torch.cuda.get_rng_state(self._device).tolist()

    def _refuse_large_writes(self, inputs: Sequence[Any], call: Call) -> None:
        most = max(ALWAYS_BACKED_UP, sum(each.nbytes for each in tensors_in([call.parameters, call.batch])))
        if sum(inputs[index].nbytes for index in self._written) > most:
            raise Mismatch("the loss changes more in place than could be backed up at each step")

    def _rehearse_tape(
        self, inputs: Sequence[Tensor], call: Call, changed: list[int], expected: Any, undo: Callable[[], None]
    ) -> Any:
        """It is kept if a play gives the code's very outputs. Either way, the inputs end as one call leaves them."""
        tape = Tape(self._code, _of_batch(inputs, call), changed, self._written)
        with suppress(Exception):
            for _ in ("record", "play"):
                undo()
                outputs = tape(*inputs)
            if tape.calls and all(map(same_bits, outputs, expected)):
                self.tape = tape
                return outputs
        undo()
        return self._code(*inputs)

    def _prepare_replay(self, inputs: Sequence[Tensor], call: Call) -> None:
        replay = Replay(self._code, _of_batch(inputs, call), self._written, {*self._gradients.values()})
        with suppress(RuntimeError):  # it has waited for the device, or run out of memory
            replay.warm_up(inputs)
            self._replay = replay

    def __call__(self, inputs: Sequence[Any]) -> Any:
        if not self._replay:
            return self._run(inputs)
        try:
            if outputs := self._replay(inputs):
                return outputs
        except Exception:
            self._replay.release()
        return retried_without_pools(self._run, inputs, rng_restorer())

    def _run(self, inputs: Sequence[Any]) -> Any:
        code = self.tape or self._code
        if not self._written:
            return code(*inputs)
        written = [inputs[index].data for index in self._written]
        backups = [tensor.clone() for tensor in written]
        try:
            return code(*inputs)
        except Exception:
            inductor.foreach_copy_(written, backups)
            raise

    def close(self) -> None:
        """Let go of the run's tensors. Another run may rehearse it again."""
        if self._replay:
            self._replay.release()
        self.ready, self.tape, self._replay = False, None, None


def _holds_settings(value: Any) -> bool:
    return isinstance(value, Optimizer | LRScheduler) or (isinstance(value, dict) and {"params", "lr"} <= value.keys())


def _of_batch(inputs: Sequence[Tensor], call: Call) -> set[int]:
    batch = set(tensors_in(call.batch))
    return {index for index, tensor in enumerate(inputs) if tensor in batch}


def _split(graph: GraphModule) -> tuple[Any, dict[int, int]]:
    """A copy without the optimizer's step, and for each parameter's place its gradient's among the outputs."""
    reference, gradients = copy.deepcopy(graph), {}
    for mark in graph.graph.find_nodes(op="call_function", target=mark_gradients):
        nodes, outputs = list(graph.graph.nodes), list(cast(Any, graph.graph.output_node().args[0]))
        gradients = {place: outputs.index(node) for place, node in enumerate(mark.args[0]) if node is not None}
        for node in reversed(list(reference.graph.nodes)[nodes.index(mark) : -1]):
            if not node.users:
                reference.graph.erase_node(node)
        graph.graph.erase_node(mark)
    graph.recompile()
    reference.recompile()
    return reference, gradients


def _inputs_that_may_change(graph: GraphModule) -> list[int]:
    """Those whose memory the trace has written to, and all vectors, since BatchNorm's writes leave no such sign."""
    values = tensors_in([*map(dynamo.fake_value, graph.graph.nodes)])
    written = {each.untyped_storage() for each in values if each.layout == torch.strided and eager.version(each)}
    return [
        index
        for index, value in enumerate(dynamo.fake_inputs(graph))
        if isinstance(value, Tensor)
        and value.layout == torch.strided
        and not any(type(stride) is int and stride == 0 for stride in value.stride())
        and (value.ndim <= 1 or value.untyped_storage() in written)
    ]
