"""The cases of test_sharded.py, which run on 4 ranks and then on 2, in one folder. Each leaves a file if it passes."""

import multiprocessing
import os
import shutil
import sys
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from harness import loss, signal_at, table, train, untimed
from stored import sharded as stored
from stored.folders import RUNS
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.testing import assert_close
from torchao.optim import AdamW8bit

import treadle
from treadle.engine.checkpoint import sharded as sharing
from treadle.runs import checkpoints

RANK, RANKS = 0, 1
KEYWORDS = {"steps": 6, "average": 0.5, "clip": 0.5, "valid": table(12), "validate": 2, "log": 1}


def net(seed=0, width=7):
    """No number of ranks divides its rows, the fourth rank has none of the last layer, and two weights are tied."""
    torch.manual_seed(seed)
    middle = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
    middle[2].weight = middle[0].weight
    return nn.Sequential(nn.Linear(4, width), middle, nn.Linear(width, 3))


def sharded(model, *shape, **keywords):
    mesh = init_device_mesh("cpu", shape or (RANKS,), mesh_dim_names=("copies", "shards")[-len(shape or "1") :])
    for part in (model[1], model):
        fully_shard(part, mesh=mesh, **keywords)
    return model


def go(run, model=None, **keywords):
    model, optimizer, run = train(run, model=sharded(net()) if model is None else model, **KEYWORDS | keywords)
    state = {
        (index, key): value for index, own in optimizer.state_dict()["state"].items() for key, value in own.items()
    }
    tensors = model.state_dict() | {str(key): value for key, value in state.items()}
    return {key: getattr(value, "full_tensor", value.clone)() for key, value in tensors.items()}, untimed(run)


def stopped(run, model=None, **keywords):
    with suppress(SystemExit):
        go(run, model, hooks=signal_at(3), **keywords)
    dist.barrier()


def on_first(work):
    dist.barrier()
    if not RANK:
        work()
    dist.barrier()


def assert_same(first, second):
    assert_close(first[0], second[0], rtol=0, atol=0)
    assert first[1] == second[1]


def the_same_ranks_give_the_same_bits():
    whole = go("whole")
    stopped("stopped")
    on_first(
        lambda: [shutil.copytree("stopped", name) for name in ("to 2", "to fork", "to 1", "to plain", "to columns")]
    )
    assert_same(go("stopped", sharded(net(seed=1))), whole)
    assert_same(go("whole", sharded(net(seed=1))), whole)  # it has finished
    go("extended", steps=3)
    assert_same(go("extended"), whole)
    if not RANK:
        torch.save(whole, "whole.pt")


def replicas_store_each_shard_once():
    stopped("hybrid", sharded(net(), 2, 2))
    assert {name.split("-")[1][:5] for name in os.listdir("hybrid/checkpoints/step-000000003") if "shard" in name} == {
        "00000",
        "00001",
    }
    assert_same(go("hybrid", sharded(net(), 2, 2)), go(False, sharded(net(), 2, 2)))


def other_ranks_and_layouts_continue():
    whole = torch.load("whole.pt")[0]
    assert_close(go("to 2")[0], whole)
    assert_close(go("to plain", net())[0], whole)
    columns = sharded(net(), shard_placement_fn=lambda weight: Shard(1) if weight.shape[1:] == (4,) else None)
    assert_close(go("to columns", columns)[0], whole)
    stopped("from plain", net())
    assert_close(go("from plain")[0], whole)


def init_and_load_give_each_rank_its_part():
    weights = treadle.open("whole").weights()
    loaded = treadle.open("whole").load(sharded(net(seed=1)))
    assert_close({key: value.full_tensor() for key, value in loaded.state_dict().items()}, weights, rtol=0, atol=0)
    expected = go(False, init=weights)
    for init in ("whole", treadle.open("whole").checkpoint(), loaded.state_dict()):
        assert_same(go(False, sharded(net(seed=1)), init=init), expected)


def a_sharded_run_is_forked():
    assert_close(go("fork", fork="to fork")[0], torch.load("whole.pt")[0])


def a_run_at_a_url_continues_from_it():
    url = Path("bucket").absolute().as_uri()
    with patch.dict(os.environ, TREADLE_CACHE=str(Path("machine").absolute())):
        stopped(url)
        on_first(lambda: shutil.rmtree("machine"))
        assert_same(go(url, sharded(net(seed=1))), go(False))


def a_damaged_shard_is_passed_over():
    stopped("damaged", save=2)
    shard = Path("damaged/checkpoints/step-000000003/state.shard-00001.safetensors")
    on_first(lambda: shard.write_bytes(shard.read_bytes()[:-1] + b"!"))
    assert_same(go("damaged", save=2), go(False))
    assert Path("damaged/checkpoints/damaged-step-000000003").is_dir()


def a_full_disk_on_one_rank_leaves_no_checkpoint():
    def store(path, content, original=checkpoints._store):
        if RANK == 1 and path.name.startswith("state.shard") and steps[-1] >= 4:
            raise OSError(28, "No space left on device")
        return original(path, content)

    steps = [0]
    with (
        patch.object(checkpoints, "_store", store),
        pytest.raises((OSError, RuntimeError), match=r"rank 1: .*No space"),
    ):
        go("full", valid=None, steps=4, save=2, hooks=lambda step: steps.append(step.number))
    dist.barrier()
    assert set(os.listdir("full/checkpoints")) <= {"step-000000002", ".start"}
    assert_same(go("full", valid=None), go(False, valid=None))


def frozen_shards_are_written_once():
    def model():
        model = net(width=1100)
        model[1].requires_grad_(False)
        return sharded(model)

    stopped("frozen", model(), save=2)
    name = f"model.frozen.shard-{RANK:05d}.safetensors"
    assert os.path.samefile(*(f"frozen/checkpoints/step-00000000{step}/{name}" for step in (2, 3)))
    assert_same(go("frozen", model()), go(False, model()))


