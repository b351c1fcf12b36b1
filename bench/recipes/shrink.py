"""`widths.shrink` beside Torch-Pruning on CIFAR-10, at equal total compute.

python -m bench.recipes.shrink accuracy CIFAR10 [--scale gpu|tiny] [--processes 1] [--out FILE]
python -m bench.recipes.shrink tune CIFAR10 ...     each method's learning rates, on held-out training images
python -m bench.recipes.shrink latency [FILE]       of the widths that `accuracy` wrote

Compute is counted in MACs, with a training step as three forward passes. `shrink` pays for its search and for the
passes of the original. The peer pays for its gradients and sparse training, and nothing for finding its ratio.
The seeds share one trained network of each kind.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import treadle
from bench.recipes import shrink_peer as peer
from bench.recipes.shrink_networks import NETWORKS
from bench.timing import interleaved, show
from treadle import vision
from treadle.recipes import widths
from treadle.recipes.widths.shrinking.narrowing import narrow
from treadle.recipes.widths.shrinking.settings import Method


@dataclass(frozen=True)
class Scale:
    widths: dict
    side: int
    batch_size: int
    epochs: float
    """Of the original's training."""
    compute: float
    """For each method, in epochs of the original."""
    images: int = 45_000
    search: tuple = (Method.rounds, Method.samples)


SCALES = {
    "gpu": Scale({"resnet": 64, "mobilenet": 32}, 32, 256, 12, 0.5),
    "tiny": Scale({"resnet": 8, "mobilenet": 8}, 8, 64, 1, 4, 256, (2, 64)),
}
BUDGETS, SEEDS, OURS = (0.5, 0.25), (0, 1, 2), "shrink"
RATES = {"magnitude": 0.03, "Taylor, isomorphic": 0.03, OURS: Method.rate}
"""The best of `tune`. The peer's best other method takes the rate that suits its usual one."""
WIDTHS = Path(__file__).with_name("shrink_widths.jsonl")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SPARSE_SHARE, TAYLOR_BATCHES = 0.3, 4


def normalised(images):
    return vision.normalise(images, [0.49, 0.48, 0.45], [0.25, 0.24, 0.26]).contiguous(
        memory_format=torch.channels_last
    )


