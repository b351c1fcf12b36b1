"""Milliseconds for a training step of each recurrent model, beside hand loops on the same model at the same precision.

All use AdamW.

python -m bench.recipes.sequence_speed
"""

import argparse
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import treadle
from bench.recipes.sequence_plain import Plain
from bench.timing import interleaved, show
from treadle.recipes.sequence import Train, training
from treadle.recipes.sequence.alphabet import Alphabet
from treadle.recipes.sequence.task import Task

CLASSES = 65
SIZES = {"default": ({}, 20), "large": (Train.PRESETS["large"], 2)}
TEXT = torch.randint(CLASSES, (10**6,), dtype=torch.uint8)


def timed(steps, count):
    """The first step is for warming up."""
    times = [time.perf_counter() for _ in zip(range(count + 1), steps, strict=False)]
    return 1000 * (times[-1] - times[0]) / count


def recipe(task, count):
    settings, model = task.settings, task.model()
    optimizer = training.make_optimizer(settings, model)
    state = {"model": model, "optimizer": optimizer, "hidden": None}
    loss, data = partial(training.make_loss(task, state), model), training.training_data(settings, [TEXT.numpy()])
    keywords = {"batch_size": settings.batch_size, "precision": settings.precision, "clip": 1.0, "compile": False}
    with treadle.Loop(data, state=state, steps=count + 1, device="cpu", run=False, quiet=True, **keywords) as loop:
        return timed((step.log(step.update(optimizer, loss)) for step in loop), count)


class TorchLSTM(nn.Module):
    """The same model on nn.LSTM. An input network becomes an embedding: `narrow` keeps that to the classes' count."""

    def __init__(self, task, narrow):
        super().__init__()
        (width,), (io,) = task.settings.widths, task.settings.io_sizes
        self.embedding = nn.Embedding(CLASSES, task.settings.embedding or (CLASSES if narrow else io))
        self.lstm = nn.LSTM(self.embedding.embedding_dim, width)
        self.decoder = nn.Sequential(nn.Linear(width, io), task.model().decoder[1], nn.Linear(io, CLASSES))

    def forward(self, segment, state):
        outputs, state = self.lstm(self.embedding(segment[:, :-1].T), state)
        return self.decoder(outputs).transpose(0, 1), tuple(part.detach() for part in state)


def hand_steps(task, model, forward):
    settings, parameters, state = task.settings, list(model.parameters()), None
    optimizer = torch.optim.AdamW(parameters, settings.rate, fused=True)
    rows = TEXT.long()[: len(TEXT) // settings.batch_size * settings.batch_size].view(settings.batch_size, -1)
    for segment in rows.unfold(1, settings.segment_length, settings.segment_length - 1).unbind(1):
        with torch.autocast("cpu", enabled=settings.precision == "bf16"):
            logits, state = forward(segment, state)
            loss = F.cross_entropy(logits.flatten(0, 1), segment[:, -logits.shape[1] :].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        yield


def torch_lstm(task, count, narrow):
    model = TorchLSTM(task, narrow)
    return timed(hand_steps(task, model, model), count)


def plain(task, count, batched):
    settings, model = task.settings, task.model()
    shape = {"cell": settings.cell, "boundaries": settings.boundaries, "periods": settings.periods}
    return timed(hand_steps(task, model, Plain(model, batched=batched, **shape)), count)


def race(values, count, rounds):
    task = Task(
        Train(**values | {"dropout": 0, "norm_penalty": 0, "optimizer": "adamw"}),
        Alphabet(range(CLASSES)),
        is_audio=False,
    )
    peer = torch_lstm if task.model().core.fusable else plain
    contenders = {"recipe": partial(recipe, task, count)}
    contenders |= {str(harder): partial(peer, task, count, harder) for harder in (False, True)}
    ours, *peers = interleaved(contenders, rounds).values()
    return ours, *(f"{ms:.4g} ({ms / ours:.2f}x)" for ms in peers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--size", choices=list(SIZES), default="default")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    size, count = SIZES[flags.size]
    size = size | {"precision": flags.precision}
    title = f"ms a step, {flags.size} size, {flags.precision}, median of {flags.rounds}"
    lstm = race(size, count, flags.rounds)
    show(title, ["model", "recipe", "nn.LSTM", "nn.LSTM, narrow input"], [("lstm", *lstm)])
    models = {cell: size | {"cell": cell} for cell in ("gru", "rnn", "residual")}
    models["wayback"] = Train.PRESETS["wayback"] | size | {"boundaries": Train.PRESETS["wayback"]["boundaries"]}
    rows = ((name, *race(values, count, flags.rounds)) for name, values in models.items())
    show(title, ["model", "recipe", "step by step", "only the recurrence step by step"], rows)


if __name__ == "__main__":
    main()
