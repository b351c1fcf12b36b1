"""A person's own script as a job."""

import atexit
import json
import runpy
import sys
from pathlib import Path
from typing import Any

from treadle.catalog.jobfile import Job
from treadle.data.workers import stop_signals
from treadle.errors import UsageError
from treadle.jobs.folder import run_status


def flag(name: str, value: Any) -> str:
    # Not --name=false, which argparse's type=bool would read as true.
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value if isinstance(value, str) else json.dumps(value)}"


def run_script(script: Path, job: Job) -> None:
    """Do in this process what `python SCRIPT --run=RUN --NAME=VALUE...` would."""
    sys.argv = [str(script), *(flag(*pair) for pair in {"run": str(job.run), **job.settings}.items())]
    sys.path.insert(0, str(script.resolve().parent))
    atexit._clear()  # a forked process skips exit handlers: drop the parent's, and call the script's below
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        if ending.code in [128 + number for number in stop_signals()]:
            raise
        if ending.code == 2:
            raise UsageError(f"{script.name} refused its flags (exit status 2): {' '.join(sys.argv[1:])}") from None
        if ending.code:
            raise RuntimeError(f"{script.name} exited with {ending.code!r}") from None
    finally:
        atexit._run_exitfuncs()
    if not job.run.exists():
        raise UsageError(f"{script.name} wrote nothing at {job.run}: pass its --run flag on, as run=")
    if (status := run_status(job)) in ("stopped", "failed"):
        raise RuntimeError(f"{script.name} ended, but its run has {status}. To finish a run early, call step.stop()")
