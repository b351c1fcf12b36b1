"""Tuning for CPU graphs, on the versions of torch that it was tested on. Others get Inductor's own choices."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from treadle._torch import dynamo, inductor
from treadle._torch import inductor_cpu as private
from treadle._torch.eager import GRAIN_SIZE
from treadle.engine.backend.settings import determinism
from treadle.engine.compile import decompositions as loops
from treadle.engine.compile.verify import Mismatch
from treadle.trees import tensors_in

aten = torch.ops.aten
MOST_IN_SHALLOW = 16  # parameter tensors
BETTER_EAGER = {
    aten.max_pool2d_with_indices.default,
    aten.max_pool2d_with_indices_backward.default,
    aten.embedding_dense_backward.default,
}
IMAGE_AT = {aten.convolution.default: 0, aten.convolution_backward.default: 1}


def generate_code(graph: Any, inputs: list[Any], deterministic: bool) -> Callable[..., Any]:
    nodes = list(dynamo.nodes_in(graph))
    sizes = [tensor.numel() for tensor in tensors_in([*map(dynamo.fake_value, nodes)])]
    fixed = all(type(size) is int for size in sizes)
    small = fixed and max(sizes, default=0) <= GRAIN_SIZE  # generated kernels gain by one thread too
    for node in nodes:
        if node.target is F.interpolate and fixed and not small:
            node.target = _interpolate
        elif node.target is torch.lstm:
            if not small:
                raise Mismatch("torch's own kernel runs this LSTM better")
            node.target = _lstm
    settings = private.settings(small, _PostGradPass(small), GRAIN_SIZE // torch.get_num_threads())
    table = _Table(small, shallow=sum(each.requires_grad for each in tensors_in(inputs)) <= MOST_IN_SHALLOW)
    # On one thread a generated scatter is deterministic too, and much faster than the kernel that the flag asks for.
    with determinism(torch.are_deterministic_algorithms_enabled() and not small):
        generate = partial(inductor.generate_code, graph, inputs, deterministic, settings, decompositions=table)
        return private.Code(generate)


def _interpolate(*arguments: Any, **keywords: Any) -> Any:
    """With its own backward pass. Traced as usual it is an index, whose gradient is a slow scatter."""
    with private.no_python_dispatcher():
        return F.interpolate(*arguments, **keywords)


def _lstm(*arguments: Any) -> Any:
    """Step by step, as the other recurrent layers are traced."""
    mkldnn: Any = torch.backends.mkldnn
    enabled, mkldnn.enabled = mkldnn.enabled, False
    try:
        return torch.lstm(*arguments)
    finally:
        mkldnn.enabled = enabled


class _Table(dict[Any, Any]):
    """The decompositions for a small graph, or for a large one."""

    def __init__(self, small: bool, shallow: bool) -> None:
        usual = private.decompositions
        kept = {operator: each for operator, each in usual.items() if small or operator not in BETTER_EAGER}
        super().__init__(kept | loops.LOOPS | (loops.IN_BLOCKS if shallow else {}) if small else kept)
        self._kind = small, shallow

    def __reduce__(self) -> Any:
        """Torch's functions cannot be pickled, and without that its cache would not be used."""
        return _Table, self._kind


class _PostGradPass(private.CustomGraphPass):
    """Keeps Inductor from choices that are slower than eager."""

    def __init__(self, small: bool) -> None:
        self._small = small

    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in list(graph.nodes):
            if node.target in BETTER_EAGER and not self._small:
                private.keep_eager_kernel(node)
            elif node.target in IMAGE_AT:
                self._keep_channels_last(graph, node, IMAGE_AT[node.target])

    def _keep_channels_last(self, graph: torch.fx.Graph, node: Any, index: int) -> None:
        """With one channel, only that axis's stride tells the layouts apart, and Inductor would drop it."""
        source, image = node.args[index], node.args[index].meta["val"]
        if image.ndim == 4 and all(type(size) is int for size in image.shape) and image.shape[1] == 1:
            *_, height, width = image.shape
            strides = [height * width, 1, width, 1]
            with graph.inserting_before(node):
                copied = graph.call_function(aten.clone.default, (source,))  # a slice has the order too, with gaps
                stored = graph.call_function(private.force_stride_order, (copied, strides))
                viewed = graph.call_function(aten.as_strided.default, (stored, list(image.shape), strides))
            for each in (copied, stored, viewed):
                each.meta["val"] = image.new_empty_strided(image.shape, strides)
            node.update_arg(index, viewed)

    def uuid(self) -> Any:
        """For torch's cache. It stands for the code in the table too."""
        return private.get_hash_for_files((__file__, loops.__file__), str(self._small))
