"""`treadle widths search`."""

from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

import treadle
from treadle import UsageError
from treadle.recipes.widths import choosing, distributions, objectives, results, training
from treadle.recipes.widths.descent import logit_optimizer
from treadle.recipes.widths.distributions import Distribution
from treadle.recipes.widths.jobs import Jobs
from treadle.recipes.widths.network import Slimmable
from treadle.recipes.widths.paths import FOUND, JOBS, SEARCH, SHARED, folder_of, read_path
from treadle.recipes.widths.scorers import Recalibrated, Replicas
from treadle.recipes.widths.settings import Search
from treadle.recipes.widths.space import Widths, text
from treadle.recipes.widths.statistics import PARTS, Statistics
from treadle.recipes.widths.task import SCORING_BATCH, Task

FOR_WEIGHTS = ("init", "batch_size", "accumulate", "clip", "average", "validate", "valid_batches", "best", "patience")
"""These keywords go to the weight trainings, and not to the search's own loop."""
UNSTORED = {"drop_last": False, "draw": "step", "alpha_patience": 2}
"""A search that was stored without these settings had these values, so the config leaves them out."""


class Searcher:
    def __init__(self, settings: Search, distribution: Distribution | None) -> None:
        self.settings, self.task = settings, (task := Task(settings))
        self.budget = task.space.budget(settings.share) if settings.share else 0
        self.baseline = task.space.macs(task.space.uniform(settings.baseline_ratio or settings.ratios[0]))
        self.held_out = len(task.images.valid[1])
        if settings.parts > self.held_out:
            raise UsageError(f"--parts must be at most the {self.held_out} held-out images, not {settings.parts}")
        torch.manual_seed(settings.seed)
        self.model = task.network(task.uniform.values() if settings.method == "replicas" else ())
        self.distribution = distribution or distributions.named(settings.distribution, task.space, settings.ratios)
        self.optimizer = logit_optimizer(self.distribution.logits, settings)
        self.state: dict[str, Any] = {
            "model": self.model,
            "distribution": self.distribution,
            "optimizer": self.optimizer,
            "plateau": ReduceLROnPlateau(
                self.optimizer, factor=0.95, patience=settings.alpha_patience, min_lr=training.LEAST_RATE
            ),
            "started": f"{datetime.now(UTC):%Y%m%d-%H%M%S}",
            "first_logits": self.distribution.logits.tolist(),
            "uniform": None,  # the uniform widths' answers on all held-out images
            "drawn": None,  # with --draw epoch, this epoch's paths and their answers on all held-out images
            "batches": [],  # this epoch's records
            "epochs": [],
            "jobs": [],
        }

    def loop(self, hooks: Sequence[Any], reporter: "treadle.Reporter") -> "treadle.Loop":
        settings = self.settings
        keywords = settings.keywords(SEARCH)
        keywords["config"] |= {name: keywords.pop(name, None) for name in FOR_WEIGHTS}
        keywords.pop("micro_batch_size", None)
        keywords["config"]["drop_last"] = keywords.pop("drop_last")
        for name, value in UNSTORED.items():
            if keywords["config"][name] == value:
                del keywords["config"][name]
        keywords["config"] |= self.task.config | {"law": type(self.distribution).__name__}
        # The loop's own data is only places, so the images are compared here.
        keywords["config"]["pixel_sums"] = [
            int(x.numpy().sum()) for x, _ in (self.task.images.train, self.task.images.valid)
        ]
        places = torch.arange(self.held_out // settings.parts)
        batch_size = settings.search_batch or (len(places) if settings.method == "replicas" else SCORING_BATCH)
        keywords |= {"batch_size": batch_size, "workers": 0, "compile": False}
        keywords.setdefault("save", treadle.Every(epochs=1) | treadle.Every(minutes=10))
        keywords["sinks"][0] = reporter
        return treadle.Loop(places, state=self.state, hooks=hooks, **keywords)

    def load_shared(self, source: Path) -> Slimmable:
        network = self.task.pretrained(source)
        if network.listed and self.settings.method == "supernet":
            raise UsageError(
                f"{source} is no supernet: train one with --method supernet, or search with --method replicas"
            )
        self.model.adopt(network.state_dict())
        return network

    def train_shared(self, loop: "treadle.Loop") -> None:
        """As a run of its own inside the search's, which continues by itself."""
        settings, folder = self.settings, folder_of(loop.run) / SHARED
        method = "supernet" if settings.method == "supernet" else "sampled"
        own = {"run": folder, "epochs": settings.shared_epochs, "method": method, "patience": None, "compile": False}
        training.train(settings.training(**own, dry_run=settings.dry_run))
        if not settings.dry_run:
            self.load_shared(folder)

    def scorer(self, loop: "treadle.Loop") -> Recalibrated | Replicas:
        if self.settings.method == "supernet":
            return Recalibrated(self.task, self.model, loop.precision)
        return Replicas(self.task, self.settings, self.model, loop.precision, loop.device)

    def rows_of(self, step: "treadle.Step") -> list[int]:
        """The held-out images at the step's places in this epoch's part."""
        turn, part = divmod(step.epoch - 1, self.settings.parts)
        generator = torch.Generator().manual_seed(treadle.derive(self.settings.seed, "parts", turn))
        order = torch.randperm(self.held_out, generator=generator)
        return order[part * (self.held_out // self.settings.parts) + step.batch.cpu()].tolist()

    def network_for(self, drawn: Widths) -> Widths:
        """Paths of one cost differ only in their shape, so no penalty's noise hides which is better."""
        path = self.task.space.check(tuple(drawn))  # the distribution may be the user's
        return self.task.space.fit(path, self.budget) if self.settings.objective == "fitted" else path

    def total(self, cross_entropy: float, macs: int, rows: list[int]) -> float:
        settings = self.settings
        if settings.objective == "fitted":
            return cross_entropy
        if settings.objective == "budget":
            return objectives.over_budget(cross_entropy, macs, self.budget, settings.penalty)
        if settings.objective == "square":
            return objectives.squared(cross_entropy, macs, self.baseline, settings.penalty)
        costs = map(self.task.space.macs, self.task.uniform.values())
        curve = zip(costs, self.state["uniform"][:, rows, 0].mean(1).tolist(), strict=True)
        return objectives.against_uniform(cross_entropy, macs, curve)

    def scored(self, scorer: Recalibrated | Replicas, rows: Sequence[int]) -> tuple[list[Widths], list[Tensor], Tensor]:
        """New paths, the gradients of their log-probabilities, and their answers on these held-out images."""
        drawn, scores = distributions.draw(self.distribution, self.settings.samples, self.settings.estimator)
        paths = list(map(self.network_for, drawn))
        distinct = {path: n for n, path in enumerate(dict.fromkeys(paths))}
        return paths, scores, scorer(list(distinct), rows)[[distinct[path] for path in paths]]

    def advance(self, step: "treadle.Step", scorer: Recalibrated | Replicas) -> dict[str, Any]:
        """Score paths on the step's images, and step the logits. Returns the step's record."""
        rows, tried = self.rows_of(step), []
        if self.settings.draw == "step":
            paths, scores, answers = self.scored(scorer, rows)
        else:
            self.state["drawn"] = self.state["drawn"] or self.scored(scorer, range(self.held_out))
            paths, scores, on_all = self.state["drawn"]
            answers = on_all[:, rows]
        for path, (cross_entropy, accuracy) in zip(paths, answers.mean(1).tolist(), strict=True):
            macs = self.task.space.macs(path)
            parts = self.total(cross_entropy, macs, rows), cross_entropy, macs / self.baseline, accuracy
            tried.append({"widths": text(path)} | dict(zip(PARTS, parts, strict=True)))
        losses = torch.tensor([each["total"] for each in tried], dtype=torch.float64)
        gradient = distributions.estimate(self.distribution, scores, losses, self.settings.estimator)
        self.distribution.logits.grad = gradient.to(self.distribution.logits)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"images": len(rows), "paths": tried, "gradient": gradient.tolist()}

    def close_epoch(self, step: "treadle.Step", scorer: Recalibrated | Replicas) -> dict[str, Any]:
        """The epoch's row in the summary."""
        batches, mode = self.state["batches"], self.network_for(self.distribution.mode())
        weights = [batch["images"] for batch in batches]
        means = {part: fmean([batch[part] for batch in batches], weights) for part in PARTS}
        row = {"epoch": step.epoch, "step": step.number, "path": text(mode), "lr": self.optimizer.param_groups[0]["lr"]}
        row["mode"] = {"flops": self.task.space.macs(mode) / self.baseline}
        if self.settings.method == "supernet":
            scores = scorer([mode], range(self.held_out))[0].mean(0).tolist()
            row["mode"] |= dict(zip(("cross_entropy", "accuracy"), scores, strict=True))
        self.state["plateau"].step(means["total"])
        return row | {"means": means, "time": f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}"}

    def candidates(self, epoch: int) -> list[Widths]:
        """The paths of an epoch's jobs: the mode, then sampled ones."""
        with distributions.drawing_from(treadle.derive(self.settings.seed, "jobs", epoch)):
            drawn = [
                self.distribution.sample()[0] if n else self.distribution.mode() for n in range(self.settings.jobs)
            ]
        return list(map(self.network_for, drawn))

    def found(self, loop: "treadle.Loop") -> Widths:
        """The winner among the finalists. They are trained once, and the run then keeps its choice."""
        space = self.task.space
        if FOUND in loop.run.metrics:
            return read_path(loop.run.metrics[FOUND], space)
        offered = choosing.offers(self.distribution, space, self.budget, self.settings.seed)
        path = choosing.chosen(loop, self.task, self.settings, offered).network
        loop.record({FOUND: text(path), "search/found_macs": space.macs(path)})
        return path

    def with_rivals(self, found: Widths) -> dict[str, Widths]:
        """The found path, and a uniform and a random one of its cost."""
        space = self.task.space
        macs = self.budget or space.macs(tuple(self.distribution.mode()))
        drawn = space.draw(treadle.derive(self.settings.seed, "rival"), min(self.settings.ratios))
        return {"found": found, "uniform": space.fit(space.full, macs), "random": space.fit(drawn, macs)}


def search(settings: Search, hooks: Sequence[Any] = (), distribution: Distribution | None = None) -> "treadle.Run":
    if settings.fork:
        raise UsageError(
            "a search cannot be forked, since it holds other runs. To search anew on its weights, give "
            "--init RUN/shared; to fork their training, use `treadle widths train --fork RUN/shared`"
        )
    settings = settings.settled()
    searcher = Searcher(settings, distribution)
    task, state = searcher.task, searcher.state
    source = settings.init and searcher.load_shared(settings.init)

    def publish(last_jobs: Sequence[dict[str, Any]] = ()) -> None:
        curve = state["uniform"][:, :, 1].mean(1).tolist()
        uniform = [{"path": text(path), "accuracy": a} for path, a in zip(task.uniform.values(), curve, strict=True)]
        facts = {"budget": searcher.budget, "baseline": searcher.baseline, "uniform": uniform}
        results.publish(loop.run, facts | {"epochs": state["epochs"], "jobs": [*state["jobs"], *last_jobs]})
        statistics.plot()

    reporter = treadle.Reporter()
    with searcher.loop(hooks, reporter) as loop:
        statistics, jobs = Statistics(loop, searcher.distribution), Jobs(settings, loop.run, state["started"])
        if settings.method == "supernet" and 0 < searcher.budget < task.space.macs(min(task.uniform.values())):
            loop.say(
                "The budget is below the narrowest of --ratios, and a supernet trains no narrower paths than that."
            )
        if source:
            training.announce_pretrained(loop, task, source)
        elif state["uniform"] is None and settings.shared_epochs != 0:
            searcher.train_shared(loop)
        with closing(searcher.scorer(loop)) as scorer:
            if state["uniform"] is None:
                state["uniform"] = scorer(list(task.uniform.values()), range(searcher.held_out))
            for step in loop:
                if not state["batches"]:
                    state["jobs"] += jobs.of_epoch(step.epoch, searcher.candidates(step.epoch))
                state["batches"].append(statistics.record(step, searcher.advance(step, scorer), state["batches"]))
                if step.ends_epoch:
                    state["epochs"].append(searcher.close_epoch(step, scorer))
                    statistics.record_epoch(state["epochs"][-1], state["batches"])
                    state["batches"].clear()
                    state["drawn"] = None
                reporter.refresh(publish)  # a search logs no rows that would prompt it
        found = searcher.found(loop)
        publish(jobs.of_result(searcher.with_rivals(found)))
        loop.say(f"Found {text(found)}: {task.space.macs(found):,} MACs.")
        loop.say(f"To train it and the other paths: treadle jobs {folder_of(loop.run) / JOBS}")
    return loop.run
