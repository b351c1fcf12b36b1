"""From --data to examples for training, validation and test."""

import codecs
import hashlib
import heapq
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np

from treadle import UsageError
from treadle.recipes.sequence import audio
from treadle.recipes.sequence.alphabet import BLOCK, Alphabet
from treadle.recipes.sequence.settings import BUILT_IN

SPLITS = {
    "train": "train",
    "training": "train",
    "valid": "valid",
    "val": "valid",
    "validation": "valid",
    "test": "test",
}
CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")
MAPPED_FROM = 2**24
"""Smaller files are read whole, since each map holds a file descriptor."""
TEST_SHARE, VALID_SHARE, MOST_VALID = 0.1, 0.02, 2**17

Examples = list[tuple[str, np.ndarray]]
"""Each example's origin and its bytes."""


@dataclass
class Corpus:
    splits: dict[str, Examples]
    is_audio: bool

    def examples(self, split: str) -> list[np.ndarray]:
        return [elements for _, elements in self.splits[split]]

    def alphabet(self, symbols: str | None) -> Alphabet:
        """The alphabet that --alphabet asks for."""
        if self.is_audio or symbols == "bytes":
            return Alphabet()
        if symbols is not None:
            return self.checked(Alphabet(os.fsencode(symbols)))
        alphabet = Alphabet(())
        for examples in self.splits.values():
            for origin, elements in examples:
                if more := alphabet.unknown(elements):
                    if 0 in more:
                        raise UsageError(
                            f"{origin} holds zero bytes, so it is UTF-16, compressed or not text. "
                            "Save it as UTF-8 text, or give --alphabet bytes to model it as it is. "
                            "Sound needs the audio extra, and a format that soundfile reads"
                        )
                    alphabet = Alphabet(alphabet.symbols + more)
        return alphabet

    def checked(self, alphabet: Alphabet) -> Alphabet:
        for examples in self.splits.values():
            for origin, elements in examples:
                alphabet.check(elements, origin)
        return alphabet

    def summary(self, alphabet: Alphabet) -> str:
        sizes = ", ".join(f"{sum(map(len, self.examples(name))):,} {name}" for name in ("train", "valid", "test"))
        if self.is_audio:
            return f"Frames of sound: {sizes}."
        return f"Bytes of text: {sizes}. {len(alphabet)} symbols."


def load(data: str, rate: int, *, whole: bool = False, returns: bool = False) -> Corpus:
    """Splits that the data lacks are cut from the end of its training part, unless it is wanted `whole`.

    Every line of text ends in a line feed, unless carriage `returns` are to be kept.
    """
    splits: dict[str, Examples]
    if data == BUILT_IN:
        from pydoc_data.topics import topics

        text = "\n".join(dict.fromkeys(topics.values())).encode()
        splits, is_audio = {"train": [("Python's help", np.frombuffer(text, np.uint8))]}, False
    else:
        files = _find(Path(data).expanduser())
        is_audio = _is_audio([path for paths in files.values() for path in paths])
        for path in chain.from_iterable(files.values()):
            if not path.stat().st_size:
                raise UsageError(f"{path} is empty")
        read = partial(audio.read, rate=rate) if is_audio else partial(_read_text, returns=returns)
        splits = {name: [(str(path), read(path)) for path in paths] for name, paths in files.items()}
    total = sum(len(elements) for _, elements in splits["train"])
    held = {"test": total - int(total * (1 - TEST_SHARE)), "valid": min(int(total * VALID_SHARE), MOST_VALID)}
    for name, count in held.items():
        if name not in splits and not whole:
            splits["train"], splits[name] = _cut(splits["train"], count)
    return Corpus(splits, is_audio)


