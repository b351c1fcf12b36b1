"""How a search ends: its result and some rivals are trained briefly, and chosen among by successive halving.

Settings import this file, so it loads no torch.
"""

import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Generic, NamedTuple, Self, TypeVar

import treadle
from treadle.recipes.training import Training

FINALISTS, MAX_FINALISTS, DRY_STEPS = 8, 64, 3
LEAST_STEPS = 50
"""After fewer, BatchNorm's running statistics still hold their first values, and a score is noise."""
FOLDER, RESULTS = "finals", "finalists.json"
PASSED_ON = ("batch_size", "accumulate", "micro_batch_size", "drop_last", "clip", "average", "deterministic")
Network = TypeVar("Network")
Scores = dict[str, float]


@dataclass(kw_only=True)
class Finals(Training):
    """The settings of a search's end."""

    finalists: int | None = None
    """How many networks are trained briefly at the end, to choose among. With 1, the search's own result stands.
    By default as many as the run began with, or 8."""
    final_steps: int | None = None
    """Steps that the last two finalists train. Each earlier round has twice the finalists, and half the steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.within(1, MAX_FINALISTS, "finalists")
        self.at_least(1, "final_steps")

    def settled(self) -> Self:
        """With the number of finalists filled in. A run that was stored without this setting has one."""
        if self.finalists is None and (run := self.continued()):
            return replace(self, finalists=treadle.open(run).config.get("finalists", 1))
        return replace(self, finalists=self.finalists or FINALISTS)

    def keywords(self, recipe: str) -> dict[str, Any]:
        keywords = super().keywords(recipe)
        if self.finalists == 1:
            del keywords["config"]["finalists"]
        return keywords


@dataclass
class Finalist(Generic[Network]):
    origin: str
    network: Network
    facts: dict[str, Any]
    """Columns for the report, which tell it from the others."""
    rounds: dict[int, Scores] = field(default_factory=dict)
    """Its held-out loss and accuracy, by the steps of each round that it was in."""

    @property
    def loss(self) -> float:
        """Each round starts from another seed, so their mean is less noisy than the last. Longer ones count more."""
        return fmean([scores["loss"] for scores in self.rounds.values()], list(self.rounds))


class Trainee(NamedTuple):
    """A finalist's fresh network. Both functions take a batch as the data has it."""

    model: Any
    optimizer: Any
    update: Callable[["treadle.Step"], object]
    score: Callable[[Any, Any], Mapping[str, Any]]
    """From the model and a batch to the values "loss" and "accuracy"."""


def first_distinct(
    offers: Iterable[tuple[str, Network]], count: int, key: Callable[[Network], Any] = lambda network: network
) -> Iterator[tuple[str, Network]]:
    """Up to `count` different networks, with their origins. The offers may be endless, and hold fewer."""
    seen = set()
    for _, (origin, network) in zip(range(20 * count), offers, strict=False):
        if key(network) not in seen:
            seen.add(key(network))
            yield origin, network
        if len(seen) == count:
            return


def round_lengths(finalists: int, steps: int) -> list[int]:
    """They double up to `steps`, and halve the finalists down to one. Too few steps give fewer rounds."""
    earlier = [steps >> n for n in range((finalists - 1).bit_length() - 1, 0, -1)]
    return [*(length for length in earlier if length >= LEAST_STEPS), steps]


def halve(
    finalists: list[Finalist[Network]], steps: int, train: Callable[[Finalist[Network], int], Scores]
) -> list[Finalist[Network]]:
    """The finalists from best to worst: by the round that each reached, and then by its loss. The first wins a tie."""
    ranked, left, lengths = list(finalists), len(finalists), round_lengths(len(finalists), steps)
    for done, length in enumerate(lengths, 1):
        for finalist in ranked[:left]:
            finalist.rounds[length] = train(finalist, length)
        ranked[:left] = sorted(ranked[:left], key=lambda finalist: finalist.loss)
        left = min(math.ceil(left / 2), 2 ** (len(lengths) - done))
    return ranked


