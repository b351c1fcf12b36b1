"""A run under FSDP2, stored once in each format. Its code is compared on resume, so leave it as it is.

    PYTHONPATH=RELEASE/src:tests torchrun --standalone --nproc-per-node 2 -m stored.sharded FORMAT

stores runs/sharded_FORMAT, and the weights with which the same release ends it. tests/libraries continues them.
"""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from stored.folders import RUNS
from stored.programs import fit
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def net():
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3))


def trained(first):
    torch.manual_seed(0)
    model = net()
    for part in (model[0], model) if dist.is_initialized() else ():
        fully_shard(part, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    fit(first, model, clip=1.0, average=0.5)
    return {key: getattr(value, "full_tensor", value.clone)() for key, value in model.state_dict().items()}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    target = RUNS / f"sharded_{sys.argv[1]}"
    with suppress(SystemExit):
        trained(first=True)
    if dist.get_rank() == 0:
        record = json.loads(Path("run/run.json").read_text())
        assert record["format"] == int(sys.argv[1])
        record["provenance"] |= {"command": ["train.py"], "host": "host", "pid": 1, "git": None}
        Path("run/run.json").write_text(json.dumps(record, indent=1))
        shutil.copytree("run", target, ignore=shutil.ignore_patterns("log.txt", ".lock*", "*.html"))
    weights = trained(first=False)
    if dist.get_rank() == 0:
        torch.save(weights, f"{target}.pt")
    dist.destroy_process_group()
