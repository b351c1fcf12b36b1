"""`treadle cells train`."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import treadle
from treadle.recipes.cells.descent import Calendar, weight_optimizer
from treadle.recipes.cells.network import Network
from treadle.recipes.cells.outputs import write_outputs
from treadle.recipes.cells.parsing import read_genotype
from treadle.recipes.cells.settings import Retraining
from treadle.recipes.cells.task import Batch, Task, scores


def network_for(settings: Retraining, inputs: int, classes: int) -> Network:
    genotype = read_genotype(settings.genotype)
    return Network(genotype, settings.channels, settings.layers, inputs, classes, auxiliary=settings.auxiliary > 0)


class Retrainer:
    """A genotype's network, and one step of its training."""

    def __init__(self, task: Task[Retraining]) -> None:
        self.task = task
        self.settings = settings = task.settings
        torch.manual_seed(settings.seed)
        self.calendar = Calendar.of(settings, len(task.images.train[1]))
        self.model = network_for(settings, task.images.shape[0], len(task.images.classes))
        self.sgd = weight_optimizer(self.model.parameters(), settings)
        self.state: dict[str, Any] = {"model": self.model, "optimizer": self.sgd, "drop": torch.zeros(())}

    def loop(self) -> "treadle.Loop":
        return treadle.Loop(
            self.task.images.train,
            state=self.state,
            score=partial(self.task.score, self.model),
            schedule=self.calendar.cosine,
            **self.task.keywords("cells train"),
        )

    def advance(self, step: "treadle.Step") -> None:
        drop = self.settings.drop_path * self.calendar.elapsed(step.progress)
        self.state["drop"].fill_(drop)  # a tensor, so that one compiled graph serves every epoch
        values = step.update(self.sgd, self.loss, self.task.augmented(step.batch))
        step.log(values | {"drop_path": treadle.Last(drop)})

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        x, labels = batch
        logits, auxiliary = self.model.with_auxiliary(x, self.state["drop"] if self.settings.drop_path else None)
        values = scores(logits, labels)
        if auxiliary is not None:
            values["loss"] = values["loss"] + self.settings.auxiliary * F.cross_entropy(auxiliary.float(), labels)
        return values


def train(settings: Retraining) -> "treadle.Run":
    # The run keeps the text itself, so it outlives the file or search that the genotype came from.
    settings = replace(settings, genotype=str(read_genotype(settings.genotype)))
    task = Task.load(settings)
    trainer = Retrainer(task)
    with trainer.loop() as loop:
        write_outputs(loop, trainer.model.genotype)
        counts = trainer.model.parameter_counts()
        loop.say(f"{counts[0]:,} parameters, and {counts[1] - counts[0]:,} in the auxiliary head")
        for step in loop:
            trainer.advance(step)
        if "test/accuracy" not in loop.run.metrics:
            scoring = settings.scoring_keywords(loop, batch_size=settings.batch_size)
            test = treadle.evaluate(trainer.model, task.score, task.images.test, **scoring)
            loop.record({f"test/{name}": value for name, value in test.items()} | {"parameters": counts[0]})
    return loop.run
