"""Training from scratch, on images in memory."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle import vision
from treadle.recipes.classify import mirrors
from treadle.recipes.classify.methods import METHODS
from treadle.recipes.classify.model import Classifier, new_net
from treadle.recipes.classify.scores import conclude, logits_of, score, values
from treadle.recipes.classify.settings import LEAST_PHOTO_SIDE, Classify

FEW_PHOTOS = 10_000


def train(settings: Classify) -> "treadle.Run":
    images = settings.load()
    settings = settings.fitted_to(images.shape, len(images.train[1]), len(images.test[1]))
    remarks = [f"Data: {images}."]
    if settings.flip == "auto":
        flip, reasons = _flips(settings, images)
        settings, remarks = replace(settings, flip=flip), remarks + reasons
    torch.manual_seed(settings.seed)
    model = Classifier(settings, images.shape, new_net(settings, images.shape, len(images.classes)))
    model.measure(images)
    method = METHODS[settings.model]
    optimizer = method.optimizer(model.net, method.rate if settings.rate is None else settings.rate)

    def loss(batch: tuple[Tensor, Tensor, Tensor], scale: float = 1.0) -> dict[str, Tensor]:
        x, labels, odd_image = batch
        if settings.flip:  # by turns, so that any two epochs in a row show both sides of every image
            x = vision.flip(x, odd_image ^ state["odd_epoch"])
        return values(model(x, scale), labels, settings.smoothing)

    is_photo = min(images.shape[1:]) >= LEAST_PHOTO_SIDE
    scales = method.scales if is_photo and not settings.patience else ()  # which could end the run on small images
    early_losses = {until: partial(loss, scale=scale) for until, scale in scales}
    if scales:
        remarks.append(f"The first {scales[-1][0]:.0%} of the run trains on smaller images, and validates lower.")

    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "odd_epoch": torch.tensor(False)}
    data = (*images.train, torch.arange(len(images.train[0])) % 2 == 1)
    keywords = settings.keywords("classify")
    keywords["config"] |= {"classes": images.classes, "shape": list(images.shape)}
    if scales and settings.compile == "auto" and treadle.pick_device(settings.device).type == "cpu":
        keywords["compile"] = False  # each size needs a graph, and convolutions take 85% of an eager step already
    if len(images.train[1]) < FEW_PHOTOS and is_photo:
        remarks.append("With so few images, --pretrained is usually far more accurate than training from scratch.")
    with treadle.Loop(
        data, state=state, score=partial(score, model), valid=images.valid, schedule=method.schedule, **keywords
    ) as loop:
        for remark in remarks:
            loop.say(remark)
        for step in loop:
            state["odd_epoch"].fill_(step.epoch % 2)
            current = next((early for until, early in early_losses.items() if step.progress < until), loss)
            step.log(step.update(optimizer, current))
        if "test/accuracy" not in loop.run.metrics:
            x, labels = images.test if settings.hold_out_test else images.valid
            scoring = settings.scoring_keywords(loop)
            conclude(loop, logits_of(model, x, images.shape, **scoring), labels, x.__getitem__, len(images.test[1]) > 0)
    return loop.run


def _flips(settings: Classify, images: vision.Images) -> tuple[bool, list[str]]:
    if settings.data in vision.NAMES:
        return images.mirrored, []
    if mirrors.keep_class(images):
        return True, ["Flips are on: held-out images are recognised as well in a mirror. --flip false turns them off."]
    return False, ["Flips are off: held-out images do not show that a mirror keeps the class. If it does, give --flip."]
