"""Replay buffers come back as they were, and what cannot be saved is named as the program names it."""

import io
import random
import threading
import zipfile
from collections import defaultdict, deque, namedtuple
from copy import deepcopy
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from harness import interrupted, train
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle.runs.plain import decode, encode

Pair = namedtuple("Pair", ["first", "second"])
Move = Enum("Move", ["LEFT", "RIGHT"])


@dataclass(frozen=True)
class Record:
    first: Any
    second: Any


@dataclass(slots=True)
class Slotted:
    first: Any
    second: Any


LEAVES = [
    lambda n: None,
    lambda n: n % 2 == 0,
    lambda n: -n,
    lambda n: 2**63 + n,
    lambda n: [n / 7, -0.0, float("nan")][n % 3],
    lambda n: "é\0\ud800"[: n % 4],
    lambda n: b"\xff" * (1 + n % 3),
    lambda n: Move(1 + n % 2),
    lambda n: Path(str(n)),
    lambda n: np.float32(n),
    lambda n: np.array(n, ">i2"),
    lambda n: np.full((2, n % 2), n, np.uint8),
    lambda n: np.arange(n, n + 6.0).reshape(2, 3).T,
    lambda n: torch.tensor(n),
    lambda n: torch.full((n % 2, 2), n, dtype=torch.bfloat16),
    lambda n: torch.arange(n, n + 6.0).view(2, 3).T,
    lambda n: torch.ones(2, requires_grad=True),
    lambda n: (),
    lambda n: {},
]
JOINS = [Pair, Record, Slotted, lambda *both: both, lambda *both: [*both], lambda a, b: {"a": a, "b": b}]


def joined(join, first, second):
    return lambda n: join(first(n), second(n))


def either(first, second):
    return lambda n: first(n) if n % 3 else second(n)


MAKERS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.builds(joined, st.sampled_from(JOINS), inner, inner) | st.builds(either, inner, inner),
    max_leaves=6,
)


def spelt_out(value):
    """Equal only for equal types, layouts and values."""
    if isinstance(value, torch.Tensor):
        return "tensor", value.dtype, value.shape, value.stride(), value.requires_grad, value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, Record | Slotted):
        return type(value), spelt_out([value.first, value.second])
    if isinstance(value, list | tuple | deque | dict):
        items = value.items() if isinstance(value, dict) else value
        return type(value), getattr(value, "maxlen", None), [*map(spelt_out, items)]
    return type(value), repr(value)


def assert_comes_back(value):
    torch.save(encode(value, "state", lambda path, tensor: tensor.detach().clone()), file := io.BytesIO())
    back = decode(torch.load(io.BytesIO(file.getvalue()), weights_only=True), torch.device("cpu"))
    assert spelt_out(back) == spelt_out(value)


@given(MAKERS, st.sampled_from([list, tuple, lambda items: deque(items, 500)]))
def test_any_long_sequence_comes_back_exactly(make, container):
    assert_comes_back(container(map(make, range(200))))


def test_each_kind_of_item_comes_back_exactly():
    assert_comes_back([[*map(make, range(200))] for make in LEAVES])
    assert_comes_back([[(k, np.full(2, n)) for k in range(n % 30)] for n in range(70)])
    assert_comes_back({(n, "a"): np.full(2, n) for n in range(1000)})


def transition():
    return Pair(np.random.rand(4), {"reward": torch.rand(()), "next": None if random.random() < 0.1 else np.ones(2)})


@pytest.mark.parametrize("kind", [list, deque, dict])
def test_a_buffer_continues_in_place_and_is_stored_in_few_pieces(kind):
    def go(run, hook=()):
        buffer = defaultdict(lambda: None) if kind is dict else kind()
        with treadle.Loop(state={"buffer": buffer}, steps=4, seed=0, run=run, hooks=hook, quiet=True) as loop:
            for step in loop:
                new = [tuple(transition()) for _ in range(400)]
                buffer.update(enumerate(new, len(buffer))) if kind is dict else buffer.extend(new)
                buffer[step.number][0][:] = 0
        return buffer

    assert spelt_out(interrupted(lambda hook: go("cut", hook), [1, 3])) == spelt_out(go("whole"))
    assert len(zipfile.ZipFile("cut/checkpoints/step-000000004/state.pt").namelist()) < 40


