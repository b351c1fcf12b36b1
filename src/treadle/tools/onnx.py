"""A traced program as ONNX, and running that in onnxruntime."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram

from treadle.errors import UsageError, needs_extra
from treadle.tools.causes import root_cause
from treadle.trees import tensors_in

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is on by default, and Treadle sends nothing unasked

with needs_extra("onnx"):
    import onnxruntime
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

MOST_BYTES = 2**31


def build(program: ExportedProgram, config: str, names: list[str]) -> tuple[bytes, Callable[..., Any]]:
    """The file's contents, and a function that runs them. `names` are the keys of a dict that the model returns."""
    if (size := sum(tensor.nbytes for tensor in program.state_dict.values())) >= MOST_BYTES:
        raise UsageError(f"one ONNX file holds less than 2 GiB, and the weights are {size / 2**30:.1f} GiB: write .pt2")
    count = len(program.graph_signature.user_outputs)
    if len(names) != count:
        names = ["output"] if count == 1 else [f"output_{place}" for place in range(count)]
    names = [f"{name}_out" if name in program.graph_signature.user_inputs else name for name in names]
    try:
        with _hushed():
            converted = torch.onnx.export(program, output_names=names, verbose=False)
        assert converted
        ClearMetadataAndDocStringPass()(converted.model)
        converted.model.metadata_props["config"] = config
        content = converted.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise UsageError(f"the model has no ONNX form that onnxruntime can run: {root_cause(error)}") from error

    def call(*arguments: Any, **keywords: Any) -> list[torch.Tensor]:
        pairs = zip(session.get_inputs(), tensors_in((arguments, keywords)), strict=True)
        return list(map(torch.as_tensor, session.run(None, {each.name: x.numpy(force=True) for each, x in pairs})))

    return content, call


@contextmanager
def _hushed() -> Iterator[None]:
    """The converter warns of its own workings, such as that torchvision is absent. The check judges its result."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logging.disable(before)
