"""People's own recurrent models, trained on `Segments` with carried state."""

import copy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle
from bench.recipes.sequence_memory import peak_bytes

EAGER = {"compile": False, "device": "cpu", "quiet": True}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.head = nn.Embedding(5, 3), nn.LSTM(3, 4, batch_first=True), nn.Linear(4, 5)

    def forward(self, x, hidden):
        y, hidden = self.lstm(self.embedding(x), hidden)
        return self.head(y), hidden


def parts(seen=None):
    torch.manual_seed(0)
    model, state = Net().double(), {"hidden": None}

    def loss(model, batch):
        incoming = None if batch.first else state["hidden"]
        logits, hidden = model(batch.data[:, :-1], incoming)
        if seen is not None:
            seen.append((batch, incoming, hidden))
        each = F.cross_entropy(logits.mT, batch.data[:, 1:], reduction="none")[batch.mask[:, 1:]]
        return {"loss": each.mean(), "targets": treadle.Sum(len(each)), "hidden": treadle.Carry(hidden)}

    return model, loss, state


def fit(model, loss, state, data, **keywords):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    return treadle.fit(model, loss, data, optimizer=optimizer, state=state, seed=0, **EAGER, **keywords)


def texts(*sizes):
    return [torch.randint(5, (size,), generator=torch.Generator().manual_seed(size)) for size in sizes]


def test_gradients_stop_at_the_segment():
    w = nn.Parameter(torch.tensor(0.5))
    optimizer, found = torch.optim.SGD([w]), []
    state = {"w": w, "optimizer": optimizer, "h": torch.zeros(1)}

    def loss(batch):
        h, errors = state["h"], []
        for x, following in zip(batch.data.T[:-1], batch.data.T[1:], strict=True):
            h = w * h + x
            errors.append((h - following) ** 2)
        return {"loss": torch.cat(errors).mean(), "h": treadle.Carry(h)}

    data = treadle.Segments(torch.arange(1.0, 6), 3, rotate=False)
    with treadle.Loop(data, state=state, batch_size=1, epochs=1, run=False, **EAGER) as loop:
        for step in loop:
            values = step.gradients(optimizer, loss)
            found.append((values["h"].item(), values["loss"].item(), w.grad.item()))
    assert found == [(2.5, 0.625, -0.5), (6.125, 0.6640625, 6.8125)]


def test_state_is_carried_detached_reset_and_restored():
    documents = texts(13, 4, 12, 11)
    keywords = {"batch_size": 2, "epochs": 2}
    data, whole, pieces = treadle.Segments(documents, 4, pad=True, rotate=False), [], []
    fit(*parts(whole), data, run=False, **keywords)
    assert [batch.first for batch, _, _ in whole] == [True, False, False, False] * 4
    assert any(not batch.mask[row].any() for batch, _, _ in whole for row in (0, 1))
    for (_, _, before), (batch, incoming, _) in pairwise(whole):
        if not batch.first:
            assert all(torch.equal(a, b) and not a.requires_grad for a, b in zip(incoming, before, strict=True))
    for start in range(0, 16, 4):
        for row in (0, 1):
            read = torch.cat([batch.data[row, 1:][batch.mask[row, 1:]] for batch, _, _ in whole[start : start + 4]])
            assert any(torch.equal(read, document[1:]) for document in documents)

    def interrupt(step):
        if step.number == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(*parts(), data, run="run", save=6, hooks=[interrupt], **keywords)
    fit(*parts(pieces), data, run="run", save=6, **keywords)
    torch.testing.assert_close([seen[1:] for seen in pieces], [seen[1:] for seen in whole[6:]], rtol=0, atol=0)


def test_a_stream_matches_a_plain_loop_to_its_last_target():
    (text,), (model, loss, state) = texts(1004), parts()
    twin, hidden = copy.deepcopy(model), None
    run = fit(model, loss, state, treadle.Segments(text, 21, pad=True, rotate=False), batch_size=1, epochs=1, run=False)
    optimizer = torch.optim.SGD(twin.parameters(), 0.5)
    for x, y in zip(text[:-1].split(20), text[1:].split(20), strict=True):
        logits, hidden = twin(x[None], hidden and tuple(part.detach() for part in hidden))
        optimizer.zero_grad()
        F.cross_entropy(logits[0], y).backward()
        optimizer.step()
    assert [row["train/targets"] for row in run.history] == [1000, 3]
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_memory_does_not_grow_with_the_stream():
    def peak(targets):
        w, state = nn.Linear(1, 64), {"h": torch.zeros(64)}

        def loss(w, batch):
            h = w(batch.data.T).sum(0) + state["h"] / 2
            return {"loss": h.tanh().mean(), "h": treadle.Carry(h)}

        data = treadle.Segments(torch.ones(targets + 1), 21, pad=True)
        return peak_bytes(lambda: fit(w, loss, state, data, batch_size=1, epochs=1, run=False))

    assert peak(10_003) < 1.05 * peak(1_003)


def test_evaluation_weighs_targets_alike_and_keeps_to_its_own_state():
    documents, (model, loss, state) = texts(30, 2, 1, 17, 9), parts()
    each = [F.cross_entropy(model(x[None, :-1], None)[0][0], x[1:], reduction="none") for x in documents if len(x) > 1]
    for length, rows in ((4, 2), (9, 8)):
        scores = treadle.evaluate(
            model, loss, treadle.Segments(documents, length), batch_size=rows, state=state, device="cpu"
        )
        assert scores == pytest.approx({"loss": torch.cat(each).mean().item(), "targets": 54})
    data, watched = treadle.Segments(documents, 4, pad=True), parts()
    fit(model, loss, state, data, batch_size=2, steps=6, run=False)
    fit(*watched, data, batch_size=2, steps=6, run=False, validate=1, valid=treadle.Segments(documents, 3, limit=2))
    torch.testing.assert_close(model.state_dict(), watched[0].state_dict(), rtol=0, atol=0)
