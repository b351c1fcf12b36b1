"""Many programs in one launch of several ranks."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from differential.check import check, describe
from differential.program import Program

SECONDS_TO_START, SECONDS_EACH = 120, 5


def check_on_ranks(programs, device):
    """For each program, how it fared and None, or None and the description of its failure."""
    ranks = programs[0].ranks
    flags = ["--nproc-per-node", str(ranks), "--local-addr", "127.0.0.1", "--rdzv-backend", "c10d"]
    flags += ["--rdzv-endpoint", "127.0.0.1:0", "-m", "differential.on_ranks", device]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with TemporaryDirectory() as folder:
        torch.save(list(map(astuple, programs)), f"{folder}/programs.pt")
        with subprocess.Popen(
            [sys.executable, "-m", "torch.distributed.run", *flags], cwd=folder, env=environment
        ) as job:
            with suppress(subprocess.TimeoutExpired):
                job.wait(SECONDS_TO_START + SECONDS_EACH * len(programs))
            job.terminate()
        logs = [Path(folder, f"rank-{rank}.jsonl") for rank in range(ranks)]
        reports = [list(map(json.loads, log.read_text().splitlines())) if log.exists() else [] for log in logs]
    outcomes = [max(each, key=lambda report: report[1] is not None) for each in zip(*reports, strict=False)]
    if len(outcomes) < len(programs):
        outcomes.append((None, describe(programs[len(outcomes)], RuntimeError("a rank died or hung"), device)))
    return outcomes + (check_on_ranks(rest, device) if (rest := programs[len(outcomes) :]) else [])


def main(device):
    with open(f"rank-{os.environ['RANK']}.jsonl", "w") as log:
        for values in torch.load("programs.pt"):
            try:
                report = check(Program(*values), device), None
            except Exception as error:
                report = None, describe(Program(*values), error, device)
            print(json.dumps(report), file=log, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
