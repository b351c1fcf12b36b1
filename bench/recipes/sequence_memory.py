"""A wayback model learns a dependency that a stack with as much activation memory cannot, and what memory each takes.

python -m bench.recipes.sequence_memory
"""

import argparse
import gc
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import treadle
from bench.timing import show
from treadle.recipes.sequence.layout import Layout
from treadle.recipes.sequence.model import Model

KEYS, SHOWN, EPISODE = 8, 16, 128
ASK = KEYS
WIDTH, ROWS = 32, 32
CONTENDERS = {
    "wayback, periods 1 16, boundaries 8 8": Layout([WIDTH], [8, 8], [1, 16]),
    "stack, boundary 16": Layout([WIDTH] * 2, [16], vskip=True),
    "stack, boundary 128": Layout([WIDTH] * 2, [128], vskip=True),
}


def peak_bytes(work):
    """The most that torch's allocator held at once during `work`, beyond what it held before."""
    gc.collect()  # what earlier work has left would be freed meanwhile, and count against it
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def step_memory(layout):
    model = Model(ASK + 1, layout)
    segment = torch.randint(ASK, (ROWS, layout.steps + 1))
    return peak_bytes(lambda: model(segment)[0].sum().backward()) / 2**20


def episodes(count, seed):
    """A key, repeated; then random keys; then a question, whose answer is the first key."""
    rows = torch.randint(KEYS, (count, EPISODE + 1), generator=torch.Generator().manual_seed(seed))
    key = rows[:, :1].clone()
    rows[:, :SHOWN], rows[:, -2], rows[:, -1:] = key, ASK, key
    return list(rows)


def recall(layout, count, seed):
    """The share of unseen episodes answered rightly, after one pass over `count` others. Only answers are scored."""
    torch.manual_seed(seed)
    model = Model(ASK + 1, layout)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    state = {"model": model, "optimizer": optimizer, "hidden": None}

    def loss(model, batch):
        logits, hidden = model(batch.data, None if batch.first else state["hidden"])
        asked = batch.data[:, -2] == ASK
        logits, answers = logits[asked, -1], batch.data[asked, -1]
        return {
            "loss": F.cross_entropy(logits, answers, reduction="none"),
            "recall": logits.argmax(1) == answers,
            "hidden": treadle.Carry(hidden),
        }

    train = treadle.Segments(episodes(count, seed), layout.steps + 1, rotate=False)
    keywords = {"batch_size": ROWS, "epochs": 1, "clip": 1.0, "seed": seed, "compile": False, "device": "cpu"}
    with treadle.Loop(train, state=state, run=False, quiet=True, **keywords) as loop:
        for step in loop:
            if ASK in step.batch.data[:, -2]:
                step.update(optimizer, partial(loss, model))
            else:  # so every model takes one update for each batch of episodes
                with torch.no_grad():
                    state["hidden"] = loss(model, step.batch)["hidden"].value
    test = treadle.Segments(episodes(1024, seed=999), layout.steps + 1)
    return treadle.evaluate(model, loss, test, batch_size=256, state=state)["recall"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=24_000)
    parser.add_argument("--seeds", type=int, default=3)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    shapes = [(8, 8, 16), (64, 8, 16), (512, 8, 16), (8, 16, 32), (8, 32, 64)]
    layouts = [Layout([WIDTH], [low, high], [1, period]) for period, low, high in shapes]
    rows = [(low + high, each.steps, step_memory(each)) for (_, low, high), each in zip(shapes, layouts, strict=True)]
    show("Peak memory of a wayback step", ["sum of boundaries", "segment", "MiB"], rows)
    rows = (
        (name, step_memory(layout), " ".join(f"{recall(layout, flags.episodes, s):.3f}" for s in range(flags.seeds)))
        for name, layout in CONTENDERS.items()
    )
    show(
        f"Recall of one of {KEYS} keys after {EPISODE - SHOWN} steps of other keys",
        ["model", "MiB", "recall, by seed"],
        rows,
    )


if __name__ == "__main__":
    main()
