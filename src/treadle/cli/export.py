"""`treadle export`: a run's model, in a file that needs no Treadle to read."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import treadle
from treadle.display.words import printable
from treadle.errors import UsageError
from treadle.recipes.training import package_of

EXAMPLES = 4


@dataclass(kw_only=True)
class Export:
    run: Path = field(metadata={"positional": True})
    """Any run for safetensors; a recipe's for the other formats."""
    out: Path | None = None
    """The file: NAME.safetensors for weights, NAME.pt2 for a torch.export program, or NAME.onnx.
    By default the run's name with .safetensors, in the working directory."""
    checkpoint: int | str = "last"
    """Which weights to take: last, best, a step, or one of the run's rules such as max:valid/accuracy."""
    module: str | None = None
    """For safetensors, the module's name in the run's state. By default the only one, or model."""
    raw: bool = False
    """Take the raw weights of a run that keeps an average."""
    force: bool = False
    """Replace the file if it exists."""


def export(settings: Export) -> None:
    from treadle.tools.exporting import WEIGHTS, export_weights, format_of

    run = treadle.open(settings.run)
    out = settings.out or Path((run.path or settings.run).resolve().name + WEIGHTS)
    suffix = format_of(out)
    if out.exists() and not settings.force:
        raise UsageError(f"{out} exists; give another --out, or --force to replace it")
    if suffix == WEIGHTS:
        export_weights(run.weights(settings.checkpoint, settings.module, settings.raw), out, run.config)
    elif "recipe" not in run.notes:
        raise UsageError(
            f"a {suffix} file needs the model's code, which {run.path} does not hold. In your script, call\n"
            f"  treadle.export(treadle.open({run.url or str(settings.run)!r}).load(model, {settings.checkpoint!r}), "
            f"example, {str(out)!r})"
        )
    elif settings.module:
        raise UsageError(f"--module is for safetensors; a {suffix} file holds the recipe's whole model")
    else:
        model, example = _rebuilt(run, settings)
        treadle.export(model, example, out, config=run.config)
    print(printable(str(out)))


def _rebuilt(run: "treadle.Run", settings: Export) -> tuple[Any, Any]:
    """A recipe's model, and an example of its input."""
    import torch

    package = package_of(run)
    if not hasattr(package, "classifier"):
        return package.portable(run, settings.checkpoint, settings.raw)
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (EXAMPLES, *run.config["shape"]), dtype=torch.uint8, generator=generator)
    return package.classifier(run, settings.checkpoint, settings.raw), images
