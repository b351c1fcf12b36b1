"""Train mode and eval mode, of modules and of optimizers."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

LIBRARIES = ("transformers", "diffusers")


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


def left_in_eval(name: str, module: nn.Module, inside: bool) -> dict[str, nn.Module]:
    """The module if it is wholly in eval mode, or else the pretrained models `inside` it that are as loaded."""
    if not any(part.training for part in module.modules()):
        return {name: module}
    if not inside:
        return {}
    if is_pretrained(module) and _is_as_loaded(module):
        return {name: module}
    pieces = {f"{name}.{key}": part for key, part in _library_parts(module)}
    if not is_pretrained(module) and not any(map(is_pretrained, pieces.values())):  # a wrapper has taken one apart
        return pieces if all(map(_is_as_loaded, pieces.values())) else {}
    whole = {
        key: part for key, part in module.named_modules(prefix=name) if is_pretrained(part) and _is_as_loaded(part)
    }
    return {key: part for key, part in whole.items() if not any(key.startswith(f"{other}.") for other in whole)}


def holds_trained(module: nn.Module, trained: Collection[Tensor]) -> bool:
    """A new head is in train mode already. Beside a frozen backbone, that is how people train a head alone."""
    heads = {parameter for part in _new_layers(module) for parameter in part.parameters()}
    return any(p.requires_grad and p in trained and p not in heads for p in module.parameters())


def _package(part: nn.Module) -> str:
    """That of the class which brings `from_pretrained`, if there is one."""
    kinds = [kind for kind in type(part).__mro__ if "from_pretrained" in vars(kind)] or [type(part)]
    return kinds[-1].__module__.partition(".")[0]


def is_pretrained(part: nn.Module) -> bool:
    return hasattr(type(part), "from_pretrained") and _package(part) != "torch"


def _library_parts(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The outermost submodules that are pretrained models, or parts of them."""
    for name, child in module.named_children():
        if is_pretrained(child) or _package(child) in LIBRARIES:
            yield name, child
        else:
            yield from ((f"{name}.{key}", part) for key, part in _library_parts(child))


def _own_parts(model: nn.Module) -> list[nn.Module]:
    """Its library's modules. Any other that is not torch's is an adapter."""
    libraries = {*LIBRARIES, *(_package(part) for part in model.modules() if is_pretrained(part))} - {"peft"}
    return [part for part in model.modules() if _package(part) in libraries]


def _new_layers(model: nn.Module) -> list[nn.Module]:
    """Torch's layers that are in train mode, directly inside its library's modules."""
    return [
        each for part in _own_parts(model) for each in part.children() if each.training and _package(each) == "torch"
    ]


def _is_as_loaded(model: nn.Module) -> bool:
    """Whether all that has a use for its mode is in eval mode, adapters aside."""
    own = _own_parts(model)
    awake = [part for part in own if part.training] + _new_layers(model)
    return bool(own) and not own[0].training and not any(map(_depends_on_mode, awake))


def _depends_on_mode(module: nn.Module) -> bool:
    return any(
        part.training and (hasattr(part, "running_mean") or any("drop" in name.lower() for name in _names(part)))
        for part in module.modules()
    )


def _names(part: nn.Module) -> list[str]:
    return [type(part).__name__, *vars(part)]


def with_modes(optimizers: Iterable[Any]) -> list[Any]:
    """Those that have `train` and `eval`, as schedule-free ones do. Either changes the weights."""
    return [each for each in optimizers if all(callable(getattr(each, name, None)) for name in ("train", "eval"))]
