"""A wayback model learns a dependency that a stack with as much activation memory cannot, and what memory each takes.

python -m bench.recipes.sequence_memory
"""

import argparse
import gc
import time
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import treadle
from bench.timing import show
from treadle.recipes.sequence import Train, training
from treadle.recipes.sequence.alphabet import Alphabet
from treadle.recipes.sequence.task import Task

KEYS, SHOWN, EPISODE = 8, 16, 128
ASK = KEYS
SMALL = {"widths": [32, 32], "io_sizes": [], "batch_size": 32, "steps": 200}
CONTENDERS = {
    "wayback, periods 1 16, boundaries 8 8": {"periods": [1, 16], "boundaries": [8, 8]},
    "stack, boundary 16": {"boundaries": [16]},
}


def peak_bytes(work):
    """The most that torch's allocator held at once during `work`, beyond what it held before."""
    gc.collect()  # what earlier work has left would be freed meanwhile, and count against it
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def model_of(settings, classes):
    torch.manual_seed(settings.seed)
    return Task(settings, Alphabet(range(classes)), is_audio=False).model()


def step_memory(settings, classes):
    """MiB for one forward and backward pass in fp32, apart from the weights' gradients that it leaves."""
    model = model_of(settings, classes)
    segment = torch.randint(classes, (settings.batch_size, settings.segment_length))
    model(segment)[0].sum().backward()
    return peak_bytes(lambda: model(segment)[0].sum().backward()) / 2**20


def episodes(count, seed):
    """A key, repeated; then random keys; then a question, whose answer is the first key."""
    rows = torch.randint(KEYS, (count, EPISODE + 1), generator=torch.Generator().manual_seed(seed))
    key = rows[:, :1].clone()
    rows[:, :SHOWN], rows[:, -2], rows[:, -1:] = key, ASK, key
    return list(rows)


def answered(settings, classes, train, *tests):
    """The scores on each test, and training's CPU seconds. An episode ends with the last class and then its answer.

    Only answers are scored, and `settings.steps` counts the updates: one for each batch of episodes.
    """
    model, ask = model_of(settings, classes), classes - 1
    optimizer = training.make_optimizer(settings, model)
    state = {"model": model, "optimizer": optimizer, "hidden": None}

    def loss(model, batch):
        logits, hidden = model(batch.data, None if batch.first else state["hidden"])
        asked = batch.data[:, -2] == ask
        logits, answers = logits[asked, -1], batch.data[asked, -1]
        return {
            "loss": F.cross_entropy(logits, answers, reduction="none"),
            "recall": logits.argmax(1) == answers,
            "hidden": treadle.Carry(hidden),
        }

    segments = partial(treadle.Segments, length=settings.segment_length, rotate=False)
    each = (len(train[0]) - 1) // settings.layout().steps
    keywords = {name: getattr(settings, name) for name in ("batch_size", "clip", "seed", "compile")}
    keywords |= {"steps": settings.steps * each, "schedule": treadle.Linear(warmup=training.WARMUP * each)}
    with treadle.Loop(segments(train), state=state, device="cpu", run=False, quiet=True, **keywords) as loop:
        start = time.process_time()
        for step in loop:
            if ask in step.batch.data[:, -2]:
                step.update(optimizer, partial(loss, model))
            else:
                with torch.no_grad():
                    state["hidden"] = loss(model, step.batch)["hidden"].value
        seconds = time.process_time() - start
    return [treadle.evaluate(model, loss, segments(test), batch_size=256, state=state) for test in tests], seconds


def recall(values, seed):
    """The share of unseen episodes answered rightly, after one pass over others."""
    settings = Train(**SMALL | values, seed=seed)
    train = episodes(settings.steps * settings.batch_size, seed)
    return answered(settings, ASK + 1, train, episodes(1024, seed=999))[0][0]["recall"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    flags = parser.parse_args()
    torch.set_num_threads(1)

    def memory(values):
        return step_memory(Train(**SMALL | values), ASK + 1)

    rows = [
        (low + high, period * high, memory({"periods": [1, period], "boundaries": [low, high]}))
        for period, low, high in [(8, 8, 16), (512, 8, 16), (8, 16, 32), (8, 32, 64)]
    ]
    show("Peak memory of a wayback step", ["sum of boundaries", "segment", "MiB"], rows)
    rows = (
        (name, memory(values), " ".join(f"{recall(values, seed):.3f}" for seed in range(flags.seeds)))
        for name, values in CONTENDERS.items()
    )
    title = f"Recall of one of {KEYS} keys after {EPISODE - SHOWN} steps of other keys"
    show(title, ["model", "MiB", "recall, by seed"], rows)


if __name__ == "__main__":
    main()
