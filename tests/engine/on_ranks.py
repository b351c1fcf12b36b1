"""The program that torchrun starts. Each case's result is stored for each rank; test_ranks.py judges them."""

import os
import random
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import loss, net, signal_at, table, train, untimed
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import treadle
from treadle.engine.update import all_reduce as buckets

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SHORT = 49  # with batches of 8, the last has one sample, which leaves ranks empty


def outcome(result):
    weights = {
        key: value.full_tensor() if hasattr(value, "full_tensor") else value
        for key, value in result[0].state_dict().items()
    }
    return weights, untimed(result[2])


def plain(model=None, run=False, **keywords):
    keywords = {"clip": 0.5, "valid": table(11), "schedule": treadle.Cosine(4), "average": 0.5, "log": 1} | keywords
    return outcome(train(run, table(SHORT), model=model or net(seed=RANK), **keywords))


def accumulated():
    return plain(accumulate=4)


def compiled():
    return plain(run=f"compiled{RANKS}", compile=RANKS > 1)


def overlapped():
    """With small buckets, the last layer's gradients are on their way before the first layer has any."""
    model, early = net(seed=RANK), []

    def all_reduce(*arguments, send=dist.all_reduce, **keywords):
        early.append(keywords.get("async_op") and model[0].weight.grad is None)
        return send(*arguments, **keywords)

    with patch.object(buckets, "BUCKET_BYTES", 40), patch.object(dist, "all_reduce", all_reduce):
        result = plain(model)
    assert any(early) == (RANKS > 1)
    return result


def sharded(run=False, **keywords):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = net()
    if RANKS > 1:
        mesh = init_device_mesh("cpu", (RANKS,))
        for part in (model[0], model):
            fully_shard(part, mesh=mesh)
    return plain(model, run, **keywords)


def sharded_resumed():
    with suppress(SystemExit):
        sharded(f"sharded{RANKS}", hooks=signal_at(9))
    return sharded(f"sharded{RANKS}")


def by_hand():
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    keywords = {"batch_size": 8, "steps": 9, "seed": 0, "clip": 0.5, "run": False, "device": "cpu"}
    with treadle.Loop(table(SHORT), state={"model": model, "optimizer": optimizer}, **keywords) as loop:
        for step in loop:
            optimizer.zero_grad()
            (value := loss(model, step.batch)["loss"]).backward()
            optimizer.step()
            step.log({"loss": value})
    return outcome((model, optimizer, loop.run))


def branches():
    """One head is used by a single sample, so by one rank only; another by none."""
    torch.manual_seed(0)
    heads = nn.ModuleList(nn.Linear(4, 1) for _ in range(3))

    def routed(model, batch):
        return torch.cat([model[int(head)](row) for row, head in zip(*batch, strict=True)]).square()

    return outcome(train(False, (table(8)[0], torch.arange(8) == 7), model=heads, loss=routed, steps=4))


def sequences():
    """In pairs: uneven lengths, a batch that is all masked, and a short one."""
    torch.manual_seed(0)
    mask = torch.arange(30) < torch.tensor([3, 30, 0, 0, 7])[:, None]
    return torch.randn(5, 30, 4), torch.randint(3, (5, 30)), mask


def tokens(**joining):
    def masked(model, batch):
        x, y, mask = batch
        return treadle.Mean((F.cross_entropy(model(x).mT, y, reduction="none") * mask).sum(), mask.sum())

    keywords = {"batch_size": 2, "epochs": 1, "shuffle": False, "make_optimizer": partial(torch.optim.SGD, lr=0.5)}
    return outcome(train(False, sequences(), model=net(), loss=masked, **keywords | joining))


def tokens_accumulated():
    return tokens(batch_size=1, accumulate=2)


def scored():
    model = net()
    counted = lambda model, batch: loss(model, batch) | {"samples": treadle.Sum(len(batch[0]))}  # noqa: E731
    scores = [treadle.evaluate(model, counted, table(rows), batch_size=4) for rows in (11, 1)]
    return scores, [treadle.predict(model, lambda m, x: m(x), table(rows)[0], batch_size=4) for rows in (11, 1)]


class Draws:
    def __len__(self):
        return 12

    def __getitem__(self, row):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(())])


def seen(data, run=False, stop=0, **keywords):
    batches = []
    with (
        suppress(SystemExit),
        treadle.Loop(
            data, state={}, epochs=keywords.pop("epochs", 1), seed=0, run=run, device="cpu", **keywords
        ) as loop,
    ):
        for step in loop:
            batches += [step.batch] * (step.samples > 0)
            step.log({"samples": treadle.Sum(step.samples)})
            if step.number == stop and RANK == RANKS - 1:
                os.kill(os.getpid(), signal.SIGUSR1)
    return batches, loop.run


def draws():
    loaders = [{}, {}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
    return [torch.cat(seen(DataLoader(Draws(), 6, shuffle=True, **each), epochs=2)[0]) for each in loaders]


def distributed_sampler():
    dataset = TensorDataset(torch.arange(11))
    return torch.cat(
        [rows for (rows,) in seen(DataLoader(dataset, 4, sampler=DistributedSampler(dataset, RANKS, RANK)))[0]]
    )


def moved():
    """Begun on 2 ranks, continued on 1, and finished on 3."""
    batches, run = seen(torch.arange(50), "moved", {2: 2, 1: 4, 3: 0}[RANKS], batch_size=7)
    return torch.cat(batches), run.step, run.status, run.checkpoints, run.metrics


class Stream:
    def __iter__(self):
        return iter(torch.full((8, 2), RANK + 1.0)[: 5 + 3 * RANK])


def streams():
    batches, run = seen(Stream(), f"streams{RANKS}", valid=Stream(), score=lambda batch: {"batches": treadle.Sum(1)})
    return len(batches), run.metrics["valid/batches"], (run.path / "log.txt").read_text()


def refused():
    """Only rank 0 calls the sink, and its error cannot be pickled."""

    class Refused(Exception):
        pass

    def sink(row):
        raise Refused("the server is full")

    try:
        train(f"refused{RANKS}", sinks=sink)
    except Exception as error:
        return str(error), treadle.open(f"refused{RANKS}").checkpoints


def killed():
    """Under torchrun's restarts: the last rank is killed once, and the first fails once."""
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    errors = Path("errors")
    if attempt == 2 and RANK == 0:
        errors.write_text(treadle.open("killed").error)

    def trouble(step):
        if RANK == 1 and (attempt, step.number) == (0, 10):
            os.kill(os.getpid(), signal.SIGKILL)
        if RANK == 1 and (attempt, step.number) == (1, 15):
            raise KeyError("a bad row")

    return [
        outcome(train(run, valid=table(11), save=4, hooks=hook)) for run, hook in (("killed", trouble), (False, ()))
    ]


CASES = [plain, accumulated, compiled, overlapped, sharded, sharded_resumed, by_hand, branches, tokens]
CASES += [tokens_accumulated, refused, scored, draws, distributed_sampler, moved, streams]

if __name__ == "__main__":
    chosen = [globals()[name] for name in sys.argv[1:]] or CASES
    torch.save({case.__name__: case() for case in chosen}, f"results-{RANKS}-{RANK}.pt")
