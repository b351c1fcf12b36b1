"""A lock for mounts where `flock` is missing, or holds on one machine only: a file that its holder keeps renewing."""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle.runs.files import POSIX_FILES, retried

SUFFIX = ".holder"
RENEW_SECONDS, LAPSE_SECONDS = 2.0, 30.0
SETTLE_SECONDS = 0.2  # for a rival that found the same lapsed lease to show itself
UNKNOWN = "unknown"
LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "nobrl"}


class Lease:
    def __init__(self, lock: Path) -> None:
        self.path = lock.with_name(lock.name + SUFFIX)
        self._content, self._process, self._released = b"", os.getpid(), threading.Event()

    def is_held(self) -> bool:
        holder, renewed = self._read()
        if type(pid := holder.get("pid")) is int and holder.get("machine") == _machine() and POSIX_FILES:
            return _started(pid) in (UNKNOWN, holder.get("started"))
        return time.time() - renewed < LAPSE_SECONDS

    def outwait(self) -> None:
        """Wait until a holder on another machine has either shown that it is alive, or let the lease lapse."""
        holder, renewed = found = self._read()
        deadline = time.monotonic() + min(LAPSE_SECONDS, renewed + LAPSE_SECONDS - time.time())
        while holder.get("machine") != _machine() and time.monotonic() <= deadline and self._read() == found:
            time.sleep(RENEW_SECONDS / 10)

    def take(self) -> bool:
        lapsed = self.path.exists()
        if self.is_held():
            return False
        holder = {"machine": _machine(), "pid": self._process, "started": _started(self._process)}
        self._content = json.dumps(holder | {"token": os.urandom(8).hex()}).encode()
        if lapsed:
            self.path.unlink(missing_ok=True)
        try:
            with self.path.open("xb") as file:
                file.write(self._content)
        except FileExistsError:
            return False
        time.sleep(SETTLE_SECONDS * lapsed)
        threading.Thread(target=self._renew, name="treadle-lease", daemon=True).start()
        return self.is_ours()

    def is_ours(self) -> bool:
        try:
            return retried(self.path.read_bytes) == self._content
        except (FileNotFoundError, NotADirectoryError):
            return False

    def release(self) -> None:
        if self._process == os.getpid():
            self._released.set()
            with suppress(OSError):
                if self.is_ours():
                    self.path.unlink()

    def _renew(self) -> None:
        """By writing, since some mounts cannot set a file's time."""
        while not self._released.wait(RENEW_SECONDS):
            with suppress(OSError), self.path.open("r+b") as file:
                if file.read() != self._content:
                    return
                file.seek(0)
                file.write(self._content)

    def _read(self) -> tuple[dict[str, Any], float]:
        """Who holds it, and when it was last renewed. NFS has the time right only once the file is opened."""
        try:
            with retried(lambda: self.path.open("rb")) as file:
                renewed = os.fstat(file.fileno()).st_mtime
                with suppress(ValueError, TypeError):
                    return dict(json.load(file)), renewed
                return {}, renewed
        except (FileNotFoundError, NotADirectoryError):
            return {}, 0.0


def locks_locally(path: Path) -> bool:
    """Whether Linux says that the path is on a mount where other machines do not see this one's `flock`."""
    with suppress(OSError):
        device = path.stat().st_dev
        for fields in map(str.split, Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()):
            if fields[2] == f"{os.major(device)}:{os.minor(device)}":
                kind = fields[fields.index("-") + 1]
                return kind.partition(".")[0] == "fuse" or not LOCAL_LOCKS.isdisjoint(fields[-1].split(","))
    return False


def _machine() -> str:
    """Within which a process id means one process. Containers may share a host's name."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def process_facts(pid: str) -> list[str]:
    """What Linux says of a process: first its state and its parent, and as the twentieth, when it started."""
    return Path("/proc", pid, "stat").read_text(errors="replace").rpartition(")")[2].split()


def _started(pid: int) -> str | None:
    """What tells a process from a later one with its id. None if it has ended."""
    try:
        if POSIX_FILES:  # on Windows it would be a Ctrl-C
            os.kill(pid, 0)
        if Path("/proc/self/stat").exists():
            fields = process_facts(str(pid))
            return None if fields[0] == "Z" else fields[19]
    except (FileNotFoundError, ProcessLookupError):
        return None
    except PermissionError:
        pass
    return UNKNOWN
