"""Data is told its epoch wherever `set_epoch` sits, and edits of it show at the next batch."""

import multiprocessing
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import interrupted
from reading import trained
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

import treadle


class Told:
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch


class Rows(Told, Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, row):
        return self.epoch


class Items(Told, IterableDataset):
    def __iter__(self):
        return iter([self.epoch] * 4)


class Collator(Told):
    def __call__(self, samples):
        return torch.tensor([self.epoch] * len(samples))


class Sampler(Told):
    def __iter__(self):
        return iter([self.epoch] * 4)


class BatchSampler(Told):
    def __iter__(self):
        return iter([[self.epoch] * 2] * 2)


class Loader(DataLoader):
    def set_epoch(self, epoch):
        self.dataset[:] = [epoch] * 4


class Wrapper:
    def __init__(self, inner):
        self.parts = {"inner": inner}

    def __len__(self):
        return 4

    def __getitem__(self, row):
        return self.parts["inner"][row]


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
PLACES = {
    "dataset": Rows,
    "wrapped": lambda: Wrapper(Subset(ConcatDataset([Rows() for _ in range(70)]), [0, 9, 100, 279])),
    "persistent workers": lambda: DataLoader(Subset(Rows(), range(4)), 2, **PERSISTENT),
    "collate": lambda: DataLoader(range(4), 2, collate_fn=Collator().__call__, **PERSISTENT),
    "sampler": lambda: DataLoader(range(4), 2, sampler=Sampler()),
    "batch sampler": lambda: DataLoader(range(4), batch_sampler=BatchSampler()),
    "loader": lambda: Loader([-1] * 4, 2),
    "stream": lambda: DataLoader(ChainDataset([Items()]), 2, **PERSISTENT),
    "stream's collate": lambda: DataLoader(Items(), 2, collate_fn=Collator()),
}


@pytest.mark.parametrize("place", PLACES)
def test_the_epoch_is_set_on_resume_too(place):
    assert trained(PLACES[place], [3], batch_size=2) == [[epoch] * 2 for epoch in (0, 0, 1, 1, 2, 2)]


def test_a_wrapper_that_passes_on_another_epoch_is_obeyed():
    class Doubling(Wrapper):
        def set_epoch(self, epoch):
            self.parts["inner"].set_epoch(2 * epoch)

    assert trained(lambda: Doubling(Rows()), batch_size=4) == [[0] * 4, [2] * 4, [4] * 4]


def test_validation_leaves_the_epoch_of_a_shared_dataset():
    rows = Rows()
    keywords = {"valid": Subset(rows, [3]), "score": lambda batch: batch.float().mean(), "validate": 1}
    assert trained(lambda: Subset(rows, [0, 1]), batch_size=1, **keywords) == [[0], [0], [1], [1], [2], [2]]


def test_validation_leaves_the_epoch_of_a_shared_collate_function():
    make = partial(DataLoader, Items(), 2, collate_fn=Collator())
    keywords = {"valid": DataLoader(Items(), 2, **make.keywords), "score": lambda batch: batch.float().mean()}
    assert trained(make, validate=1, **keywords) == [[epoch] * 2 for epoch in (0, 0, 1, 1, 2, 2)]


def test_a_dataset_may_grow_in_set_epoch():
    class Growing(Rows):
        def __len__(self):
            return max(1, self.epoch + 1)

    assert trained(Growing, [2], batch_size=1) == [[0], [1], [1], [2], [2], [2]]


def test_a_position_is_loaded_after_the_set_epoch_that_resets_it():
    class Resetting:
        def set_epoch(self, epoch):
            self.epoch, self.position = epoch, 0

        def __iter__(self):
            while self.position < 2:
                self.position += 1
                yield torch.tensor([self.epoch, self.position])

        def state_dict(self):
            return {"position": getattr(self, "position", 0)}

        def load_state_dict(self, state):
            self.position = state["position"]

    assert trained(Resetting, [3, 4]) == [[epoch, position] for epoch in range(3) for position in (1, 2)]


def test_persistent_workers_keep_what_their_dataset_counts_and_draws():
    class Counting(IterableDataset):
        passes = 0

        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __iter__(self):
            yield from self.rng.permutation(4) + 10 * self.passes
            self.passes += 1

    def make():
        return DataLoader(Counting(), 2, **PERSISTENT)

    loader = make()
    assert trained(make, [3, 4]) == [batch.tolist() for _ in range(3) for batch in loader]


