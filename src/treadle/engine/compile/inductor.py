"""From a traced graph to generated code, with the private names of Inductor that this takes."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.decomposition import decompositions
from torch._inductor.inductor_prims import force_stride_order
from torch._inductor.output_code import CompiledFxGraph

from treadle._torch import eager
from treadle.engine.backend.settings import determinism
from treadle.engine.compile import decompositions as loops
from treadle.engine.compile.verify import Mismatch
from treadle.trees import tensors_in

aten = torch.ops.aten
ATEN_GRAIN = 32768  # eager kernels leave fewer elements than this to one thread, and generated ones gain by it too
ALLOCATE = "empty_strided_cpu"
ALLOCATION = re.compile(rf"{ALLOCATE}\([\d, ()]*torch\.\w+\)")  # of a constant size
ASSERTION = re.compile(r"\bassert_size_stride\w*\(.*")
CALL = re.compile(r"^def call\(.*\n(?: .*\n|\n)*", re.MULTILINE)
BETTER_EAGER = {
    aten.max_pool2d_with_indices.default,
    aten.max_pool2d_with_indices_backward.default,
    aten.embedding_dense_backward.default,
}
PICTURE_AT = {aten.convolution.default: 0, aten.convolution_backward.default: 1}


def generate_code(graph: Any, inputs: list[Any], device: torch.device, deterministic: bool) -> Callable[..., Any]:
    settings: dict[str, Any] = {"fallback_random": True, "deterministic": deterministic}
    if device.type == "cuda":
        settings["triton.cudagraphs"] = True
        return _shortcut(compile_fx(graph, inputs, config_patches=settings), fixed=False, recycles=False)
    parts = [part.graph for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]  # a checkpoint is one
    nodes = [node for part in parts for node in part.nodes]
    tensors = tensors_in([node.meta.get("example_value") for node in nodes])
    fixed = all(type(tensor.numel()) is int for tensor in tensors)
    small = fixed and all(tensor.numel() <= ATEN_GRAIN for tensor in tensors)
    for node in nodes:
        if node.target is F.interpolate and fixed and not small:
            node.target = _interpolate
        elif node.target is torch.lstm:
            if not small:
                raise Mismatch("torch's own kernel runs this LSTM better")
            node.target = _lstm
    settings |= {
        "pattern_matcher": not small,  # its patterns lead back to library calls
        "cpp_wrapper": False,
        "graph_partition": False,
        "size_asserts": True,  # a library's result in an unforeseen layout may be too faint a fault for the comparison
        "post_grad_custom_post_pass": _Mending(small),
        "cpp.threads": 1 if small else -1,
        "cpp.min_chunk_size": 512 if small else max(512, ATEN_GRAIN // torch.get_num_threads()),
    }
    # On one thread a generated scatter is deterministic too, and much faster than the kernel that the flag asks for.
    with determinism(torch.are_deterministic_algorithms_enabled() and not small):
        compiled = compile_fx(graph, inputs, config_patches=settings, decompositions=_Table(small))
    return _shortcut(compiled, fixed, recycles=small)


def _interpolate(*arguments: Any, **keywords: Any) -> Any:
    """With its own backward pass. Traced as usual it is an index, whose gradient is a slow scatter."""
    with no_python_dispatcher():
        return F.interpolate(*arguments, **keywords)


def _lstm(*arguments: Any) -> Any:
    """Step by step, as the other recurrent layers are traced."""
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return torch.lstm(*arguments)
    finally:
        torch._C._set_mkldnn_enabled(enabled)


class _Table(dict[Any, Any]):
    """The decompositions for a small graph, or for a large one."""

    def __init__(self, small: bool) -> None:
        kept = {operator: each for operator, each in decompositions.items() if small or operator not in BETTER_EAGER}
        super().__init__(kept | loops.LOOPS if small else kept)
        self._small = small

    def __reduce__(self) -> Any:
        """Torch's functions cannot be pickled, and without that its cache would not be used."""
        return _Table, (self._small,)


