"""A mean is joined by its true denominator, and one that cannot be known is refused."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import train
from torch import nn
from torch.testing import assert_close

import treadle

WEIGHT = torch.tensor([0.2, 1.0, 5.0, 2.0])


def tokens(pad=-100):
    """The first batch of two has nothing to ignore, and the third nothing else."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randint(4, (2, 9, 6), generator=generator)
    return x, y.masked_fill(torch.arange(6) >= torch.tensor([6, 6, 1, 4, 0, 0, 6, 2, 3])[:, None], pad)


def embedding():
    torch.manual_seed(0)
    return nn.Embedding(4, 4)


def flat(logits, y, **keywords):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten(), **keywords)


KNOWN = {
    "flat": flat,
    "spatial": lambda logits, y: F.cross_entropy(logits.mT, y),
    "module": lambda logits, y: nn.CrossEntropyLoss(WEIGHT)(logits.mT, y),
    "nll": lambda logits, y: F.nll_loss(logits.log_softmax(-1).mT, y, WEIGHT),
    "smoothed": partial(flat, label_smoothing=0.1),
    "scaled": lambda logits, y: 3 * flat(logits, y).float() / 2,
    "two heads": lambda logits, y: F.cross_entropy(logits.mT, y) + 0.3 * F.cross_entropy(2 * logits.mT, y),
    "another index": lambda logits, y: flat(logits, y.clamp(min=0), ignore_index=0),
    "selected": lambda logits, y: flat(logits, y, reduction="none")[y.flatten() >= 0].mean(),
    "over all positions": lambda logits, y: flat(logits, y, reduction="none").square().mean(),
    "divided by hand": lambda logits, y: flat(logits, y, reduction="sum") / (y >= 0).sum(),
    "masked by hand": lambda logits, y: (
        (flat(logits, y.abs() % 4, reduction="none") * (y.flatten() >= 0)).sum() / max(1, int((y >= 0).sum()))
    ),
    "clamped": lambda logits, y: flat(logits, y, reduction="sum") / (y >= 0).sum().clamp(min=1),
    "two views": lambda logits, y: flat(logits, y) + flat(2 * logits, y),
    "one label a sample": lambda logits, y: F.cross_entropy(logits[:, 0], y[:, 1]),
}


def loss_of(criterion):
    return lambda model, batch: criterion(model(batch[0]), batch[1])


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.parametrize("joining", [{"batch_size": 2, "accumulate": 5}, {"batch_size": 9, "micro_batch_size": 2}])
def test_joined_gradients_and_the_logged_loss_are_the_whole_batchs(name, joining):
    loss, expected = loss_of(KNOWN[name]), embedding()
    (whole := loss(expected, tokens())).backward()
    keywords = {"make_optimizer": partial(torch.optim.SGD, lr=1), "steps": 1, "shuffle": False} | joining
    model, _, run = train(False, tokens(), model=embedding(), loss=loss, **keywords)
    assert_close(model.weight, expected.weight - expected.weight.grad)
    assert run.metrics["train/loss"] == pytest.approx(whole.item(), rel=1e-5)


@pytest.mark.parametrize("name", KNOWN)
def test_scores_do_not_depend_on_the_batch_size(name):
    def values(model, batch):
        value = loss_of(KNOWN[name])(model, batch)
        return {"loss": value, "number": value.item()}

    whole = values(embedding(), tokens())["number"]
    for size in (1, 2, 4):
        scores = treadle.evaluate(embedding(), values, tokens(), batch_size=size)
        assert scores == pytest.approx({"loss": whole, "number": whole}, rel=1e-5)


@pytest.mark.parametrize("join", [lambda mean, term: term + mean, lambda mean, term: sum([mean, term])])
def test_a_penalty_on_the_weights_leaves_a_score_exact(join):
    def loss(model, batch):
        return join(flat(model(batch[0]), batch[1]), model.weight.square().sum())

    assert treadle.evaluate(embedding(), loss, tokens(), batch_size=3)["loss"] == pytest.approx(
        loss(embedding(), tokens()).item()
    )


def test_a_detached_copy_is_logged_as_its_original():
    def loss(model, batch):
        return {"loss": (mean := flat(model(batch[0]), batch[1])), "copy": mean.detach(), "number": mean.item()}

    metrics = train(False, tokens(), model=embedding(), loss=loss, batch_size=3, epochs=1)[2].metrics
    assert metrics["train/copy"] == metrics["train/number"] == pytest.approx(metrics["train/loss"])


