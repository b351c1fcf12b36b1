"""Tracing, with the private names of Dynamo that it takes. Importing this fails on a torch that lacks one."""

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import config, maybe_mark_dynamic, reset_code, run
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import GraphModule, Node

from treadle._torch import guards

SETTINGS = {
    "trace_autograd_ops": True,  # `torch.autograd.grad` is part of the graph
    "skip_nnmodule_hook_guards": False,  # a hook that is added later is noticed
    "use_numpy_random_stream": True,  # NumPy's draws never become torch's
    "recompile_limit": 64,
    "allow_rnn": False,
}
for _name in SETTINGS:
    getattr(config, _name)
FASTER = {"record_runtime_overhead": False, "use_lamba_guard_for_object_aliasing": False}
SETTINGS |= {name: value for name, value in FASTER.items() if hasattr(config, name)}


class Function:
    """A function and its graphs, each behind its guards."""

    def __init__(self, function: Callable[..., Any], backend: Callable[..., Any]) -> None:
        # Torch keeps the graphs on the code object, so this is a copy.
        self._function, self._backend = FunctionType(function.__code__.replace(), function.__globals__), backend
        self.run = run(self._function)
        """Calls the graph whose guards hold. If there is none, it calls the function itself, and traces nothing."""

    def trace(self, *arguments: Any, unrolls: bool) -> None:
        """As `run`, but a graph is made if none serves. `unrolls` lets it hold recurrent layers."""
        guards.failures(self._function.__code__).clear()
        with config.patch(SETTINGS | {"allow_rnn": unrolls}):
            torch.compile(self._function, backend=self._backend, fullgraph=True, dynamic=False)(*arguments)

    def changed_value(self) -> str:
        """The value for whose sake the latest trace was made, if that is known."""
        return next(filter(None, map(guards.value_in, guards.failures(self._function.__code__))), "")

    def clear(self) -> None:
        reset_code(self._function.__code__)


def only_computes() -> bool:
    """Whether the call that is being traced does nothing in Python but return its graph's results."""
    try:
        output = InstructionTranslator.current_tx().output
        changed = output.side_effects._get_modified_vars()
        lasting = {type(each).__name__ for each in changed if not type(each.mutation_type).__name__.endswith("New")}
        lasting -= {"TorchFunctionModeStackVariable"}  # counts enters a mode, and leaves it
        return not (lasting or output.random_calls or output.side_effects.tensor_hooks)
    except AttributeError:
        return False


def objects_read() -> list[Any]:
    """The user's objects, dicts and lists that the call that is being traced has looked into."""
    return list(getattr(InstructionTranslator.current_tx().output.side_effects, "keepalive", ()))


def blank_like(tensor: Tensor, shape: list[int], varying: list[int]) -> Tensor:
    """A graph that is traced with it serves other sizes too, along the axes in `varying`."""
    blank = tensor.new_empty(shape, requires_grad=tensor.requires_grad)
    maybe_mark_dynamic(blank, varying)
    return blank


def nodes_in(graph: GraphModule) -> Iterator[Node]:
    """Those of its subgraphs too. An activation checkpoint is one."""
    return (node for part in graph.modules() if isinstance(part, GraphModule) for node in part.graph.nodes)


def fake_value(node: Node) -> Any:
    """What the node gave while it was traced, if that is known."""
    return node.meta.get("example_value")


def fake_inputs(graph: GraphModule) -> list[Any]:
    """These are always known, so a torch that keeps such values elsewhere fails here."""
    return [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]


def is_reentrant_checkpoint(node: Node) -> bool:
    return node.target is tag_activation_checkpoint and node.kwargs.get("use_reentrant") is not False


def is_custom_operator(node: Node) -> bool:
    return isinstance(node.target, OpOverload | OpOverloadPacket) and not str(node.target).startswith("aten.")


def cause_of(error: BaseException) -> BaseException:
    """Dynamo and Inductor each wrap what is raised inside them."""
    return cause_of(inner) if (inner := getattr(error, "inner_exception", None)) else error
