"""Hugging Face datasets, torchdata, webdataset and PyTorch Geometric give a hand loop's batches, across a stop too."""

import random
from functools import partial
from pathlib import Path

import pytest
import torch
from reading import trained
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import treadle
from treadle.data.batches import clone_batch, split_batch, to_device

datasets = pytest.importorskip("datasets")
wds = pytest.importorskip("webdataset")
pyg = pytest.importorskip("torch_geometric")
StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")
STOPS = [4, 6, 8]
"""An epoch has 6 batches."""
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def ids(batch):
    return [int(each) for each in batch["id"]]


def by_hand(loader, told=None, show=ids):
    found = []
    for epoch in range(3):
        if told is not None:
            told.set_epoch(epoch)
        found += map(show, loader)
    return found


def counts(data):
    with treadle.Loop(data, state={}, epochs=1, run=False, device="cpu") as loop:
        return [step.samples for step in loop]


def assert_quiet():
    assert "bit for bit" not in Path("run/log.txt").read_text()


def table(rows=range(24)):
    return datasets.Dataset.from_dict({"id": list(rows)}).with_format("torch")


def test_a_hugging_face_dataset():
    assert trained(table, STOPS, show=ids, batch_size=4, shuffle=False) == by_hand(DataLoader(table(), 4))
    with pytest.raises(treadle.Changed, match=r"id.rows 16-23"):
        trained(partial(table, [*range(23), 0]), STOPS, show=ids, batch_size=4, shuffle=False)


def test_a_hugging_face_dataset_may_come_from_another_path():
    def load(folder):
        Path(folder).mkdir()
        table().to_json(f"{folder}/rows.json")
        return datasets.Dataset.from_json(f"{folder}/rows.json", cache_dir=folder)

    folders = iter("ab")
    assert len(trained(lambda: load(next(folders)), [2], show=ids, batch_size=4)) == 18


STREAMS = {
    "loader": lambda data: DataLoader(data, 4),
    "persistent loader": lambda data: DataLoader(data, 4, **PERSISTENT),
    "stateful loader": lambda data: StatefulDataLoader(data, 4),
    "persistent stateful loader": lambda data: StatefulDataLoader(data, 4, **PERSISTENT),
    "batched": lambda data: data.batch(4),
}


@pytest.mark.parametrize("buffer", [0, 5])
@pytest.mark.parametrize("kind", STREAMS)
def test_a_hugging_face_stream(kind, buffer):
    def stream():
        data = table().to_iterable_dataset(num_shards=6)
        return data.shuffle(seed=1, buffer_size=buffer, max_buffer_input_shards=1) if buffer else data

    next(iter(stream()))  # its lazy imports happen here, and not in each worker
    loader = STREAMS[kind](data := stream())
    expected = by_hand(loader, loader if kind == "batched" else data)
    assert expected[:6] != expected[6:12]
    assert trained(lambda: STREAMS[kind](stream()), STOPS, show=ids) == expected
    assert_quiet()


def test_a_resumed_stream_serves_a_later_run_in_full():
    stream = table().to_iterable_dataset().batch(4)
    assert trained(lambda: stream, [2], show=ids, epochs=1) == trained(lambda: stream, show=ids, epochs=1)


class Noisy:
    fetched = 0

    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return 24

    def __getitem__(self, row):
        Noisy.fetched += 1
        return {"id": row + self.noise * 100 * random.randrange(99)}


def test_a_stateful_loader_resumes_without_fetching_a_trained_sample(monkeypatch):
    def make():
        torch.manual_seed(0)
        return StatefulDataLoader(Noisy(0), 4, shuffle=True)

    expected = by_hand(make())
    monkeypatch.setattr(Noisy, "fetched", 0)
    assert trained(make, STOPS, show=ids) == expected
    assert Noisy.fetched == 3 * 24 + 2 * 4  # a stop within an epoch has read one batch ahead


@pytest.mark.parametrize("generator", [False, True])
def test_a_stateful_loaders_workers_draw_the_same_after_a_stop(generator):
    def make():
        torch.manual_seed(0)
        own = torch.Generator().manual_seed(0) if generator else None
        return StatefulDataLoader(Noisy(1), 4, shuffle=True, generator=own, **PERSISTENT)

    assert trained(make, STOPS, show=ids) == trained(make, show=ids)


