"""`shrink`: the search, and then the fine-tuning as a run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn
from torch.optim import Optimizer

import treadle
from treadle import UsageError
from treadle.recipes.training import continued_run
from treadle.recipes.widths.shrinking import resizing, summary
from treadle.recipes.widths.shrinking.calls import Loss
from treadle.recipes.widths.shrinking.distillation import Distillation
from treadle.recipes.widths.shrinking.narrowing import narrow
from treadle.recipes.widths.shrinking.settings import EPOCHS, Method

VECTOR_SCALE = 0.25
LEAST_SCALE = 1e-3

MakeOptimizer = Callable[[nn.Module], Optimizer]


@contextmanager
def fine_tuned(
    model: nn.Module,
    loss: Loss,
    data: Any,
    method: Method,
    keywords: dict[str, Any],
    make: MakeOptimizer | None = None,
    score: Loss | None = None,
) -> Iterator[tuple[nn.Module, "treadle.Loop"]]:
    """The small model, and its loop, which has finished and is still open."""
    _check(model, loss, make)
    keywords = {"schedule": treadle.Linear(warmup=0.05)} | keywords
    if keywords.get("epochs") is None and keywords.get("steps") is None:
        keywords["epochs"] = EPOCHS
    state = keywords.pop("state", None) or {}
    treadle.Loop(data, state={}, score=lambda batch: None, **keywords)  # a wrong keyword is refused before the search
    if earlier := _continued(keywords):  # another search would take time, and might end otherwise on another machine
        if (budget := (findings := earlier.notes["shrink"])["budget"]) != method.budget:
            raise UsageError(
                f"{earlier.path} has widths for a budget of {budget}, not {method.budget}: restart, or use a new run"
            )
        small = resizing.with_weights(model, earlier.weights(raw=True), str(earlier.path))
        allow = keywords.get("allow") or ()
        keywords["allow"] = [*([allow] if isinstance(allow, str) else allow), "model.weights"]  # see "original"
    else:
        small, findings = narrow(model, loss, data, method, keywords)
    optimizer = make(small) if make else adam(small, model, method.rate)
    keywords["score"] = partial(score or loss, small)
    keywords["config"] = _joined(keywords.get("config"), {"shrink": asdict(method) | {"original": _fingerprint(model)}})
    keywords["notes"] = _joined(keywords.get("notes"), {"shrink": findings})
    with ExitStack() as exits:
        state = {**state, "model": small, "optimizer": optimizer}
        loop = exits.enter_context(treadle.Loop(data, state=state, loss=loss, **keywords))
        loop.say(summary.text(findings))
        if loop.outputs:
            summary.section(findings).save(loop.run)
        objective: Callable[[Any], Any] = partial(loss, small)
        if method.distill:
            objective = exits.enter_context(Distillation(small, model, loss, method.distill, loop.device))
        for step in loop:
            step.log(step.update(optimizer, objective))
        yield small, loop


def adam(small: nn.Module, original: nn.Module, rate: float) -> Optimizer:
    """Each weight's learning rate is in proportion to its size, so that one rate suits models trained in any way."""
    groups = []
    for weight, old in zip(small.parameters(), original.parameters(), strict=True):
        if weight.requires_grad:
            size = old.detach().cpu().double().square().mean().sqrt().item() if old.ndim > 1 else VECTOR_SCALE
            groups.append({"params": [weight], "lr": rate * float(f"{max(size, LEAST_SCALE):.2g}")})
    return torch.optim.Adam(groups)


def _check(model: Any, loss: Any, make: Any) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be a torch Module, not {model!r}")
    if not callable(loss) or type(loss).__module__ == nn.MSELoss.__module__:
        raise UsageError(f"loss must be a function of the model and a batch, not a {type(loss).__name__}")
    if make is not None and not callable(make):
        raise UsageError(
            "the small model has parameters of its own, so optimizer must be a function of it, such as "
            "lambda small: torch.optim.SGD(small.parameters(), lr=0.01)"
        )
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UsageError("no parameter of the model requires grad, so it cannot be fine-tuned")


def _continued(keywords: Mapping[str, Any]) -> "treadle.Run | None":
    """The run whose checkpoint this call takes up, if any."""
    places = {name: getattr(keywords.get(name), "path", keywords.get(name)) for name in ("run", "fork")}
    place = continued_run({**keywords, **{name: place and Path(place).expanduser() for name, place in places.items()}})
    if not place or not (run := treadle.open(place)).checkpoints:
        return None
    if "shrink" not in run.notes:
        raise UsageError(f"{place} is not a run of shrink: give run= another folder")
    return run


def _fingerprint(model: nn.Module) -> str:
    digest = xxhash.xxh3_64()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def _joined(given: Any, own: dict[str, Any]) -> dict[str, Any]:
    return own | ({} if given is None else dict(given) if isinstance(given, Mapping) else {"given": given})
