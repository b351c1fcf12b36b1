"""Find discs and squares pixel by pixel, until the IoU by night stops rising. Then predict with the best weights."""

import torch
import torch.nn.functional as F
from torch import nn

import treadle

CLASSES, SIDE = ("ground", "disc", "square"), 16


def scenes(count, light):
    """Noisy pictures of a red disc and a green square, with the class of each pixel."""
    grid = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).view(SIDE, SIDE, 2)
    to_disc, to_square = grid - SIDE * torch.rand(2, count, 1, 1, 2)
    masks = torch.where(to_disc.norm(dim=-1) < 4, 1, torch.where(to_square.abs().amax(-1) < 3, 2, 0))
    colours = torch.tensor([[0.3, 0.3, 0.3], [0.9, 0.3, 0.3], [0.3, 0.9, 0.3]])[masks].permute(0, 3, 1, 2)
    return light * colours + 0.15 * torch.randn(count, 3, SIDE, SIDE), masks


def mean_iou(confusion):
    both = confusion.diag()
    return (both / (confusion.sum(0) + confusion.sum(1) - both)).nanmean()


def loss(model, batch):
    pictures, masks = batch
    logits, n = model(pictures), len(CLASSES)
    confusion = (masks * n + logits.argmax(1)).flatten().bincount(minlength=n * n).view(n, n)
    # IoU is no mean over batches: the counts are summed over the whole set, and then divided once.
    return {"loss": F.cross_entropy(logits, masks), "iou": treadle.Sum(confusion, then=mean_iou)}


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


torch.manual_seed(0)
train = scenes(256, light=torch.empty(256, 1, 1, 1).uniform_(0.3, 1))
day, night, unseen = scenes(50, light=1), scenes(50, light=0.4), scenes(8, light=0.4)
model = nn.Sequential(block(3, 16), block(16, 16), nn.Conv2d(16, len(CLASSES), 1))
run = treadle.fit(
    model,
    loss,
    train,
    valid=treadle.Sets(day=day, night=night),
    optimizer=torch.optim.AdamW(model.parameters(), lr=0.003),
    batch_size=16,
    epochs=100,
    channels_last=True,
    best="max:valid/night/iou",
    patience=3,
    run="runs/segmentation",
)

run.load(model, "best")
pictures, truth = unseen
found = treadle.predict(model, lambda model, pictures: model(pictures).argmax(1), pictures, channels_last=True)

section = treadle.Section("By night").images(pictures, title="Pictures")
section.images(truth / 2, title="Truth").images(found / 2, title="Found").save(run)
print(treadle.report(run))
