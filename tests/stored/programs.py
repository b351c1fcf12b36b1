"""The programs whose runs are stored. Their code is compared on resume, so add new ones and leave these as they are.

Each trains in the folder "run", and returns its modules and optimizers. With `first`, it stops in mid-epoch.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict, deque, namedtuple
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from harness import signal_at
from harness import table as normal_table
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle.cli import main

STOP = 10


def table(rows=50, shape=(4,)):
    """Uniform, because the last bits of `randn` depend on the processor, and the data is compared."""
    generator = torch.Generator().manual_seed(rows)
    return torch.rand(rows, *shape, generator=generator) * 4 - 2, torch.randint(3, (rows,), generator=generator)


def net():
    """No bias before BatchNorm: its gradient is rounding noise, which Adam would turn into whole steps."""
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 3))


def loss(model, batch):
    x, y = batch
    logits = model(x)
    return {"loss": F.cross_entropy(logits, y), "accuracy": logits.argmax(1) == y}


def keywords(first):
    hooks = [signal_at(STOP)] if first else []
    return {"run": "run", "steps": 20, "seed": 1, "log": 3, "quiet": True, "device": "cpu", "hooks": hooks}


def fit(first, model=None, optimizer=None, data=None, loss=loss, **more):
    model = net() if model is None else model
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01)
    if data is None:
        data, more = table(), {"batch_size": 8, "valid": table(9)} | more
    treadle.fit(model, loss, data, optimizer=optimizer, **keywords(first) | more)
    return {"model": model, "optimizer": optimizer}


def format_1(first):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 3))
    more = {"batch_size": 8, "valid": normal_table(9), "average": 0.9, "schedule": treadle.Cosine(2)}
    return fit(first, model, torch.optim.AdamW(model.parameters()), normal_table(), **more)


class CountingSampler:
    """Its order follows from how often it has been iterated, and it has no `state_dict`."""

    def __init__(self, size):
        self.size, self.passes = size, 0

    def __len__(self):
        return self.size

    def __iter__(self):
        self.passes += 1
        return iter(torch.randperm(self.size, generator=torch.Generator().manual_seed(self.passes)).tolist())


def stateful_sampler(first):
    return fit(first, data=DataLoader(TensorDataset(*table()), batch_size=8, sampler=CountingSampler(50)))


class Stream:
    """Seven batches an epoch, none of which comes twice."""

    def __init__(self):
        self.position = 0

    def __iter__(self):
        while True:
            self.position += 1
            if self.position % 8 == 0:
                return
            yield tuple(field[:8] for field in table(8 + self.position))

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def stateful_stream(first):
    return fit(first, data=Stream())


def two_optimizers(first):
    maker, critic = nn.Linear(2, 4), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    adam, sgd = torch.optim.Adam(maker.parameters(), 0.01), torch.optim.SGD(critic.parameters(), 0.05, momentum=0.9)

    def maker_loss(real):
        return F.softplus(-critic(maker(torch.rand(len(real), 2)))).mean()

    def critic_loss(real):
        return (F.softplus(critic(maker(torch.rand(len(real), 2)))) + F.softplus(-critic(real))).mean()

    state = {"maker": maker, "critic": critic, "adam": adam, "sgd": sgd}
    more = {"batch_size": 8, "clip": {"sgd": 0.5}, "schedule": {"adam": treadle.Linear(3)}}
    with treadle.Loop(table()[0], state=state, **keywords(first), **more) as loop:
        for step in loop:
            step.log({"critic": step.update(sgd, critic_loss)["loss"], "maker": step.update(adam, maker_loss)["loss"]})
    return state


def steep_loss(model, batch):
    return 1500 * model(batch[0]).float().mean() + F.cross_entropy(model(batch[0]).float(), batch[1])


def fp16(first):
    """The first steps overflow and are skipped. With the loss scale lost, that would happen again."""
    model = nn.Linear(4, 3)
    return fit(first, model, torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9), loss=steep_loss, precision="fp16")


def compiled(first):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    return fit(first, model, compile=True, clip=1.0)


def average_with_batch_norm(first):
    return fit(first, average=0.8, accumulate=2, batch_size=5, schedule=treadle.Cosine(2), validate=4)


def channels_last(first):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Dropout(0.2), nn.Flatten(), nn.Linear(36, 3)
    )
    return fit(first, model, data=table(50, (3, 5, 5)), batch_size=8, valid=table(9, (3, 5, 5)))


def torch_scheduler(first):
    model = net()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=20)
    return fit(first, model, optimizer, schedule=treadle.PerStep(scheduler))


class Wrapper(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.backbone((x * 2 + 4).long()).pooler_output)


def pretrained_in_eval_mode(first):
    """The backbone trained without its dropout, and must go on so."""
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=9, max_position_embeddings=4, initializer_range=0.3, **sizes)
    model = Wrapper(BertModel(config).eval())
    return fit(first, model, torch.optim.SGD(model.parameters(), 0.02, momentum=0.9))


def finished(first):
    return fit(False, steps=STOP, schedule=treadle.Cosine(2))


def extended(first):
    return fit(False, steps=STOP if first else 20)


def two_ranks(first):
    flags = ["--nproc-per-node", "2", "--local-addr", "127.0.0.1", "--rdzv-backend", "c10d"]
    flags += ["--rdzv-endpoint", "127.0.0.1:0", "-m", "stored.programs", *["first"] * first]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *flags], env=environment, check=True, timeout=300)
    model = net()
    optimizer = torch.optim.AdamW(model.parameters())
    if not first:
        model.load_state_dict((saved := torch.load("rank-1.pt"))["model"])
        optimizer.load_state_dict(saved["optimizer"])
    return {"model": model, "optimizer": optimizer}


def one_of_two_ranks(first):
    with suppress(SystemExit):
        trained = fit(first, batch_size=12, clip=1.0)
        torch.save({name: each.state_dict() for name, each in trained.items()}, f"rank-{os.environ['RANK']}.pt")


def recipe(first, line, stop):
    """A command takes no hooks, so the signal is sent from around its loop."""
    steps_of = treadle.Loop.__iter__

    def signalled(loop):
        for step in steps_of(loop):
            signal_at(stop)(step)
            yield step

    with patch.object(treadle.Loop, "__iter__", signalled) if first else nullcontext():
        code = main(f"{line} --precision fp32 --compile false --device cpu --log 1 --quiet --run run".split())
    assert first or code == 0
    return {}


def classify(first):
    return recipe(first, "classify --width 4 --batch-size 256 --steps 5 --valid-size 32", 3)


# With AVX2, oneDNN corrupts the heap in a strided 1x1 convolution of under 8 channels in channels_last.
CELLS = "--layers 3 --batch-size 8 --train-size 48 --valid-size 16"


def cells_search(first):
    return recipe(first, f"cells search {CELLS} --channels 8 --nodes 1 --epochs 2", 4)


def cells_train(first):
    return recipe(first, f"cells train {CELLS} --channels 4 --epochs 1 --auxiliary 0", 4)


def widths(first):
    sizes = "--blocks 1 --batch-size 16 --train-size 64 --valid-size 16 --calibration 16 --ratios 0.25 0.5"
    search = "--shared-epochs 1 --optimizer sgd --epochs 2 --search-batch 4 --samples 2 --jobs 0"
    return recipe(first, f"widths search {sizes} {search}", 6)


def sequence(first):
    Path("text.txt").write_text("".join(f"{number * number} " for number in range(300)))
    sizes = "--widths 16 --io-sizes 16 --boundaries 8 --batch-size 4"
    return recipe(first, f"sequence train --data text.txt {sizes} --steps 12 --validate 4", 6)


def write_episodes():
    """Two episodes in the CARLA collector's format. A bright bar stands where the car steers."""
    for episode in range(2):
        folder = Path(f"town/episode_{episode:05d}")
        folder.mkdir(parents=True, exist_ok=True)
        for frame in range(16):
            controls = {"steer": (frame % 5 - 2) / 4, "throttle": 0.5, "brake": 0.0}
            measured = controls | {f"{name}_noise": value for name, value in controls.items()}
            measured |= {"directions": 2.0 + frame % 4, "playerMeasurements": {"forwardSpeed": 2.0 + episode + frame}}
            (folder / f"measurements_{frame:05d}.json").write_text(json.dumps(measured))
            picture = np.full((88, 200, 3), (frame * 12, 60 + 40 * episode, 30), np.uint8)
            picture[:, frame % 5 * 40 :][:, :20] = 250
            Image.fromarray(picture).save(folder / f"CentralRGB_{frame:05d}.png")


