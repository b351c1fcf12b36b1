"""A program's own objects, which Treadle and the plain loop each get afresh."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from differential.data import IGNORED, fields_of
from differential.models import CLASSES, WIDTH, Net
from differential.optimizers import build_optimizer, takes
from torch.optim import lr_scheduler

import treadle

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Result(NamedTuple):
    tensors: dict
    """Weights, buffers, counters and optimizer state, by name."""
    history: dict
    """Each step's logged values."""


def falling(progress):
    return 1 - 0.8 * progress**2


class Objects:
    def __init__(self, program, device):
        torch.manual_seed(program.seed)
        self.program, self.device, self.features = program, torch.device(device), program.features
        self.model = Net(program).to(device)
        self.model.stem.requires_grad_("unfreeze" not in self.features)
        self.wide = torch.float64 if program.dtype == "float64" else torch.float32
        self.class_weights = torch.linspace(0.2, 3, CLASSES, dtype=self.wide).to(device)
        self.temperature = torch.ones(1, CLASSES, dtype=self.wide, device=device, requires_grad=program.tensor_in_state)
        self.trainable = dict(self.model.named_parameters())
        self.trainable |= {"temperature": self.temperature} if program.tensor_in_state else {}
        elsewhere = ("layers.new_group", *["head"] * program.second_optimizer)
        self.optimizer = build_optimizer(program, self.taken(lambda name: not name.startswith(elsewhere)))
        self.optimizers = {"optimizer": self.optimizer}
        if program.second_optimizer:
            self.optimizers["second"] = torch.optim.SGD(self.model.head.parameters(), 0.05, momentum=0.5)
        self.scheduler = self.build_scheduler()

    def taken(self, wanted):
        named = self.trainable.items()
        return [each for name, each in named if wanted(name) and takes(self.program.optimizer, name, each)]

    def build_scheduler(self):
        match self.program.schedule:
            case "StepLR" | "own_scheduler":
                return lr_scheduler.StepLR(self.optimizer, 2, 0.6)
            case "ExponentialLR":
                return lr_scheduler.ExponentialLR(self.optimizer, 0.7)
            case "OneCycleLR":
                peak, cycles = float(self.optimizer.defaults["lr"]), self.program.optimizer in ("Adam", "AdamW")
                return lr_scheduler.OneCycleLR(self.optimizer, peak, self.program.steps + 2, cycle_momentum=cycles)

    def autocast(self):
        half = HALVES.get(self.program.precision)
        return torch.autocast(self.device.type, half, enabled=half is not None)

    def outputs(self, batch):
        """The logits and labels of every position."""
        features, tokens, labels, _ = fields_of(batch)
        return self.model(features, tokens).flatten(0, 1).to(self.wide) * self.temperature, labels.flatten()

    def loss(self, logits, labels):
        """As a user would write it."""
        match self.program.loss:
            case "cross_entropy" | "ignored":
                return F.cross_entropy(logits, labels)
            case "weighted":
                return F.cross_entropy(logits, labels, self.class_weights)
            case "smoothed":
                return F.cross_entropy(logits, labels, self.class_weights, label_smoothing=0.2)
            case "nll":
                return F.nll_loss(logits.log_softmax(1), labels)
            case "mse":
                return F.mse_loss(logits[:, 0], labels.to(logits) / CLASSES)
            case "elements":
                return F.cross_entropy(logits, labels, reduction="none")
            case "Mean":
                return treadle.Mean(F.cross_entropy(logits, labels, reduction="sum"), (labels != IGNORED).sum())
            case "masked_plus_penalty":
                return F.cross_entropy(logits, labels) + 0.1 * logits.square().mean()

    def change(self, number):
        """Make the changes of a step. Each is made once, so a resumed run must get it from its checkpoint."""
        model = self.model
        for name in [name for name, step in self.program.changes if step == number]:
            match name:
                case "freeze" | "unfreeze":
                    model.stem.requires_grad_(name == "unfreeze")
                case "new_group":
                    added = self.taken(lambda name: name.startswith("layers.new_group"))
                    self.optimizer.add_param_group({"params": added, "lr": 0.02})
                case "new_buffer":
                    model.register_buffer("added", torch.linspace(-1, 1, WIDTH).to(model.stem.weight))
                case "fill_buffer":
                    model.filled = torch.linspace(1, 0, WIDTH).to(model.stem.weight)
                case "edit_lr":
                    self.optimizer.param_groups[0]["lr"] *= 0.4
                case "skip_layer":
                    model.skips = True
                case "checkpoint_on" | "reentrant_on":
                    model.layers[name].on = True
                case "write_on":
                    model.layers[name].writes = True

    def tensors(self):
        found = self.model.state_dict() | {"temperature": self.temperature}
        found |= {"passes": self.model.layers["counter"].passes} if "counter" in self.features else {}
        for optimizer in self.optimizers.values():
            for name, parameter in self.trainable.items():
                for key, value in optimizer.state.get(parameter, {}).items():
                    parts = enumerate(value) if isinstance(value, list) else [("", value)]
                    found |= {f"{key}{index} of {name}": part for index, part in parts if part is not None}
        return {name: torch.as_tensor(value).detach().to_dense().cpu().clone() for name, value in found.items()}
