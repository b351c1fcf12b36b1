"""The program that test_daily_libraries.py starts on two ranks."""

import shutil

import torch
from harness import net, table, train
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import treadle


def on_two_ranks(sharded):
    saved = []

    class Listener:
        def after_save(self, step, folder):
            saved.append(treadle.open(folder.parents[1]).weights(step.number))

    def go(run, **keywords):
        model = net()
        if sharded:
            fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        train(f"{run}-{sharded}", model=model, valid=table(16), hooks=Listener(), keep="all", **keywords)
        return {key: value.full_tensor() if sharded else value for key, value in model.state_dict().items()}

    assert_close(go("dry", dry_run=True), net().state_dict(), rtol=0, atol=0)
    go("parent", steps=3, clip=1.0)
    parent = go("parent", restart=True)
    assert_close(go("fork", fork=f"parent-{sharded}/checkpoints/step-000000007"), parent, rtol=0, atol=0)
    assert_close(saved[-1], parent, rtol=0, atol=0)
    if torch.distributed.get_rank() == 0:
        shutil.copytree(f"parent-{sharded}/checkpoints/step-000000014", f"fork-{sharded}/lone")
    torch.distributed.barrier()
    assert_close(go("fork-False/of-lone", fork=f"fork-{sharded}/lone"), parent, rtol=0, atol=0)


if __name__ == "__main__":
    on_two_ranks(sharded=False)
    on_two_ranks(sharded=True)