def driving(first):
    write_episodes()
    sizes = (
        "--conv.channels 2 2 --conv.kernels 5 3 --conv.strides 4 4 --conv.dropouts 0 0 --conv-fc.neurons 8 "
        "--conv-fc.dropouts 0 --perception-size 8 --speed-fc.neurons 8 --speed-fc.dropouts 0 --join.neurons 8 "
        "--join2.neurons 8 --branches.neurons 8 --branches.dropouts 0.1 --speed-head.neurons 8 8 --batch-size 4"
    )
    return recipe(first, f"driving train --data town --angles 0 {sizes} --steps 10 --loss L2 --rate 0.002", 6)


def adapter(first):
    """Format 2. Its base is put in the Hub's cache first, and is uniform for the same reason as the data."""
    import peft
    import transformers as hf

    base = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, n_positions=4))
    generator = torch.Generator().manual_seed(0)
    for _, parameter in sorted(base.named_parameters()):
        parameter.data = torch.rand(parameter.shape, generator=generator) - 0.5
    base.save_pretrained("hub/models--someone--tiny/snapshots/" + "a" * 40)
    base = hf.GPT2LMHeadModel.from_pretrained("someone/tiny", revision="a" * 40, local_files_only=True)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01)
    tokens = torch.randint(8, (50, 4), generator=generator)
    return fit(first, model, optimizer, tokens, lambda model, x: model(x, labels=x).loss, batch_size=8, average=0.5)


