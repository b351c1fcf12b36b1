"""Ranks under torchrun, in one launch."""

import json

import pytest
from gpu.devices import python, two_gpus
from gpu.on_ranks import CASES, RANKS

pytestmark = pytest.mark.xdist_group("gpu ranks")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, python("gpu.on_ranks", ranks=RANKS, folder=folder).returncode


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_on_ranks(launch, case):
    for rank in range(RANKS):
        failure = dict(map(json.loads, (launch[0] / f"rank-{rank}.jsonl").read_text().splitlines()))[case]
        assert failure is None, failure


@two_gpus
def test_a_rank_that_ends_alone_does_not_wait_for_the_others(launch):
    folder, code = launch
    assert code and not list(folder.glob("destroyed-*"))
