"""Checksummed downloads into a cache."""

import hashlib
import http.client
import os
import sys
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from treadle.errors import UsageError
from treadle.runs.files import local_path, write_bytes


@dataclass(frozen=True)
class Remote:
    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return local_path(os.environ.get("TREADLE_DATA") or home / "treadle")


def fetch(remote: Remote, folder: Path) -> Path:
    """The file in `folder`. A download lands there only once it is whole and checked."""
    path = folder / remote.name
    if path.exists():
        return path
    print(f"Downloading {remote.url} ({remote.size / 1e6:.1f} MB)", file=sys.stderr)
    try:
        with urllib.request.urlopen(remote.url, timeout=30) as response:
            content = response.read(remote.size + 1)
    except (OSError, http.client.HTTPException) as error:
        raise UsageError(f"cannot download {remote.url}: {error}. Fetch it another way, into {folder}") from error
    if hashlib.sha256(content).hexdigest() != remote.sha256:
        raise UsageError(f"what came from {remote.url} does not have the published checksum, and was not kept")
    folder.mkdir(parents=True, exist_ok=True)
    write_bytes(path, content)
    return path
