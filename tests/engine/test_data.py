"""Data as people bring it gives the batches that a plain loop would, before and after a resume."""

import random
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import assert_identical, interrupted, loss, net, signal_at, table, train
from torch import nn
from torch.testing import assert_close
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import treadle
from treadle.data.batches import to_device

X, Y = table(48)
ROWS = TensorDataset(X, Y)
NUMBERS = TensorDataset(torch.arange(48))
rng = np.random.default_rng(0)


def steps(data, run=False, **keywords):
    keywords = {"seed": 0, "device": "cpu"} | ({} if "steps" in keywords else {"epochs": 1}) | keywords
    with treadle.Loop(data, state={}, run=run, **keywords) as loop:
        return list(loop)


def batches(data, run=False, **keywords):
    return [step.batch for step in steps(data, run, **keywords)]


def rows(data, run=False, **keywords):
    return torch.cat([batch[0] for batch in batches(data, run, **keywords)]).tolist()


def stop(data, at=2, **keywords):
    with pytest.raises(SystemExit):
        train("run", data, hooks=signal_at(at), **keywords)


def log():
    return Path("run/log.txt").read_text()


class Samples(IterableDataset):
    def __iter__(self):
        return ((x + torch.randn(4), y) for x, y in ROWS)


@pytest.mark.parametrize("data", [list(zip(X, Y, strict=True)), [(X[0], 1)], Samples()])
def test_samples_are_not_taken_for_batches(data):
    with pytest.raises(treadle.UsageError, match=r"DataLoader\(data, batch_size=8\)"):
        train(False, data)


def test_keywords_that_an_iterable_cannot_follow_are_named():
    train("run", [table(6)], workers=1)
    assert log().count("batch_size does not cut it") == log().count("workers do not load it") == 1


def test_every_column_is_cut_by_the_same_rows():
    n = torch.arange(6)
    grid = np.arange(6)[:, None]

    class Matrix:
        shape, __getitem__ = grid.shape, grid.__getitem__

    class Series:
        shape, iloc, __getitem__ = (6,), np.arange(6), None

    data = ((n, n.to_sparse()), (tuple(range(6)), range(6), Matrix(), Series()), ["cat", "dog"])
    found = batches(data, batch_size=2)
    assert sorted(row for batch in found for row in batch[0][0].tolist()) == list(range(6))
    for (dense, sparse), others, classes in found:
        assert [np.ravel(field).tolist() for field in (sparse.to_dense(), *others)] == [dense.tolist()] * 5
        assert classes == ["cat", "dog"]
    with pytest.raises(treadle.UsageError, match="list in the data has 5 rows"):
        batches((n, list("abcde")), batch_size=2)


def test_indices_count_from_the_end_but_never_wrap():
    assert rows(Subset(NUMBERS, [-1, 2]), batch_size=2, shuffle=False) == [47, 2]
    with pytest.raises(IndexError):
        rows(Subset(NUMBERS, [47, 48]), batch_size=2)


def test_edits_of_the_data_are_seen_at_once():
    labels = torch.zeros(8)
    assert rows((labels,), batch_size=2, hooks=lambda step: labels.add_(1)) == [0, 0, 1, 1, 2, 2, 3, 3]
    subset = Subset(NUMBERS, [0, 1])

    def grow(step):
        subset.indices = [4, 5, 6]

    assert rows(subset, batch_size=2, epochs=2, shuffle=False, hooks=grow) == [0, 1, 4, 5, 6]


def test_data_may_be_learned():
    codes, expected, model = X.clone().requires_grad_(), X.clone().requires_grad_(), net()
    plain = torch.optim.SGD([expected], lr=1)
    for part in torch.arange(48).split(8):
        plain.zero_grad()
        loss(model, (expected[part], Y[part]))["loss"].backward()
        plain.step()
    keywords = {"model": model, "make_optimizer": lambda _: torch.optim.SGD([codes], lr=1), "state": {"codes": codes}}
    interrupted(lambda hook: train("run", (codes, Y), epochs=1, shuffle=False, hooks=hook, **keywords), [3])
    assert_close(codes, expected)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_iterable_may_fill_one_buffer_again(accumulate):
    def filling(buffer):
        for number in range(4):
            buffer[:] = number
            yield buffer

    for buffer in (torch.zeros(1), np.zeros(1)):
        assert np.ravel(batches(filling(buffer), accumulate=accumulate)).tolist() == [0, 1, 2, 3]


