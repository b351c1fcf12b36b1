"""One, two and three ranks under torchrun, with gloo on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from engine.on_ranks import sequences
from harness import loss, net, table
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import treadle
from treadle.cli import main
from treadle.data.base import Reading

pytestmark = pytest.mark.xdist_group("ranks")


def torchrun(folder, ranks, *cases, restarts=0):
    flags = ["--nproc-per-node", str(ranks), "--max-restarts", str(restarts), "--local-addr", "127.0.0.1"]
    flags += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "torch.distributed.run", *flags, Path(__file__).with_name("on_ranks.py"), *cases]
    subprocess.run(command, cwd=folder, env=environment, check=True, timeout=400)
    return [torch.load(folder / f"results-{ranks}-{rank}.pt") for rank in range(ranks)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def results(folder):
    """By the number of ranks, each rank's results."""
    return {ranks: torchrun(folder, ranks) for ranks in (2, 1, 3)}


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    "case", ["plain", "accumulated", "compiled", "overlapped", "sharded", "by_hand", "branches", "tokens"]
)
def test_ranks_give_the_weights_rates_and_values_of_one(results, case, ranks):
    weights, history = results[1][0][case]
    assert_close(results[ranks][0][case][0], weights)
    assert results[ranks][0][case][1] == [pytest.approx(row, rel=1e-5) for row in history]
    for other in results[ranks][1:]:
        assert_close(other[case], results[ranks][0][case], rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_compiled_runs_stayed_compiled(results, folder, ranks):
    log = (folder / f"compiled{ranks}" / "log.txt").read_text()
    assert "compiled from step 2" in log and "eager" not in log


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("case", ["tokens", "tokens_accumulated"])
def test_each_target_weighs_the_same(results, case, ranks):
    (x, y, mask), model = sequences(), net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for rows in (slice(0, 2), slice(4, 5)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows])[mask[rows]], y[rows][mask[rows]]).backward()
        optimizer.step()
    assert_close(results[ranks][0][case][0], model.state_dict())


def test_rates_depend_on_neither_ranks_nor_accumulation(results):
    histories = [results[ranks][0][case][1] for ranks in (1, 2) for case in ("plain", "accumulated")]
    (rates,) = {tuple(row["train/lr"] for row in history) for history in histories}
    assert len(rates) == 20 and rates[0] < max(rates) > rates[-1]


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_sharded_run_resumes_and_saves_in_the_same_format(results, folder, ranks):
    assert_close(results[ranks][0]["sharded_resumed"], results[ranks][0]["sharded"], rtol=0, atol=0)
    assert_close(treadle.open(folder / f"sharded{ranks}").load(net()).state_dict(), results[1][0]["plain"][0])


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_each_sample_is_scored_once_and_predicted_in_order(results, ranks):
    for result in results[ranks]:
        for rows, scores, predictions in zip((11, 1), *result["scored"], strict=True):
            assert scores["samples"] == rows
            assert scores["loss"] == pytest.approx(loss(net(), table(rows))["loss"].item())
            assert_close(predictions, net()(table(rows)[0]))


@pytest.mark.parametrize("ranks", [2, 3])
def test_nothing_is_padded_or_repeated(results, ranks):
    assert sorted(torch.cat([result["distributed_sampler"] for result in results[ranks]]).tolist()) == list(range(11))


@pytest.mark.parametrize("ranks", [2, 3])
def test_draws_differ_everywhere_and_repeat_with_any_workers(results, ranks):
    first, *others = map(torch.cat, zip(*(result["draws"] for result in results[ranks]), strict=True))
    assert len(first.unique()) == 2 * 12 * 3
    assert_close(others, [first] * 3, rtol=0, atol=0)


@given(st.integers(1, 12), st.integers(0, 12), st.integers(1, 5))
def test_shares_are_exact_fit_in_memory_and_suit_batch_norm(rows, short_by, ranks):
    size = rows + short_by
    shares = [Reading(batch_size=size, training=True, rank=r, ranks=ranks).share(range(rows)) for r in range(ranks)]
    assert [row for mine, counted in shares for row in mine[:counted]] == list(range(rows))
    assert all(1 <= len(mine) <= max(3, -(-size // ranks)) for mine, _ in shares)
    if size >= 2 * ranks and rows > 1:
        assert all(len(mine) > 1 for mine, _ in shares)


def test_a_signal_to_one_rank_stops_both_at_one_checkpoint(results):
    assert [result["moved"][1:4] for result in results[2]] == [(2, "stopped", [2])] * 2


@pytest.mark.parametrize("ranks", [2, 3])
def test_any_error_of_rank_0_reaches_all_ranks_and_the_step_is_saved(results, ranks):
    assert all(result["refused"][0].endswith("the server is full") for result in results[ranks])
    assert results[ranks][0]["refused"][1] == [3]


def test_a_run_moves_from_two_ranks_to_one_to_three(results):
    rows = torch.cat([result["moved"][0] for ranks in (2, 1, 3) for result in results[ranks]])
    assert sorted(rows.tolist()) == list(range(50))
    assert results[3][0]["moved"][4] == {"train/samples": 50}


def test_uneven_streams_train_to_the_shortest_and_validate_in_full(results):
    assert [result["streams"][:2] for result in results[2]] == [(5, 13)] * 2
    assert "Batches left, by rank: 0, 3" in results[2][0]["streams"][2]


def test_torchruns_restart_continues_bit_for_bit(tmp_path):
    for result in torchrun(tmp_path, 2, "killed", restarts=2):
        assert_close(*result["killed"], rtol=0, atol=0)
    assert (tmp_path / "errors").read_text() == "rank 1 failed: KeyError: 'a bad row'"


def test_a_recipe_takes_ranks_and_says_a_mistake_once(capfd):
    words = ["classify", "--ranks", "2", "--steps", "2", "--batch-size", "16", "--device", "cpu", "--run", "run"]
    assert main(words) == 0
    assert treadle.open("run").status == "finished" and "test/accuracy" in treadle.open("run").metrics
    assert capfd.readouterr().out.count("Plan: 2 ranks") == 1
    assert main([*words, "--seed", "1"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert "--allow seed" in line
