"""`treadle widths shrink`: `shrink` for a run of `treadle classify`."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

from torch import Tensor, nn

import treadle
from treadle import vision
from treadle.recipes.classify import recipe as classify
from treadle.recipes.classify.model import Classifier
from treadle.recipes.classify.scores import batch_size_for, conclude, values
from treadle.recipes.classify.settings import Classify
from treadle.recipes.widths.shrinking import resizing, tuning
from treadle.recipes.widths.shrinking.settings import PRETRAINED_RATE, Method, Shrink


def train(settings: Shrink) -> "treadle.Run":
    source = treadle.open(settings.source)
    if settings.run and source.path == settings.run.resolve():
        raise treadle.UsageError(f"{settings.run} is the run to shrink: give --run another folder")
    trained, model = classify.rebuild(source)
    source.load(model, settings.checkpoint)
    classes, shape = source.config["classes"], tuple(source.config["shape"])
    rate = PRETRAINED_RATE if trained.pretrained else Method.rate
    settings = replace(
        settings,
        data=settings.data or trained.data,
        batch_size=settings.batch_size or trained.batch_size,
        rate=rate if settings.rate is None else settings.rate,
    )
    images = _images(replace(trained, data=settings.data or trained.data), classes, shape)
    for name, weight in model.named_parameters():
        if "pos_embed" in name or "position_emb" in name:  # the gradient of their resizing does not repeat on a GPU
            weight.requires_grad_(False)
    # The loss augments, so that the original and the small model see the same images.
    flip, crop, cutout = model.flip, model.crop, model.cutout
    model.flip, model.crop, model.cutout = False, 0, 0

    def loss(model: Classifier, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        x, mean = vision.crop(vision.flip(batch[0]) if flip else batch[0], crop), 255 * model.mean.view(-1, 1, 1)
        return values(model(vision.cutout(x - mean, cutout) + mean if cutout else x), batch[1], trained.smoothing)

    def logits(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        return (model(batch[0]) + model(batch[0].flip(3))) / 2 if flip else model(batch[0])

    keywords = settings.keywords("widths shrink") | {"valid": images.valid}
    if trained.pretrained:
        keywords["keep_modes"] = True
    keywords["config"] |= {"classes": classes, "shape": list(shape)}
    keywords["notes"] |= {"source": source.notes}
    tuned = tuning.fine_tuned(
        model,
        loss,
        images.train,
        settings.method(),
        keywords,
        score=lambda m, batch: values(logits(m, batch), batch[1]),
    )
    with tuned as (small, loop):
        if "test/accuracy" not in loop.run.metrics:
            scoring = settings.scoring_keywords(loop, batch_size=batch_size_for(shape))
            _conclude(loop, images, partial(treadle.predict, small, logits, **scoring))
    return loop.run


def _images(trained: Classify, classes: list[str], shape: tuple[int, int, int]) -> Any:
    images: Any = trained.open(shape) if trained.pretrained else trained.load()
    if images.classes != classes or (not trained.pretrained and images.shape != shape):
        raise treadle.UsageError(f"{trained.data} does not have the classes and image size that the run trained on")
    return images


def _conclude(loop: "treadle.Loop", images: Any, predict: Any) -> None:
    in_memory = isinstance(images, vision.Images)
    is_test = len(images.test[1] if in_memory else images.test) > 0
    part = images.test if is_test else images.valid
    labels, read = (part[1], part[0].__getitem__) if in_memory else (part.labels, part.read)
    conclude(loop, predict(part), labels, read, is_test)


def _source(run: "treadle.Run") -> "treadle.Run":
    """As much of the run of `classify` as its network and data are built from. That run itself may be gone."""
    notes = run.notes["source"]
    notes = notes | {"settings": notes["settings"] | {"data": run.notes["settings"]["data"]}}
    return cast("treadle.Run", SimpleNamespace(path=run.path, notes=notes, config=run.config))


def classifier(run: "treadle.Run", checkpoint: str | int, raw: bool) -> nn.Module:
    return resizing.from_run(run, classify.rebuild(_source(run))[1], checkpoint, raw)


def scoring(run: "treadle.Run", data: str | None) -> dict[str, Any]:
    keywords = classify.scoring(_source(run), data)
    return keywords | {"model": resizing.from_run(run, keywords["model"], "last", False)}
