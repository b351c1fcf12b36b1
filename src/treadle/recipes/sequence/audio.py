"""Sound files to and from 8-bit mu-law codes."""

import codecs
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from treadle.errors import UsageError, needs_extra

SUFFIXES = (".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".caf", ".w64", ".sph")
"""These name nothing but sound, so a damaged file or a missing extra is reported as such."""
HEAD = 4096
MU = 255
BLOCK = 2**18
QUIETEST = 1e-12
"""A lower peak is what rounding leaves of a constant signal."""


def is_sound(path: Path) -> bool:
    """By its suffix, or else by whether soundfile can open it."""
    if path.suffix.lower() in SUFFIXES:
        return True
    with path.open("rb") as file:
        head = file.read(HEAD)
    # libsndfile takes UTF-16's mark for the start of an MP3 frame, and any text named .au for bare samples.
    if head.startswith(codecs.BOM_UTF16_LE) or _is_text(head):
        return False
    try:
        import soundfile

        return bool(soundfile.info(_name(path)).frames)
    except (ImportError, OSError, RuntimeError, TypeError):  # the last is for .raw, which has no rate
        return False


def _is_text(head: bytes) -> bool:
    return b"\0" not in head and "\ufffd" not in head.decode(errors="replace")[:-1]  # the last may be cut in two


def _name(path: Path) -> str | bytes:
    """libsndfile needs a name, and no open file, for formats that have no header."""
    return str(path) if os.name == "nt" else os.fsencode(path)


def encode(signal: np.ndarray) -> np.ndarray:
    bent = np.sign(signal) * np.log1p(MU * np.abs(signal)) / np.log1p(MU)
    return np.floor(MU * (bent + 1) / 2 + 0.5).astype(np.uint8)


def decode(codes: np.ndarray) -> np.ndarray:
    bent = 2 * codes.astype(np.float64) / MU - 1
    return np.sign(bent) * ((1 + MU) ** np.abs(bent) - 1) / MU


def read(path: Path, rate: int) -> np.ndarray:
    """Mono, centred and scaled to a peak of 1. The file is read twice, so that only its codes are ever held whole."""
    blocks = [(len(block), block.sum(), block.min(), block.max()) for block in _blocks(path, rate) if len(block)]
    if not blocks:
        raise UsageError(f"{path} is empty: it holds no sound")
    counts, sums, lows, highs = np.array(blocks).T
    mean = sums.sum() / counts.sum()
    peak = max(highs.max() - mean, mean - lows.min())
    if not np.isfinite(peak):
        raise UsageError(f"{path} holds samples that are not finite")
    codes, done = np.empty(int(counts.sum()), np.uint8), 0
    for block in _blocks(path, rate):
        codes[done : done + len(block)] = encode((block - mean) / peak if peak > QUIETEST else np.zeros_like(block))
        done += len(block)
    return codes


def write(path: Path, codes: np.ndarray, rate: int) -> None:
    with needs_extra("audio"):
        import soundfile

    with path.open("wb") as file:
        soundfile.write(file, decode(codes), rate, subtype="PCM_16", format="WAV")


def _blocks(path: Path, rate: int) -> Iterator[np.ndarray]:
    with needs_extra("audio"):
        import soundfile
        import soxr

    try:
        path.open("rb").close()  # libsndfile would only say "System error"
        with soundfile.SoundFile(_name(path)) as sound:
            resampler = soxr.ResampleStream(sound.samplerate, rate, 1, dtype="float64")
            last = False
            while not last:
                block = sound.read(BLOCK, always_2d=True).mean(1)
                last = len(block) < BLOCK
                yield block if sound.samplerate == rate else resampler.resample_chunk(block, last)
    except soundfile.LibsndfileError as error:
        raise UsageError(f"{path} cannot be read as sound: {error.error_string}") from None
