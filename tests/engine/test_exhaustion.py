"""Running out of GPU memory, played on the CPU. test_cuda.py has the real thing."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import table, train
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle.cli import main
from treadle.engine import exhaustion

WIDTH = 4096
WEIGHTS = 4 * (5 * WIDTH + 3 * WIDTH + 3)
SAMPLE = 3 * 4 * WIDTH  # the hidden layer, and in the backward pass the gradients before and after its tanh


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 3))


class Card:
    """Holds AdamW's four copies of the weights, and so many samples."""

    def __init__(self, monkeypatch, samples):
        self.samples = samples
        monkeypatch.setattr(exhaustion, "figures", lambda _: (4 * WEIGHTS + self.samples * SAMPLE, WEIGHTS))

    def loss(self, model, batch):
        if len(batch[0]) > self.samples:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 KiB. GPU 0 has")
        return F.cross_entropy(model(batch[0]), batch[1])


def note_of(go, *arguments, **keywords):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        go(*arguments, **keywords)
    (note,) = caught.value.__notes__
    return note


def advised(note):
    return {name: int(value) for name, value in re.findall(r"(batch_size|accumulate)=(\d+)", note)}


@given(st.integers(5, 60), st.integers(61, 500), st.integers(1, 3))
def test_the_advice_fits_and_keeps_the_steps_size(fits, batch_size, accumulate):
    with pytest.MonkeyPatch.context() as patch:
        keywords = {"batch_size": batch_size, "accumulate": accumulate, "compile": False}
        note = note_of(train, False, table(1500), model=wide(), loss=Card(patch, fits).loss, **keywords)
    size, count = advised(note).values()
    assert fits // 4 <= size <= fits
    assert size * count == batch_size * accumulate if "the same" in note else f"{size * count}, not" in note
    assert 0 <= size * count - batch_size * accumulate < count


def test_the_error_stays_whole_and_the_advice_works_in_the_same_folder(monkeypatch):
    card = Card(monkeypatch, 40)
    go = partial(train, "run", table(256), loss=card.loss, epochs=2)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        go(model=wide(), batch_size=128)
    (note,) = caught.value.__notes__
    assert caught.traceback[-1].name == "loss" and treadle.open("run").status == "failed"
    assert note in (treadle.open("run").path / "log.txt").read_text()
    assert advised(note) == {"batch_size": 32, "accumulate": 4} and "allow" not in note
    model = go(model=wide(), **advised(note))[0]
    card.samples = 128
    whole = train(False, table(256), model=wide(), loss=card.loss, epochs=2, batch_size=128)[0]
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("loader", [False, True])
def test_after_a_checkpoint_the_advice_names_what_to_allow(monkeypatch, loader):
    card = Card(monkeypatch, 64)

    def go(batch_size, **keywords):
        data = DataLoader(TensorDataset(*table(256)), batch_size) if loader else table(256)
        keywords |= {"batch_size": None if loader else batch_size, "save": 2, "schedule": treadle.Cosine()}
        return train("run", data, model=wide(), loss=card.loss, epochs=2, **keywords)[2]

    note = note_of(go, 64, hooks=lambda step: step.number == 7 and setattr(card, "samples", 20))
    assert ("make batches of 16" if loader else "batch_size=16") in note and "accumulate=4" in note
    allow = re.findall(r"'(\w+)'", note.partition("allow=")[2])
    assert go(16, accumulate=4, allow=allow).step == 6 + 4


def test_an_iterable_is_told_to_make_smaller_batches(monkeypatch):
    note = note_of(
        train, False, [table(64)], model=wide(), loss=Card(monkeypatch, 20).loss, batch_size=64, valid=table()
    )
    assert "make batches of 16 with accumulate=4" in note


def test_no_batch_is_advised_when_the_weights_alone_do_not_fit(monkeypatch):
    note = note_of(train, False, model=wide(), loss=Card(monkeypatch, -1).loss)
    assert "no batch_size fits" in note and f"{4 * WEIGHTS / 2**20:.3g} MiB" in note and not advised(note)
    sgd = note_of(train, False, model=wide(), loss=Card(monkeypatch, -1).loss, make_optimizer=torch.optim.SGD)
    assert "no batch_size fits" not in sgd

    def refuse(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(nn.Module, "to", refuse)
    assert "no batch_size fits" in note_of(train, False, model=wide())


def test_validation_and_hooks_are_not_blamed_on_the_training_batch(monkeypatch):
    card = Card(monkeypatch, 20)
    go = partial(train, False, model=wide(), loss=card.loss)
    note = note_of(go, valid=[table(30)])
    assert "in validation" in note and not advised(note)
    note = note_of(go, hooks=lambda _: card.loss(None, table(30)))
    assert "not in a step" in note and not advised(note)


def test_accumulate_is_not_advised_where_it_would_not_apply(monkeypatch):
    card, model = Card(monkeypatch, 20), wide()

    def by_hand():
        with treadle.Loop(table(), state={"model": model}, batch_size=48, steps=1, run=False, quiet=True) as loop:
            for step in loop:
                card.loss(model, step.batch)

    note = note_of(by_hand)
    assert advised(note) == {"batch_size": 24} and "at least" in note and "step.update" in note

    def carrying(model, batch):
        return {"loss": card.loss(model, batch), "hidden": treadle.Carry(batch[0])}

    note = note_of(train, False, model=model, loss=carrying, batch_size=48, state={"hidden": None})
    assert advised(note) == {"batch_size": 16} and "carried state" in note


def test_a_command_is_advised_in_flags_and_the_trial_leaves_the_buffers(monkeypatch):
    forward, norms = nn.BatchNorm2d.forward, []

    def limited(self, x):
        if len(x) > 8:
            raise torch.OutOfMemoryError
        norms.append(self)
        return forward(self, x)

    monkeypatch.setattr(nn.BatchNorm2d, "forward", limited)
    monkeypatch.setattr(exhaustion, "figures", lambda _: (2**23, 0))
    note = note_of(main, ["classify", "--model", "resnet20", "--batch-size", "256", "--device", "cpu", "--quiet"])
    assert re.search(r"needs about .* Try --batch-size \d+ with --accumulate \d+", note)
    assert norms and not any(norm.num_batches_tracked for norm in norms)