class _Mending(CustomGraphPass):
    """Keeps Inductor from choices that are slower than eager."""

    def __init__(self, small: bool) -> None:
        self._small = small

    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in list(graph.nodes):
            if node.target in BETTER_EAGER and not self._small:
                node.meta["should_fallback"] = True
            elif node.target in PICTURE_AT:
                self._keep_channels_last(graph, node, PICTURE_AT[node.target])

    def _keep_channels_last(self, graph: torch.fx.Graph, node: Any, index: int) -> None:
        """With one channel, only that axis's stride tells the layouts apart, and Inductor would drop it."""
        source, picture = node.args[index], node.args[index].meta["val"]
        if picture.ndim == 4 and all(type(size) is int for size in picture.shape) and picture.shape[1] == 1:
            *_, height, width = picture.shape
            strides = [height * width, 1, width, 1]
            with graph.inserting_before(node):
                copied = graph.call_function(aten.clone.default, (source,))  # a slice has the order too, with gaps
                stored = graph.call_function(force_stride_order, (copied, strides))
                viewed = graph.call_function(aten.as_strided.default, (stored, list(picture.shape), strides))
            for each in (copied, stored, viewed):
                each.meta["val"] = picture.new_empty_strided(picture.shape, strides)
            node.update_arg(index, viewed)

    def uuid(self) -> Any:
        """For torch's cache. It stands for the code in the table too."""
        return get_hash_for_files((__file__, loops.__file__), str(self._small))


def _shortcut(compiled: Any, fixed: bool, recycles: bool) -> Callable[..., Any]:
    """Calls generated code directly, once a first call has shown that torch's wrappers only pass values through."""
    grad_mode, watched = torch.is_grad_enabled(), False
    direct: Any = None
    changed: list[int] = []

    def call(*arguments: Any) -> Any:
        nonlocal direct, watched
        if direct:
            eager.increment_version([arguments[index] for index in changed])
            torch._C._set_grad_enabled(False)
            try:
                return direct([*arguments])
            finally:
                torch._C._set_grad_enabled(grad_mode)
        if watched:
            return compiled(*arguments)
        before = [*map(_version, arguments)]
        watched, (results, graph, made) = True, _watch(compiled, arguments, recycles)
        changed.extend(index for index, each in enumerate(arguments) if _version(each) != before[index])
        if graph:
            direct = _trimmed(graph, made, tensors_in([arguments, results])) if fixed else graph.current_callable
        return results

    return call


def _version(argument: Any) -> int:
    return eager.version(argument) if isinstance(argument, Tensor) and not argument.is_inference() else 0


def _watch(compiled: Callable[..., Any], arguments: Sequence[Any], recycles: bool) -> tuple[Any, Any, list[Tensor]]:
    """A call's results, its generated graph if that may be called directly, and the buffers to recycle."""
    calls, original = [], CompiledFxGraph.__call__
    made: list[Tensor] = []

    def spy(graph: Any, inputs: list[Any]) -> Any:
        given, plain = list(inputs), not torch.is_grad_enabled()
        with _buffers_noted(graph.current_callable.__globals__, made) if recycles else nullcontext():
            calls.append((graph, given, plain, outputs := original(graph, inputs)))
        return outputs

    CompiledFxGraph.__call__ = spy  # type: ignore[method-assign, assignment]
    try:
        results = compiled(*arguments)
    finally:
        CompiledFxGraph.__call__ = original  # type: ignore[method-assign]
    if len(calls) == 1 and not torch._C._is_any_autocast_enabled():
        graph, given, plain, outputs = calls[0]
        if plain and [*map(id, given), None, *map(id, outputs)] == [*map(id, arguments), None, *map(id, results)]:
            return results, graph, made
    return results, None, []


@contextmanager
def _buffers_noted(scope: dict[str, Any], made: list[Tensor]) -> Iterator[None]:
    def allocate(*layout: Any) -> Tensor:
        made.append(original(*layout))
        return made[-1]

    original, scope[ALLOCATE] = scope[ALLOCATE], allocate
    try:
        yield
    finally:
        scope[ALLOCATE] = original


def _trimmed(graph: Any, made: list[Tensor], outliving: list[Tensor]) -> Any:
    """The code of a call that has passed its assertions, without them, and with the buffers that stay inside it."""
    source, scope = ASSERTION.sub("pass", CALL.findall(graph.source_code)[0]), dict(graph.current_callable.__globals__)
    if made and len(made) == len(ALLOCATION.findall(source)):
        taken = {tensor.untyped_storage().data_ptr() for tensor in outliving}
        scope |= {f"kept{index}": buffer for index, buffer in enumerate(made) if buffer.data_ptr() not in taken}
        names = (f"kept{index}" for index in count())
        source = ALLOCATION.sub(lambda own: name if (name := next(names)) in scope else own[0], source)
    exec(source, scope)
    return scope["call"]