def test_a_batch_is_made_after_the_step_before_it():
    trained = []
    rollouts = (torch.tensor([len(trained)]) for _ in range(4))
    with treadle.Loop(rollouts, state={}, epochs=1, run=False, device="cpu") as loop:
        trained.extend(int(step.batch) for step in loop)
    assert trained == [0, 1, 2, 3]


def test_a_body_may_ask_whether_an_iterable_has_ended():
    def go(asks):
        with treadle.Loop(DataLoader(Samples(), 20), state={}, epochs=2, seed=0, run=False, device="cpu") as loop:
            return [(asks and step.ends_epoch, step.batch[0].sum().item(), torch.rand(()).item()) for step in loop]

    assert [ends for ends, *_ in go(True)] == [False, False, True] * 2
    assert [rest for _, *rest in go(True)] == [rest for _, *rest in go(False)]


class Curriculum:
    def __init__(self, sizes):
        self.sizes, self.size = sizes, sizes[0]

    def set_epoch(self, epoch):
        self.size = self.sizes[epoch]

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(range(self.size))


@pytest.mark.parametrize("sizes", [[8, 16, 24], [24, 16, 8]])
def test_a_sampler_may_change_its_length(sizes):
    found = rows(DataLoader(NUMBERS, 4, sampler=Curriculum(sizes)), "run", epochs=3)
    assert found == [row for size in sizes for row in range(size)]
    assert f"epoch 2 had 4 batches, not {sizes[0] // 4}" in log()


@pytest.mark.parametrize(
    ("bad", "collate"),
    [
        (-1, lambda items: torch.tensor([float(item) for item in items if item > 0])),
        (None, lambda items: torch.tensor([[float(item)] * 4 for item in items if item])),
    ],
)
def test_samples_that_a_collate_function_drops_do_not_count(bad, collate):
    loader = DataLoader([1, bad, bad, bad, 5, 5, 5, 5], 4, collate_fn=collate)
    assert treadle.evaluate(net(), lambda _, batch: batch.mean(), loader)["loss"] == pytest.approx(21 / 5)


def test_a_batch_with_time_first_counts_all_its_samples():
    loader = DataLoader(list(X[:, :2]), 5, collate_fn=partial(torch.stack, dim=1))
    assert [step.samples for step in steps(loader)] == [5] * 9 + [3]


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    (packed,) = to_device([nn.utils.rnn.pack_sequence([X[:3], X[:2]])], torch.device("meta"))
    assert packed.data.is_meta and packed.batch_sizes.tolist() == [2, 2, 1]


def test_data_on_another_device_is_brought_to_the_cpu():
    class Elsewhere(torch.Tensor):
        is_cpu = False

        def to(self, device):
            return self.as_subclass(torch.Tensor)

    data = [X.as_subclass(Elsewhere)]
    assert batches(data)[0].is_cpu
    assert treadle.evaluate(net(), lambda _, batch: {"here": float(batch.is_cpu)}, data) == {"here": 1}


class ByClass:
    """Shuffles each class's rows in place, as it is made and at each epoch."""

    def __init__(self, kind):
        self.rows = defaultdict(list)
        for label in range(3):
            self.rows[label] = kind(np.flatnonzero(Y.numpy() == label))
            np.random.shuffle(self.rows[label])

    def __iter__(self):
        for own in self.rows.values():
            np.random.shuffle(own)
        for first in range(0, 8, 2):
            yield [row for own in self.rows.values() for row in own[first : first + 2]]


class Shards(IterableDataset):
    def __init__(self, noise=0.1):
        self.files, self.noise, self.passes = [f"{number}.tar" for number in range(4)], noise, 0

    def __iter__(self):
        random.shuffle(self.files)
        self.passes += 1
        for name in self.files:
            yield from ((x + self.noise * self.passes, y) for x, y in zip(*table(8, int(name[0])), strict=True))


