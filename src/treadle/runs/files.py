"""Files that are whole or absent."""

import errno
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from treadle.errors import UsageError

T = TypeVar("T")
POSIX_FILES = hasattr(os, "O_DIRECTORY")
"""False on Windows, which cannot open a folder, nor rename or replace a file that someone has open."""
BUSY_SECONDS = 5
BUSY = (errno.ESTALE, errno.EBUSY, errno.ETXTBSY)
UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOLCK, 524)  # 524: Linux's ENOTSUPP
URL = re.compile(r"(\w+::)*(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+):/")
"""Also matches s3:/bucket, which is what Path makes of a URL, and fsspec's chains. A drive letter is no scheme."""
UNLINKED = re.compile(r"\.(nfs|fuse_hidden|__smb)[0-9A-Fa-f]+$")
"""What mounts call a deleted file that is still open. It is no part of a run, and may be impossible to move."""


def is_url(where: object) -> bool:
    return isinstance(where, str | os.PathLike) and bool(URL.match(Path(where).as_posix() + "/"))


def local_path(where: str | os.PathLike[str]) -> Path:
    """A path that the user gave, with ~ expanded. A URL is refused, since Path would take it for a relative path."""
    if url := URL.match(Path(where).as_posix() + "/"):
        raise UsageError(
            f"{url['scheme']}://... is a URL, and only local paths can be used here: "
            "give a path on this machine, or on a file system that is mounted on it"
        )
    return Path(os.path.expanduser(where))  # unlike Path.expanduser, it leaves a name such as ~draft alone


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TREADLE_CACHE") or home / "treadle").expanduser().absolute()


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's list of names, durable."""
    if not POSIX_FILES and path.is_dir():
        return
    descriptor = retried(lambda: os.open(path, os.O_RDONLY if POSIX_FILES else os.O_RDWR))
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (*UNSUPPORTED, errno.EACCES, errno.EBADF):  # what mounts say that cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> Path:
    """Rename a file in one step, replacing any at `target`."""
    return retried(lambda: source.replace(target), if_denied=True)


def move_folder(source: Path, target: Path, last: str = "") -> Path:
    """In one step where that can be done. Otherwise file by file, into what `target` holds, ending with `last`."""
    try:
        return retried(lambda: source.replace(target), if_busy=False)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOSPC, errno.EIO):
            raise
    target.mkdir(exist_ok=True)
    move_into(target, source, names_in(source), last)
    shutil.rmtree(source, ignore_errors=True)
    return target


def move_into(target: Path, source: Path, names: Iterable[str], last: str) -> None:
    """Each of these files and folders, ending with `last`. A link is moved, and not what it points to."""
    for name in sorted(names, key=lambda name: name == last):
        is_folder = (source / name).is_dir() and not (source / name).is_symlink()
        (move_folder if is_folder else rename)(source / name, target / name)


def names_in(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if not UNLINKED.match(name)]


def files_below(folder: Path) -> Iterator[str]:
    """By their paths from there."""
    for parent, _, names in os.walk(folder):
        yield from (os.path.join(parent, name)[len(str(folder)) + 1 :] for name in names if not UNLINKED.match(name))


def retried(operation: Callable[[], T], if_denied: bool = False, if_busy: bool = True) -> T:
    """On Windows and CIFS a reader and a rename each block the other briefly. On NFS a replaced file is stale."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            return operation()
        except OSError as error:
            denied = isinstance(error, PermissionError) and (if_denied or not POSIX_FILES)
            if not (denied or (if_busy and error.errno in BUSY)) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


@contextmanager
def whole_file(
    path: str | os.PathLike[str], mode: str = "wb", *, durable: bool = True, **keywords: Any
) -> Iterator[IO[Any]]:
    """Open a file that takes its name only once it is written to the end. With `durable`, it survives a power cut."""
    if not mode.startswith("w"):
        raise UsageError(f'a whole file is written afresh, so mode must be "w" or "wb", not {mode!r}')
    path = local_path(path)
    draft = path.with_name(f".{path.name[:60]}.{os.urandom(6).hex()}.draft")
    try:
        with draft.open(mode, **keywords) as file:
            yield file
        if durable:
            sync(draft)
        rename(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()
    if durable:
        sync(path.parent)


def write_bytes(path: Path, content: bytes, *, durable: bool = True) -> None:
    with whole_file(path, durable=durable) as file:
        file.write(content)


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    write_bytes(path, json.dumps(value, indent=1).encode() + b"\n", durable=durable)


def read_json(path: Path) -> Any:
    try:
        return json.loads(retried(path.read_bytes))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error


def read_dict(path: Path) -> dict[str, Any]:
    """Of a JSON file that may be gone or damaged at any time. It then counts as empty."""
    with suppress(OSError, UsageError):
        return content if isinstance(content := read_json(path), dict) else {}
    return {}
