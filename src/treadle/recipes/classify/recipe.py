"""`treadle classify`: train, validate, and read the test set once."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import treadle
from treadle import vision
from treadle.recipes.classify.methods import METHODS
from treadle.recipes.classify.model import Classifier
from treadle.recipes.classify.sections import mistakes
from treadle.recipes.classify.settings import Classify
from treadle.recipes.training import saved

SCORING_BATCH = 256


def train(settings: Classify) -> "treadle.Run":
    images = settings.load()
    settings = settings.fitted_to(images)
    torch.manual_seed(settings.seed)
    model = Classifier(settings, images.shape, len(images.classes))
    model.measure(images)
    make_optimizer, schedule = METHODS[settings.model]
    optimizer = make_optimizer(model.net, settings.rate)

    def loss(batch: tuple[Tensor, Tensor, Tensor]) -> dict[str, Tensor]:
        x, labels, odd_image = batch
        if settings.flip:  # by turns, so that any two epochs in a row show both sides of every image
            x = vision.flip(x, odd_image ^ state["odd_epoch"])
        return _values(model(x), labels, settings.smoothing)

    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "odd_epoch": torch.tensor(False)}
    data = (*images.train, torch.arange(len(images.train[0])) % 2 == 1)
    keywords = settings.keywords("classify")
    keywords["config"] |= {"classes": images.classes, "shape": list(images.shape)}
    with treadle.Loop(
        data, state=state, score=partial(score, model), valid=images.valid, schedule=schedule, **keywords
    ) as loop:
        loop.say(f"Data: {images}.")
        for step in loop:
            state["odd_epoch"].fill_(step.epoch % 2)
            step.log(step.update(optimizer, loss))
        if "test/accuracy" not in loop.run.metrics:
            _test(loop, model, images, settings)
    return loop.run


def score(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    return _values(model(batch[0]), batch[1])


def _values(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> dict[str, Tensor]:
    return {"loss": F.cross_entropy(logits, labels, label_smoothing=smoothing), "accuracy": logits.argmax(1) == labels}


def logits_of(model: nn.Module, images: Tensor, **keywords: Any) -> Tensor:
    return treadle.predict(model, lambda model, x: model(x), images, batch_size=SCORING_BATCH, **keywords)


def _test(loop: "treadle.Loop", model: nn.Module, images: vision.Images, settings: Classify) -> None:
    x, labels = images.test
    logits = logits_of(model, x, device=loop.device, precision=loop.precision, **settings.scoring_keywords())
    if loop.outputs:
        mistakes("test images", x, labels, logits, images.classes).save(loop.run)
    loop.record({f"test/{name}": value.double().mean().item() for name, value in _values(logits, labels).items()})


def rebuild(run: "treadle.Run") -> tuple[Classify, Classifier]:
    """A run's settings and its model, yet without weights. No data is read."""
    if (recipe := saved(run)[0]) != "classify":
        raise treadle.UsageError(f"{run.path} was made by treadle {recipe}, and this needs a run of treadle classify")
    settings = Classify.of(run)
    return settings, Classifier(settings, tuple(run.config["shape"]), len(run.config["classes"]))


def scoring(run: "treadle.Run", data: str | None = None) -> dict[str, Any]:
    """The keywords for `treadle.follow`: the run's own validation images, or every image of `data`."""
    settings, model = rebuild(run)
    if data is None:
        images = settings.load().valid
    else:
        images = vision.load_labelled(data, run.config["classes"], tuple(run.config["shape"]))
    return {"model": model, "loss": score, "data": images, "batch_size": SCORING_BATCH} | settings.scoring_keywords()