def gradients_that_a_loop_keeps_are_saved():
    def by_hand(run, hooks=()):
        model = sharded(net())
        state = {"model": model, "optimizer": (optimizer := torch.optim.SGD(model.parameters(), 0.1))}
        with treadle.Loop(
            table(), state=state, batch_size=8, steps=6, seed=0, run=run, hooks=hooks, quiet=True
        ) as loop:
            for step in loop:
                loss(model, step.batch)["loss"].backward()
                if step.number % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
        return [each.full_tensor() for each in model.parameters()]

    with suppress(SystemExit):
        by_hand("by hand", signal_at(3))
    assert_close(by_hand("by hand"), by_hand(False), rtol=0, atol=0)


def a_folder_that_a_rank_cannot_see_is_refused():
    def exists(path, original=os.path.exists):
        return original(path) and not (RANK and "apart" in str(path))

    refused = pytest.raises(treadle.UsageError, match="rank 1 does not see")
    with patch.object(sharing, "SECONDS_TO_APPEAR", 0), patch("os.path.exists", exists), refused:
        go("apart")
    dist.barrier()
    assert not Path("apart").exists()


def tensor_parallelism_is_refused():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def parallel(mesh):
        model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3))
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})

    both = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    models = [parallel(init_device_mesh("cpu", (RANKS,))), fully_shard(parallel(both["tensor"]), mesh=both["data"])]
    for model in (*models, fully_shard(net(), mesh=both["data"])):
        with pytest.raises(treadle.UsageError, match=r"tensor.* parallelism"):
            go(False, model)
        with pytest.raises(treadle.UsageError, match=r"tensor.* parallelism"):
            treadle.evaluate(model, loss, table(), batch_size=8)


def from_pretrained_reads_a_sharded_run():
    def gpt():
        torch.manual_seed(0)
        return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1, n_positions=4))

    def lora():
        return peft.get_peft_model(gpt(), peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True))

    tokens = torch.randint(9, (32, 4), generator=torch.Generator().manual_seed(0))
    for make, read in (
        (gpt, hf.AutoModelForCausalLM.from_pretrained),
        (lora, lambda at: peft.PeftModel.from_pretrained(gpt(), at)),
    ):
        model = fully_shard(make(), mesh=init_device_mesh("cpu", (RANKS,)))
        keywords = {"loss": lambda model, x: model(x, labels=x).loss, "steps": 2, "average": 0.5}
        run = train(make.__name__, tokens, model=model, **keywords)[2]
        weights = {key: value.full_tensor() for key, value in model.state_dict().items()}
        assert_close(read(run.checkpoint()).state_dict(), weights, rtol=0, atol=0)
        assert_close(run.load(make()).state_dict(), weights, rtol=0, atol=0)


def eight_bit(run, model, **keywords):
    with torch.compiler.set_stance("force_eager"):  # it compiles its step
        model, optimizer, _ = train(run, model=model, make_optimizer=AdamW8bit, steps=6, **keywords)
    return [each.full_tensor() for each in model.parameters()], optimizer.state[model[1][0].weight]["exp_avg"]


def eight_bit_state_continues():
    with suppress(SystemExit):
        eight_bit("8 bits", sharded(net(width=128)), hooks=signal_at(3))
    on_first(lambda: shutil.copytree("8 bits", "8 bits to 2"))
    assert_close(
        eight_bit("8 bits", sharded(net(width=128)))[0], eight_bit(False, sharded(net(width=128)))[0], rtol=0, atol=0
    )


def eight_bit_state_is_sharded_again():
    weights, moment = eight_bit("8 bits to 2", sharded(net(width=128)))
    assert type(moment.to_local()).__name__ == "OptimState8bit"
    assert_close(weights, list(treadle.open("8 bits").load(net(width=128)).parameters()), rtol=0, atol=1e-3)


def stored_runs_of_each_format_continue():
    for name in ("sharded_1", "sharded_2", "sharded_3"):
        place = Path(f"{name} on {RANKS}")
        on_first(partial(shutil.copytree, RUNS / name, place / "run"))
        with chdir(place):
            assert_close(stored.trained(first=False), torch.load(RUNS / f"{name}.pt"))
            assert "from step 10" in Path("run/log.txt").read_text()


CASES = {
    4: [the_same_ranks_give_the_same_bits, replicas_store_each_shard_once, tensor_parallelism_is_refused],
    2: [other_ranks_and_layouts_continue, init_and_load_give_each_rank_its_part, a_damaged_shard_is_passed_over],
}
CASES[4] += [eight_bit_state_continues, stored_runs_of_each_format_continue]
CASES[2] += [frozen_shards_are_written_once, gradients_that_a_loop_keeps_are_saved, eight_bit_state_is_sharded_again]
CASES[2] += [from_pretrained_reads_a_sharded_run, a_folder_that_a_rank_cannot_see_is_refused]
CASES[2] += [a_sharded_run_is_forked, a_run_at_a_url_continues_from_it]
CASES[2] += [stored_runs_of_each_format_continue, a_full_disk_on_one_rank_leaves_no_checkpoint]


def as_rank(rank, ranks):
    global RANK, RANKS
    RANK, RANKS = rank, ranks
    store = Path(f"store-{ranks}").absolute().as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    for case in CASES[ranks]:
        if case.__name__ in sys.argv or not sys.argv[1:]:
            case()
            Path(f"{case.__name__}.{rank}-of-{ranks}").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    for size in CASES:  # forked, so that the libraries are imported once
        processes = [multiprocessing.get_context("fork").Process(target=as_rank, args=(r, size)) for r in range(size)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
