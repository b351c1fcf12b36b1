"""The default sequence model on Tiny Shakespeare: its final score, and its time to 2.71 bpc beside a transformer's.

    python -m bench.recipes.sequence score input.txt
    python -m bench.recipes.sequence race input.txt

Both are scored on the last 10% of the text, outside the timing. The recipe's time runs from the call, so it includes
loading, validation and a checkpoint every 50 steps. The transformer's is its training steps alone, at the faster
of two precisions.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import treadle
from bench.timing import interleaved, show
from treadle.recipes import sequence
from treadle.recipes.sequence import corpus, training
from treadle.recipes.sequence.task import Task

TARGET = 2.71
CHECKED_EVERY, RECIPE_STEPS = 50, 800
# The shape and settings that nanoGPT's README gives for a CPU.
LAYERS, HEADS, WIDTH, CONTEXT, BATCH, STEPS, WARMUP = 4, 4, 128, 64, 12, 2000, 100


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        sizes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
        self.ask, self.answer, self.up, self.down = (nn.Linear(*size, bias=False) for size in sizes)
        for layer in (self.ask, self.answer, self.up, self.down):
            nn.init.normal_(
                layer.weight, std=0.02 / (math.sqrt(2 * LAYERS) if layer in (self.answer, self.down) else 1)
            )

    def forward(self, x):
        q, k, v = self.ask(self.norms[0](x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.answer(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class Transformer(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.symbols, self.places = (nn.Parameter(0.02 * torch.randn(count, WIDTH)) for count in (classes, CONTEXT))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))

    def forward(self, windows):
        logits = self.blocks(F.embedding(windows[:, :-1], self.symbols) + self.places) @ self.symbols.T
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def transformer_seconds(data, precision, target):
    symbols, classes = np.unique(np.fromfile(data, np.uint8), return_inverse=True)
    train, test = torch.tensor(classes).tensor_split([int(0.9 * len(classes))])
    windows, test_windows = train.unfold(0, CONTEXT + 1, 1), test.unfold(0, CONTEXT + 1, CONTEXT)
    model, autocast = Transformer(len(symbols)), torch.autocast("cpu", enabled=precision == "bf16")
    parameters = list(model.parameters())
    groups = [{"params": [p for p in parameters if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer, seconds = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True), 0.0
    for step in range(1, 3 * STEPS):  # past its schedule it goes on at the lowest rate
        start = time.perf_counter()
        cosine = (1 + math.cos(math.pi * min(1, (step - WARMUP) / (STEPS - WARMUP)))) / 2
        for group in groups:
            group["lr"] = 1e-3 * (step / WARMUP if step < WARMUP else 0.1 + 0.9 * cosine)
        with autocast:
            loss = model(windows[torch.randint(len(windows), (BATCH,))])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        seconds += time.perf_counter() - start
        if step % (2 * CHECKED_EVERY) == 0 and loss.item() / math.log(2) < target + 0.1:
            with torch.no_grad(), autocast:
                bpc = sum(model(rows).item() * len(rows) for rows in test_windows.split(32))
            if (bpc := bpc / len(test_windows) / math.log(2)) <= target:
                print(f"transformer, {precision}: {bpc:.3f} bpc at step {step}, {seconds:.1f} s", flush=True)
                return seconds
    return math.inf


def recipe_seconds(data, precision, target):
    seconds, start = {}, time.perf_counter()

    def clock(step):
        seconds[step.number] = time.perf_counter() - start
        if step.number == RECIPE_STEPS:
            step.stop()

    with tempfile.TemporaryDirectory() as folder:
        keywords = {"precision": precision, "device": "cpu", "save": CHECKED_EVERY, "keep": "all", "quiet": True}
        run = sequence.train(sequence.Train(data=data, run=Path(folder), **keywords), [clock])
        task = Task.of(run)
        model, test = task.model(), training.scored_data(task.settings, corpus.load(data, 1).examples("test"), "test")
        for step in filter(None, run.checkpoints):
            run.load(model, step)
            bpc = treadle.evaluate(**training.evaluation(task, model, test), device="cpu", precision=precision)["bpc"]
            if bpc <= target:
                print(f"recipe: {bpc:.3f} bpc at step {step}, {seconds[step]:.1f} s", flush=True)
                return seconds[step]
    return math.inf


def whole_command(data):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        command = ["treadle", "sequence", "train", "--data", data, "--run", folder, "--device", "cpu", "--quiet"]
        subprocess.run([sys.executable, "-m", *command], check=True)
        metrics = treadle.open(folder).metrics
        return time.perf_counter() - start, metrics["valid/bpc"], metrics["test/bpc"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["score", "race"])
    parser.add_argument("data")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16", help="the recipe's, in the race")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    if flags.what == "score":
        show("treadle sequence train", ["seconds", "valid/bpc", "test/bpc"], [whole_command(flags.data)])
        return
    contenders = {f"recipe, {flags.precision}": partial(recipe_seconds, flags.data, flags.precision, TARGET)}
    for precision in ("bf16", "fp32"):
        contenders[f"transformer, {precision}"] = partial(transformer_seconds, flags.data, precision, TARGET)
    ours, *peers = interleaved(contenders, flags.rounds).values()
    row = ours, *peers, min(peers) / ours
    show(f"Seconds to {TARGET} bpc, median of {flags.rounds}", [*contenders, "ratio"], [row])


if __name__ == "__main__":
    main()