def loss(model, batch):
    images, labels = batch
    return F.cross_entropy(model(normalised(vision.flip(vision.crop(images, images.shape[-1] // 12)))), labels)


def score(model, batch):
    return {"accuracy": model(normalised(batch[0])).argmax(1) == batch[1]}


@cache
def parts(folder):
    return torch.load(folder / "images.pt", map_location=DEVICE)


@dataclass(frozen=True)
class Trial:
    folder: Path
    scale: Scale
    part: str
    network: str
    seed: int

    @property
    def data(self):
        return parts(self.folder)["train"]

    @property
    def keywords(self):
        fast = {"device": DEVICE, "precision": "auto", "compile": False, "deterministic": False, "channels_last": True}
        return {"batch_size": self.scale.batch_size, "drop_last": True, "seed": self.seed, **fast}

    @property
    def example(self):
        return normalised(self.data[0][:1])

    @property
    def file(self):
        return self.folder / f"{self.network}.pt"

    def model(self):
        torch.manual_seed(self.seed)
        model = NETWORKS[self.network](self.scale.widths[self.network]).to(DEVICE)
        if self.file.exists():
            model.load_state_dict(torch.load(self.file))
        return model

    def train(self, model, samples, rate, warmup=0.05, regularise=None):
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=5e-4, nesterov=True)
        if regularise:
            optimizer.register_step_pre_hook(lambda *_: regularise())
        limit = {"steps": math.ceil(samples / self.scale.batch_size), "schedule": treadle.Linear(warmup=warmup)}
        treadle.fit(model, loss, self.data, optimizer=optimizer, run=False, quiet=True, **limit, **self.keywords)

    def original(self):
        model = self.model()
        self.train(model, self.scale.epochs * len(self.data[0]), 0.2, warmup=0.2)
        torch.save(model.state_dict(), self.file)
        return self.result(model, "original", 1, None)

    def smaller(self, method, budget, rate):
        model = self.model()
        full = peer.macs(model, self.example)
        compute = 3 * full * self.scale.compute * len(self.data[0])
        shrink = self.ours if method == OURS else partial(self.peers, method)
        return self.result(shrink(model, full, compute, budget, rate), method, budget, rate)

    def ours(self, model, full, compute, budget, rate):
        rounds, samples = self.scale.search
        method = Method(budget=budget, rate=rate, rounds=rounds, samples=samples)
        with FlopCounterMode(display=False, custom_mapping=UNCOUNTED) as counter:
            narrow(model, loss, self.data, method, self.keywords)
        step = self.scale.batch_size * full * (3 * budget + bool(method.distill))
        steps = int((compute - counter.get_total_flops() / 2) / step)
        keywords = {"steps": steps, "run": False, "quiet": True, **self.keywords}
        return widths.shrink(model, loss, self.data, **vars(method), **keywords)

    def peers(self, method, model, full, compute, budget, rate):
        if "Taylor" in method:
            for rows in torch.randperm(len(self.data[0])).split(self.scale.batch_size)[:TAYLOR_BATCHES]:
                loss(model.eval(), [each[rows] for each in self.data]).backward()
                compute -= 3 * full * len(rows)
        if "sparse" in method:
            self.train(
                model, SPARSE_SHARE * compute / (3 * full), 0.01, regularise=peer.sparsifier(model, self.example)
            )
            compute *= 1 - SPARSE_SHARE
        small = peer.pruned(model.cpu(), self.example.cpu(), method, budget).to(DEVICE)
        self.train(small, compute / (3 * peer.macs(small, self.example)), rate)
        return small

    def result(self, model, method, budget, rate):
        accuracy = 100 * treadle.evaluate(model, score, parts(self.folder)[self.part], precision="auto")["accuracy"]
        macs = peer.macs(model, self.example)
        print(self.network, self.seed, method, budget, rate, f"{accuracy:.2f} {macs:,}", flush=True)
        shapes = [[each.weight.shape[0], each.weight.shape[1]] for each in layers(model)]
        facts = {"network": self.network, "method": method, "budget": budget, "rate": rate, "seed": self.seed}
        return facts | {"accuracy": accuracy, "macs": macs, "shapes": shapes}


def layers(model):
    return [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]


def convolution_backward(gradient, _, weight, *rest, **__):
    """Torch's own count leaves out the groups."""
    return 2 * sum(rest[-1][:2]) * gradient[0] * math.prod(gradient[2:]) * math.prod(weight)


aten = torch.ops.aten
UNCOUNTED = {
    aten.convolution_backward: convolution_backward,
    **dict.fromkeys((aten.linalg_cholesky_ex, aten.cholesky_inverse), lambda shape, *_, **__: shape[0] ** 3),
}


def run_all(data, scale, part, seeds, cases, processes):
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(processes, get_context("spawn")) as pool:
        images = vision.load_images(data, scale.side, 5000)
        rows = torch.randperm(len(images.train[0]), generator=torch.Generator().manual_seed(0))[: scale.images]
        train = tuple(each[rows] for each in images.train)
        torch.save({"train": train, "valid": images.valid, "test": images.test}, Path(name, "images.pt"))
        trials = [Trial(Path(name), scale, part, network, seed) for seed, network in product(seeds, NETWORKS)]
        results = list(pool.map(Trial.original, trials[: len(NETWORKS)]))
        jobs = [pool.submit(trial.smaller, *case) for trial, case in product(trials, cases)]
        return results + [job.result() for job in jobs]


def table(results, title):
    originals = {each["network"]: each for each in results if each["method"] == "original"}
    cells = defaultdict(list)
    for each in results:
        original = originals[each["network"]]
        figures = (each["macs"] / original["macs"], each["accuracy"], original["accuracy"] - each["accuracy"])
        cells[each["network"], -each["budget"], each["method"], each["rate"]].append(figures)
    rows = []
    for (network, _, method, rate), figures in sorted(cells.items()):
        shares, accuracies, lost = zip(*figures, strict=True)
        spread = f"{statistics.mean(lost):.2f} ± {statistics.stdev(lost) if len(lost) > 1 else 0:.2f}"
        rows.append((network, method, rate or "", statistics.mean(shares), statistics.mean(accuracies), spread))
    show(title, ["network", "method", "rate", "share of MACs", "accuracy, %", "points lost"], rows, DEVICE)


def accuracy(data, scale, processes, out):
    cases = [(method, budget, rate) for budget in BUDGETS for method, rate in RATES.items()]
    results = run_all(data, scale, "test", SEEDS, cases, processes)
    table(results, "Test images, over three seeds")
    names = ("network", "method", "budget", "shapes")
    out.write_text(
        "".join(
            json.dumps({name: each[name] for name in names} | {"side": scale.side}) + "\n"
            for each in results
            if not each["seed"]
        )
    )


def tune(data, scale, processes, out):
    rates = dict.fromkeys(peer.METHODS, (0.07,)) | {"magnitude": (0.03, 0.1, 0.2), OURS: (0.01, 0.03, 0.1)}
    cases = [(method, min(BUDGETS), rate) for method in rates for rate in rates[method]]
    table(run_all(data, scale, "valid", SEEDS[:1], cases, processes), "Held-out training images")


def built(network, shapes):
    model, shapes = NETWORKS[network](8), iter(shapes)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            outputs, inputs = next(shapes)
            groups = outputs if module.groups > 1 else 1
            module.__init__(
                inputs * groups, outputs, module.kernel_size, module.stride, module.padding, 1, groups, False
            )
        elif isinstance(module, nn.BatchNorm2d):
            module.__init__(outputs)
        elif isinstance(module, nn.Linear):
            module.__init__(*reversed(next(shapes)))
    return model.eval().to(memory_format=torch.channels_last)


@torch.inference_mode()
def milliseconds(model, images):
    calls = max(1, 10 // len(images))
    model(images)
    start = time.perf_counter()
    for _ in range(calls):
        model(images)
    return 1000 * (time.perf_counter() - start) / calls


def latency(file, rounds):
    torch.set_num_threads(1)
    found = [json.loads(line) for line in file.read_text().splitlines()]
    models = {
        (each["network"], -each["budget"], each["method"]): built(each["network"], each["shapes"]) for each in found
    }
    side = found[0]["side"]
    batches = [normalised(torch.randint(256, (size, 3, side, side), dtype=torch.uint8)) for size in (1, 16)]
    for network, budget in product(NETWORKS, BUDGETS):  # the peer's advice for speed
        rounded = peer.pruned(models[network, -1, "original"], batches[0], "magnitude", budget, round_to=8)
        models[network, -budget, "magnitude, round_to=8"] = rounded.to(memory_format=torch.channels_last)
    times = [interleaved({key: partial(milliseconds, net, x) for key, net in models.items()}, rounds) for x in batches]
    rows = [
        (key[0], key[2], f"{peer.macs(models[key], batches[0]):,}", *(each[key] for each in times))
        for key in sorted(models)
    ]
    show(f"Latency in fp32 at {side}×{side}", ["network", "method", "MACs", "ms, batch 1", "ms, batch 16"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for function in (accuracy, tune, latency):
        command = commands.add_parser(function.__name__)
        command.set_defaults(function=function)
        if function is latency:
            command.add_argument("file", nargs="?", type=Path, default=WIDTHS)
            command.add_argument("--rounds", type=int, default=7)
        else:
            command.add_argument("data")
            command.add_argument("--scale", type=SCALES.__getitem__, default="gpu")
            command.add_argument("--processes", type=int, default=1)
            command.add_argument("--out", type=Path, default=WIDTHS.name)
    given = vars(parser.parse_args())
    given.pop("function")(**given)