def test_spawned_workers_are_told_the_epoch():
    def make():
        return DataLoader(Subset(Rows(), range(4)), 4, multiprocessing_context="spawn", **PERSISTENT)

    assert trained(make) == [[0] * 4, [1] * 4, [2] * 4]


@pytest.mark.parametrize("kind", ["array", "list", "data", "shared"])
def test_any_edit_shows_at_the_next_batch(kind):
    array, tensor, labels = np.zeros(4), torch.zeros(4), [0] * 4
    column = {"array": array, "list": labels, "data": tensor, "shared": torch.from_numpy(array)}[kind]
    seen = []
    with treadle.Loop((column, torch.zeros(4)), state={}, batch_size=1, epochs=1, run=False, device="cpu") as loop:
        for step in loop:
            seen.append(int(step.batch[0][0]))
            array[:] = labels[:] = [step.number] * 4
            tensor.data += 1
    assert seen == [0, 1, 2, 3]


def test_a_dataset_that_only_the_code_names_is_told():
    def make():
        rows = Rows()

        class Outer:
            def __len__(self):
                return 4

            def __getitem__(self, row):
                return rows[row]

        return Outer()

    assert trained(make, [2], batch_size=4) == [[0] * 4, [1] * 4, [2] * 4]


def test_persistent_workers_inside_an_iterable_are_told():
    class Relay:
        def __init__(self):
            self.loaders = {"a": DataLoader(Rows(), 4, **PERSISTENT)}

        def __iter__(self):
            yield from self.loaders["a"]

    before = multiprocessing.active_children()
    assert trained(Relay) == [[0] * 4, [1] * 4, [2] * 4]
    assert multiprocessing.active_children() == before


def told_by_the_program(kind, wrap, tell, stops=()):
    def go(hook):
        part, state = kind(), {"seen": []}
        options = {"batch_size": 2, "epochs": 3, "run": "run", "device": "cpu", "quiet": True}
        with treadle.Loop(wrap(part), state=state, hooks=hook, **options) as loop:
            for step in loop:
                state["seen"].append(int(step.batch[0]))
                tell(part, step)
        return state["seen"]

    return interrupted(go, stops)


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        (Rows, Wrapper),
        (Rows, lambda rows: DataLoader(rows, 2, **PERSISTENT)),
        (Items, lambda items: DataLoader(items, 2)),
        (Sampler, lambda sampler: DataLoader(range(99), 2, sampler=sampler)),
    ],
)
def test_the_programs_own_calls_stand(kind, wrap):
    def tell(part, step):
        if step.number == 2:
            part.set_epoch(epoch=10)

    before = kind.set_epoch
    assert told_by_the_program(kind, wrap, tell, [2, 3, 5]) == [0, 0, 10, 10, 10, 10]
    assert kind.set_epoch is before


def test_a_call_that_repeats_the_epoch_does_not_freeze_it():
    assert told_by_the_program(Rows, Wrapper, lambda rows, step: rows.set_epoch(step.epoch - 1)) == [0, 0, 1, 1, 2, 2]


def test_a_set_epoch_that_takes_more_is_left_to_the_program():
    class Curriculum(Rows):
        def set_epoch(self, epoch, total):
            self.epoch = total - epoch

    def tell(rows, step):
        if step.ends_epoch:
            rows.set_epoch(step.epoch, 9)

    found = told_by_the_program(Curriculum, lambda rows: DataLoader(rows, 2, **PERSISTENT), tell, [3])
    assert found == [-1, -1, 8, 8, 7, 7]
    assert "Curriculum.set_epoch takes more than an epoch" in Path("run/log.txt").read_text()


def test_an_epoch_given_before_the_run_is_kept_but_not_one_that_a_run_left():
    rows = Rows()
    rows.set_epoch(7)
    assert trained(lambda: rows, batch_size=4) == [[7] * 4, [1] * 4, [2] * 4]
    assert trained(lambda: rows, batch_size=4) == [[0] * 4, [1] * 4, [2] * 4]


def test_a_finished_run_goes_on_with_the_programs_last_call():
    seen = []
    for epochs in (1, 2):
        rows = Rows()
        with treadle.Loop(rows, state={}, batch_size=4, epochs=epochs, run="run", quiet=True) as loop:
            for step in loop:
                seen.append(int(step.batch[0]))
                rows.set_epoch(10)
    assert seen == [0, 10]