Seen = namedtuple("Seen", ["inputs", "step"])


@dataclass
class Tally:
    calls: int = 0


class Annealed(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.temperature, self.tally, self.recent = 2.0, Tally(), deque([torch.zeros(4)], 3)

    def forward(self, x):
        self.temperature *= 0.9
        self.tally.calls += 1
        self.recent.append(x.mean(0))
        return super().forward(x - self.recent[0]) / (self.temperature + 1 / self.tally.calls)


def every_kind_of_state(first):
    """Format 3. Each piece steers the training, and `bank` comes back only through its views."""
    model, bank, noise = Annealed(), torch.zeros(20, 12), torch.Generator().manual_seed(0)
    optimizer, replay, visits = torch.optim.AdamW(model.parameters(), 0.01), deque(maxlen=70), defaultdict(int)
    state = {"model": model, "optimizer": optimizer, "replay": replay, "more": {"visits": visits, "noise": noise}}
    state |= {"rows": [{"views": tuple(row), "notes": []} for row in bank], "tally": Tally()}

    def shifted(batch):
        shift = bank.mean() + visits[0] / 9 + state["tally"].calls / 20 + torch.rand((), generator=noise)
        return loss(model, (batch[0] + torch.from_numpy(replay[0].inputs) + shift, batch[1]))

    with treadle.Loop(table(), state=state, batch_size=8, **keywords(first)) as loop:
        for step in loop:
            replay.extend(Seen(row.numpy().copy(), step.number) for row in step.batch[0])
            visits[step.number % 3] += 1
            state["tally"].calls += 1
            bank[step.number % 20] += 1
            step.log(step.update(optimizer, shifted))
    return {"model": model, "optimizer": optimizer}


PROGRAMS = {
    program.__name__: program
    for program in (
        *(format_1, stateful_sampler, stateful_stream, two_optimizers, fp16, compiled, two_ranks),
        *(average_with_batch_norm, channels_last, torch_scheduler, pretrained_in_eval_mode, finished, extended),
        *(classify, cells_search, cells_train, widths, sequence, driving),
        *(adapter, every_kind_of_state),
    )
}

if __name__ == "__main__":
    one_of_two_ranks("first" in sys.argv)
