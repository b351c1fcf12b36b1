"""The program that torchrun starts for test_collecting.py, which judges what it stores."""

import os
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import interrupted, net, signal_at, table, train, untimed
from torch.utils.data import DataLoader

import treadle

RANK = int(os.environ.get("RANK", 0))
ROWS = 41  # with batches of 8, the last has one sample, which leaves ranks empty


def contrastive(model, batch):
    first, second = model(batch[0]), model(batch[0].flip(1))
    return ((first @ treadle.all_gather(second).T).logsumexp(1) - (first * second).sum(1)).mean()


def whole_on_each_rank(model, batch):
    logits = treadle.all_gather(model(batch[0])) @ treadle.all_gather(model(batch[0].flip(1))).T
    return F.cross_entropy(logits, torch.arange(len(logits)))


def gathered():
    found = []
    for loss, keywords in (contrastive, {}), (whole_on_each_rank, {}), (contrastive, {"accumulate": 2}):
        keywords |= {"epochs": 1, "shuffle": False, "valid": table(10 if loss is contrastive else 11, 1), "loss": loss}
        model, _, run = train(False, table(42), model=net(), make_optimizer=sgd, **keywords)
        found.append((model.state_dict(), run.metrics["valid/loss"]))
    return found


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.5)


def listing(model, rows):
    def listed(rows, texts):
        return {"rows": rows, "texts": " ".join(texts)}

    seen = treadle.Collect(rows, [f"t{row}" for row in rows], then=listed)
    return {"loss": model(rows[:, None].expand(-1, 4) / ROWS).square().mean(1), "seen": seen}


def collected():
    rows, keywords = torch.arange(ROWS), {"loss": listing, "shuffle": False, "log": 6, "micro_batch_size": 2}
    scores = [treadle.evaluate(net(), listing, data, batch_size=8) for data in (rows, DataLoader(range(ROWS), 8))]
    run = interrupted(
        lambda hook: train("collected", rows, model=net(), steps=6, valid=rows, hooks=hook, **keywords), [2]
    )
    with pytest.raises(SystemExit):
        train("short", rows, model=net(), hooks=signal_at(3), **keywords)
    short = train("short", rows, model=net(), steps=3, **keywords)  # it takes no step, so it never sees `then`
    return scores, untimed(run[2])[-1], untimed(short[2])[-1]


def accumulated():
    keywords = {"loss": listing, "shuffle": False, "log": 100, "accumulate": 2, "epochs": 1}
    runs = [train(False, torch.arange(ROWS), model=net(), micro_batch_size=size, **keywords)[2] for size in (None, 2)]
    return [run.metrics["train/seen/rows"] for run in runs]


def own_streams():
    """The first rank has no batch at all."""
    batches = [torch.tensor([RANK, 10 + RANK])] * RANK
    return treadle.evaluate(net(), listing, batches)["seen/rows"]


def refused():
    with pytest.raises(treadle.UsageError, match="not with micro_batch_size"):
        train(False, model=net(), loss=contrastive, micro_batch_size=1)


def example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "contrastive.py"))["model"].state_dict()


if __name__ == "__main__":
    cases = [gathered, collected, accumulated, own_streams, example, refused]
    torch.save({case.__name__: case() for case in cases}, f"results-{RANK}.pt")
