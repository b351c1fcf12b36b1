"""Camera frames and masks as the networks take them, the same in training and on the road."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from treadle import UsageError

SIZE, FULL_SIZE = (200, 88), (800, 600)
SHAPES = {"rgb": (88, 200, 3), "mask": (88, 200)}
CLASSES = 6
CLASS_OF_ID = np.array([0, 0, 0, 0, 1, 0, 2, 3, 2, 0, 4, 0, 5], np.uint8)


def read_picture(path: Path, sensor: str, cut: Sequence[int]) -> np.ndarray:
    try:
        content = path.read_bytes()
        Image.open(BytesIO(content), formats=["PNG"]).verify()  # decoding alone checks no checksum
        with Image.open(BytesIO(content), formats=["PNG"]) as picture:
            return prepared(picture, sensor, cut)
    except Image.UnidentifiedImageError as error:
        raise UsageError(f"cannot read {path}: it is damaged, or not a PNG") from error
    except Exception as error:  # Pillow fails in many ways
        raise UsageError(f"cannot read {path}: {error}") from error


def prepared(picture: Image.Image, sensor: str, cut: Sequence[int]) -> np.ndarray:
    """A frame in BGR, or a mask's classes."""
    if picture.size not in (SIZE, FULL_SIZE):
        raise UsageError(f"a picture must be 200x88 or 800x600, not {picture.width}x{picture.height}")
    picture = picture.convert("RGB") if sensor == "rgb" else picture
    if picture.size == FULL_SIZE:
        filter = Image.Resampling.BICUBIC if sensor == "rgb" else Image.Resampling.NEAREST
        picture = picture.crop((0, cut[0], picture.width, cut[1])).resize(SIZE, filter)
    if sensor == "rgb":
        return np.frombuffer(picture.tobytes("raw", "BGR"), np.uint8).reshape(SHAPES["rgb"])
    ids = np.atleast_3d(np.asarray(picture))[..., 0]
    if ids.max() >= len(CLASS_OF_ID):
        raise UsageError(f"a mask holds the id {ids.max()}, and CARLA 0.8's are 0 to {len(CLASS_OF_ID) - 1}")
    return CLASS_OF_ID.take(ids)
