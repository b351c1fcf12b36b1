"""On a real GPU: what determinism costs, what TF32 gains, and peak memory, for Treadle beside a plain loop.

    python -m bench.gpu

Both run eagerly, on one batch that is on the GPU already. Both have fused AdamW and, in bf16, channels_last.
The plain loop's determinism is `torch.use_deterministic_algorithms(True)`.
"""

import argparse
import gc
import statistics
import time
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

import treadle

WARM_UP, STRETCHES = 4, 3


def transformer(small):
    """GPT-2 small's width with half its layers, on 4 sequences of 2,048 tokens."""
    width, length, tokens = (128, 8, 16) if small else (768, 2048, 8192)
    layers = [nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True) for _ in range(6)]
    model = nn.Sequential(nn.Embedding(tokens, width), *layers, nn.Linear(width, tokens), nn.Flatten(0, 1))
    return model, *torch.randint(tokens, (2, 4, length))


class Block(nn.Module):
    def __init__(self, before, width):
        super().__init__()
        stride = width // before
        first = nn.Conv2d(before, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()
        self.body = nn.Sequential(*first, nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width))
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(before, width, 1, stride, bias=False)

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


def resnet(small):
    """ResNet-18, on 256 pictures of 224 by 224."""
    widths, rows, side = ([8, 8], 2, 16) if small else ([64, 64, 64, 128, 128, 256, 256, 512, 512], 256, 224)
    stem = nn.Conv2d(3, widths[0], 7, 2, 3, bias=False), nn.BatchNorm2d(widths[0]), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 1000)
    model = nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)
    return model, torch.randn(rows, 3, side, side), torch.randint(1000, (rows,))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0].flatten(0, 1)


def lstm(small):
    """Two layers with cuDNN's own dropout between them, whose state is rebuilt whenever the generator is seeded."""
    width = 8 if small else 512
    return Recurrent(width, width, 2, dropout=0.2), torch.randn(64, 32, width), torch.randint(width, (64, 32))


def plain_loop(model, loss, steps, precision, deterministic, after_step):
    model.to(memory_format=torch.channels_last if precision == "bf16" else torch.contiguous_format)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.use_deterministic_algorithms(deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    for number in range(1, steps + 1):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16"):
            value = loss(model, None)
        value.backward()
        optimizer.step()
        after_step(number)
    torch.use_deterministic_algorithms(False)
    torch.utils.deterministic.fill_uninitialized_memory = True
    torch.backends.cuda.matmul.allow_tf32 = False


def with_treadle(model, loss, steps, precision, deterministic, after_step):
    keywords = {"steps": steps, "precision": precision, "deterministic": deterministic, "compile": False}
    keywords["channels_last"] = precision == "bf16"
    keywords |= {"run": False, "quiet": True, "hooks": lambda step: after_step(step.number)}
    treadle.fit(model, loss, optimizer=torch.optim.AdamW(model.parameters()), **keywords)


def measure(loop, model, x, y, precision, deterministic, stretch):
    """Milliseconds a step, as the median over stretches of steps, and the peak in MiB."""
    model.to(memory_format=torch.contiguous_format).zero_grad()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    marks = []

    def after_step(number):
        if number >= WARM_UP and (number - WARM_UP) % stretch == 0:
            torch.cuda.synchronize()
            marks.append(time.perf_counter())

    def loss(model, _):
        return F.cross_entropy(model(x), y.flatten())

    loop(model, loss, WARM_UP + STRETCHES * stretch, precision, deterministic, after_step)
    seconds = statistics.median(end - start for start, end in pairwise(marks))
    return 1000 * seconds / stretch, torch.cuda.max_memory_allocated() / 2**20


SETTINGS = [("bf16", True), ("bf16", False), ("fp32", True), ("tf32", True)]
CASES = {transformer: SETTINGS, resnet: SETTINGS, lstm: [("fp32", True)]}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--small", action="store_true", help="tiny models, only to see that it runs")
    small = parser.parse_args(arguments).small
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Model | Precision | Deterministic | Treadle, ms a step | Plain loop | Treadle, peak MiB | Plain loop |")
    print("|---" * 7 + "|")
    for make, settings in CASES.items():
        torch.manual_seed(0)
        model, x, y = (each.cuda() for each in make(small))
        for precision, deterministic in settings:
            (ours, our_peak), (plain, plain_peak) = (
                measure(loop, model, x, y, precision, deterministic, 1 if small else 8)
                for loop in (with_treadle, plain_loop)
            )
            cells = [make.__name__, precision, "yes" if deterministic else "no", f"{ours:.1f}", f"{plain:.1f}"]
            print("|", " | ".join([*cells, f"{our_peak:,.0f}", f"{plain_peak:,.0f}"]), "|", flush=True)


if __name__ == "__main__":
    main()
