"""A batch of any class or shape is counted, copied, split and moved as its samples are."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Barrier

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.testing import assert_close
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

import treadle
from treadle.data.adapters import as_source
from treadle.data.batches import clone_batch, fingerprint, split_batch, to_device

META = torch.device("meta")
SEQUENCES = [torch.arange(2.0 + row % 3) + row for row in range(11)]


class Bag:
    def __init__(self, x, names=()):
        self.x, self.names = x, names


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


@dataclass
class Masked:
    y: torch.Tensor

    def __post_init__(self):
        self.x = self.y + 0


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(SEQUENCES)


class Relaying(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return iter(self.loader)


def counts(data, **keywords):
    with treadle.Loop(data, state={}, epochs=1, run=False, device="cpu", seed=0, **keywords) as loop:
        return [step.samples for step in loop]


LAYOUTS = {
    "time first": pad_sequence,
    "packed in a row": lambda samples: {"ids": torch.cat(samples)[None]},
    "flat": torch.cat,
    "pictures": lambda samples: [sample.expand(3, 2, -1) for sample in samples],
    "pairs of pictures": lambda samples: ([sample.expand(3, 2, -1) for sample in samples],) * 2,
    "a packed sequence": partial(pack_sequence, enforce_sorted=False),
    "an object": lambda samples: Bag(pad_sequence(samples)),
    "text": lambda samples: "a",
}
LOADERS = {
    "map-style": partial(DataLoader, SEQUENCES),
    "stream": partial(DataLoader, Streamed()),
    "subclass": partial(Relaying, SEQUENCES),
    "wrapper": lambda *size, **keywords: Wrapper(DataLoader(SEQUENCES, *size, **keywords)),
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_loaders_batch_counts_the_samples_collated(layout, loader):
    assert counts(LOADERS[loader](8, collate_fn=LAYOUTS[layout])) == [8, 3]


@pytest.mark.parametrize("loader", ["map-style", "stream"])
def test_samples_packed_into_fewer_rows_all_count(loader):
    assert counts(LOADERS[loader](8, collate_fn=lambda samples: torch.cat(samples * 2).view(2, -1))) == [8, 3]


@pytest.mark.parametrize("loader", ["subclass", "wrapper"])
def test_dropped_samples_show_through_a_loader_that_is_relayed(loader):
    def collate(samples):
        return torch.stack([sample[0] for sample in samples if len(sample) < 4])

    assert counts(LOADERS[loader](8, collate_fn=collate)) == [6, 2]


def test_the_count_comes_from_a_streams_worker():
    assert counts(DataLoader(Streamed(), 8, collate_fn=pad_sequence, num_workers=1)) == [8, 3]


def test_a_sampler_of_batches_counts_its_rows():
    class TimeFirst:
        def __getitem__(self, rows):
            return torch.zeros(2, len(rows))

    assert counts(DataLoader(TimeFirst(), None, sampler=BatchSampler(range(11), 8, drop_last=False))) == [8, 3]


@pytest.mark.parametrize("loader", ["map-style", "stream"])
@pytest.mark.parametrize("join", [partial(pad_sequence, batch_first=True), list, LAYOUTS["pairs of pictures"]])
def test_dropped_samples_do_not_count(loader, join):
    def collate(samples):
        return join([sample for sample in samples if len(sample) < 4])

    assert counts(LOADERS[loader](8, collate_fn=collate)) == [6, 2]


def test_counting_leaves_the_collate_function_as_a_plain_loop_does():
    class Packer:
        def __init__(self):
            self.calls, self.rng = 0, np.random.default_rng(0)

        def __call__(self, samples):
            self.calls += 1
            return torch.cat(samples)[None] + self.rng.random()

    ours, plain = Packer(), Packer()
    counts(DataLoader(Streamed(), 4, collate_fn=ours))
    list(DataLoader(Streamed(), 4, collate_fn=plain))
    assert (ours.calls, ours.rng.random()) == (plain.calls, plain.rng.random())


def test_lists_of_pictures_that_no_loader_counted_are_not_guessed():
    assert counts([LAYOUTS["pairs of pictures"](SEQUENCES[:5])]) == [None]


@pytest.mark.parametrize("kind", [Bag, Slotted, Masked])
def test_an_object_is_compared_copied_and_moved_by_its_tensors(kind):
    batch = kind(torch.zeros(2))
    copied, before = clone_batch({"inner": batch})["inner"], fingerprint(batch)
    moved = to_device([batch], META)[0]
    batch.x += 1
    assert fingerprint(copied) == before != fingerprint(batch)
    assert type(moved) is kind and moved.x.is_meta and batch.x.is_cpu


def test_a_class_that_moves_itself_in_place_leaves_the_original():
    class Moving(Bag):
        def to(self, device):
            self.x = self.x.to(device)

    batch = Moving(torch.zeros(2), names=torch.ones(2))
    moved = to_device(batch, META)
    assert moved.x.is_meta and moved.names.is_cpu and batch.x.is_cpu


def test_a_later_batch_on_another_device_is_moved():
    class Elsewhere(torch.Tensor):
        is_cpu = False

        def to(self, device):
            return self.as_subclass(torch.Tensor)

    data = [torch.ones(2), torch.ones(2).as_subclass(Elsewhere)]
    with treadle.Loop(data, state={}, epochs=1, run=False, device="cpu") as loop:
        assert [step.batch.is_cpu for step in loop] == [True, True]


def test_pieces_are_nearly_equal_views():
    x = torch.arange(20).view(10, 2)
    batch = {"x": x, "array": x.numpy(), "words": list("abcdefghij"), "bag": Bag(x), "scale": torch.tensor(2)}
    pieces, sizes = zip(*split_batch(batch, 10, 4), strict=True)
    assert sizes == (4, 3, 3) and pieces[1]["x"].data_ptr() == x[4].data_ptr()
    assert ["".join(piece["words"]) for piece in pieces] == ["abcd", "efg", "hij"]
    assert all(piece["scale"] == 2 for piece in pieces)
    assert_close(torch.cat([piece["bag"].x for piece in pieces]), x)
    assert_close(np.concatenate([piece["array"] for piece in pieces]), x.numpy())


def test_two_fields_are_not_taken_for_two_samples():
    x, y = torch.arange(4).view(2, 2), torch.arange(2)
    assert_close(split_batch([x, y], 2, 1), [([x[:1], y[:1]], 1), ([x[1:], y[1:]], 1)])
    pictures, targets = (torch.zeros(3, 4, 4), torch.ones(3, 5, 5)), ({"boxes": x}, {"boxes": x[:1]})
    assert_close(split_batch((pictures, targets), 2, 1)[1][0], (pictures[1:], targets[1:]))


@pytest.mark.parametrize(
    "batch",
    [
        (torch.zeros(5, 3), torch.zeros(3)),
        {"ids": torch.zeros(1, 9)},
        {"pictures": [torch.zeros(3, 2, 2)] * 3},
        pack_sequence([torch.zeros(2)] * 3),
        Bag(torch.zeros(3), torch.zeros(4)),
        "text",
    ],
)
def test_a_batch_without_a_sure_sample_axis_is_not_split(batch):
    with pytest.raises(treadle.UsageError, match="cannot be split"):
        split_batch(batch, 3, 2)


def on_two_ranks(read):
    """Each rank's batches, with threads for ranks."""
    barrier, posted = Barrier(2, timeout=20), [None, None]

    def rank(number):
        def gather(value):
            posted[number] = value
            barrier.wait()
            values = list(posted)
            barrier.wait()
            return values

        reading = treadle.Reading(rank=number, ranks=2, gather=gather, training=True, say=lambda _: None)
        return list(as_source(read(number)).read(reading, 0, 0))

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(rank, range(2)))


