"""The speed matrix compares like with like. Nothing here is timed."""

from dataclasses import replace

import pytest

from bench.matrix import peers
from bench.matrix.table import TABLES, row_of
from bench.matrix.turns import Outcome, Runner

CELLS = {name: cell for table in TABLES.values() for name, cell in table.items()}
QUICK = [name for name in CELLS if name.endswith("small") and not name.startswith("bert")]


def warmed_up(contender, cell, folder):
    folder.mkdir()
    turns = iter([cell.call == "resume", False])
    return Runner(cell, folder, "cpu", turns.__next__, float).run(contender)


@pytest.mark.parametrize("name", QUICK)
def test_treadle_and_the_hand_loop_do_the_same_work(name, tmp_path):
    cell = replace(CELLS[name], epoch=4, save=CELLS[name].save and 4)
    ours, theirs = (warmed_up(each, cell, tmp_path / each.__name__) for each in (peers.with_treadle, peers.by_hand))
    assert ours.loss != ours.first_loss and ours.agrees_with(theirs)


def test_other_work_is_noticed(tmp_path):
    cell = replace(CELLS["mlp-small"], epoch=4)
    plain = warmed_up(peers.by_hand, cell, tmp_path / "plain")
    assert not plain.agrees_with(warmed_up(peers.by_hand, replace(cell, accumulate=2), tmp_path / "other"))


def test_each_missed_target_is_named():
    def misses(**given):
        outcomes = {name: Outcome(turns=[micros / 1e6], memory=memory) for name, (micros, memory) in given.items()}
        return row_of("mlp-small", outcomes, [])[-1]

    others = {"hand": (100, 100), "Ignite": (102, 1), "Lightning": (500, 1), "JAX": (104, 1)}
    assert misses(eager=(101, 109), compiled=(50, 1), **others) == ""
    assert misses(eager=(106, 111), compiled=(53, 1), **others) == "hand, peer, memory, 2x, JAX"
