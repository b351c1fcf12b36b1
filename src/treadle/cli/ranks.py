"""`--ranks N`: the same command under torchrun, on this machine alone."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from treadle.errors import Diverged, UsageError

FAILURE_FILE = "TREADLE_FAILURE_FILE"
"""Where a rank leaves its message, so that the user reads it once and not once per rank."""
PLATFORM_DEFAULTS = {
    "linux": {"GLOO_SOCKET_IFNAME": "lo"},
    "darwin": {"GLOO_SOCKET_IFNAME": "lo0"},
    "win32": {"USE_LIBUV": "0"},  # torch's builds for Windows may lack it
}


def launch(ranks: int, arguments: Sequence[str]) -> None:
    from unittest.mock import patch

    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from treadle.data.workers import stop_signals, usable_cores

    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // ranks)), **PLATFORM_DEFAULTS.get(sys.platform, {})}
    forwarded = stop_signals() + ([signal.SIGQUIT] if hasattr(signal, "SIGQUIT") else [])
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(patch.dict(os.environ, {**defaults, **os.environ, FAILURE_FILE: str(folder / "failure")}))
        for number in forwarded:  # torchrun leaves its own handlers behind
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)  # its account of a failed rank would bury the rank's own
        flags = [
            *("--nproc-per-node", str(ranks), "--local-addr", "127.0.0.1", "--log-dir", str(folder)),
            *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"),
            *("--signals-to-handle", ",".join(number.name for number in forwarded)),
        ]
        try:
            torchrun.run(torchrun.parse_args([*flags, "-m", "--", "treadle", *arguments]))
        except SignalException as error:
            raise SystemExit(128 + error.sigval) from None
        except ChildFailedError as error:
            for status, kind in ((2, UsageError), (1, Diverged)):
                if (message := folder / f"failure.{status}").exists():
                    raise kind(message.read_text("utf-8")) from None
            rank, failure = error.get_first_failure()
            print(f"treadle: rank {rank} ended with status {failure.exitcode}", file=sys.stderr)
            raise SystemExit(failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode) from None