def test_ranks_share_the_lists_of_a_common_stream_too():
    first, second = on_two_ranks(lambda _: [{"x": torch.arange(4), "words": list("abcd")}])
    assert [(batch["x"].tolist(), batch["words"], n) for batch, n in first + second] == [
        ([0, 1], ["a", "b"], 2),
        ([2, 3], ["c", "d"], 2),
    ]


def test_streams_that_only_begin_alike_are_not_split_later():
    found = on_two_ranks(lambda rank: [Bag(torch.zeros(4)), Bag(torch.full((4,), rank))])
    assert [[batch.x.tolist() for batch, _ in own] for own in found] == [[[0, 0], [0] * 4], [[0, 0], [1] * 4]]


def test_a_sampler_that_shards_by_itself_loses_no_sample():
    found = on_two_ranks(lambda rank: DataLoader(range(8), 2, sampler=range(rank, 8, 2)))
    assert sorted(row for own in found for batch, _ in own for row in batch.tolist()) == list(range(8))


def test_a_mean_over_packed_batches_weighs_each_sample_once():
    def collate(samples):
        return {"ids": torch.cat(samples)[None], "mean": torch.stack([sample[0] for sample in samples]).mean()}

    scores = treadle.evaluate(
        nn.Identity(), lambda _, batch: batch["mean"], DataLoader(Streamed(), 8, collate_fn=collate)
    )
    assert scores["loss"] == pytest.approx(5)