def pieces(examples: list[np.ndarray], rows: int, shortest: int, overlap: int) -> list[np.ndarray]:
    """The same targets, in pieces of like length that fill whole batches, as far as `shortest` targets a piece allow.

    A batch lasts as long as its longest row. With twice as many pieces as examples, none is longer than the mean
    example, so less than half of what is read is padding.
    """
    targets = [max(len(example) - overlap, 0) for example in examples]
    counts = [1] * len(examples)
    longest = sorted((-float(size), index) for index, size in enumerate(targets))
    for _ in range(-(-2 * len(examples) // rows) * rows - len(examples)):
        index = longest[0][1]
        if targets[index] < shortest * (counts[index] + 1):
            break
        counts[index] += 1
        heapq.heapreplace(longest, (-targets[index] / counts[index], index))
    return [
        example[start : end + overlap]
        for example, size, count in zip(examples, targets, counts, strict=True)
        for start, end in pairwise(size * part // count for part in range(count + 1))
    ]


def _find(path: Path) -> dict[str, list[Path]]:
    if path.is_file():
        return {"train": [path]}
    if not path.exists():
        raise UsageError(f"there is no file or folder {path}")
    if not path.is_dir():
        raise UsageError(f"{path} is a pipe or a device, which cannot be read again on resume; save it to a file")
    folders: dict[str, Path] = {}
    for child in sorted(path.iterdir()):
        if (name := SPLITS.get(child.name.lower())) and folders.setdefault(name, child) != child:
            raise UsageError(f"{folders[name]} and {child} are both the {name} set; keep one")
    if "train" not in folders:
        named = {SPLITS.get(child.stem.lower()): child for child in path.iterdir() if child.is_file()}
        if folders:
            raise UsageError(f"{path} has {' and '.join(folder.name for folder in folders.values())} but no train")
        folders = {name: file for name, file in named.items() if name} if "train" in named else {"train": path}
    files = {name: _shuffled(folder) if folder.is_dir() else [folder] for name, folder in folders.items()}
    for name, found in files.items():
        if not found:
            raise UsageError(f"{folders[name]} is empty: it holds no files")
    return files


def _shuffled(folder: Path) -> list[Path]:
    """In a fixed order that ignores what names have in common, so that the last files are a fair sample."""
    return sorted(_walk(folder), key=lambda path: hashlib.sha256(os.fsencode(path.relative_to(folder))).digest())


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if _wanted(name) and not Path(parent, name, "run.json").exists()]
        yield from (Path(parent, name) for name in names if _wanted(name))


def _wanted(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in CLUTTER


def _is_audio(paths: list[Path]) -> bool:
    kinds = {audio.is_sound(path): path for path in paths}
    if len(kinds) > 1:
        raise UsageError(f"the data mixes sound ({kinds[True]}) with other files ({kinds[False]}); keep one kind")
    return True in kinds


def _read_text(path: Path, returns: bool) -> np.ndarray:
    large = path.stat().st_size >= MAPPED_FROM
    text = np.memmap(path, np.uint8, "r") if large else np.fromfile(path, np.uint8)
    if not returns and any(b"\r" in text[start : start + BLOCK].tobytes() for start in range(0, len(text), BLOCK)):
        # Text mode turns CRLF and CR into LF, and Latin-1 leaves every other byte as it is.
        with path.open(encoding="latin-1") as lines, NamedTemporaryFile("w", encoding="latin-1") as copy:
            shutil.copyfileobj(lines, copy)
            copy.flush()
            text = np.memmap(copy.name, np.uint8, "r") if large else np.fromfile(copy.name, np.uint8)
    mark = len(codecs.BOM_UTF8)
    return text[mark:] if text[:mark].tobytes() == codecs.BOM_UTF8 else text


def _cut(examples: Examples, count: int) -> tuple[Examples, Examples]:
    """All but the last `count` elements, and those."""
    kept, held = [], []
    left = sum(len(elements) for _, elements in examples) - count
    for origin, elements in examples:
        if left > 0:
            kept.append((origin, elements[:left]))
        if left < len(elements):
            held.append((origin, elements[max(left, 0) :]))
        left -= len(elements)
    return kept, held
