"""Pictures as PNG bytes."""

import base64
import io
import math
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from treadle.errors import UsageError

CHANNELS = (1, 3, 4)


def encode(picture: Any) -> bytes:
    """From a PIL image, or a tensor or array (HW, CHW, HWC or a batch) of integers to 255 or of floats to 1."""
    if not isinstance(picture, PIL.Image.Image):
        picture = PIL.Image.fromarray(_pixels(picture))
    buffer = io.BytesIO()
    (picture if picture.mode in ("L", "RGB") else picture.convert("RGBA")).save(buffer, "PNG")
    return buffer.getvalue()


def data_address(picture: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"


def logged_picture(run: Path | None, value: dict[str, Any], longest: int) -> PIL.Image.Image | None:
    """The picture that a row names, shrunk to fit. None if it is missing, damaged or outside the run."""
    if run is None:
        return None
    try:
        file = (run / value["image"]).resolve()
        if not file.is_relative_to(run.resolve()):
            return None
        with PIL.Image.open(file, formats=["PNG"]) as picture:
            picture.thumbnail((longest, longest))
            return picture.copy()
    except (KeyError, TypeError, OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError):
        return None


def _pixels(picture: Any) -> np.ndarray:
    if hasattr(picture, "detach"):
        picture = picture.detach().cpu()
        picture = picture.float() if picture.is_floating_point() else picture  # NumPy has no bf16
    pixels = np.asarray(picture)
    if pixels.ndim == 4 and pixels.size:
        return _grid(np.stack([_pixels(each) for each in pixels]))
    if pixels.ndim == 3 and pixels.shape[0] in CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    shaped = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in CHANNELS)
    if not shaped or not pixels.size or pixels.dtype.kind not in "biuf":
        raise UsageError(
            f"an image must be numbers shaped HW, CHW or HWC with 1, 3 or 4 channels, not {pixels.dtype} {pixels.shape}"
        )
    if pixels.dtype.kind in "bf":
        pixels = np.nan_to_num(pixels.astype(np.float32)).clip(0, 1) * 255 + 0.5
    pixels = pixels.clip(0, 255).astype(np.uint8)
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def _grid(pictures: np.ndarray) -> np.ndarray:
    """In rows, as near to a square as they go, with a grey line around each."""
    columns = math.ceil(math.sqrt(len(pictures)))
    margins = [(0, -len(pictures) % columns), (1, 1), (1, 1), (0, 0)]
    cells = np.pad(pictures, margins[: pictures.ndim], constant_values=128)
    return np.vstack([np.hstack(row) for row in cells.reshape(-1, columns, *cells.shape[1:])])