def jitter(x):
    return x + rng.random()


class Jittered:
    def __len__(self):
        return 32

    def __getitem__(self, row):
        return jitter(X[row]), Y[row]


class Drawn:
    def __iter__(self):
        return iter(rng.permutation(32).tolist())


REMEMBERING = {
    "lists by class": lambda: DataLoader(ROWS, batch_sampler=ByClass(list)),
    "arrays by class": lambda: DataLoader(ROWS, batch_sampler=ByClass(np.array)),
    "shards": lambda: DataLoader(Shards(), 8),
    "loader's generator": lambda: DataLoader(Samples(), 12, num_workers=1, generator=torch.Generator().manual_seed(0)),
    "global in a dataset": Jittered,
    "global in a sampler": lambda: DataLoader(ROWS, 8, sampler=Drawn()),
}


@pytest.mark.parametrize("same_objects", [False, True])
@pytest.mark.parametrize("kind", REMEMBERING)
def test_data_that_remembers_resumes(kind, same_objects):
    def make():
        rng.bit_generator.state = np.random.default_rng(next(generator_seeds)).bit_generator.state
        np.random.seed(next(shuffle_seeds))
        return REMEMBERING[kind]()

    def go(hook):
        return train("run", data.pop() if data and not same_objects else (data or [make()])[0], hooks=hook, **keywords)

    keywords = {"steps": 11, "save": 3}
    generator_seeds, shuffle_seeds = iter([0, 0, 1, 2, 3, 4]), iter([0, 0, 1, 2, 3, 4])
    straight, data = train("straight", make(), **keywords), [make()]
    assert_identical(straight, interrupted(go, [2, 4, -10]))
    assert "bit for bit" not in log()


def test_a_global_generator_draws_the_same_in_workers():
    assert rows(Jittered(), batch_size=8) == rows(Jittered(), batch_size=8, workers=1)


@pytest.mark.parametrize(
    ("sampler", "name"),
    [
        (lambda fold: SubsetRandomSampler(list(fold)), "indices"),
        (SubsetRandomSampler, "indices"),
        (lambda fold: WeightedRandomSampler([row in fold for row in range(48)], 24, replacement=False), "weights"),
    ],
)
def test_another_fold_is_refused_and_then_used(sampler, name):
    first, second = (DataLoader(NUMBERS, 8, sampler=sampler(fold)) for fold in (range(24), range(24, 48)))
    with pytest.raises(SystemExit):
        rows(first, "run", hooks=signal_at(2))
    with pytest.raises(treadle.Changed, match=f"data.sampler.{name}"):
        rows(second, "run")
    assert sorted(rows(second, "run", allow=["data"])) == list(range(24, 48))
    assert "epoch 1 starts again" in log()


def test_a_new_setting_of_an_iterable_is_used_and_named():
    stop(DataLoader(Shards(), 8), at=4)
    with pytest.raises(treadle.Changed, match=r"noise was 0.1 and is now 0.5"):
        train("run", DataLoader(Shards(noise=0.5), 8), steps=8)
    train("run", DataLoader(shards := Shards(noise=0.5), 8), steps=8, allow=["data"])
    assert (shards.noise, shards.passes) == (0.5, 2)
    assert "dataset.noise has changed" in log()


def test_weights_that_the_body_edits_still_reach_the_sampler():
    def go(run, hook=()):
        weights = torch.ones(48, dtype=torch.float64)
        loader = DataLoader(ROWS, 8, sampler=WeightedRandomSampler(weights, 16))
        hooks = [lambda step: step.ends_epoch and weights[step.epoch :: 3].mul_(9), hook or bool]
        return train(run, loader, steps=8, hooks=hooks)

    assert_identical(go("straight"), interrupted(partial(go, "run"), [3]))


