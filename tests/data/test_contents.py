"""A run refuses other data, and takes its own again."""

import tarfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

import treadle


class Rows(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return 0


class Items(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter([0, 0])


class Record:
    def __init__(self, value):
        self.value = value


def run(data, body=lambda: None, **keywords):
    with treadle.Loop(
        data, state={}, batch_size=100, epochs=1, run="run", device="cpu", quiet=True, **keywords
    ) as loop:
        for _ in loop:
            body()


def mapped(x):
    np.save("x.npy", x.numpy())
    return np.load("x.npy", mmap_mode="r")


HOLDERS = {
    "tensor": lambda x: x,
    "strided": lambda x: {"x": x.expand(2, -1).T},
    "sparse": lambda x: x.to_sparse(),
    "memory map": mapped,
    "list column": lambda x: (torch.zeros(1000), [str(value) for value in x.tolist()]),
    "list with gaps": lambda x: (torch.zeros(1000), [None, *x[1:].tolist()]),
    "batches": lambda x: [Record(part) for part in x.split(100)],
    "dataset": Rows,
    "dataset's list": lambda x: Rows([{"path": f"/data/{value}.png"} for value in x.tolist()]),
    "dataset's dict": lambda x: Rows(dict(enumerate(x.tolist()))),
    "dataset's objects": lambda x: Rows([Record(value) for value in x]),
    "dataset's pictures": lambda x: Rows([Image.new("F", (1, 1), value) for value in x.tolist()]),
    "dataset's text": lambda x: Rows(str(x.tolist())),
    "dataset's table": lambda x: Rows(pytest.importorskip("pandas").DataFrame({"x": x.numpy()})),
    "wrapped": lambda x: DataLoader(Subset(ConcatDataset([Rows(part) for part in x.split(10)]), range(9)), 3),
    "stream": lambda x: DataLoader(Items(x), 2),
    "zip": lambda x: treadle.Zip(torch.zeros(100), Rows(x)),
    "segments": lambda x: treadle.Segments(x, 500, batch_size=1),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_one_changed_row_is_refused(holder):
    x = torch.arange(1000.0)
    run(HOLDERS[holder](x))
    run(HOLDERS[holder](x.clone()))
    x[101] = -1
    with pytest.raises(treadle.Changed, match=r"data.*contents"):
        run(HOLDERS[holder](x))


def test_the_refusal_names_the_column_and_the_rows():
    x, y = torch.zeros(512), torch.zeros(512)
    run((x, y))
    y[100] = 1
    with pytest.raises(treadle.Changed, match=r"column 1.rows 96-127"):
        run((x, y))


def test_another_collate_function_is_refused():
    run(DataLoader(range(4), 2, collate_fn=list))
    with pytest.raises(treadle.Changed, match=r"collate.*list.*tuple"):
        run(DataLoader(range(4), 2, collate_fn=tuple))


def test_an_edit_of_a_streams_collate_function_is_refused():
    run(DataLoader(Items(()), 2, collate_fn=lambda samples: torch.tensor(samples) + 1))
    with pytest.raises(treadle.Changed, match="was edited"):
        run(DataLoader(Items(()), 2, collate_fn=lambda samples: torch.tensor(samples) - 1))


def test_data_that_cannot_be_hashed_still_trains():
    class Closed(dict):
        def values(self):
            raise OSError

    run(Rows([Closed(a=1)] * 99))
    assert "not compared" in Path("run/run.json").read_text()


def test_a_finished_run_fetches_no_sample():
    class Counting(Rows):
        fetched = 0

        def __getitem__(self, row):
            self.fetched += 1
            return 0

    for expected in (2, 0):
        run(data := Counting([1, 2]))
        assert data.fetched == expected


@pytest.mark.parametrize("kind", [str, Path])
def test_files_may_move(kind):
    for folder in ("/tmp/first try", "/scratch/zoë/copy"):
        run(Rows([(kind(f"{folder}/{row}.png"), row) for row in range(9)]))


@pytest.mark.parametrize("same_object", [False, True])
def test_what_fills_during_a_run_is_no_change(same_object):
    class Remembering(Rows):
        def __init__(self):
            self.rows, self.loaded, self.slots, self.journal, self.cache = range(9), {}, [None] * 9, [], {}

        def __getitem__(self, row):
            self.loaded[row] = self.slots[row] = self.cache[row] = torch.rand(1)
            self.journal.append(row)
            return 0

    first = Remembering()
    run(first)
    second = first if same_object else Remembering()
    second.cache[0] = torch.rand(1)
    run(second)


@pytest.mark.parametrize("same_object", [False, True])
def test_what_the_run_edits_is_no_change_but_a_later_edit_is(same_object):
    labels = torch.zeros(300)
    run(labels, lambda: labels.add_(torch.rand(300)))
    again = labels if same_object else torch.zeros(300)
    run(again)
    again[7] += 1
    with pytest.raises(treadle.Changed):
        run(again)


def test_the_folders_that_name_classes_are_compared():
    def files(root, names):
        return Rows([f"{root}/{names[row // 100]}/{row}.png" for row in range(200)])

    run(files("/data", ["cat", "dog"]))
    run(files("/scratch/copy", ["cat", "dog"]))
    with pytest.raises(treadle.Changed, match="folders"):
        run(files("/data", ["dog", "cat"]))


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("suffix", ["txt", "tar"])
def test_files_are_known_by_what_they_hold(suffix, absolute):
    def files(root, text):
        (root := Path(root).absolute() if absolute else Path(root)).mkdir()
        (root / "0.txt").write_text(text)
        with tarfile.open(root / "0.tar", "w") as archive:
            archive.add(root / "0.txt", "0.txt", filter=lambda member: member.replace(mtime=time.time(), deep=False))
        return Rows([root / f"0.{suffix}"])

    run(files("first", "a"))
    run(files("copy", "a"))
    with pytest.raises(treadle.Changed, match="sampled file"):
        run(files("other", "b"))


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_an_iterables_indices_may_be_shuffled_but_not_its_labels(kind):
    run(DataLoader(Items((kind([0, 1, 2, 3]), kind([0, 0, 1, 1]))), 100))
    run(DataLoader(Items((kind([3, 1, 0, 2]), kind([0, 0, 1, 1]))), 100))
    with pytest.raises(treadle.Changed, match="column 1"):
        run(DataLoader(Items((kind([0, 1, 2, 3]), kind([1, 0, 1, 0]))), 100))


SAMPLERS = {
    "list": lambda rows: {"sampler": rows.tolist()},
    "own": lambda rows: {"sampler": Holding(rows)},
    "batches": lambda rows: {"batch_sampler": rows.reshape(2, 4).tolist()},
    "own batches": lambda rows: {"batch_sampler": Holding(list(rows.reshape(2, 4)))},
}


class Holding:
    def __init__(self, rows):
        self.rows, self.seed = rows, time.time_ns()

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_another_fold_is_refused_but_not_another_shuffle(sampler):
    def fold(rows):
        with treadle.Loop(DataLoader(range(16), **SAMPLERS[sampler](rows)), state={}, epochs=1, run="run") as loop:
            list(loop)

    fold(np.arange(8))
    fold(np.array([7, 0, 6, 1, 5, 2, 4, 3]))
    with pytest.raises(treadle.Changed, match="sampler"):
        fold(np.arange(8, 16))


def test_a_look_at_a_sample_before_the_run_is_no_change():
    class Lazy(Rows):
        def __getitem__(self, row):
            self.loaded[row] = self.slots[row] = row
            return row

    for row in (1, 2):
        data = Lazy(range(4))
        data.loaded, data.slots = {}, [None] * 4
        data[row]
        run(data)


ROWS = {
    "pairs": lambda values: list(zip(torch.zeros(len(values), 2), torch.tensor(values), strict=True)),
    "ragged": lambda values: [np.full((1, 1 + row % 3), value) for row, value in enumerate(values)],
    "tokens": lambda values: [{"ids": [value] * (1 + row % 3)} for row, value in enumerate(values)],
    "mixed": lambda values: [Record({str(value)} if row % 2 else value) for row, value in enumerate(values)],
}


@pytest.mark.parametrize("kind", ROWS)
def test_one_changed_row_among_many_is_refused(kind):
    values = [0] * 21_000
    run(Subset(Rows(ROWS[kind](values)), [0]))
    run(Subset(Rows(ROWS[kind](values)), [0]))
    values[12_345] = 1
    with pytest.raises(treadle.Changed, match="rows 11817-13129"):
        run(Subset(Rows(ROWS[kind](values)), [0]))


def test_a_row_that_the_run_replaces_in_a_long_list_is_no_change():
    rows = [0] * 21_000
    for _ in range(2):
        run(Subset(Rows(rows), [0]), lambda: rows.__setitem__(12_345, 1))


def test_rows_that_hold_themselves_are_compared():
    def circle(value):
        rows = [value]
        rows += [rows, rows]
        return Rows(rows)

    run(circle(1))
    with pytest.raises(treadle.Changed):
        run(circle(2))


def test_nothing_is_hashed_without_a_run_folder():
    class Watched(dict):
        def values(self):
            read.append(True)
            return super().values()

    read, data = [], Rows([[[Watched(a=1)] * 99]] * 99)
    with treadle.Loop(data, state={}, batch_size=99, epochs=1, run=False, quiet=True) as loop:
        list(loop)
    assert not read
    run(data)
    assert read
