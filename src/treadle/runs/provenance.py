"""Where and how a run was made."""

import os
import platform
import socket
import subprocess
import sys
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from treadle.runs.redaction import command, redacted

MAX_DIFF = 1_000_000
SECRET_FILES = ("*.env", "*.env.*", "*.envrc", "*secret*", "*credential*", "*.netrc", "*.pem", "*.key", "*id_rsa")
LIBRARIES = ("treadle", "torch", "numpy", "safetensors")


@cache
def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().split("\n\n")[0].splitlines() if info.exists() else []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    if "model name" not in fields:
        return platform.machine()
    return f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"


def provenance(devices: list[str]) -> dict[str, Any]:
    """Holds nothing from the environment, untracked files or git remotes, where secrets live."""
    versions = {name: str(sys.modules[name].__version__) for name in LIBRARIES if name in sys.modules}
    commit = _git("rev-parse", "HEAD")
    return {
        "command": command(),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "devices": devices,
        "versions": {"python": platform.python_version(), **versions},
        "git": commit and {"commit": commit.strip(), "diff": _diff()},
    }


def _diff() -> str | None:
    left_out = [f":(top,exclude,icase){pattern}" for pattern in SECRET_FILES]
    diff = _git("diff", "--no-color", "--no-ext-diff", "--no-textconv", "HEAD", "--", ":(top)", *left_out)
    return diff and redacted(diff)


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", "--no-optional-locks", *arguments], capture_output=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout[:MAX_DIFF].decode(errors="replace")
