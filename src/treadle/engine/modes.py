"""Train mode and eval mode, of modules and of optimizers."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

ADAPTER_PACKAGES = ("peft",)


@contextmanager
def modes_kept(modules: list[nn.Module]) -> Iterator[None]:
    before = [(part, part.training) for module in modules for part in module.modules()]
    try:
        yield
    finally:
        for part, training in before:  # parents come first, and a module may act on the change in its `train`
            if part.training != training:
                part.train(training)
        for part, training in before:
            part.training = training


def left_in_eval(name: str, module: nn.Module, trained: Collection[Tensor], inside: bool) -> dict[str, nn.Module]:
    """What is to be trained, and is wholly in eval mode: the module itself, or pretrained models `inside` it."""

    def is_trained(part: nn.Module) -> bool:
        return any(parameter.requires_grad and parameter in trained for parameter in part.parameters())

    if not any(part.training for part in module.modules()):
        return {name: module} if is_trained(module) else {}
    pretrained = {key: part for key, part in module.named_modules(prefix=name) if inside and _is_pretrained(part)}
    found = [part for part in pretrained.values() if _is_as_loaded(part) and is_trained(part)]
    # A model that was given a new head is in eval mode around it, as its backbone is.
    outer = [part for part in pretrained.values() if not part.training and not set(found).isdisjoint(part.modules())]
    chosen = {key: part for key, part in pretrained.items() if part in found or part in outer}
    return {key: part for key, part in chosen.items() if not any(key.startswith(f"{other}.") for other in chosen)}


def _package(part: nn.Module) -> str:
    """That of the class which brings `from_pretrained`, if there is one."""
    kinds = [kind for kind in type(part).__mro__ if "from_pretrained" in vars(kind)] or [type(part)]
    return kinds[-1].__module__.partition(".")[0]


def _is_pretrained(part: nn.Module) -> bool:
    return hasattr(type(part), "from_pretrained") and _package(part) != "torch"


def _is_as_loaded(model: nn.Module) -> bool:
    """Whether its library's modules, and torch's directly in those, are in eval mode. Any other is an adapter."""
    libraries = {_package(part) for part in model.modules() if _is_pretrained(part)} - {*ADAPTER_PACKAGES}
    own = [part for part in model.modules() if _package(part) in libraries]
    layers = [child for part in own for child in part.children() if _package(child) == "torch"]
    loaded = [layer for layer in layers if not isinstance(layer, nn.Embedding | nn.ModuleList | nn.Sequential)]
    return bool(own) and not any(part.training for part in own + loaded)


def with_modes(optimizers: Iterable[Any]) -> list[Any]:
    """Those that have `train` and `eval`, as schedule-free ones do. Either changes the weights."""
    return [each for each in optimizers if all(callable(getattr(each, name, None)) for name in ("train", "eval"))]