def test_a_label_that_is_first_ignored_in_a_later_batch_is_not_counted():
    x, y = torch.arange(8) % 4, torch.tensor([0, 1, 2, 3, 1, -100, -100, 2])
    loss = loss_of(F.cross_entropy)
    scores = treadle.evaluate(embedding(), loss, (x, y), batch_size=2)
    assert scores["loss"] == pytest.approx(loss(embedding(), (x, y)).item())


@pytest.mark.parametrize("name", ["flat", "spatial", "module", "smoothed", "scaled"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_row_weighs_each_steps_loss_by_its_targets(name, by_hand):
    model, loss = embedding(), loss_of(KNOWN[name])
    optimizer, whole = torch.optim.SGD(model.parameters(), lr=0), loss(model, tokens()).item()
    keywords = {"batch_size": 2, "epochs": 1, "shuffle": False, "run": False, "device": "cpu"}
    keywords["hooks"] = treadle.Monitor(["renamed"], prefix="watched")
    with treadle.Loop(tokens(), state={"model": model, "optimizer": optimizer}, **keywords) as loop:
        for step in loop:
            value = loss(model, step.batch) if by_hand else step.update(optimizer, partial(loss, model))["loss"]
            step.log({"renamed": value})
    assert [loop.run.metrics[key] for key in ("train/renamed", "watched/renamed")] == pytest.approx([whole] * 2)


UNKNOWN = {
    "with another term": lambda logits, y: flat(logits, y) + logits.square().mean(),
    "two masks": lambda logits, y: flat(logits, y) + flat(logits[:, :2], y[:, :2]),
    "selected, with another term": lambda logits, y: F.cross_entropy(logits[y >= 0], y[y >= 0]) + logits.mean(),
    "selected twice": lambda logits, y: sum(F.cross_entropy(logits[y >= 0], y[y >= 0]) for _ in range(2)),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_count_is_refused_only_where_gradients_are_joined_and_targets_ignored(name):
    go = partial(train, False, loss=loss_of(UNKNOWN[name]), batch_size=3, steps=1, shuffle=False)
    with pytest.raises(treadle.UsageError, match=r"treadle\.Mean\(loss \* n, n\)"):
        go(data=tokens(), model=embedding(), accumulate=2)
    assert go(data=tokens(), model=embedding())[2].status == "finished"
    assert go(data=tokens(pad=0), model=embedding(), accumulate=2)[2].status == "finished"


def test_a_loss_of_ones_own_on_labels_that_hold_minus_100_is_refused():
    def own(model, batch):
        return (model(batch["x"]).sum(-1) * (batch["labels"] >= 0)).sum() / (batch["labels"] >= 0).sum()

    with pytest.raises(treadle.UsageError, match=r"treadle\.Mean"):
        train(False, dict(zip(("x", "labels"), tokens(), strict=True)), model=embedding(), loss=own, accumulate=2)


@pytest.mark.parametrize("join", [lambda means: torch.stack(means).mean(), lambda means: sum(means) / len(means)])
def test_a_mean_of_each_samples_mean_counts_the_samples(join):
    def loss(model, batch):
        return join([F.cross_entropy(model(x), y) for x, y in zip(*batch, strict=True)])

    whole = loss(embedding(), tokens(pad=0)).item()
    assert treadle.evaluate(embedding(), loss, tokens(pad=0), batch_size=4)["loss"] == pytest.approx(whole)
    sgd = partial(torch.optim.SGD, lr=0)
    run = train(False, tokens(pad=0), model=embedding(), loss=loss, make_optimizer=sgd, batch_size=4, epochs=1)[2]
    assert run.metrics["train/loss"] == pytest.approx(whole)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_encoder_is_scored_as_plain_torch_scores_it():
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    data = torch.randn(9, 6, 4), torch.arange(6) >= torch.tensor([6, 2, 3] * 3)[:, None], torch.randint(4, (9,))

    def loss(model, batch):  # its pooling reads the padded positions too
        return F.cross_entropy(model(batch[0], src_key_padding_mask=batch[1]).mean(1), batch[2])

    with torch.no_grad():
        assert treadle.evaluate(model, loss, data, batch_size=3)["loss"] == pytest.approx(loss(model, data).item())