def test_rows_that_cannot_be_saved_keep_their_labels():
    class Slices:
        def __init__(self):
            self.x, self.y = torch.arange(16)[:, None], torch.arange(16)

        def __iter__(self):
            order = torch.randperm(16)
            self.x, self.y = self.x[order], self.y[order]
            return zip(self.x.split(8), self.y.split(8), strict=True)

    found = interrupted(lambda hook: batches(Slices(), "run", epochs=2, hooks=hook), [2])
    assert [torch.equal(x[:, 0], y) for x, y in found] == [True, True]
    assert "changes its x, which is not saved" in log()


@pytest.mark.parametrize("wrap", [lambda sampler: sampler, lambda sampler: DataLoader(NUMBERS, batch_sampler=sampler)])
def test_data_that_cannot_be_played_again_is_named(wrap):
    class Unseeded:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(48).reshape(4, 12))

    interrupted(lambda hook: batches(wrap(Unseeded()), "run", hooks=hook), [2])
    assert "other batches when played again" in log()


def test_validating_leaves_a_shared_generator_alone():
    def go(validate):
        loader = partial(DataLoader, ROWS, 8, shuffle=True, generator=torch.Generator().manual_seed(0))
        return train(False, loader(), valid=loader(), validate=validate)[0].state_dict()

    assert_close(go(2), go(20), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_that_repeat_each_other_are_refused():
    class Unsharded(IterableDataset):
        def __iter__(self):
            return iter(ROWS)

    with pytest.raises(treadle.UsageError, match="same batches"):
        train(False, DataLoader(Unsharded(), 8, num_workers=2))


def test_persistent_workers_of_an_iterable_resume():
    def go(run, hook=()):
        return train(run, DataLoader(Samples(), 24, num_workers=1, persistent_workers=True), steps=4, hooks=hook)

    assert_identical(go("straight"), interrupted(partial(go, "run"), [3]))


@pytest.mark.parametrize(
    "change", [{"shuffle": False}, {"patience": 9}, {"validate": 4}, {"valid": table(9, seed=2)}], ids=min
)
def test_a_change_of_order_or_of_what_steers_is_refused(change):
    keywords = {"valid": table(9), "patience": 8, "validate": 2}
    stop(table(), **keywords)
    with pytest.raises(treadle.Changed, match=rf"training: {min(change)}\b"):
        train("run", **keywords | change)


def test_a_worker_hands_over_any_batch_as_it_made_it():
    def assorted(_):
        square = torch.arange(12.0).view(3, 4)
        small = [square, square.T, square[1], square[:0], square[0, 1], square[:1].T, square > 4, square.bfloat16()]
        return {"tensors": [*small, torch.arange(50_000)], "text": "a"}

    made, got = assorted(None), []
    loader = DataLoader(range(1), collate_fn=assorted, num_workers=1)
    treadle.evaluate(net(), lambda _, batch: got.append(batch) or treadle.Sum(1), loader)
    assert got[0].pop("text") == made.pop("text")
    assert_close(got[0], made, rtol=0, atol=0)
    assert [each.stride() for each in got[0]["tensors"]] == [each.stride() for each in made["tensors"]]


class Guessed:
    """A sampler whose end is found only by reading on."""

    def __iter__(self):
        return iter(range(50))


def test_what_a_hook_draws_does_not_depend_on_workers():
    def draws(workers):
        seen, loader = (
            [],
            DataLoader(Subset(Subset(TensorDataset(*table()), range(50)), range(50)), 8, sampler=Guessed()),
        )
        train(False, loader, workers=workers, steps=5, hooks=lambda _: seen.append((torch.rand(()), random.random())))
        return seen

    assert draws(0) == draws(1) and len({python for _, python in draws(0)}) == 5


@pytest.mark.parametrize("join", [list, tuple, lambda sets: dict(enumerate(sets))])
def test_several_data_sets_are_pointed_to_sets_and_zip(join):
    data = TensorDataset(*table())
    with pytest.raises(treadle.UsageError, match=r"treadle\.Sets.*treadle\.Zip"):
        train(False, valid=join([DataLoader(data), data]))


def test_pandas_alone_is_told_to_give_numbers():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1.0, 2.0], "b": [0, 1]})
    for data in (frame, (frame[["a"]], frame["b"]), {"x": frame}):
        with pytest.raises(treadle.UsageError, match="to_numpy"):
            train(False, data)
