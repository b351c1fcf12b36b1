"""A folder of images per class, alone or under train, valid and test."""

import os
from pathlib import Path
from unicodedata import normalize

import numpy as np

from treadle.errors import UsageError
from treadle.runs.run import RECORD, STATUS
from treadle.vision.parts import PART_NAMES, Parts
from treadle.vision.pictures import FORMATS, SUFFIXES, read_pictures

STRAY_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found", "__pycache__")


def list_folder(root: Path) -> Parts:
    """With the files' paths in place of the images."""
    found = {part: _classes(folder) for part, folder in _part_folders(root).items()}
    numbers = {name: number for number, name in enumerate(found["train"])}
    parts = {}
    for part, files in found.items():
        if strange := sorted(files.keys() - numbers.keys()):
            raise UsageError(f"the class {strange[0]!r} of {files[strange[0]][0]} has no folder of training images")
        paths, labels = zip(*((path, numbers[name]) for name in files for path in files[name]), strict=True)
        parts[part] = np.array(paths, object), np.array(labels)
    return Parts(list(numbers), parts)


def read_folder(root: Path, size: tuple[int, int] | None) -> Parts:
    listed = list_folder(root)
    images = read_pictures([path for paths, _ in listed.parts.values() for path in paths], size)
    if not images.any():
        raise UsageError(f"every image in {root} is black; if they have 16 bits, scale their values up to 65,535")
    if all((image == image[0]).all() for image in images):
        images = images[:, :1]
    parts = {}
    for part, (_, labels) in listed.parts.items():
        parts[part], images = (images[: len(labels)], labels), images[len(labels) :]
    return Parts(listed.classes, parts)


def image_files(folder: Path) -> list[Path]:
    """At any depth, in an order that is the same on every system. Hidden and stray files are passed over."""
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        if (place := os.path.realpath(parent)) in seen:  # a link may lead back up
            folders.clear()
            continue
        seen.add(place)
        folders[:] = sorted(filter(_visible, folders))
        files += [Path(parent, name) for name in names if _visible(name) and Path(name).suffix.lower() in SUFFIXES]
    if not files:
        raise UsageError(f"{folder} holds no images (the formats are {', '.join(FORMATS)})")
    return sorted(files, key=lambda path: normalize("NFC", str(path)))


def _raise(error: OSError) -> None:
    raise error


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in STRAY_FOLDERS


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and _visible(path.name) and not _is_runs(path))


def _is_runs(folder: Path) -> bool:
    """What training leaves among the classes after `--data .`."""
    places = [folder, *folder.iterdir()] if folder.name == "runs" else [folder]
    return any((place / RECORD).exists() and (place / STATUS).exists() for place in places)


def _part_folders(root: Path) -> dict[str, Path]:
    folders = _subfolders(root)
    parts = {PART_NAMES.get(folder.name.lower(), ""): folder for folder in folders}
    # "train" may be a class, beside "car" and "ship".
    if "train" not in parts or ("" in parts and not _subfolders(parts["train"])):
        return {"train": root}
    if "" in parts or len(parts) < len(folders):
        names = ", ".join(folder.name for folder in folders)
        raise UsageError(f"{root} holds {names}; beside train, only one valid and one test folder may stand")
    return parts


def _classes(folder: Path) -> dict[str, list[Path]]:
    classes: dict[str, list[Path]] = {}
    for path in _subfolders(folder):
        # macOS spells accented names with other code points, and a name need not be valid UTF-8.
        name = normalize("NFC", os.fsencode(path.name).decode(errors="backslashreplace"))
        classes.setdefault(name, []).extend(image_files(path))
    if not classes:
        raise UsageError(f"{folder} needs a folder of images for each class, and holds no folders")
    return dict(sorted(classes.items()))
