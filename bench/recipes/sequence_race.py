"""Seconds to 2.2 bits per character on Tiny Shakespeare's test set: the recipe, and a tuned hand loop on nn.LSTM.

    python -m bench.recipes.sequence_race input.txt

Both train on the same part of the text in bf16, with a decay that is fitted to the goal. Scoring the test set is not
timed. The recipe is timed from its call to its last step, with loading, validation, samples and checkpoints, and is
scored at its end only. The hand loop is timed for its steps alone, and stops at the first of many scores that passes.
One that ends above the goal starts again with a longer decay, and only that attempt counts.
"""

import argparse
import math
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from bench.timing import show
from treadle.recipes import sequence
from treadle.recipes.sequence import corpus, training

GOAL, RECIPE_STEPS, LONGER, ATTEMPTS = 2.2, 2044, 1.15, 2


@dataclass
class Tuning:
    """The sizes and rates that were best for the recipe's LSTM under AdamW, with a narrower input, which is faster."""

    steps: int = 8050
    rows: int = 32
    length: int = 32
    embedding: int = 64
    width: int = 384
    head: int = 256
    dropout: float = 0.1
    rate: float = 0.008
    weight_decay: float = 0.15


class HandModel(nn.Module):
    def __init__(self, classes, tuning):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(classes, tuning.embedding), tuning.dropout
        self.lstm = nn.LSTM(tuning.embedding, tuning.width)
        self.lstm.bias_hh_l0.data[tuning.width : 2 * tuning.width] += 1  # the forget gate's
        self.head = nn.Sequential(nn.Linear(tuning.width, tuning.head), nn.ELU(), nn.Linear(tuning.head, classes))

    def forward(self, segment, state):
        """The summed loss of a segment that has time first, and the state to carry."""
        with torch.autocast("cpu"):
            outputs, state = self.lstm(self.embedding(segment[:-1]), state)
            logits = self.head(outputs * F.dropout(torch.ones_like(outputs[0]), self.dropout, self.training))
            loss = F.cross_entropy(logits.flatten(0, 1), segment[1:].flatten(), reduction="sum")
        return loss, tuple(part.detach() for part in state)

    @torch.no_grad()
    def bpc(self, text):
        span, state, nats = (len(text) - 1) // training.SCORED_ROWS, None, 0.0
        rows = text.unfold(0, span + 1, span).T
        self.eval()
        for start in range(0, span, 128):
            loss, state = self(rows[start : start + 129], state)
            nats += loss.item()
        self.train()
        return nats / rows[1:].numel() / math.log(2)


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


def hand_loop(data, steps, seed, tuning=None):
    """Its steps, test score, seconds and CPU seconds."""
    tuning, found = replace(tuning or Tuning(), steps=steps), corpus.load(data, 1)
    alphabet = found.alphabet(None)
    train, test = (alphabet.encode(torch.tensor(found.examples(part)[0])) for part in ("train", "test"))
    torch.manual_seed(seed)
    model, state, spent = HandModel(len(alphabet), tuning), None, np.zeros(2)
    parameters = list(model.parameters())
    groups = [{"params": [p for p in parameters if p.ndim == n]} for n in (1, 2)]
    groups[0]["weight_decay"], groups[1]["weight_decay"] = 0.0, tuning.weight_decay
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    places = torch.arange(tuning.length + 1)[:, None] + torch.arange(tuning.rows) * len(train) // tuning.rows
    for step in range(1, steps + 1):
        start = clocks()
        for group in optimizer.param_groups:
            group["lr"] = tuning.rate * min(step / 20, 1 - (step - 1) / steps)
        loss, state = model(train[(places + (step - 1) * tuning.length) % len(train)], state)
        optimizer.zero_grad()
        (loss / (tuning.rows * tuning.length)).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        spent += clocks() - start
        is_scored = step > 0.8 * steps and (steps - step) % max(1, steps // 50) == 0
        if is_scored and (bpc := model.bpc(test)) <= GOAL:
            break
    return step, bpc, *spent.tolist()


def recipe(data, steps, seed, **values):
    """The same four figures."""

    def clock(step):
        ends.append(clocks())

    with tempfile.TemporaryDirectory() as folder:
        ends, start = [], clocks()
        values |= {"steps": steps, "seed": seed, "precision": "bf16", "device": "cpu", "quiet": True}
        run = sequence.train(sequence.Train(data=data, run=Path(folder), **values), [clock])
        return steps, run.metrics["test/bpc"], *(ends[-1] - start).tolist()


def to_goal(contender, data, steps, seed):
    for attempt in range(ATTEMPTS):
        result = contender(data, round(steps * LONGER**attempt), seed)
        print(f"{contender.__name__}, seed {seed}: {result[1]:.3f} at step {result[0]}, {result[2]:.1f} s", flush=True)
        if result[1] <= GOAL:
            return result
    print(f"{contender.__name__} did not reach {GOAL}, so its time is only a lower bound")
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--recipe-steps", type=int, default=RECIPE_STEPS)
    parser.add_argument("--hand-steps", type=int, default=Tuning.steps)
    flags = parser.parse_args()
    recipe(flags.data, 2, 0)  # torch's late imports, and the engine's heap setting, which then serves both
    rows = []
    for seed in flags.seeds:
        ours = to_goal(recipe, flags.data, flags.recipe_steps, seed)
        theirs = to_goal(hand_loop, flags.data, flags.hand_steps, seed)
        rows += [("recipe", seed, *ours, theirs[2] / ours[2]), ("hand loop", seed, *theirs, 1)]
    show(f"To {GOAL} bpc", ["", "seed", "steps", "test bpc", "seconds", "CPU seconds", "times as soon"], rows)


if __name__ == "__main__":
    main()
