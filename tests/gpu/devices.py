"""What the device tests share. All of it works on a real GPU and on the simulator alike."""

import gc
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

SIMULATED = "simulator.cuda" in sys.modules
simulated_only = pytest.mark.skipif(not SIMULATED, reason="needs the simulator")
real_only = pytest.mark.skipif(SIMULATED, reason="needs a real GPU")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def python(module, *arguments, ranks=None, folder=None):
    """Run a module as the main one, on the GPUs that this process has. With `ranks`, under torchrun."""
    start = "import simulator.plugin; " * SIMULATED + f"import runpy; runpy.run_module({module!r}, run_name='__main__')"
    command = [sys.executable, "-c", start, *arguments]
    if ranks:
        flags = ["--nproc-per-node", str(ranks), "--local-addr", "127.0.0.1", "--rdzv-backend", "c10d"]
        flags += ["--rdzv-endpoint", "127.0.0.1:0", "--no-python"]
        command = [sys.executable, "-m", "torch.distributed.run", *flags, *command]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, cwd=folder, env=environment, timeout=400)


@contextmanager
def waits_forbidden(first, last):
    """Yields a hook. From the end of step `first` to the end of step `last`, waiting for the device raises."""
    reached = []

    def hook(step):
        reached.append(step.number)
        torch.cuda.set_sync_debug_mode("error" if first <= step.number < last else "default")

    try:
        yield hook
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert last in reached


def peak_memory(work):
    """The most bytes of the device that it takes at once."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


@contextmanager
def memory_limit(more):
    """Only so many more bytes can be allocated."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


class Waits(TorchDispatchMode):
    """Counts the operators that wait for the device."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return operator(*args, **kwargs or {})
        except RuntimeError:
            self.count += 1
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return operator(*args, **kwargs or {})