@pytest.fixture
def shards():
    for shard in range(6):
        with wds.TarWriter(f"{shard}.tar") as writer:
            for row in range(4 * shard, 4 * shard + 4):
                writer.write({"__key__": str(row), "id": str(row)})
    return [f"{shard}.tar" for shard in range(6)]


def samples(shards, **keywords):
    return wds.WebDataset(shards, **keywords).map(lambda sample: {"id": int(sample["id"])})


@pytest.mark.parametrize(
    "load",
    [
        lambda data: data.batched(4),
        lambda data: wds.WebLoader(data.batched(4), batch_size=None, **PERSISTENT),
        lambda data: wds.WebLoader(data, batch_size=4),
    ],
)
def test_a_webdataset(shards, load):
    def make():
        return load(samples(shards, shardshuffle=6, detshuffle=True, seed=3))

    expected = by_hand(make())
    assert expected[:6] != expected[6:12]
    assert trained(make, STOPS, show=ids) == expected
    assert_quiet()


def test_a_webdataset_without_seeds_resumes_whole_epochs(shards):
    found = trained(lambda: samples(shards, shardshuffle=6).shuffle(9).batched(4), STOPS, show=ids)
    epochs = [[row for batch in found[first : first + 6] for row in batch] for first in (0, 6, 12)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(24))] * 3 and epochs[0] != epochs[1]
    assert_quiet()


def test_time_first_batches_of_streams_count_their_samples(shards):
    def collate(items):
        return torch.zeros(2, len(items))

    data = samples(shards, shardshuffle=False)
    for loader in (
        wds.WebLoader(data, batch_size=9, collate_fn=collate).map(lambda batch: batch + 1),
        wds.WebLoader(data.batched(9, collate), batch_size=None, num_workers=1),
        StatefulDataLoader(data, 9, collate_fn=collate),
    ):
        assert counts(loader) == [9, 9, 6]


def graphs():
    edges = torch.tensor([[0, 1], [1, 0]])
    return [pyg.data.Data(x=torch.ones(2 + row % 3, 1), edge_index=edges, id=torch.tensor([row])) for row in range(22)]


def test_graphs_are_counted_and_resumed():
    def make():
        return pyg.loader.DataLoader(graphs(), 4)

    assert trained(make, STOPS, show=ids) == by_hand(make())
    for data in (make(), list(make())):
        scores = treadle.evaluate(nn.Identity(), lambda _, batch: batch.id.float().mean(), data)
        assert scores["loss"] == pytest.approx(10.5)
    changed = graphs()
    changed[9].x[0] = 2
    with pytest.raises(treadle.Changed, match="rows 8-15"):
        trained(lambda: pyg.loader.DataLoader(changed, 4), STOPS, show=ids)


def test_graphs_are_copied_split_and_moved():
    collate = partial(pyg.data.Batch.from_data_list, follow_batch=["x"])
    batch = collate(graphs()[:5])
    (_, _), (second, size) = split_batch(batch, 5, 3)
    assert size == 2
    assert_close(second.to_dict(), collate(graphs()[3:5]).to_dict())
    copied = clone_batch(batch)
    assert to_device(batch, torch.device("meta")).x.is_meta
    batch.x.zero_()
    assert copied[4].x.tolist() == [[1]] * 3


def test_a_loader_that_finishes_its_batches_in_its_iterator():
    class Sampler(pyg.sampler.BaseSampler):
        sample_from_edges = None

        def sample_from_nodes(self, index):
            none = torch.zeros(0, dtype=torch.long)
            nodes = torch.cat([index.node, index.node + 22])
            return pyg.sampler.SamplerOutput(nodes, none, none, None, metadata=(index.input_id, None))

    def make():
        graph = pyg.data.Data(id=torch.arange(44), edge_index=torch.zeros(2, 0, dtype=torch.long), num_nodes=44)
        return pyg.loader.NodeLoader(graph, Sampler(), torch.arange(22), batch_size=4, filter_per_worker=False)

    assert trained(make, STOPS, show=ids) == by_hand(make())
    assert counts(make()) == [4] * 5 + [2]
