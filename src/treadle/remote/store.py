"""The objects under a URL, through fsspec. Its credentials go no further than this file."""

import errno
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from treadle.errors import UsageError
from treadle.runs.files import cache_folder
from treadle.runs.redaction import MASK, redacted

BUCKETS = {"s3", "s3a", "gs", "gcs", "abfs", "az", "oci", "oss"}
"""They need no folders, and asking for one may create a bucket."""
_CACHES = re.compile(r"^((simple|file|block)cache::|cached::)+")
_SIGN_IN = re.compile(
    r"(?:(?<=s3://)|(?<=s3a://)|(?<=://)(?![^/:@]*:\d+/))"  # elsewhere, digits and a slash are a port
    r"([^/:@]*):([^@]*(?:@[^/@]*)*)@|(?:(?<=http://)|(?<=https://))([^/:@]*)@"
)


class RemoteError(OSError):
    """A run's URL could not be read or written."""


class Outage(RemoteError):
    """Trying again may help."""


class Store:
    """For one thread, since some file systems hold a single connection."""

    def __init__(self, where: str | os.PathLike[str]) -> None:
        self._given = _CACHES.sub("", _with_slashes(os.fspath(where))).rstrip("/")  # a cache would hide a new writer
        self._sign_in = _SIGN_IN.search(self._given)
        self.url, _, query = _SIGN_IN.sub("", self._given).partition("?")
        """Without credentials."""
        password = self._sign_in and (self._sign_in[2] or self._sign_in[3])
        self._secrets = [secret for each in (password, query) if each for secret in (each, unquote(each))]
        self.name = re.sub(r"[^\w.=+-]|^\.", "_", self.url.rpartition("/")[2])[:100] or "run"

    def cache(self, kind: str) -> Path:
        """A local folder that belongs to this URL."""
        return cache_folder() / kind / hashlib.sha256(os.fsencode(self.url)).hexdigest()[:12]

    def below(self, name: str) -> str:
        """The URL of a folder in this one, with the credentials."""
        path, mark, query = self._given.partition("?")
        return f"{path}/{name}{mark}{query}"

    def list(self, folder: str = "") -> dict[str, int | None]:
        """Each name with its size, which is None for a folder."""
        with self._at(folder) as (system, path), suppress(FileNotFoundError):
            system.invalidate_cache()
            found = system.ls(path, detail=True)
            sizes = {entry["name"]: None if entry["type"] == "directory" else entry["size"] for entry in found}
            if sizes.pop(path, None) is not None and not sizes:
                raise NotADirectoryError(errno.ENOTDIR, "it is a file, and a run needs a folder")
            sizes.pop(f"{path}/", None)  # the empty object that stands for a folder
            return {name.rstrip("/").rpartition("/")[2]: size for name, size in sizes.items()}
        return {}

    def read(self, key: str) -> bytes | None:
        with self._at(key) as (system, path), suppress(FileNotFoundError):
            return bytes(system.cat_file(path))
        return None

    def get(self, key: str, target: Path) -> bool:
        """Whether it was there."""
        with self._at(key) as (system, path), suppress(FileNotFoundError):
            system.get_file(path, os.fspath(target))
            return True
        return False

    def write(self, key: str, content: bytes) -> None:
        with self._at(key, writing=True) as (system, path):
            system.pipe_file(path, content)

    def put(self, source: Path, key: str, on_progress: Callable[[], None]) -> None:
        from fsspec.callbacks import Callback

        with self._at(key, writing=True) as (system, path):
            callback = Callback(hooks={"progress": lambda *_, **__: on_progress()})
            system.put_file(os.fspath(source), path, callback=callback)

    def delete(self, key: str) -> None:
        with self._at(key) as (system, path), suppress(FileNotFoundError):
            system.rm_file(path)

    @cached_property
    def _root(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        url, options = self._given, {"skip_instance_cache": True, "use_listings_cache": False}
        if self._sign_in and url.startswith(("s3://", "s3a://")):  # s3fs would take them for the bucket's name
            return url_to_fs(self.url, key=unquote(self._sign_in[1]), secret=unquote(self._sign_in[2]), **options)
        return url_to_fs(url, **options)

    @contextmanager
    def _at(self, key: str, writing: bool = False) -> Iterator[tuple[Any, str]]:
        """The file system and the key's path. Each library has errors of its own, and they may repeat the URL."""
        try:
            system, root = self._root
            path = f"{root}/{key}".rstrip("/")
            if writing and self.url.partition(":")[0] not in BUCKETS:
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            yield system, path
            return
        except Exception as error:
            kind, text = UsageError if _is_lasting(error) else Outage, f"{type(error).__name__}: {error}"
        if "Install s3fs" in text:
            text = "it needs s3fs: pip install 'treadle[s3]'"
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        self.__dict__.pop("_root", None)  # its connection may be dead
        message = redacted(f"cannot {'write to' if writing else 'use'} {self.url}: {text}")
        raise kind(message)  # outside the `except`, so that it has no error as its context


def _with_slashes(url: str) -> str:
    """Path makes s3:/bucket of s3://bucket, and file:/tmp of file:///tmp."""
    return re.sub(r"(^|::)([\w+.-]+):/(?!/)", lambda found: found[0] + "/" * (1 + (found[2] in ("file", "local"))), url)


def _is_lasting(error: Exception) -> bool:
    kinds = (PermissionError, FileNotFoundError, NotADirectoryError, FileExistsError, ImportError, NotImplementedError)
    names = re.compile("Credential|Authentication|ParamValidation|ProfileNotFound")
    return isinstance(error, (*kinds, ValueError, TypeError)) or bool(names.search(type(error).__name__))
