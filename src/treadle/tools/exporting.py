"""A model as a file that needs no Treadle: its weights, a `torch.export` program, or ONNX."""

import io
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from treadle._torch.eager import uncompiled
from treadle.engine.checkpoint.changes import as_json
from treadle.engine.modes import modes_kept
from treadle.errors import UsageError
from treadle.runs.files import local_path, write_bytes
from treadle.runs.subclasses import is_wrapper
from treadle.runs.weights import is_sharded
from treadle.tools.causes import root_cause
from treadle.trees import on_tensors, tensors_in

WEIGHTS, PROGRAM, ONNX = SUFFIXES = (".safetensors", ".pt2", ".onnx")
MASKED = -1e4
"""Logits at or below this are taken to be masked out."""
Inputs = tuple[tuple[Any, ...], dict[str, Any]]
"""A call's arguments and keywords."""


def export(
    model: nn.Module, example: Any, out: str | os.PathLike[str], *, free: Sequence[int] = (0,), config: Any = None
) -> Path:
    """Write `model`, in eval mode, as the .safetensors, .pt2 or .onnx file `out`.

    `example` is the model's argument, a tuple of its arguments or a dict of its keywords. The axes in `free` may have
    any length in the file. It is written only if it answers as the model does. `config` is stored in it as JSON.
    """
    out = local_path(out)
    suffix = format_of(out)
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be a torch Module, not a {type(model).__name__}")
    if any(map(is_sharded, model.parameters())):
        raise UsageError("the model is sharded: in one process, export a plain model that run.load has filled")
    model = uncompiled(model)
    if suffix == WEIGHTS:
        return export_weights(model.state_dict(), out, config)
    inputs: Inputs = (example, {}) if type(example) is tuple else ((example,), {})
    inputs = ((), dict(example)) if isinstance(example, Mapping) else inputs
    _check_inputs(model, inputs, free)
    build = _build_program
    if suffix == ONNX:
        from treadle.tools.onnx import build
    with modes_kept([model]), torch.no_grad(), torch.random.fork_rng(devices=[]), _plain_attention():
        names = _output_names(model.eval(), inputs)
        content, call = build(_traced(model, inputs, free), _as_json(config), names)
        for trial in (inputs, *(_resized(inputs, free, length) for length in (_single, _other) if free)):
            _compare(model, call, trial)
    return _write(out, content)


def export_weights(weights: Mapping[str, Any], out: Path, config: Any) -> Path:
    if others := [name for name, value in weights.items() if not isinstance(value, Tensor)]:
        raise UsageError(f"safetensors holds only tensors, and {others[0]} is a {type(weights[others[0]]).__name__}")
    if wrapped := [name for name, value in weights.items() if is_wrapper(value)]:
        kind = type(weights[wrapped[0]]).__name__
        raise UsageError(f"safetensors holds only plain tensors, and {wrapped[0]} is a {kind}")
    # Copies, since safetensors refuses tied and channels_last tensors.
    tensors = {name: tensor.contiguous().clone() for name, tensor in weights.items()}
    return _write(out, safetensors.torch.save(tensors, {"format": "pt", "config": _as_json(config)}))


def format_of(out: Path) -> str:
    if out.is_dir():
        raise UsageError(f"{out} is a folder: name a file, such as {out / 'model.onnx'}")
    if out.suffix.lower() not in SUFFIXES:
        raise UsageError(f"the name must end in {WEIGHTS}, {PROGRAM} or {ONNX}, which chooses the format, not {out}")
    return out.suffix.lower()


def _as_json(config: Any) -> str:
    return json.dumps({} if config is None else as_json(config))


def _write(out: Path, content: bytes) -> Path:
    out.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(out, content)
    return out


def _check_inputs(model: nn.Module, inputs: Inputs, free: Sequence[int]) -> None:
    tensors = tensors_in(inputs)
    if not tensors or not tensors[0].numel():
        raise UsageError("the example must be a batch of the model's input: a tensor, or a tuple or dict of tensors")
    if not isinstance(free, tuple | list) or not all(axis in range(tensors[0].ndim) for axis in free):
        raise UsageError(f"free must list axes of the first tensor, whose shape is {list(tensors[0].shape)}: {free!r}")
    if not all(tensor.is_cpu for tensor in (*tensors, *model.parameters(), *model.buffers())):
        raise UsageError("the model and the example must be on the CPU, where the file is checked: use .cpu()")


