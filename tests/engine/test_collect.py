"""`Collect`, and the limit on validation's batches."""

from itertools import count

import numpy as np
import pytest
import torch
from harness import assert_identical, interrupted, loss, net, signal_at, table, train
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import treadle
from treadle import Collect


def collected(values, data, **keywords):
    """What `then` is given."""
    got = []
    treadle.evaluate(
        net(), lambda _, b: {"x": Collect(*values(b), then=lambda *v: got.append(v) or 0)}, data, **keywords
    )
    (values,) = got
    return values


@given(st.lists(st.integers(1, 4), min_size=1, max_size=30), st.integers(1, 7))
def test_every_sample_comes_once_and_in_order(lengths, size):
    def values(rows):
        padded = pad_sequence([torch.ones(lengths[row]) for row in rows], batch_first=True)
        texts = tuple(f"text {row}" for row in rows)
        return rows[:, None].squeeze(), rows.numpy(), padded, texts, {"half": rows.bfloat16(), "texts": texts}

    order = list(range(len(lengths)))
    rows, array, padded, texts, named = collected(values, torch.tensor(order), batch_size=size)
    assert rows.tolist() == array.tolist() == named["half"].numpy().tolist() == order
    assert [row.sum() for row in padded] == lengths
    assert texts == named["texts"] == [f"text {row}" for row in order]


def test_values_that_are_later_changed_in_place_are_kept_as_they_were():
    tensor, array, words = torch.zeros(1), np.zeros(1), [""]

    def values(batch):
        tensor[0] = array[0] = batch.item()
        words[0] = str(batch.item())
        return tensor, array, words

    got = collected(values, DataLoader(range(3)))
    assert [list(each) for each in got] == [[0, 1, 2], [0, 1, 2], ["0", "1", "2"]]


def with_order(model, batch):
    def summary(x, texts):
        if len(x) < 20:
            raise ValueError("too few")  # as at a save, in the middle of a row
        return {"moment": (x.double() * torch.arange(len(x))).sum(), "texts": len(texts)}

    return loss(model, batch) | {"seen": Collect(batch[0][:, 0], ["a"] * len(batch[0]), then=summary)}


@pytest.mark.parametrize("keywords", [{}, {"batch_size": 4, "accumulate": 2}, {"micro_batch_size": 3}])
def test_training_and_validation_see_their_samples_in_order_across_a_resume(keywords):
    data, keywords = table(48), keywords | {"loss": with_order, "shuffle": False, "steps": 6, "valid": table(21, 1)}
    whole = train("whole", data, model=net(), **keywords)
    resumed = interrupted(lambda hook: train("cut", data, model=net(), hooks=hook, **keywords), [1, 5])
    assert_identical(whole, resumed)
    found = [row["train/seen/moment"] for row in whole[2].history] + [whole[2].metrics["valid/seen/moment"]]
    wanted = [sum(i * v for i, v in enumerate(x[:, 0].tolist())) for x in (*data[0].split(24), table(21, 1)[0])]
    assert found == pytest.approx(wanted, rel=1e-12)
    assert whole[2].metrics["valid/seen/texts"] == 21


def test_a_run_that_ends_where_it_was_stopped_still_has_its_value():
    keywords = {"loss": with_order, "shuffle": False, "log": 100}
    with pytest.raises(SystemExit):
        train("cut", hooks=signal_at(4), **keywords)
    assert train("cut", steps=4, **keywords)[2].metrics["train/seen/texts"] == 32


def test_faults_are_named():
    with pytest.raises(treadle.UsageError, match="not a object"):
        Collect([object()], then=len)
    with pytest.raises(treadle.UsageError, match="values and a function"):
        Collect(then=len)
    with pytest.raises(treadle.UsageError, match=r"(?s)must return a number.*not a range.*'bleu'"):
        treadle.evaluate(net(), lambda _, x: {"bleu": Collect(x, then=lambda x: range(2))}, torch.ones(2))


def test_validation_reads_only_so_many_batches_of_each_set():
    class Endless:
        def __iter__(self):
            return (table(8, seed) for seed in count())

    valid = treadle.Sets(rows=table(50, 1), stream=Endless())
    model, _, run = train("run", valid=valid, valid_batches=2, best="min:valid/rows/loss")
    starts = {
        "rows": [each[:16] for each in table(50, 1)],
        "stream": map(torch.cat, zip(table(8), table(8, 1), strict=True)),
    }
    for name, batch in starts.items():
        assert run.metrics[f"valid/{name}/loss"] == pytest.approx(loss(model.eval(), batch)["loss"].item())


def test_another_limit_is_a_change_after_which_the_best_starts_afresh():
    train("run", valid=table(50, 1), valid_batches=1, steps=14)
    with pytest.raises(treadle.Changed, match="valid_batches was 1 and is now unset"):
        train("run", valid=table(50, 1), steps=15)
    run = train("run", valid=table(50, 1), steps=15, allow="valid_batches")[2]
    assert run.best["min:valid/loss"]["step"] == 15
    with pytest.raises(treadle.UsageError, match="valid_batches must be a whole number"):
        train(False, valid=table(), valid_batches=0.5)
    with pytest.raises(treadle.UsageError, match="use `valid_batches=`"):
        train(False, limit_val_batches=2)
