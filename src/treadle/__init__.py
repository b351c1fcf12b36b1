"""Treadle: a PyTorch training engine. Each public name is imported on first use."""

# ruff: noqa: F401
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle import hf
    from treadle.catalog.table import table
    from treadle.data.adapters import Zip
    from treadle.data.base import Reading, Source
    from treadle.data.batches import Batches
    from treadle.data.rng import derive
    from treadle.display.images import Image
    from treadle.display.mlflow import MLflow
    from treadle.display.report import report
    from treadle.display.reporter import Reporter
    from treadle.display.sections import Section
    from treadle.display.tensorboard import TensorBoard
    from treadle.display.wandb import WandB
    from treadle.engine.backend.device import pick_device
    from treadle.engine.evaluate import Sets, evaluate, predict
    from treadle.engine.fit import fit
    from treadle.engine.gathering import all_gather
    from treadle.engine.loop import Loop
    from treadle.engine.schedules import Cosine, Linear, PerEpoch, PerStep, Plateau, Schedule, Stall
    from treadle.engine.step import Step
    from treadle.errors import Changed, Diverged, UsageError
    from treadle.jobs.folder import submit
    from treadle.jobs.validator import follow
    from treadle.metrics.aggregates import Last, Max, Mean, Min, Stack, Sum
    from treadle.metrics.collect import Collect
    from treadle.metrics.monitor import GradientNorm, Monitor, ParameterNorm, Quantity, Watch
    from treadle.metrics.plateau import steps_without_decrease
    from treadle.metrics.triggers import At, Every, On
    from treadle.metrics.values import Carry
    from treadle.remote.reading import open
    from treadle.runs.files import whole_file
    from treadle.runs.run import Run
    from treadle.segments import Segments
    from treadle.tools.exporting import export
    from treadle.tools.rates import find_rate

__version__ = "0.1.0"

_EXPORTS = {
    "data.batches": "Batches",
    "data.rng": "derive",
    "segments": "Segments",
    "data.base": "Reading Source",
    "data.adapters": "Zip",
    "display.images": "Image",
    "display.mlflow": "MLflow",
    "display.report": "report",
    "display.reporter": "Reporter",
    "display.sections": "Section",
    "display.tensorboard": "TensorBoard",
    "display.wandb": "WandB",
    "engine.fit": "fit",
    "engine.backend.device": "pick_device",
    "engine.gathering": "all_gather",
    "engine.loop": "Loop",
    "engine.schedules": "Cosine Linear PerEpoch PerStep Plateau Schedule Stall",
    "engine.evaluate": "Sets evaluate predict",
    "engine.step": "Step",
    "errors": "Changed Diverged UsageError",
    "jobs.folder": "submit",
    "jobs.validator": "follow",
    "metrics.aggregates": "Last Max Mean Min Stack Sum",
    "metrics.collect": "Collect",
    "metrics.monitor": "GradientNorm Monitor ParameterNorm Quantity Watch",
    "metrics.plateau": "steps_without_decrease",
    "metrics.triggers": "At Every On",
    "metrics.values": "Carry",
    "runs.files": "whole_file",
    "runs.run": "Run",
    "remote.reading": "open",
    "catalog.table": "table",
    "tools.exporting": "export",
    "tools.rates": "find_rate",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "hf":  # not in `__all__`, since it needs an extra
        return import_module("treadle.hf")
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"treadle.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
