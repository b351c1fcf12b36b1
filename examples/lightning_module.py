"""An unchanged `LightningModule`, trained by Treadle with its own steps, optimizer, scheduler and `self.log`."""

from functools import partial

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassF1Score

import treadle
from treadle.vision import load_images


class Classifier(lightning.LightningModule):
    def __init__(self, width=64, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
        self.f1 = MulticlassF1Score(10)

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0] / 255)
        self.log("accuracy", (logits.argmax(1) == batch[1]).float().mean(), prog_bar=True)
        return F.cross_entropy(logits, batch[1])

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0] / 255)
        self.f1.update(logits, batch[1])
        if batch_idx == 0:
            self.log("first_confidence", logits.softmax(1).amax(1).mean())
        self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "f1": self.f1})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)]


def values(method, model, batch):
    """What one of the module's steps logs, and the loss that it returns."""
    logged = {}
    model.log = lambda name, value, *_, **__: logged.update({name: value})
    try:
        returned = getattr(model, method)(batch, indices[method])
    finally:
        del model.log
    indices[method] = (indices[method] + 1) % len(train if method == "training_step" else valid)
    return logged | {"loss": returned["loss"] if isinstance(returned, dict) else returned}


digits = load_images("digits")
train, valid = (DataLoader(TensorDataset(*part), batch_size=64) for part in (digits.train, digits.test))
indices = {"training_step": 0, "validation_step": 0}  # each one's next batch_idx
torch.manual_seed(0)
model = Classifier()
[optimizer], [scheduler] = model.configure_optimizers()
run = treadle.fit(
    model,
    partial(values, "training_step"),
    train,
    valid=valid,
    score=partial(values, "validation_step", model),
    optimizer=optimizer,
    state={"indices": indices},
    schedule=treadle.PerEpoch(scheduler),
    epochs=4,
    best="min:valid/val_loss",
    config=model.hparams,
    run="runs/lightning_module",
)
