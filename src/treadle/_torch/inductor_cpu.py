"""The private names that tune CPU graphs. Importing this fails on a torch that the tuning was not tested on."""

from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher as no_python_dispatcher
from torch._inductor.custom_graph_pass import CustomGraphPass as CustomGraphPass
from torch._inductor.custom_graph_pass import get_hash_for_files as get_hash_for_files
from torch._inductor.decomposition import decompositions as decompositions
from torch._inductor.inductor_prims import force_stride_order as force_stride_order

TESTED = ("2.11.", "2.13.", "2.14.")
if not torch.__version__.startswith(TESTED):
    raise ImportError(f"CPU graphs are not tuned on torch {torch.__version__}")


def settings(small: bool, graph_pass: CustomGraphPass, least_per_thread: int) -> dict[str, Any]:
    return {
        "pattern_matcher": not small,  # its patterns lead back to library calls
        "post_grad_custom_post_pass": graph_pass,
        "cpp.threads": 1 if small else -1,
        "cpp.min_chunk_size": 512 if small else max(512, least_per_thread),
    }


def keep_eager_kernel(node: torch.fx.Node) -> None:
    node.meta["should_fallback"] = True
