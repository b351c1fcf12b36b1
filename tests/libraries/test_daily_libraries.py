"""Hydra's configs, Lightning's checkpoints and callbacks, and forks on several ranks."""

import argparse
import enum
import os
import subprocess
import sys
from collections import OrderedDict, defaultdict, namedtuple
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from harness import net, table, train
from torch.testing import assert_close

import treadle

Pair = namedtuple("Pair", "a b")


class Kind(enum.Enum):
    ONE = 1


class Items(list):
    pass


class Marks:
    """Unpickling it makes a folder."""

    def __reduce__(self):
        return os.mkdir, ("marked",)


class Module(lightning.LightningModule):
    def __init__(self, settings, attributes=("model",)):
        super().__init__()
        self.save_hyperparameters(logger=False)
        for seed, name in enumerate(attributes, 5):
            setattr(self, name, net(noisy=True, seed=seed))
        self.criterion = torch.nn.CrossEntropyLoss(torch.ones(3))

    def forward(self, x):
        return getattr(self, self.hparams.attributes[0])(x)

    def training_step(self, batch):
        return self.criterion(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def lightning_checkpoint(*attributes):
    settings = [argparse.Namespace(a=Path("b")), Kind.ONE, Items([1]), Pair(1, 2), np.arange(3), {1}, Marks()]
    settings += [defaultdict(list, a=[]), partial(max, 1), torch.nn.Linear(1, 1), torch.optim.Adam, torch.float16]
    module = Module(None, attributes)
    trainer = lightning.Trainer(max_steps=2, barebones=True, accelerator="cpu")
    trainer.fit(module, torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*table()), 10))
    module.hparams.settings = settings
    trainer.save_checkpoint("last.ckpt")
    return module


def initial(state, init="last.ckpt"):
    with treadle.Loop(state=state, steps=1, run=False, init=init, quiet=True):
        return {name: module.state_dict() for name, module in state.items()}


@pytest.mark.parametrize("attribute", ["model", "backbone"])
def test_init_reads_a_lightning_checkpoint_and_executes_nothing(attribute):
    module = lightning_checkpoint(attribute)
    assert_close(initial({"model": net(noisy=True)})["model"], getattr(module, attribute).state_dict(), rtol=0, atol=0)
    assert_close(initial({"model": Module(None, [attribute])})["model"], module.state_dict(), rtol=0, atol=0)
    train("run", init="last.ckpt", steps=2), train("run", init="last.ckpt", steps=3)
    with pytest.raises(treadle.UsageError, match="do not fit"):
        initial({"model": net()})
    assert not Path("marked").exists()
    torch.load("last.ckpt", weights_only=False)
    assert Path("marked").exists()


def test_init_tells_several_networks_apart_by_name_alone():
    module = lightning_checkpoint("student", "teacher")
    found = initial({"teacher": net(noisy=True), "student": net(noisy=True)})
    assert_close(found, {name: getattr(module, name).state_dict() for name in found}, rtol=0, atol=0)
    with pytest.raises(treadle.UsageError, match=r"under each of 'student\.', 'teacher\.'"):
        initial({"model": net(noisy=True)})


def test_tensors_of_every_type_and_layout_are_read_as_torch_reads_them():
    grid, module = torch.arange(24.0).view(2, 3, 2, 2), torch.nn.Module()
    tensors = [grid[1, :, 1].t(), grid.to(memory_format=torch.channels_last), torch.empty(0, 2)]
    tensors += [grid.to(kind) for kind in (torch.bfloat16, torch.bool, torch.int16, torch.uint16, torch.complex64)]
    weights = OrderedDict((f"t{n}", each) for n, each in enumerate([*tensors, torch.nn.Parameter(torch.tensor(2.0))]))
    for name, tensor in weights.items():
        module.register_buffer(name, torch.zeros_like(tensor))
    torch.save({"state_dict": weights, "hyper_parameters": Marks()}, "last.ckpt")
    assert_close(initial({"model": module})["model"], weights, rtol=0, atol=0)


def test_lightnings_and_trainers_callbacks_are_refused():
    import transformers

    for callback in (lightning.pytorch.callbacks.EarlyStopping("loss"), transformers.EarlyStoppingCallback()):
        with pytest.raises(treadle.UsageError, match=r"EarlyStopping\w*\.on_\w+ looks like a hook's method"):
            train(False, hooks=callback)


def test_hydras_configs_continue_and_share_a_row():
    hydra = pytest.importorskip("hydra")
    Path("config.yaml").write_text(
        "seed: 1\nwidth: 8\nsizes: [4, '${width}', {a: [1]}]\nlater: ???\nlog_dir: ${hydra:runtime.output_dir}\n"
        "paths: {output_dir: 'runs/w${width}-s${seed}'}\ntrainer: {max_epochs: 1}\ndata: {num_workers: 0}\n"
    )

    def main(*overrides):
        with hydra.initialize_config_dir(os.getcwd(), version_base=None):
            config = hydra.compose("config", list(overrides))
        keywords = {"epochs": config.trainer.max_epochs, "workers": config.data.num_workers, "seed": config.seed}
        return train(config.paths.output_dir, config=config, **keywords)[2]

    assert main().config["sizes"] == [4, 8, {"a": [1]}]
    assert main("trainer.max_epochs=2", "data.num_workers=1").step == 14
    main("trainer.max_epochs=2", "seed=2")
    assert [len(row.runs) for row in treadle.table("runs").rows] == [2]
    with pytest.raises(treadle.Changed, match=r"config.sizes was \[4, 8, .* and is now \[5\]"):
        main("trainer.max_epochs=2", "sizes=[5]")


def test_fork_restart_and_dry_run_on_two_ranks_also_sharded():
    flags = "--nproc-per-node 2 --local-addr 127.0.0.1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *flags.split(),
        Path(__file__).with_name("daily_ranks.py"),
    ]
    subprocess.run(command, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, check=True, timeout=400)
    assert sorted(os.listdir()) == ["fork-False", "fork-True", "parent-False", "parent-True"]
    assert [treadle.open(f"parent-{sharded}/earlier/1").step for sharded in (False, True)] == [3, 3]
