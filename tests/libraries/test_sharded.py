"""Sharded checkpoints under FSDP2, with gloo on loopback."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from harness import train
from libraries import on_shards
from libraries.on_shards import CASES, go, net
from safetensors.torch import load_file
from stored import sharded as stored
from stored.folders import RUNS, unpack
from torch.testing import assert_close

import treadle

pytestmark = pytest.mark.xdist_group("sharded")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, on_shards.__file__], cwd=folder, env=os.environ | settings, check=True, timeout=600)
    return folder


@pytest.mark.parametrize(("ranks", "case"), [(ranks, case.__name__) for ranks in CASES for case in CASES[ranks]])
def test_on_each_rank(folder, ranks, case):
    assert len(list(folder.glob(f"{case}.*-of-{ranks}"))) == ranks


def test_sharding_gives_the_weights_and_state_of_one_process(folder):
    assert_close(torch.load(folder / "whole.pt")[0], go(False, net())[0])


def test_each_rank_stores_its_own_rows(folder):
    checkpoint, weight = treadle.open(folder / "whole").checkpoint(), torch.load(folder / "whole.pt")[0]["0.weight"]
    for rank, rows in enumerate(weight.chunk(4)):
        assert torch.equal(load_file(checkpoint / f"model.weights.shard-{rank:05d}.safetensors")["0.weight"], rows)
    assert not (checkpoint / "model.safetensors").exists()


def test_one_process_reads_exports_and_continues(folder):
    run, whole = treadle.open(folder / "whole"), torch.load(folder / "whole.pt")[0]
    model, plain = run.load(net(seed=1)), train("plain", model=net(), **on_shards.KEYWORDS)[2]
    assert_close(model.state_dict(), {key: whole[key] for key in model.state_dict()}, rtol=0, atol=0)
    assert_close(run.weights("best", raw=True), plain.weights("best", raw=True))
    assert_close(load_file(treadle.export(model, None, "model.safetensors")), model.state_dict())
    assert_close(go(folder / "to 1", net(seed=1))[0], whole)


def test_a_lost_shard_is_named(folder):
    shutil.copytree(folder / "whole", "run")
    os.remove("run/checkpoints/step-000000006/model.weights.shard-00002.safetensors")
    with pytest.raises(treadle.UsageError, match=r"shard-00002\.safetensors is missing"):
        treadle.open("run").weights(6)


@pytest.mark.parametrize("name", ["sharded_1", "sharded_2", "sharded_3"])
def test_a_stored_sharded_run_continues_in_one_process(name):
    unpack(name)
    assert_close(stored.trained(first=False), torch.load(RUNS / f"{name}.pt"))