@dataclass
class Trainings(Generic[Network]):
    """The short trainings at the end of a search's loop. They are given no test images."""

    loop: "treadle.Loop"
    settings: Finals
    train: Any
    valid: Any
    build: Callable[[Network, int], Trainee]
    """From a network's description and a seed."""

    def choose(self, finalists: list[Finalist[Network]], default_steps: int) -> Finalist[Network]:
        """Rank the finalists, write the ranking to the run's outputs and report, and give the winner."""
        if len(finalists) == 1:
            return finalists[0]
        steps = self.settings.final_steps or default_steps
        if self.settings.dry_run:
            finalists, steps = finalists[:2], min(steps, DRY_STEPS)
        lengths = ", ".join(map(str, round_lengths(len(finalists), steps)))
        self.loop.say(f"Choosing among {len(finalists)} finalists, in rounds of {lengths} steps.")
        ranked = halve(finalists, steps, self._scores)
        if all(finalist.loss == math.inf for finalist in ranked):
            raise treadle.Diverged("every finalist diverged; give --finalists 1 to keep the search's own result")
        if self.loop.outputs:
            _publish(self.loop.run, self.loop.outputs, ranked)
            shutil.rmtree(self.loop.outputs.parent / FOLDER, ignore_errors=True)
        return ranked[0]

    def _scores(self, finalist: Finalist[Network], steps: int) -> Scores:
        try:
            try:
                values = self._trained(finalist, steps)
            except treadle.UsageError:  # it is damaged, or from before a change that the search was allowed
                values = self._trained(finalist, steps, restart=True)
        except treadle.Diverged:
            values = {"loss": math.inf}
        if not math.isfinite(values["loss"]):
            self.loop.say(f"{finalist.origin}, {steps} steps: diverged")
            return {"loss": math.inf, "accuracy": 0.0}
        self.loop.say(f"{finalist.origin}, {steps} steps: loss {values['loss']:.4f}, accuracy {values['accuracy']:.1%}")
        return {name: values[name] for name in ("loss", "accuracy")}

    def _trained(self, finalist: Finalist[Network], steps: int, restart: bool = False) -> dict[str, Any]:
        """In a run of its own, which continues by itself. All in a round have one seed, and so the same batches."""
        settings, search = self.settings, self.loop
        assert search.run.path, "a command's run always has a folder"
        seed = treadle.derive(settings.seed, "finals", steps)
        trainee = self.build(finalist.network, seed)
        scoring = settings.scoring_keywords(search)
        with treadle.Loop(
            self.train,
            state={"model": trainee.model, "optimizer": trainee.optimizer},
            run=search.run.path / FOLDER / f"{treadle.derive(seed, json.dumps(finalist.facts)):016x}",
            restart=restart,
            config=search.run.config,
            steps=steps,
            seed=seed,
            schedule=treadle.Cosine(warmup=0.1),
            save=treadle.Every(minutes=2),
            keep=1,
            compile=False,  # each network would be compiled anew
            quiet=True,
            **scoring | {name: getattr(settings, name) for name in PASSED_ON},
        ) as loop:
            for step in loop:
                trainee.update(step)
        return treadle.evaluate(trainee.model, trainee.score, self.valid, batch_size=settings.batch_size, **scoring)


def _publish(run: "treadle.Run", outputs: Path, ranked: list[Finalist[Any]]) -> None:
    rows = [
        {"rank": rank, "origin": finalist.origin}
        | {
            f"{name}, {steps} steps": value if scores["loss"] < math.inf else "diverged"
            for steps, scores in finalist.rounds.items()
            for name, value in scores.items()
        }
        | finalist.facts
        for rank, finalist in enumerate(ranked, 1)
    ]
    with treadle.whole_file(outputs / RESULTS) as file:
        file.write(json.dumps(rows, indent=1).encode())
    title = "Trained from scratch and scored on held-out images. The best go on to each next round"
    treadle.Section("Finalists", order=0.5).table(rows, title=title).save(run)
