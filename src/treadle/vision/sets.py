"""A data set by name or path, split three ways."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from treadle.errors import UsageError
from treadle.runs.files import local_path
from treadle.vision.arrays import read_npz
from treadle.vision.dataset import LabelledImages
from treadle.vision.folders import list_folder, read_folder
from treadle.vision.names import NAMES
from treadle.vision.parts import Part, Parts
from treadle.vision.pictures import conform
from treadle.vision.published import PUBLISHED, read_published

# The UCI optical digits, by E. Alpaydin and C. Kaynak (1998, CC BY 4.0), with pixels scaled from 16 to 255.
DIGITS = Path(__file__).with_name("digits.npz")
TEST_SHARE = 0.2
LEAST_TO_SPARE = 10_000
"""Fewer training images gain more from that share than a second held-out score is worth."""
VALID_SHARE = 0.1
MOST_VALID = 2000
CLASSES_SHOWN = 5


@dataclass(frozen=True, kw_only=True)
class Images:
    """Each part is (uint8 images in NCHW, int64 labels)."""

    train: tuple[Tensor, Tensor]
    valid: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    classes: list[str]
    mean: list[float]
    """Per channel, from the training images, on a scale from 0 to 1."""
    std: list[float]
    mirrored: bool
    """Whether an image is known to keep its class in a mirror."""

    @property
    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.train[0].shape
        return channels, height, width

    def shuffled(self, count: int | None = None) -> tuple[Tensor, Tensor]:
        """The first training images of an order that is alike in every run. Folders come sorted by class."""
        rows = torch.from_numpy(_fixed_order(len(self.train[1]))[:count])
        return self.train[0][rows], self.train[1][rows]

    def limited(self, count: int | None) -> Self:
        """With at most so many training images, the same ones in every run."""
        return replace(self, train=self.shuffled(count)) if count else self

    def __str__(self) -> str:
        return _summary([len(labels) for _, labels in (self.train, self.valid, self.test)], self.shape, self.classes)


@dataclass(frozen=True, kw_only=True)
class ImageDatasets:
    """Each part is a dataset, so it need not fit in memory."""

    train: LabelledImages
    valid: LabelledImages
    test: LabelledImages
    classes: list[str]

    def __str__(self) -> str:
        return _summary([len(self.train), len(self.valid), len(self.test)], self.train.shape, self.classes)


def _summary(counts: list[int], shape: tuple[int, int, int], classes: list[str]) -> str:
    (train, valid, test), (channels, height, width) = counts, shape
    names = ", ".join(classes[:CLASSES_SHOWN]) + ", ..." * (len(classes) > CLASSES_SHOWN)
    return (
        f"{train:,} training, {valid:,} validation and {test:,} test images, "
        f"{width}x{height} {'grey' if channels == 1 else 'colour'}, in {len(classes):,} classes ({names})"
    )


def load_images(
    source: str | os.PathLike[str],
    size: int | None = None,
    valid: int | None = None,
    test: bool | Literal["auto"] = True,
) -> Images:
    """Read one of `NAMES`, a folder or an .npz file.

    `size` makes the images squares with that side. A part that the source lacks is held out of its training images,
    by class and alike in every run: a fifth to test, then `valid` images (by default a tenth, up to 2,000).
    None are held out to test if `test` is false, or if it is "auto" and a small source has a validation part.
    """
    if size is not None and size < 1:
        raise UsageError(f"the image size must be at least 1, not {size}")
    square = (size, size) if size else None
    read = _read(source, partial(read_folder, size=square))
    parts = {name: (conform(x, square), y) for name, (x, y) in _split(read, valid, source, test).items()}
    mean, std = _moments(parts["train"][0])
    tensors = {name: (_tensor(x), _tensor(y)) for name, (x, y) in parts.items()}
    mirrored = source in PUBLISHED and PUBLISHED[str(source)].mirrored
    return Images(**tensors, classes=read.classes, mean=mean, std=std, mirrored=mirrored)


def open_images(
    source: str | os.PathLike[str],
    shape: tuple[int, int, int],
    valid: int | None = None,
    test: bool | Literal["auto"] = True,
) -> ImageDatasets:
    """The parts that `load_images` gives, as datasets of images with this shape, of any number."""
    read = _read(source, lambda folder: list_folder(folder.resolve()))
    parts = {name: LabelledImages(x, y, shape) for name, (x, y) in _split(read, valid, source, test).items()}
    return ImageDatasets(**parts, classes=read.classes)


def load_labelled(source: str, classes: Sequence[str], shape: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
    """Images to score a trained model on, in its shape and numbered by its classes.

    These are all of a plain folder or .npz file, and the validation part of a source that has parts.
    """
    read = _read(source, partial(read_folder, size=shape[1:]))
    x, y = read.parts["train"] if len(read.parts) == 1 and source not in NAMES else _split(read, None, source)["valid"]
    if strange := [name for name in read.classes if name not in classes]:
        raise UsageError(f"{source} has the class {strange[0]!r}, which the model was not trained on")
    numbers = np.array([classes.index(name) for name in read.classes], np.int64)
    return _tensor(conform(x, shape[1:], shape[0])), _tensor(numbers[y])


def _split(read: Parts, valid: int | None, source: object, test: bool | str = True) -> dict[str, Part]:
    parts = {name: (x, y.astype(np.int64)) for name, (x, y) in read.parts.items()}
    _check(source, read.classes, parts)
    images, labels = parts["train"]
    if test == "auto":
        test = "valid" not in parts or len(labels) >= LEAST_TO_SPARE
    if test and "test" not in parts:
        parts["train"], parts["test"] = _hold_out(parts["train"], TEST_SHARE * len(labels), source)
    parts.setdefault("test", (images[:0], labels[:0]))
    if "valid" not in parts:
        count = min(VALID_SHARE * len(parts["train"][1]), MOST_VALID) if valid is None else valid
        parts["train"], parts["valid"] = _hold_out(parts["train"], count, source)
    return parts


def _read(source: str | os.PathLike[str], of_folder: Callable[[Path], Parts]) -> Parts:
    if not source:  # as from an unset shell variable; as a path, it would be the working directory
        raise UsageError("the data's name is empty")
    if source in PUBLISHED:
        return read_published(str(source))
    path = DIGITS if source == "digits" else local_path(source)
    if path.is_dir():
        return of_folder(path)
    if path.is_file() and path.suffix.lower() == ".npz":
        return read_npz(path)
    problem = "is not a data set" if path.exists() else "does not exist"
    raise UsageError(
        f"{source} {problem}; give a folder of images per class, an .npz file, or one of {', '.join(NAMES)}"
    )


def _check(source: object, classes: list[str], parts: dict[str, Part]) -> None:
    if len(classes) < 2:
        raise UsageError(f"{source} has only the class {', '.join(classes)}; at least two are needed")
    for name, (images, labels) in parts.items():
        if len(images) != len(labels) or labels.max(initial=0) >= len(classes):
            raise UsageError(f"the {name} labels of {source} do not fit its images and classes")
    counts = np.bincount(parts["train"][1], minlength=len(classes))
    if not counts.all():
        raise UsageError(f"the class {classes[counts.argmin()]!r} of {source} has no training images")


def _hold_out(part: Part, count: float, source: object) -> tuple[Part, Part]:
    """(the rest, the held out). Each class gives its share, and keeps at least one image."""
    images, labels = part
    sizes = np.bincount(labels)
    count = max(1, round(count))
    if count > len(labels) - len(sizes):
        raise UsageError(f"{source} has too few images: {count} of {len(labels)} cannot be held out")
    shuffled = _fixed_order(len(labels))
    order = shuffled[np.argsort(labels[shuffled], kind="stable")]
    # An image's place in its class, from 1/n to 1: the lowest go first, and those at 1 never.
    place = np.concatenate([np.arange(1, size + 1) / size for size in sizes])
    held = np.zeros(len(labels), bool)
    held[order[np.argsort(place, kind="stable")[:count]]] = True
    return (images[~held], labels[~held]), (images[held], labels[held])


def _fixed_order(count: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(count)  # NumPy never changes this stream


def _moments(images: np.ndarray) -> tuple[list[float], list[float]]:
    sample = images[:: max(1, images.size // 4_000_000)]
    mean, std = sample.mean((0, 2, 3)) / 255, sample.std((0, 2, 3)) / 255
    return mean.round(4).tolist(), std.clip(min=1 / 255).round(4).tolist()


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))
