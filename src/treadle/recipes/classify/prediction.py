"""`treadle predict`: classes for image files, from the run's folder alone."""

import json
import re
from pathlib import Path

import torch

import treadle
from treadle import vision
from treadle.recipes.classify.scores import batch_size_for, logits_of
from treadle.recipes.classify.settings import Predict
from treadle.recipes.training import package_of, saved

BATCHES_AT_ONCE = 16
# Not str.isprintable, which also fails the joiners and spaces of Persian, Japanese and macOS's screenshots.
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\ud800-\udfff]")


def predict(settings: Predict) -> None:
    run = treadle.open(settings.run)
    package = package_of(run)
    if not hasattr(package, "classifier"):
        raise treadle.UsageError(f"{run.path} was made by treadle {saved(run)[0]}, whose runs predict cannot use")
    model = package.classifier(run, settings.checkpoint)
    classes, (channels, height, width) = run.config["classes"], run.config["shape"]
    paths = [file for path in settings.files for file in (vision.image_files(path) if path.is_dir() else [path])]
    at_once = BATCHES_AT_ONCE * batch_size_for((channels, height, width))
    for start in range(0, len(paths), at_once):
        files = paths[start : start + at_once]
        images = torch.from_numpy(vision.read_pictures(files, (height, width), grey=channels == 1))
        logits = logits_of(model, images, (channels, height, width), device=settings.device, channels_last=True)
        chances, indices = logits.softmax(1).topk(min(settings.top, len(classes)))
        for file, row, ranked in zip(files, chances.tolist(), indices.tolist(), strict=True):
            answers = {classes[index]: chance for index, chance in zip(ranked, row, strict=True)}
            print(json.dumps({"file": str(file), "classes": answers}) if settings.json else _line(file, answers))


def _line(file: Path, answers: dict[str, float]) -> str:
    cells = [str(file), *(cell for name, chance in answers.items() for cell in (name, f"{chance:.3f}"))]
    return "\t".join(repr(cell) if CONTROL.search(cell) else cell for cell in cells)
