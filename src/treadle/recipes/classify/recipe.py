"""`treadle classify`: the choice between its two ways to train, and what a finished run is rebuilt from."""

from dataclasses import replace
from typing import Any

import treadle
from treadle import vision
from treadle.recipes.classify import scratch
from treadle.recipes.classify.model import Classifier, new_net
from treadle.recipes.classify.scores import batch_size_for, score
from treadle.recipes.classify.settings import Classify
from treadle.recipes.training import run_of_weights, saved


def train(settings: Classify) -> "treadle.Run":
    earlier = treadle.open(place) if (place := settings.continued()) else None
    settings = settings.as_chosen_in(earlier) if earlier else settings
    if not settings.pretrained:
        return scratch.train(_with_model_of_init(settings))
    if earlier and earlier.checkpoints and saved(earlier)[1].get("fine_tune") is False and settings.fine_tune:
        raise treadle.UsageError(
            f"{earlier.path} ended with a head alone. To fine-tune it, give --init {earlier.path} and another --run, "
            "without --fork"
        )
    from treadle.recipes.classify import transfer  # which needs Transformers

    return transfer.train(settings, has_weights=bool(settings.init or (earlier and earlier.checkpoints)))


def _with_model_of_init(settings: Classify) -> Classify:
    """Weights fit the network that auto stood for when they were trained."""
    if settings.model == "auto" and (place := run_of_weights(settings.init)):
        match treadle.open(place).notes:
            case {"recipe": "classify", "settings": {"model": "fast" | "photo" as model}}:
                return replace(settings, model=model)
    return settings


def rebuild(run: "treadle.Run") -> tuple[Classify, Classifier]:
    """A run's settings and its model, yet without weights. Neither the data nor the backbone's files are read."""
    if (recipe := saved(run)[0]) != "classify":
        raise treadle.UsageError(f"{run.path} was made by treadle {recipe}, and this needs a run of treadle classify")
    settings, shape, classes = Classify.of(run), tuple(run.config["shape"]), len(run.config["classes"])
    if not settings.pretrained:
        return settings, Classifier(settings, shape, new_net(settings, shape, classes))
    from treadle.recipes.classify import backbone

    return settings, Classifier(settings, shape, backbone.rebuild(run.notes["backbone"], shape, classes))


def scoring(run: "treadle.Run", data: str | None = None) -> dict[str, Any]:
    """The keywords for `treadle.follow`: the run's own validation images, or every image of `data`."""
    (settings, model), shape = rebuild(run), tuple(run.config["shape"])
    if data is None:
        images: Any = (settings.open(shape) if settings.pretrained else settings.load()).valid
    else:
        images = vision.load_labelled(data, run.config["classes"], shape)
    keywords = {"model": model, "loss": score, "data": images, "batch_size": batch_size_for(shape)}
    return keywords | settings.scoring_keywords()
