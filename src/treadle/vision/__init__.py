"""What image recipes share: data sets, whole-batch augmentation and ResNet-20. `NAMES` loads no torch."""

# ruff: noqa: F401
from importlib import import_module
from typing import TYPE_CHECKING, Any

from treadle.vision.names import NAMES

if TYPE_CHECKING:
    from treadle.vision.augment import crop, cutout, flip, normalise
    from treadle.vision.folders import image_files
    from treadle.vision.pictures import read_pictures
    from treadle.vision.resnet import ResNet20
    from treadle.vision.sets import ImageDatasets, Images, load_images, load_labelled, open_images

_EXPORTS = {
    "augment": ("crop", "cutout", "flip", "normalise"),
    "folders": ("image_files",),
    "pictures": ("read_pictures",),
    "resnet": ("ResNet20",),
    "sets": ("ImageDatasets", "Images", "load_images", "load_labelled", "open_images"),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
