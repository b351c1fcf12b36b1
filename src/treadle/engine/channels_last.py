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
RESNETS = "torchvision.models.resnet"
BLOCKS = (f"{RESNETS}.BasicBlock", f"{RESNETS}.Bottleneck")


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
    """Whether it is known layers from a convolution to a flatten, so that no other code sees their outputs."""
    if _name(module) == f"{RESNETS}.ResNet" and not vars(module).keys() & {"forward", "_forward_impl"}:
        return all(_takes_any_layout(layer) for name, layer in module.named_children() if name != "fc")
    layers = _layers(module) if type(module) is nn.Sequential else []
    for layer in layers if layers and type(layers[0]) in CONVOLUTIONS else ():
        if not _takes_any_layout(layer):
            return type(layer) is nn.Flatten and _is_stock(layer) and (layer.start_dim, layer.end_dim) == (1, -1)
    return False


def _takes_any_layout(layer: nn.Module) -> bool:
    if type(layer) is nn.Sequential or _name(layer) in BLOCKS:
        return _is_stock(layer) and all(map(_takes_any_layout, layer.children()))
    return type(layer) in ANY_LAYOUT and _is_stock(layer)


def _is_stock(layer: nn.Module) -> bool:
    return not eager.has_hooks(layer) and "forward" not in vars(layer)


def _name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _layers(sequential: Any) -> list[nn.Module]:
    nested = [_layers(part) if type(part) is nn.Sequential and _is_stock(part) else [part] for part in sequential]
    return [layer for layers in nested for layer in layers]
