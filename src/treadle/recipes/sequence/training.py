"""`treadle sequence train`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import treadle
from treadle.recipes.sequence import audio, corpus, sampling
from treadle.recipes.sequence.alphabet import Alphabet
from treadle.recipes.sequence.model import Model
from treadle.recipes.sequence.settings import Train
from treadle.recipes.sequence.soap import Soap
from treadle.recipes.sequence.task import Task
from treadle.recipes.training import is_run

WARMUP = 30
SHORTEST_PIECE = 16
"""In segments. Each piece of a training file starts without context."""
SCORED_ROWS, SHORTEST_ROW = 32, 512
"""Scores do not depend on the training batch. Each row of a lone example starts without context, so rows are long."""
SHOWN_TEXT, SHOWN_FRAMES, SHOWN_TEMPERATURE = 300, 2000, 0.8


def train(settings: Train, hooks: Sequence[Any] = ()) -> "treadle.Run":
    settings = settings.with_kept_defaults()
    found = corpus.load(settings.data, settings.sample_rate, returns=models_returns(settings))
    data = training_data(settings, found.examples("train"))
    valid = scored_data(settings, found.examples("valid"), "validation", settings.valid_segments)
    test = scored_data(settings, found.examples("test"), "test")
    task = Task(settings, choose_alphabet(settings, found), found.is_audio)
    torch.manual_seed(settings.seed)
    model = task.model()
    optimizer = make_optimizer(settings, model)
    state = {"model": model, "optimizer": optimizer, "hidden": None}
    loss = partial(make_loss(task, state), model)
    keywords = task.keywords()
    keywords["validate"] = treadle.At(0) | keywords.get("validate", treadle.Every(epochs=1))
    schedules = {
        "linear": treadle.Linear(warmup=WARMUP),
        "plateau": treadle.Plateau(patience=settings.decay_patience),
        "constant": None,
    }
    schedule = schedules[settings.schedule]
    with treadle.Loop(data, state=state, score=loss, valid=valid, schedule=schedule, hooks=hooks, **keywords) as loop:
        loop.say(found.summary(task.alphabet))
        if isinstance(optimizer, Soap) and loop.precision == "bf16":
            optimizer.dtype = torch.bfloat16
        for step in loop:
            step.log(step.update(optimizer, loss))
            if settings.sample_every and step.number % settings.sample_every == 0 and loop.rank == 0:
                show_sample(task, model, loop, step)
        if "test/loss" not in loop.run.metrics:
            if not loop.run.best:
                loop.say("Note: no validation score was finite, so the last weights are tested.")
            best = loop.run.load(task.model(), "best" if loop.run.best else "last")
            scores = treadle.evaluate(**evaluation(task, best, test), device=loop.device, precision=loop.precision)
            loop.record({f"test/{name}": value for name, value in scores.items()})
    return loop.run


def scoring(run: "treadle.Run", data: str | None = None) -> dict[str, Any]:
    """Scores the run's validation set. Other data is scored whole, unless it has a validation set of its own."""
    task = Task.of(run)
    settings = task.settings
    returns = b"\r" in task.alphabet.symbols
    found = corpus.load(data or settings.data, settings.sample_rate, whole=data is not None, returns=returns)
    if found.is_audio != task.is_audio:
        raise treadle.UsageError(f"this run models {'sound' if task.is_audio else 'text'}, which {data} is not")
    found.checked(task.alphabet)
    examples = found.examples("valid" if "valid" in found.splits else "train")
    return evaluation(task, task.model(), scored_data(settings, examples, "validation", settings.valid_segments))


def earlier_alphabet(settings: Train) -> Alphabet | None:
    """That of the run which is continued, or else of the one whose weights it starts from."""
    for folder in (settings.continued(), settings.init):
        if folder and is_run(folder):
            return Task.of(treadle.open(folder)).alphabet
    return None


def models_returns(settings: Train) -> bool:
    """Whether the alphabet is known to hold a carriage return."""
    if settings.alphabet is not None:
        return settings.alphabet == "bytes" or "\r" in settings.alphabet
    return (earlier := earlier_alphabet(settings)) is not None and b"\r" in earlier.symbols


