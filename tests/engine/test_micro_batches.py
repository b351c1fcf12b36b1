"""A loss that is split gives the whole batch's gradient, or is refused."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import assert_identical, interrupted, loss, net, table, train
from torch import nn
from torch.testing import assert_close

import treadle

SGD = partial(torch.optim.SGD, lr=1)
ONE_STEP = {"make_optimizer": SGD, "batch_size": 16, "steps": 1, "shuffle": False, "compile": False}


def masked():
    x, y = table(16)
    return x, y, x[:, :3] > 0


def errors(logits):
    return (logits - 1).square()


WRONG = {
    "sum": lambda z, y, mask: F.cross_entropy(z, y, reduction="sum"),
    "sum over a constant": lambda z, y, mask: F.cross_entropy(z, y, reduction="sum") / 16,
    "sum of squares": lambda z, y, mask: errors(z).sum(),
    "masked": lambda z, y, mask: (errors(z) * mask).sum() / mask.sum(),
    "selected": lambda z, y, mask: F.binary_cross_entropy_with_logits(z[mask], torch.ones_like(z)[mask]),
    "noisy sum": lambda z, y, mask: errors(z + 0.1 * torch.randn_like(z)).sum(),
}
RIGHT = {
    "mean": lambda z, y, mask: errors(z).mean(),
    "selected targets": lambda z, y, mask: F.cross_entropy(z[mask[:, 0]], y[mask[:, 0]]),
    "stated": lambda z, y, mask: treadle.Mean((errors(z) * mask).sum(), mask.sum()),
}


def loss_of(criterion):
    return lambda model, batch: criterion(model(batch[0]), *batch[1:])


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.parametrize("size", [1, 5])
def test_a_loss_that_is_no_mean_over_samples_is_refused(name, size):
    with pytest.raises(treadle.UsageError, match=r"treadle\.Mean\(total, count\)"):
        train(False, masked(), model=net(), loss=loss_of(WRONG[name]), micro_batch_size=size, **ONE_STEP)


def test_so_is_such_a_score():
    keywords = {"valid": masked(), "score": partial(loss_of(WRONG["masked"]), model := net())} | ONE_STEP
    with pytest.raises(treadle.UsageError, match="would change this loss"):
        train(False, table(16), model=model, micro_batch_size=5, **keywords)


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.parametrize("size", [1, 5])
def test_a_mean_has_the_whole_batchs_gradient(name, size):
    whole = loss_of(RIGHT[name])(expected := net(), masked())
    (whole.parts[0] / whole.parts[1] if name == "stated" else whole).backward()
    SGD(expected.parameters()).step()
    model = train(False, masked(), model=net(), loss=loss_of(RIGHT[name]), micro_batch_size=size, **ONE_STEP)[0]
    assert_close(model.state_dict(), expected.state_dict())


def test_the_trial_of_a_random_loss_passes_and_leaves_no_trace():
    def noisy(model, batch, generator):
        level = torch.rand(len(batch[0]), 1, generator=generator)
        return (level * errors(model(batch[0]))).mean()

    expected, generator = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    model.load_state_dict(expected.state_dict())
    for piece in table(16)[0].chunk(4):
        (noisy(expected, [piece], generator) / 4).backward()
    SGD(expected.parameters()).step()
    own = partial(noisy, generator=torch.Generator().manual_seed(0))
    train(False, table(16), model=model, loss=own, micro_batch_size=4, **ONE_STEP)
    assert_close(model.state_dict(), expected.state_dict())


def test_a_resume_which_tries_the_loss_again_is_bit_for_bit():
    def go(run, hook=()):
        def noisy(model, batch):
            return loss(model, (batch[0] + torch.randn_like(batch[0]), batch[1]))

        return train(run, table(48), loss=noisy, steps=8, micro_batch_size=4, valid=table(9), hooks=hook)

    assert_identical(go("straight"), interrupted(partial(go, "stopped"), [4]))


@pytest.mark.parametrize("reduce", [torch.mean, lambda each: each], ids=["mean", "each"])
def test_time_first_batches_are_refused(reduce):
    torch.manual_seed(0)
    model, batches = nn.GRU(4, 3), [(torch.randn(6, 2, 4), torch.randn(6, 2, 3))]

    def squares(model, batch):
        return reduce((model(batch[0])[0] - batch[1]).square())

    with pytest.raises(treadle.UsageError, match="batch-first"):
        treadle.fit(model, squares, batches, optimizer=SGD(model.parameters()), steps=1, micro_batch_size=3, run=False)


def test_a_split_batch_is_freed_without_the_garbage_collector():
    batches, alive = [], []

    def watch(step):
        alive.append(sum(batch() is not None for batch in batches))
        batches.append(weakref.ref(step.batch[0]))

    gc.disable()
    try:
        train(False, steps=6, micro_batch_size=4, hooks=watch, compile=False)
    finally:
        gc.enable()
    assert alive[2:] == [0] * 4
