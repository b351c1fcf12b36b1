"""Training on a pretrained backbone: a head on features that are computed once, then fine-tuning where it pays."""

import math
import os
from dataclasses import replace
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

import treadle
from treadle import vision
from treadle.recipes.classify import backbone, linear
from treadle.recipes.classify.model import Classifier
from treadle.recipes.classify.scores import batch_size_for, conclude, score, values
from treadle.recipes.classify.settings import Classify

LEAST_IMAGES, LEAST_ERRORS = 1000, 0.03
"""With less of either, fine-tuning has too little to learn from or to mend."""
RATE = 2e-5
WARM_UP = 0.1


def train(settings: Classify, has_weights: bool) -> "treadle.Run":
    """With `has_weights`, the loop will load a head, so none is fitted."""
    source = str(settings.pretrained)
    inputs = backbone.inputs_of(source, settings.image_size)
    images = settings.open(inputs.shape)
    settings = replace(settings, flip=settings.flip is True)
    torch.manual_seed(settings.seed)
    net = backbone.load(source, inputs.shape, len(images.classes))
    fitted = settings.fitted_to(inputs.shape, len(images.train), len(images.test))
    model = Classifier(fitted, inputs.shape, net)
    model.mean, model.std = torch.tensor(inputs.mean), torch.tensor(inputs.std)
    scoring = _scoring(settings, inputs.shape)

    remarks, pays = [f"Data: {images}."], True
    if not has_weights:
        accuracy = _fit_head(model, net, images, scoring, settings.quiet)
        remarks.append(f"The head alone is right on {accuracy:.1%} of the training images, by cross-validation.")
        pays = len(images.train) >= LEAST_IMAGES and 1 - accuracy >= LEAST_ERRORS
    if settings.fine_tune == "auto":
        settings = replace(settings, fine_tune=bool(pays or settings.epochs or settings.steps))
        remarks.append(
            "Fine-tuning follows. --fine-tune false stops at the head."
            if settings.fine_tune
            else "Fine-tuning is unlikely to pay here. --fine-tune tries it."
        )
    settings = settings.fitted_to(inputs.shape, len(images.train), len(images.test))

    for name, weight in net.body.named_parameters():
        # Position embeddings may be resized by bicubic interpolation, whose gradient does not repeat on a GPU.
        weight.requires_grad_(bool(settings.fine_tune) and "pos_embed" not in name and "position_emb" not in name)
    optimizer = _optimizer(net, settings.rate)

    def loss(batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        x, labels = batch
        return values(model(vision.flip(x) if settings.flip else x), labels, settings.smoothing)

    # The last step returns to the start, if fine-tuning has done harm. An average of the weights cannot be put back.
    may_undo = settings.fine_tune and settings.average is None
    validated: list[Tensor] = []

    def score_and_keep(batch: tuple[Tensor, Tensor]) -> dict[str, Any]:
        """The last validation's logits spare the report a second pass through the backbone."""
        logits, labels = model(batch[0]), batch[1]
        return values(logits, labels) | {"accuracy": treadle.Collect(logits, labels, then=keep)}

    def keep(logits: Tensor, labels: Tensor) -> Tensor:
        validated[:] = logits, labels
        return (logits.argmax(1) == labels).double().mean()

    keywords = settings.keywords("classify")
    keywords |= {"schedule": treadle.Cosine(warmup=WARM_UP), "keep_modes": True}
    keywords["config"] |= {"classes": images.classes, "shape": list(inputs.shape)}
    keywords["notes"] |= {"backbone": net.architecture()}
    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "start": {}}
    with treadle.Loop(images.train, state=state, valid=images.valid, score=score_and_keep, **keywords) as loop:
        for remark in remarks:
            loop.say(remark)
        for step in loop:
            if may_undo and step.number == 1:
                state["start"] = {
                    "weights": _copy(model),
                    "scores": treadle.evaluate(model, score, images.valid, **scoring),
                }
            if settings.fine_tune:
                step.log(step.update(optimizer, loss))
            if may_undo and step.number == loop.total:
                _undo_harm(loop, model, state["start"], treadle.evaluate(model, score, images.valid, **scoring))
        if "test/accuracy" not in loop.run.metrics:
            part = images.test if len(images.test) else images.valid
            if part is images.valid and validated:
                logits, labels = validated
            else:
                logits, labels = treadle.predict(
                    model, lambda model, batch: (model(batch[0]), batch[1]), part, **scoring
                )
            conclude(loop, logits, labels, part.read, part is images.test)
    return loop.run


def _scoring(settings: Classify, shape: tuple[int, int, int]) -> dict[str, Any]:
    device = treadle.pick_device(settings.device)
    keywords = {"device": device, "precision": settings.precision, "workers": settings.workers}
    return settings.scoring_keywords() | keywords | {"batch_size": batch_size_for(shape)}


def _fit_head(
    model: Classifier, net: backbone.Backbone, images: vision.ImageDatasets, scoring: dict[str, Any], quiet: bool
) -> float:
    """Gives the accuracy by cross-validation."""
    batches = math.ceil(len(images.train) / scoring["batch_size"] / int(os.environ.get("WORLD_SIZE", 1)))
    console = Console(quiet=quiet or os.environ.get("RANK", "0") != "0", highlight=False)
    console.print(f"Computing the features of {len(images.train):,} training images.")
    with Progress(console=console, transient=True, disable=console.quiet or not console.is_terminal) as progress:
        task = progress.add_task("", total=batches)

        def features_of(model: Classifier, batch: tuple[Tensor, Tensor]) -> Tensor:
            progress.advance(task)
            return model.through(net.features, batch[0])

        features = treadle.predict(model, features_of, images.train, **scoring)
    if not features.isfinite().all():
        raise treadle.UsageError("the backbone's features are not finite; if its weights are, give --precision fp32")
    head, accuracy = linear.best_fit(features, images.train.labels, len(images.classes))
    net.head.load_state_dict({"weight": head.weight, "bias": head.bias})
    return accuracy


def _optimizer(net: backbone.Backbone, rate: float | None) -> torch.optim.Optimizer:
    trained = [weight for weight in net.parameters() if weight.requires_grad]
    return torch.optim.AdamW(trained, RATE if rate is None else rate, weight_decay=0)


def _copy(model: Classifier) -> dict[str, Tensor]:
    return {name: weight.to("cpu", copy=True) for name, weight in model.state_dict().items()}


def _undo_harm(loop: "treadle.Loop", model: Classifier, start: dict[str, Any], scores: dict[str, float]) -> None:
    before, after = start["scores"]["accuracy"], scores["accuracy"]
    if after < before:
        model.load_state_dict(start["weights"])
    outcome = "It is undone." if after < before else "It is kept."
    loop.say(f"Fine-tuning took the validation accuracy from {before:.1%} to {after:.1%}. {outcome}")