def test_a_long_list_of_parts_is_still_restored_in_place():
    def go(run, hook=()):
        generators = [np.random.default_rng(seed) for seed in range(1000)]
        last = generators[-1]
        train(run, state={"generators": generators}, steps=2, hooks=[lambda step: last.random(), *hook])
        return last.random()

    assert interrupted(lambda hook: go("cut", [hook]), [1]) == np.random.default_rng(999).random(3)[2]


class Env:
    def __deepcopy__(self, memo):
        return Env()


class Agent:
    def state_dict(self):
        return deepcopy({"memory": [Pair(1, Env())]})


@pytest.mark.parametrize(
    ("state", "said"),
    [
        ({"env": Env()}, 'state["env"] is a Env'),
        ({"envs": {"train": [1, Record(0, threading.Lock())]}}, 'state["envs"]["train"][1].second is a lock'),
        ({"agent": Agent()}, 'state["agent"].state_dict()["memory"][0].second is a Env'),
        ({"rows": [(0, np.array([None]))] * 100}, 'state["rows"][0][1] is an array of object'),
        ({"rows": [0, torch.nn.Linear(1, 1), *range(1000)]}, 'state["rows"][1] is a Linear'),
    ],
)
def test_what_cannot_be_saved_is_named_as_it_was_written(state, said):
    with pytest.raises(treadle.UsageError) as caught:
        train("run", state=state)
    assert str(caught.value).startswith(f"{said}, which cannot be saved")


def test_so_is_what_a_hook_cannot_save():
    class Stopper(Agent):
        def __call__(self, step): ...

        def load_state_dict(self, state): ...

    with pytest.raises(treadle.UsageError, match=r'^Stopper.state_dict\(\)\["memory"\]\[0\].second is a Env'):
        train("run", hooks=Stopper())


@pytest.mark.parametrize("size", [20, 1000])
@pytest.mark.parametrize("then", ["stays", "grows", "shrinks"])
def test_what_a_long_container_held_on_entry_is_restored_in_place(size, then):
    def go(run, hook=()):
        bank, counts, notes = torch.zeros(size, 2), np.zeros((size, 2)), [[] for _ in range(size)]
        state = {"views": [*bank], "rows": {n: (counts[n], {"notes": notes[n]}, n) for n in range(size)}}
        replaced = state["views"][1]
        with treadle.Loop(state=state, steps=4, run=run, hooks=hook, quiet=True, device="cpu") as loop:
            for step in loop:
                bank[0] += 1
                counts[2] += 1
                notes[3].append(step.number)
                state["views"][1] = state["views"][1] + 1
                if then == "grows":
                    state["views"] += [torch.ones(2)] * 1000
                    state["rows"] |= {(step.number, n): (np.ones(2), {}, n) for n in range(1000)}
                elif then == "shrinks":
                    del state["views"][5:]
        return bank, counts, notes, replaced, state

    resumed = interrupted(lambda hook: go("cut", hook), [1, 3])
    assert spelt_out(resumed) == spelt_out(go("whole"))
    assert resumed[0][0].tolist() == resumed[1][2].tolist() == [4, 4] and resumed[2][3] == [1, 2, 3, 4]


def test_a_table_of_tables_keeps_its_factories():
    def go(run, hook=()):
        table = defaultdict(lambda: defaultdict(lambda: 0.5))
        with treadle.Loop(state={"table": table}, steps=2, run=run, hooks=hook, quiet=True) as loop:
            for step in loop:
                for position in range(1000):
                    table[position][step.number] += 1
        return table

    assert interrupted(lambda hook: go("cut", hook), [1])[999] == {1: 1.5, 2: 1.5}


def test_episodes_are_stored_in_few_pieces():
    train("run", steps=1, state={"episodes": [[tuple(transition()) for _ in range(20 + n)] for n in range(70)]})
    assert len(zipfile.ZipFile("run/checkpoints/step-000000001/state.pt").namelist()) < 40


def test_a_module_may_hold_a_buffer_of_named_tuples():
    def go(run, hook=()):
        model = torch.nn.Linear(4, 3)
        model.memory = deque([Pair(np.zeros(2), 0)] * 2, maxlen=2)
        remember = lambda step: model.memory.append(Pair(model.memory[0].first + 1, step.number))  # noqa: E731
        train(run, model=model, steps=4, hooks=[remember, *hook])
        return model.memory

    assert spelt_out(interrupted(lambda hook: go("cut", [hook]), [2])) == spelt_out(go("whole"))
