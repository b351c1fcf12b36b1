"""Image files, as cameras and editors save them, to uint8 arrays of one size."""

import math
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from treadle.errors import UsageError
from treadle.vision.parts import check_fits

MAX_PIXELS = 80_000_000
LARGEST_KEPT = 64
"""Unless a size is asked for, larger pictures and pictures of mixed sizes become squares with this side."""
# Pillow knows more, but hands some (EPS) to other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
# HEIC cannot be read, and is listed so that such photos are refused by name and not passed over.
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif"}
SUFFIXES |= {".ppm", ".pgm", ".pbm", ".pnm"}
# By EXIF orientation. ImageOps.exif_transpose also rewrites the other tags, and fails on the odd ones of some cameras.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_pictures(paths: Sequence[Path], size: tuple[int, int] | None = None, grey: bool = False) -> np.ndarray:
    """NCHW, upright, on white where transparent, and scaled and cut about the centre to (height, width)."""
    check_fits(len(paths) * 3 * math.prod(size or (LARGEST_KEPT, LARGEST_KEPT)), f"{len(paths):,} images of this size")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # about odd metadata or size, and naming no file
        pool = ThreadPoolExecutor()
        try:
            pictures = list(pool.map(lambda path: _read(path, size), paths))
        finally:
            pool.shutdown(cancel_futures=True)
    if len({picture.size for picture in pictures}) > 1:
        pictures = [_fit(picture, (LARGEST_KEPT, LARGEST_KEPT)) for picture in pictures]
    return _stack([picture.convert("L") for picture in pictures] if grey else pictures)


def conform(images: np.ndarray, size: tuple[int, int] | None, channels: int | None = None) -> np.ndarray:
    """An NCHW array scaled and coloured just as files are, so that a model sees the same in training and in use."""
    size, channels = size or images.shape[2:], channels or images.shape[1]
    if images.shape[1:] == (channels, *size):
        return images
    if not len(images):
        return np.empty((0, channels, *size), np.uint8)
    check_fits(len(images) * channels * math.prod(size), f"{len(images):,} images of this size")
    planes = images[:, 0] if images.shape[1] == 1 else images.transpose(0, 2, 3, 1)
    return _stack([_fit(Image.fromarray(plane), size).convert("L" if channels == 1 else "RGB") for plane in planes])


def _stack(pictures: list[Image.Image]) -> np.ndarray:
    return np.stack([np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1) for picture in pictures]).copy(order="C")


def _fit(picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    return ImageOps.fit(picture, size[::-1], Image.Resampling.BICUBIC)


def _read(path: Path, size: tuple[int, int] | None) -> Image.Image:
    try:
        Image.init()
        # Given a name, Pillow maps a plain TIFF into memory, and scrambles it if it lies sideways.
        with open(path, "rb") as content, Image.open(content, formats=[f for f in FORMATS if f in Image.OPEN]) as file:
            if file.width * file.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if size is None and max(file.size) > LARGEST_KEPT:
                size = (LARGEST_KEPT, LARGEST_KEPT)
            if size:
                file.draft(None, (2 * max(size),) * 2)  # a JPEG then decodes at a fraction of its size
            picture = _rgb(file)
            if (orientation := file.getexif().get(ExifTags.Base.Orientation)) in UPRIGHT:
                picture = picture.transpose(UPRIGHT[orientation])
    except Image.DecompressionBombError as error:
        raise UsageError(f"{path} has more than {MAX_PIXELS:,} pixels; scale it down") from error
    except Image.UnidentifiedImageError as error:
        raise UsageError(f"cannot read {path}: it is damaged, or none of {', '.join(FORMATS)}") from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    return _fit(picture, size) if size else picture


def _rgb(picture: Image.Image) -> Image.Image:
    if picture.mode == "F" or (picture.mode, picture.format) == ("I", "TIFF"):
        raise ValueError("its pixels are floating point, signed or 32-bit, with no fixed range; use 8 or 16 bits")
    if picture.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale
        deep = np.asarray(picture)
        picture = Image.fromarray(np.where(deep == picture.info.get("transparency"), 255, deep >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