@contextmanager
def _plain_attention() -> Iterator[None]:
    """A TransformerEncoder's fast path zeroes the padded places, which a traced one does not."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _output_names(model: nn.Module, inputs: Inputs) -> list[str]:
    arguments, keywords = on_tensors(torch.clone, inputs)
    try:
        outputs = model(*arguments, **keywords)
    except Exception as error:
        raise UsageError(
            f"the model fails on the example: {root_cause(error)}. An example is a batch of inputs without the labels. "
            "A tuple or dict is spread over the model's arguments: to pass it as one, give (example,)"
        ) from error
    if not tensors_in(outputs):
        raise UsageError(f"the model must return tensors, not a {type(outputs).__name__}")
    return list(map(str, outputs)) if isinstance(outputs, Mapping) else []


def _shared_axes(tensor: Tensor, first: Tensor, free: Sequence[int]) -> list[int]:
    """A free axis is free in each tensor that is as long on it as the first."""
    return [axis for axis in free if axis < tensor.ndim and tensor.shape[axis] == first.shape[axis]]


def _single(length: int) -> int:
    return 1


def _other(length: int) -> int:
    """Not the traced length, and where possible shorter, as a model may have a longest."""
    return length - 1 if length > 2 else 3


def _resized(inputs: Inputs, free: Sequence[int], new_length: Callable[[int], int]) -> Inputs:
    """A copy that is cut or repeated along the free axes."""
    first = tensors_in(inputs)[0]

    def resize(tensor: Tensor) -> Tensor:
        for axis in _shared_axes(tensor, first, free):
            tensor = tensor.index_select(axis, torch.arange(new_length(tensor.shape[axis])) % tensor.shape[axis])
        return tensor.clone()

    return on_tensors(resize, inputs)


def _traced(model: nn.Module, inputs: Inputs, free: Sequence[int]) -> ExportedProgram:
    shapes, first = ShapesCollection(), tensors_in(inputs)[0]
    longer = _resized(inputs, free, partial(max, 2))  # a length of 1 would be taken for a constant
    for given, tensor in zip(tensors_in(inputs), tensors_in(longer), strict=True):
        shapes[tensor] = dict.fromkeys(_shared_axes(given, first, free), Dim.DYNAMIC)
    try:
        program = torch.export.export(model, *longer, dynamic_shapes=shapes.dynamic_shapes(model, *longer))
    except Exception as error:  # tracing fails in many ways
        raise UsageError(f"torch.export cannot trace the model with free={tuple(free)}: {root_cause(error)}") from error
    # The file is for sharing, so it keeps neither the example's data nor the paths of source files.
    program.example_inputs = on_tensors(torch.zeros_like, longer)
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    return program


def _build_program(program: ExportedProgram, config: str, names: list[str]) -> tuple[bytes, Callable[..., Any]]:
    """The file's contents, and a function that runs them."""
    buffer = io.BytesIO()
    try:
        torch.export.save(program, buffer, extra_files={"config.json": config})
        return buffer.getvalue(), torch.export.load(io.BytesIO(buffer.getvalue())).module()
    except Exception as error:
        raise UsageError(f"torch.export cannot store the model: {root_cause(error)}") from error


def _compare(model: nn.Module, call: Callable[..., Any], inputs: Inputs) -> None:
    case = f"for an input of shape {list(tensors_in(inputs)[0].shape)}"

    def outputs_of(function: Callable[..., Any]) -> list[Tensor]:
        arguments, keywords = on_tensors(torch.clone, inputs)  # a model may change its input
        return tensors_in(function(*arguments, **keywords))

    try:
        for expected, answer in zip(outputs_of(model), outputs_of(call), strict=True):
            torch.testing.assert_close(answer, expected, rtol=0, atol=_tolerance(answer, expected), equal_nan=True)
    except Exception as error:
        words = " ".join(str(error).split())
        raise UsageError(
            f"nothing was written, as the file does not answer as the model does {case}: {words}"
        ) from error


def _tolerance(answer: Tensor, expected: Tensor) -> float:
    """Half the digits of the type, at most those of float32, at the scale of the largest value that is not masked."""
    if not expected.is_floating_point() or not expected.numel():
        return 0
    precision = max(torch.finfo(expected.dtype).eps, torch.finfo(torch.float32).eps)
    expected = expected.masked_fill((expected <= MASKED) & (expected == answer), 0)
    return precision**0.5 * expected.nan_to_num(0, 0, 0).abs().max().item()
