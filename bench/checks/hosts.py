"""One torchrun run on two hosts, of which one is lost and comes back: `python -m bench.checks.hosts`, as root on Linux.

The hosts are new network namespaces, joined to each other by a veth pair and to nothing else.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn

import treadle
from bench.checks.sameness import assert_same
from bench.timing import show

STEPS, SAVE, LOST_AT = 200, 20, 90
PATIENCE = 90


def train(run: Path, disturbed: bool) -> None:
    """What each rank runs."""
    rank = os.environ["RANK"]

    def note(step: treadle.Step) -> None:
        with run.with_suffix(f".steps{rank}").open("a") as journal:
            print(step.number, file=journal)
        if disturbed and step.number == LOST_AT and os.environ["GLOO_SOCKET_IFNAME"] == "veth1":
            marker = run.with_suffix(".doomed")
            if not marker.exists():
                marker.write_text(str(os.getpid()))
                time.sleep(PATIENCE)

    def loss(model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch[0] + 0.1 * torch.randn_like(batch[0])), batch[1])

    torch.manual_seed(0)
    x = torch.randn(1001, 16)
    data = (x, x.argmax(1))
    model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 16))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    keywords = {"steps": STEPS, "save": SAVE, "log": 7, "seed": 0, "device": "cpu", "schedule": treadle.Cosine(10)}
    treadle.fit(model, loss, data, valid=data, optimizer=optimizer, batch_size=32, run=run, hooks=[note], **keywords)


class Host:
    def __init__(self, number: int, stack: ExitStack) -> None:
        self.link, self.address, self._stack = f"veth{number}", f"10.77.0.{number + 1}", stack
        # The namespace lasts as long as this `cat`, which lasts as long as its input.
        holder = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self.holder = stack.enter_context(subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        if not self.holder.stdout.readline():
            sys.exit("This needs the right to make network namespaces.")
        self._enter = ["nsenter", "--net", "--target", str(self.holder.pid)]

    def ip(self, words: str) -> None:
        subprocess.run([*self._enter, "ip", *words.split()], check=True)

    def torchrun(self, first: "Host", *arguments: str) -> subprocess.Popen:
        flags = [
            *("--nnodes=2", "--nproc-per-node=1", "--max-restarts=3", f"--local-addr={self.address}"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint={first.address}", f"--rdzv-conf=is_host={self is first}"),
        ]
        torchrun = [sys.executable, "-m", "torch.distributed.run", *flags]
        command = [*self._enter, *torchrun, "-m", "bench.checks.hosts", *arguments]
        variables = {"GLOO_SOCKET_IFNAME": self.link, "OMP_NUM_THREADS": "1"}
        # Otherwise the surviving torchrun never tells a restarted one where the ranks' store is, and both time out.
        variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        agent = self._stack.enter_context(subprocess.Popen(command, env=os.environ | variables, stdout=sys.stderr))
        self._stack.callback(agent.terminate)
        return agent


def joined_hosts(stack: ExitStack) -> tuple[Host, Host]:
    first, second = Host(0, stack), Host(1, stack)
    first.ip(f"link add name {first.link} type veth peer name {second.link} netns {second.holder.pid}")
    for host in (first, second):
        for words in (f"address add {host.address}/24 dev {host.link}", f"link set {host.link} up", "link set lo up"):
            host.ip(words)
    return first, second


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)


def across_hosts(run: Path, disturbed: bool) -> list[object]:
    began = time.monotonic()
    with ExitStack() as stack:
        first, second = joined_hosts(stack)
        arguments = [str(run), "disturbed" if disturbed else "undisturbed"]
        agents = [host.torchrun(first, *arguments) for host in (first, second)]
        if disturbed:
            doomed = run.with_suffix(".doomed")
            until(lambda: doomed.exists() and doomed.read_text())
            second.ip(f"link set {second.link} down")
            agents.pop().kill()
            os.kill(int(doomed.read_text()), signal.SIGKILL)
            time.sleep(5)
            second.ip(f"link set {second.link} up")
            agents.append(second.torchrun(first, *arguments))
        assert [agent.wait(PATIENCE) for agent in agents] == [0, 0]
    trained = [len(run.with_suffix(f".steps{rank}").read_text().split()) for rank in (0, 1)]
    assert all(STEPS + disturbed <= count <= STEPS + disturbed * 2 * SAVE for count in trained), trained
    return [run.name, max(trained), time.monotonic() - began]


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(Path(sys.argv[1]), sys.argv[2] == "disturbed")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            calm, rough = Path(scratch, "undisturbed"), Path(scratch, "one host lost")
            rows = [across_hosts(calm, False), across_hosts(rough, True)]
            assert_same(rough, calm)
        show("Two hosts: the same weights and history, bit for bit", ["", "steps trained", "seconds"], rows)
