"""Time to 89% on CIFAR-10 from scratch: python -m bench.recipes.classify_cifar --data FOLDER

The defaults run as a new process, timed from its start to its exit. The peer is a one-cycle ResNet-9 in plain torch,
with the same split, flips and mirrored scoring. Only its training steps are timed: --peer-steps of them, scaled to its
whole run. With --peer-steps 0 it trains to the end and is scored. Other flags go to `treadle classify`.
"""

import argparse
import itertools
import math
import statistics
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.recipes.classify import Result, classify
from bench.timing import show
from treadle import vision
from treadle.engine.backend.settings import warm_heap

WARM_UP = 3


def layer(inputs: int, outputs: int, pool: bool = False) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True), *[nn.MaxPool2d(2)] * pool)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class ResNet9(nn.Sequential):
    """David Page's network from DAWNBench, whose width is 64."""

    def __init__(self, width: int, classes: int) -> None:
        a, b, c, d = (width * factor for factor in (1, 2, 4, 8))
        super().__init__(
            *(layer(3, a), layer(a, b, pool=True), Residual(layer(b, b), layer(b, b))),
            *(layer(b, c, pool=True), layer(c, d, pool=True), Residual(layer(d, d), layer(d, d))),
            *(nn.MaxPool2d(4), nn.Flatten(), nn.Linear(d, classes, bias=False)),
        )

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.contiguous(memory_format=torch.channels_last)).float() / 8


def peer(images: vision.Images, seed: int, chosen: argparse.Namespace) -> Result:
    torch.manual_seed(seed)
    device, shift = torch.device(chosen.device), chosen.peer_crop
    x, labels = vision.normalise(images.train[0], images.mean, images.std).to(device), images.train[1].to(device)
    padded = F.pad(x, (shift,) * 4, "reflect")
    net = ResNet9(chosen.peer_width, len(images.classes)).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(net.parameters(), chosen.peer_rate, momentum=0.9, weight_decay=5e-4, nesterov=True)
    total = chosen.peer_epochs * math.ceil(len(x) / chosen.peer_batch_size)
    cycle = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min(0.04 + 3.84 * i / total, (1 - i / total) / 0.75))
    batches = (
        (epoch, rows)
        for epoch in range(chosen.peer_epochs)
        for rows in torch.randperm(len(x), device=device).split(chosen.peer_batch_size)
    )
    windows, ends = padded.unfold(2, x.shape[2], 1).unfold(3, x.shape[3], 1), []
    for epoch, rows in itertools.islice(batches, WARM_UP + chosen.peer_steps if chosen.peer_steps else None):
        top, left = torch.randint(2 * shift + 1, (2, len(rows)), device=device)
        batch = vision.flip(windows[rows, :, top, left], (rows + epoch) % 2)
        with torch.autocast(device.type, torch.bfloat16):
            loss = F.cross_entropy(net(batch), labels[rows], label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        cycle.step()
        ends.append(time.perf_counter())
    seconds = total * statistics.median(after - before for before, after in itertools.pairwise(ends[WARM_UP - 1 :]))
    accuracy = math.nan if chosen.peer_steps else accuracy_of(net.eval(), images, device)
    return Result(f"ResNet-9, width {chosen.peer_width}", seed, chosen.peer_epochs, accuracy, seconds, "bf16")


@torch.no_grad()
def accuracy_of(net: nn.Module, images: vision.Images, device: torch.device) -> float:
    batches = vision.normalise(images.test[0], images.mean, images.std).to(device).split(500)
    with torch.autocast(device.type, torch.bfloat16):
        answers = torch.cat([(net(x) + net(x.flip(3))).argmax(1) for x in batches])
    return (answers.cpu() == images.test[1]).double().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--only", nargs="+", choices=("defaults", "peer"), default=("defaults", "peer"))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--peer-steps", type=int, default=30)
    parser.add_argument("--peer-width", type=int, default=32)
    parser.add_argument("--peer-epochs", type=int, default=16)
    parser.add_argument("--peer-batch-size", type=int, default=256)
    parser.add_argument("--peer-rate", type=float, default=0.2)
    parser.add_argument("--peer-crop", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    chosen, extra = parser.parse_known_args()
    ours, peers = [], []
    if "defaults" in chosen.only:
        flags = [f"--data={chosen.data}", f"--device={chosen.device}", *extra]
        ours = [classify("the defaults", seed, flags) for seed in chosen.seeds]
    if "peer" in chosen.only:
        images = vision.load_images(chosen.data)
        with warm_heap(True):  # the peer gets the engine's settings of malloc too
            peers = [peer(images, seed, chosen) for seed in chosen.seeds]
    show("CIFAR-10 from scratch", Result._fields, ours + peers, chosen.device)
    if ours and peers:
        ratio = min(each.seconds for each in peers) / statistics.median(each.seconds for each in ours)
        print(f"\nThe defaults end {ratio:.2f}x sooner than the peer's training steps alone.")


if __name__ == "__main__":
    main()
