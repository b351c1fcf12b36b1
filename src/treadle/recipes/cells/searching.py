"""`treadle cells search`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import treadle
from treadle.recipes.cells import choosing
from treadle.recipes.cells.architect import beta_penalty, first_order_loss, second_order_loss, weights_of
from treadle.recipes.cells.derivation import derive_genotype
from treadle.recipes.cells.descent import Calendar, weight_optimizer
from treadle.recipes.cells.drawing import search_section
from treadle.recipes.cells.genotype import Genotype
from treadle.recipes.cells.outputs import write_outputs
from treadle.recipes.cells.parsing import parse_genotype
from treadle.recipes.cells.settings import Search
from treadle.recipes.cells.supernet import Supernet
from treadle.recipes.cells.task import Batch, Task, scores

CHOSEN = "search/genotype"


def supernet_for(settings: Search, inputs: int, classes: int) -> Supernet:
    return Supernet(settings.channels, settings.layers, inputs, classes, settings.nodes)


class Searcher:
    """The network of all operations, and one step of the search: its logits first, then its weights."""

    def __init__(self, task: Task[Search]) -> None:
        self.task = task
        self.settings = settings = task.settings
        torch.manual_seed(settings.seed)
        self.calendar = Calendar.of(settings, len(task.images.train[1]) // 2)
        if settings.warmup * self.calendar.per_epoch >= self.calendar.total:
            raise treadle.UsageError(f"--warmup {settings.warmup} takes the whole run, so nothing would be searched")
        self.model = supernet_for(settings, task.images.shape[0], len(task.images.classes))
        self.sgd = weight_optimizer(weights_of(self.model).values(), settings)
        self.adam = torch.optim.Adam(
            [self.model.alphas], lr=settings.alpha_rate, betas=(0.5, 0.999), weight_decay=settings.alpha_decay
        )
        self.state: dict[str, Any] = {"model": self.model, "optimizer": self.sgd, "alpha_optimizer": self.adam}
        self.state |= {"beta": torch.zeros(()), "trace": []}

    def loop(self) -> "treadle.Loop":
        keywords = self.task.keywords("cells search")
        keywords["log"] = keywords.get("log", 50) | treadle.Every(epochs=1)  # a row for every epoch's genotype
        if "clip" in keywords:
            keywords["clip"] = {"optimizer": keywords["clip"]}
        return treadle.Loop(
            treadle.Zip(*self.task.halves()),
            state=self.state,
            score=partial(self.task.score, self.model),
            schedule={"optimizer": self.calendar.cosine},
            **keywords,
        )

    def advance(self, step: "treadle.Step") -> None:
        train, held_out = map(self.task.augmented, step.batch)
        if step.epoch > self.settings.warmup:
            self.state["beta"].fill_(self.settings.beta * self.calendar.elapsed(step.progress))
            step.log({"alpha_loss": step.update(self.adam, self.alpha_loss, (train, held_out))["loss"]})
        step.log(step.update(self.sgd, self.weight_loss, train))

    def alpha_loss(self, batches: tuple[Batch, Batch]) -> Tensor:
        train, held_out = batches
        if self.settings.order == 1:
            loss = first_order_loss(self.model, _cross_entropy, held_out)
        else:
            loss = second_order_loss(self.model, _cross_entropy, train, held_out, self.sgd)
        return loss + self.state["beta"] * beta_penalty(self.model.alphas)

    def weight_loss(self, batch: Batch) -> dict[str, Tensor]:
        return scores(self.model(batch[0]), batch[1])

    def derive(self) -> Genotype:
        return derive_genotype(self.model.alphas, self.settings.max_skips)

    def close_epoch(self, step: "treadle.Step") -> Genotype:
        genotype = self.derive()
        shares = self.model.alphas.detach().softmax(-1).mean(1).tolist()
        skips = [cell.skips for cell in genotype.cells.values()]
        self.state["trace"].append({"epoch": step.epoch, "skips": skips, "shares": shares})
        step.log({"genotype": str(genotype), "skips": treadle.Last(genotype.normal.skips)})
        return genotype


def search(settings: Search) -> "treadle.Run":
    settings = settings.settled()
    searcher = Searcher(Task.load(settings))
    with searcher.loop() as loop:

        def publish() -> None:
            section = search_section(searcher.state["trace"], searcher.model.alphas.detach())
            chosen = loop.run.metrics.get(CHOSEN)
            write_outputs(loop, parse_genotype(chosen) if chosen else searcher.derive(), section)

        loop.say(f"{sum(map(torch.numel, weights_of(searcher.model).values())):,} weights")
        for step in loop:
            searcher.advance(step)
            if step.ends_epoch or step.number == loop.total:
                loop.say(f"epoch {step.epoch}: {searcher.close_epoch(step)}")
                publish()
        publish()  # a resume may have cut the files back, or an average replaced the logits
        if settings.finalists != 1 and CHOSEN not in loop.run.metrics:
            winner = choosing.chosen(loop, searcher.task, choosing.offers(searcher.model.alphas, settings))
            loop.record({CHOSEN: str(winner.network)})
            loop.say(f"Chose {winner.origin}: {winner.network}")
            publish()
    return loop.run


def _cross_entropy(model: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]).float(), batch[1])
