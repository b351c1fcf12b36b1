"""`collate` and `drop_last` give a DataLoader's batches."""

import pytest
import torch
from reading import trained
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import treadle
from treadle.data.adapters import as_source

X = torch.arange(7)


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(range(7))


def read(data, **keywords):
    return list(as_source(data, **keywords).read(treadle.Reading(batch_size=3), 0, 0))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("data", [list(range(7)), Streamed(), TensorDataset(X)])
def test_samples_are_collated(data, drop_last):
    loader = DataLoader(data, 3, collate_fn=tuple, drop_last=drop_last)
    assert read(data, collate=tuple, drop_last=drop_last) == [(batch, len(batch)) for batch in loader]


def test_they_reach_the_parts_of_a_zip_that_can_take_them():
    found = read(treadle.Zip(X, list(range(7)), DataLoader(X, 2)), collate=sum, drop_last=True)
    assert [(a.tolist(), b, c.tolist()) for (a, b, c), _ in found] == [([0, 1, 2], 3, [0, 1]), ([3, 4, 5], 12, [2, 3])]


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        (X, {"collate": list}, "TensorDataset"),
        (DataLoader(X), {"collate": list}, "collate_fn"),
        (DataLoader(Streamed()), {"drop_last": True}, "DataLoader forms its own"),
        ([X], {"drop_last": True}, "in batches already"),
        ([X], {"collate": 3}, "must be a function"),
        (X[:2], {"drop_last": True}, "leaves no batch"),
    ],
)
def test_they_are_refused_where_they_cannot_apply(data, keywords, message):
    with pytest.raises(treadle.UsageError, match=message):
        read(data, **keywords)


@pytest.mark.parametrize("data", [list(range(7)), Streamed(), TensorDataset(X)])
def test_a_run_resumes_under_them_and_refuses_a_change(data):
    def go(stops, drop_last):
        keywords = {
            "collate": lambda samples: [int(sample[0] if type(sample) is tuple else sample) for sample in samples]
        }
        return trained(lambda: data, stops, show=list, batch_size=3, shuffle=False, drop_last=drop_last, **keywords)

    assert go([2, 3], True) == [[0, 1, 2], [3, 4, 5]] * 3
    with pytest.raises(treadle.Changed, match="drop_last"):
        go([1], False)


@pytest.mark.parametrize("data", [list(range(7)), Streamed(), TensorDataset(X)])
def test_they_are_described(data):
    settings = [{"collate": list}, {"collate": tuple}, {"collate": list, "drop_last": True}]
    assert len({str(as_source(data, **each).describe()) for each in settings}) == 3