def choose_alphabet(settings: Train, found: corpus.Corpus) -> Alphabet:
    """Weights from another run keep their meaning only with its alphabet."""
    if (settings.init or settings.fork) and settings.alphabet is None and (earlier := earlier_alphabet(settings)):
        return found.checked(earlier)
    return found.alphabet(settings.alphabet)


def evaluation(task: Task, model: Model, data: treadle.Segments) -> dict[str, Any]:
    state: dict[str, Any] = {"hidden": None}
    return {"model": model, "loss": make_loss(task, state), "data": data, "state": state, "plain": task.settings.plain}


def training_data(settings: Train, examples: list[np.ndarray]) -> treadle.Segments:
    longest, length = max(map(len, examples), default=0), settings.segment_length
    if longest < length:
        raise treadle.UsageError(
            f"the data is shorter than a segment: its longest training example has {longest} elements, "
            f"and a segment has {length}. Bring more data, or lower --boundaries"
        )
    if len(examples) > 1:  # a lone example fills the batch by its rotations
        examples = corpus.pieces(examples, settings.batch_size, SHORTEST_PIECE * length, settings.chunk_size)
    return treadle.Segments(examples, length, overlap=settings.chunk_size, pad=True)


def scored_data(settings: Train, examples: list[np.ndarray], name: str, limit: int | None = None) -> treadle.Segments:
    if max(map(len, examples), default=0) <= settings.chunk_size:
        raise treadle.UsageError(f"the data is too short: it leaves the {name} set with nothing to predict")
    rows = min(SCORED_ROWS, len(examples) if len(examples) > 1 else math.ceil(len(examples[0]) / SHORTEST_ROW))
    if limit is None:
        examples = sorted(examples, key=len)  # rows of like length need little padding
    return treadle.Segments(
        examples, settings.segment_length, overlap=settings.chunk_size, limit=limit, batch_size=rows
    )


def make_optimizer(settings: Train, model: Model) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    if (settings.cell, settings.optimizer) == ("residual", "soap"):  # at the full rate, its state soon stops decaying
        own = {p for p in model.core.parameters() if p.ndim > 1}
        groups.append(groups[0] | {"params": [p for p in groups[0]["params"] if p in own], "lr": settings.rate / 8})
        groups[0]["params"] = [p for p in groups[0]["params"] if p not in own]
    kind = Soap if settings.optimizer == "soap" else partial(torch.optim.AdamW, fused=True)
    return kind(groups, lr=settings.rate, betas=(0.9, settings.beta2))


def make_loss(task: Task, state: dict[str, Any]) -> Callable[[Model, Any], dict[str, Any]]:
    def loss(model: Model, batch: Any) -> dict[str, Any]:
        classes = task.alphabet.encode(batch.data)
        logits, hidden = model(classes, None if batch.first else state["hidden"])
        targets, mask = classes[:, -logits.shape[1] :], batch.mask[:, -logits.shape[1] :]
        each = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        nats, count = torch.where(mask.flatten(), each, 0).sum(), mask.sum()
        if task.settings.norm_penalty and model.training:
            norms = torch.stack([p.norm() for p in model.parameters() if p.ndim > 1]).sum()
            nats = nats + count * task.settings.norm_penalty * (norms - norms.detach())  # the gradient, not the value
        return {
            "loss": treadle.Mean(nats, count),
            "error": treadle.Mean(((logits.argmax(-1) != targets) & mask).sum(), count),
            "bpc": treadle.Mean(nats.detach() / math.log(2), count),
            "hidden": treadle.Carry(hidden),
        }

    return loss


def show_sample(task: Task, model: Model, loop: "treadle.Loop", step: "treadle.Step") -> None:
    length = SHOWN_FRAMES if task.is_audio else SHOWN_TEXT
    elements = sampling.continued(task, model, sampling.default_primer(task), length, SHOWN_TEMPERATURE, step.number)
    if not task.is_audio:
        step.log({"sample": sampling.readable(elements)})
    elif loop.outputs:
        rate = task.settings.sample_rate
        wave = {f"step {step.number}": (np.arange(len(elements)) / rate, audio.decode(elements).round(4))}
        treadle.Section("Latest sample").chart(lines=wave, x="seconds", y="amplitude").save(loop.run)
        audio.write(loop.outputs / "sample.wav", elements, rate)
