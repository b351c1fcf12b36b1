"""`treadle widths export`."""

from pathlib import Path

import torch

import treadle
from treadle import UsageError
from treadle.recipes.widths import results
from treadle.recipes.widths.network import Slimmable, listed_in
from treadle.recipes.widths.paths import JOBS, SEARCH, folder_of, path_of, read_path, recipe_of, space_of
from treadle.recipes.widths.settings import Export, Search, Train
from treadle.recipes.widths.space import Widths, text
from treadle.recipes.widths.standalone import Standalone, extract
from treadle.recipes.widths.task import Task

SUFFIXES, ONNX = (".safetensors", ".pt2"), ".onnx"


def export(settings: Export) -> None:
    run = treadle.open(settings.run)
    space = space_of(run)
    path = path_of(run) if settings.path is None else read_path(settings.path, space)
    stem = settings.out or Path(folder_of(run).resolve().name)
    suffixes = (*SUFFIXES, ONNX) if stem.suffix.lower() == ONNX else SUFFIXES
    stem = stem.with_suffix("") if stem.suffix.lower() in suffixes else stem
    if settings.out and settings.out.is_dir():
        raise UsageError(f"{stem} is a folder; --out takes the files' name, such as {stem / 'small'}")
    files = [stem.with_name(stem.name + suffix) for suffix in suffixes]
    for file in files:
        if file.exists() and not settings.force:
            raise UsageError(f"{file} exists; give another --out, or --force to replace it")
    source = _trained_job(run, path) or run
    network = _network(source, path, settings.checkpoint)
    small = extract(network, path)
    facts = {"path": path, "macs": space.macs(path), "shape": space.shape, "classes": run.config["classes"]}
    images = torch.randint(256, (2, *space.shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for file in reversed(files):  # what may be refused comes first
        treadle.export(small, images, file, config=facts)
    origin = "trained in" if path in network.listed else "sliced, without training of its own, from the supernet in"
    print(f"{text(path)}: {space.macs(path):,} MACs, {space.parameters(path):,} parameters, {origin} {source.path}")
    print(*files, sep="\n")


def classifier(run: "treadle.Run", checkpoint: str | int, raw: bool) -> Standalone:
    path = path_of(run)
    return extract(_network(_trained_job(run, path) or run, path, checkpoint, raw), path)


def _trained_job(run: "treadle.Run", path: Widths) -> "treadle.Run | None":
    """The search's latest finished job for this path."""
    jobs = results.read_summary(run)["jobs"] if recipe_of(run) == SEARCH else []
    done = [job for job in jobs if job["path"] == text(path) and job["status"] == "finished"]
    return treadle.open(folder_of(run) / JOBS / done[-1]["name"]) if done else None


def _network(run: "treadle.Run", path: Widths, checkpoint: str | int, raw: bool = False) -> Slimmable:
    is_search = recipe_of(run) == SEARCH
    if is_search and run.config["method"] == "replicas":
        raise UsageError(f"no job has trained {text(path)} yet; run: treadle jobs {folder_of(run) / JOBS}")
    weights = run.weights("last" if is_search else checkpoint, raw=raw)
    network = Slimmable(space_of(run), listed_in(weights))
    network.load_state_dict(weights)
    if path not in network.listed:
        if run.config["method"] == "listed":
            raise UsageError(f"{run.path} did not train {text(path)}, only {' and '.join(map(text, network.listed))}")
        network.calibration = Task((Search if is_search else Train).of(run)).calibration
    return network
