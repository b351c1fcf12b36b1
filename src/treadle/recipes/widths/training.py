"""`treadle widths train`."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import treadle
from treadle import vision
from treadle.recipes.widths import results
from treadle.recipes.widths.descent import score, summed_loss, weight_optimizer
from treadle.recipes.widths.network import Slimmable
from treadle.recipes.widths.pages import TrainingPages
from treadle.recipes.widths.paths import TRAIN, read_path, recipe_of
from treadle.recipes.widths.settings import Train
from treadle.recipes.widths.space import Widths, text
from treadle.recipes.widths.task import Task

LEAST_RATE = 1e-8


class Trainer:
    def __init__(self, settings: Train) -> None:
        self.task = task = Task(settings)
        given = list(dict.fromkeys(read_path(each, task.space) for each in settings.path))
        epochs = None if settings.steps else settings.epochs or task.default_epochs
        self.settings = replace(settings, path=list(map(text, given)), epochs=epochs)
        named = {f"path{number}" if number > 1 else "path": path for number, path in enumerate(given, 1)}
        self.paths = named if named and not settings.with_uniform else task.beside_uniform(named)
        """Those that are validated and tested."""
        torch.manual_seed(settings.seed)
        self.model = task.network(() if settings.method == "supernet" else self.paths.values())

    def paths_at(self, epoch: int, step: int) -> dict[str, Widths]:
        """Those that a step trains. They are the same on all ranks."""
        settings, space = self.settings, self.task.space
        narrowest = min(settings.ratios)

        def drawn(*position: int) -> Widths:
            return space.draw(treadle.derive(settings.seed, "path", *position), narrowest)

        if settings.method == "supernet":
            ends = {f"{ratio:g}": space.uniform(ratio) for ratio in (1, narrowest)}
            return ends | {f"random{n + 1}": drawn(step, n) for n in range(settings.random_paths)}
        return self.paths | ({"random": drawn(epoch)} if settings.method == "sampled" else {})

    def keywords(self) -> dict[str, Any]:
        settings = self.settings
        keywords = settings.keywords(TRAIN)
        keywords["config"] |= self.task.config | {"init": keywords.pop("init", None)}
        schedules = {
            "cosine": treadle.Cosine(warmup=0.1),
            "plateau": treadle.Plateau(factor=0.95, floor=LEAST_RATE / max(settings.rate, LEAST_RATE)),
            "constant": None,
        }
        keywords |= {"schedule": schedules[settings.schedule], "valid": self.task.images.valid}
        return keywords | ({} if settings.method == "listed" else {"compile": False})


def train(settings: Train, hooks: Sequence[Any] = ()) -> "treadle.Run":
    trainer = Trainer(settings)
    settings, task, model = trainer.settings, trainer.task, trainer.model
    if source := settings.init and task.pretrained(settings.init):
        model.adopt(source.state_dict())
    optimizer, scored = weight_optimizer(model, settings), partial(score, paths=trainer.paths)
    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "passes": {}}
    paths: dict[str, Widths] = {}
    loss = partial(summed_loss, model, paths=paths, distil=settings.method == "supernet" and settings.distil)
    loop = treadle.Loop(task.images.train, state=state, score=partial(scored, model), hooks=hooks, **trainer.keywords())
    with loop:
        pages = TrainingPages(loop, task.space, trainer.paths, settings.page_every)
        if source:
            announce_pretrained(loop, task, source)
        for step in loop:
            began = time.perf_counter()
            paths.update(trainer.paths_at(step.epoch, step.number))
            values = step.update(optimizer, loss, task.augmented(step.batch))
            values["loss"] = values.pop("mean")
            step.log(values)
            pages.add(step, paths, values, optimizer.param_groups[0]["lr"], time.perf_counter() - began)
        if "test/accuracy" not in loop.run.metrics:
            loop.run.load(model, "best")
            tested = treadle.evaluate(model, scored, task.images.test, precision=loop.precision, **task.scoring)
            loop.record({f"test/{name}": value for name, value in tested.items()})
        pages.finish()
    if loop.outputs and not settings.dry_run:
        results.pass_to_search(loop.run)
    return loop.run


def announce_pretrained(loop: "treadle.Loop", task: Task, network: Slimmable) -> None:
    """Say the held-out accuracy of the network's listed paths, or of a supernet's uniform ones."""
    names = {path: name for name, path in task.uniform.items()}
    paths = {names.get(path, text(path)): path for path in network.listed} or task.uniform
    scoring = task.scoring | task.settings.scoring_keywords(loop)
    values = treadle.evaluate(network, partial(score, paths=paths), task.images.valid, **scoring)
    accuracies = "; ".join(f"{values[f'accuracy/{name}']:.1%} at {name}" for name in paths)
    loop.say(f"Pre-trained weights from {task.settings.init}: {accuracies}")


def scoring(run: "treadle.Run", data: str | None = None) -> dict[str, Any]:
    """The keywords for `treadle.follow`: the run's own validation images, or every image of `data`."""
    if recipe_of(run) != TRAIN:
        raise treadle.UsageError(f"the weights of the search {run.path} never change: validate one of its jobs")
    trainer = Trainer(Train.of(run))
    images = trainer.task.images
    scored = images.valid if data is None else vision.load_labelled(data, images.classes, images.shape)
    loss = partial(score, paths=trainer.paths)
    return {"model": trainer.model, "loss": loss, "data": scored, **trainer.task.scoring}
