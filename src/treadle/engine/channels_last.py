"""channels_last inputs for convolutions. Weights and optimizer state keep their strides."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from treadle._torch import eager

CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)
# Dropout is not among them: it draws its mask in the order of memory.
ANY_LAYOUT = (
    *CONVOLUTIONS,
    *(nn.BatchNorm2d, nn.Identity, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid, nn.Hardswish),
)


@contextmanager
def channels_last(
    modules: Iterable[nn.Module], wanted: bool | str, device: torch.device, precision: str
) -> Iterator[bool]:
    """Yields whether any module takes the layout."""
    parts = {part for module in modules for part in module.modules()} if wanted else set()
    convolutions = [part for part in parts if isinstance(part, CONVOLUTIONS)]
    narrow = all(parameter.dtype != torch.float64 for part in convolutions for parameter in part.parameters())
    safe_on_cpu = device.type == "cpu" and not any(map(_breaks_onednn, convolutions))
    pays = narrow and (safe_on_cpu or (device.type == "cuda" and precision != "fp32"))
    if wanted == "auto":
        hooked = [(part, _convert_if_hidden) for part in parts if pays and _hides_layout(part)]
    else:
        hooked = [(part, _convert) for part in convolutions if pays]
    with ExitStack() as exits:
        for part, hook in hooked:
            exits.enter_context(part.register_forward_pre_hook(hook))
        try:
            yield bool(hooked)
        except RuntimeError as error:
            if hooked and wanted != "auto" and "view size" in str(error):
                error.add_note("Treadle: this code needs the usual layout. Use reshape, or give channels_last=False.")
            raise


def _breaks_onednn(layer: Any) -> bool:
    """On CPUs with AVX2, training a strided 1x1 convolution of few channels in channels_last corrupts the heap."""
    return layer.kernel_size == (1, 1) and max(layer.stride) > 1 and layer.in_channels // layer.groups < 8


def _convert(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if inputs and type(inputs[0]) is Tensor and inputs[0].ndim == 4:
        return (inputs[0].to(memory_format=torch.channels_last), *inputs[1:])
    return None


def _convert_if_hidden(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Layers and hooks may come and go, so this looks again at each call. An input's gradient would show the layout."""
    hidden = inputs and not getattr(inputs[0], "requires_grad", True) and _hides_layout(module)
    return _convert(module, inputs) if hidden else None


def _hides_layout(module: nn.Module) -> bool:
    """Whether it is torch's own layers from a convolution to a Flatten, so that no other code sees their outputs."""
    layers = _layers(module) if type(module) is nn.Sequential else []
    for layer in layers if layers and type(layers[0]) in CONVOLUTIONS else ():
        if eager.has_hooks(layer) or "forward" in vars(layer):
            return False
        if type(layer) not in ANY_LAYOUT:
            return type(layer) is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1)
    return False


def _layers(sequential: Any) -> list[nn.Module]:
    nested = [
        _layers(part) if type(part) is nn.Sequential and not eager.has_hooks(part) else [part] for part in sequential
    ]
    return [layer for layers in nested for layer in layers]
