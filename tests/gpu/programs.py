"""Training programs that the tests run on one GPU and on two."""

from functools import partial

import torch
import torch.nn.functional as F
from harness import loss, net, table, train
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle

MIB = 2**20
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)


def padded(rows=50):
    """As Hugging Face's collators make them."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(9, (rows, 6), generator=generator)
    mask = torch.arange(6) < torch.randint(2, 7, (rows, 1), generator=generator)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}


def tokens():
    def token_loss(model, batch):
        return F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten())

    torch.manual_seed(0)
    return {"data": padded(), "model": nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9)), "loss": token_loss}


def many_values(model, batch):
    logits, labels = model(batch[0]), batch[1]
    each = F.cross_entropy(logits, labels, reduction="none")
    return {
        "loss": treadle.Mean((each * (labels > 0)).sum(), (labels > 0).sum()),
        "each": each,
        "mean": each.mean(),
        "right": logits.argmax(1) == labels,
        "rows": treadle.Sum(F.one_hot(labels, 3).sum(0)),
        "by_rows": treadle.Mean(each.sum(), len(each)),
        "worst": treadle.Max(each.max()),
        "number": 0.25,
    }


class Total(treadle.Quantity):
    name, requires = "total", ("each",)

    def initialize(self):
        self.total = 0.0

    def aggregate(self, each):
        self.total += float(each.sum())

    def result(self):
        return self.total


def monitored():
    model = net()
    norms = [treadle.GradientNorm(scheme=treadle.Max), treadle.ParameterNorm(model)]
    watched = [*norms, "mean", treadle.Watch("least", "loss", scheme=treadle.Min), Total()]
    return {"model": model, "loss": many_values, "hooks": [treadle.Monitor(watched, prefix="watch")]}


def with_gradient_hook():
    model = net()
    model[0].weight.register_post_accumulate_grad_hook(lambda parameter: None)
    return {"model": model}


def with_unused_parameter():
    model = net()
    model.register_parameter("unused", nn.Parameter(torch.ones(3)))
    return {"model": model}


def with_tensor_lr(device):
    def make(parameters):
        return torch.optim.AdamW(parameters, lr=torch.tensor(0.01, device=device), fused=device == "cuda" or None)

    return {"make_optimizer": make, "schedule": treadle.Cosine(2)}


FEATURES = {
    "plain": dict,
    "bf16, clip, EMA and a schedule": lambda: {
        "precision": "bf16",
        "clip": 1.0,
        "average": 0.9,
        "schedule": treadle.Cosine(),
    },
    "accumulation": lambda: {"accumulate": 3},
    "micro-batches": lambda: {"micro_batch_size": 3, "loss": many_values, "model": net()},
    "automatic micro-batches": lambda: {"micro_batch_size": "auto"},
    "fp16": lambda: {"precision": "fp16", "average": 0.9, "clip": 1.0},
    "fp16 with accumulation": lambda: {"precision": "fp16", "accumulate": 2, "make_optimizer": SGD},
    "fp16 with a tensor lr": lambda: with_tensor_lr("cuda") | {"precision": "fp16"},
    "padded labels": tokens,
    "padded labels with accumulation": lambda: tokens() | {"accumulate": 2},
    "monitors": monitored,
    "monitors with accumulation and fp16": lambda: monitored() | {"accumulate": 2, "precision": "fp16"},
    "a tensor lr on the host": partial(with_tensor_lr, "cpu"),
    "a tensor lr on the device": partial(with_tensor_lr, "cuda"),
    "a gradient hook": with_gradient_hook,
    "an unused parameter": with_unused_parameter,
    "RMSprop": lambda: {"make_optimizer": torch.optim.RMSprop},
    "a loader": lambda: {"data": DataLoader(TensorDataset(*table(52)), 8, shuffle=True)},
    "Stall": lambda: {"schedule": treadle.Stall(window=5), "loss": many_values},
}


def with_feature(name, *hooks, **keywords):
    """The last batch of each epoch is short, and the only row is the last."""
    own = {"data": table(52), "loss": loss, "device": "cuda", "log": 1000, "compile": False} | FEATURES[name]()
    return train(False, **own | keywords | {"hooks": [*own.get("hooks", ()), *hooks]})


def pooled():
    """The backward pass of its pooling has no deterministic form."""
    torch.manual_seed(0)
    pool = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 4, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    return nn.Sequential(nn.Linear(4, 64), *pool, nn.Linear(16, 3))


def heavy(width=512, layers=8):
    """Its weights outweigh its activations."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), *[nn.Linear(width, width) for _ in range(layers)], nn.Linear(width, 3))


def plain_loop(model, make_optimizer, average=None, steps=4):
    optimizer = make_optimizer(model.cuda().parameters())
    average_of = torch.optim.swa_utils.get_ema_multi_avg_fn
    averaged = average and torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=average_of(average))
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model, [part.cuda() for part in table(8)])["loss"].backward()
        optimizer.step()
        if averaged:
            averaged.update_parameters(model)


class Hungry(nn.Module):
    """Takes so many bytes of the device for each sample, in training and in validation."""

    def __init__(self, training, validation):
        super().__init__()
        self._appetites = {True: training, False: validation}

    def forward(self, x):
        torch.empty(len(x) * self._appetites[self.training], dtype=torch.uint8, device=x.device)
        return x


def hungry(noisy=False, training=16 * MIB, validation=0):
    """It runs out of memory after its BatchNorm and dropout have run."""
    return nn.Sequential(net(noisy), Hungry(training, validation))


def editing(model, batch):
    batch[0].mul_(2)
    return loss(model, batch)
