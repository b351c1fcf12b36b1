"""On PYTHONPATH, this hides from Treadle what Windows lacks, in every Python process."""

import mmap
import multiprocessing.context
import os
import signal
import sys

HIDDEN = {
    signal: "SIGUSR1 SIGUSR2 SIGHUP SIGQUIT SIGPIPE SIGKILL SIGCHLD SIGALRM alarm setitimer pthread_sigmask "
    "pthread_kill sigpending",
    os: "fork register_at_fork nice killpg setsid getpgid sched_getaffinity pread preadv posix_fadvise O_DIRECTORY",
    mmap: "MADV_DONTNEED",
}


def hide(module, names):
    """The Linux builds of torch and of the standard library still need these, so only they get them."""
    hidden = {name: vars(module).pop(name) for name in names}

    def find(name):
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if name in hidden and caller not in ("treadle", "__main__"):
            return hidden[name]
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    module.__getattr__ = find


def fsync(descriptor, real=os.fsync):
    os.write(descriptor, b"")  # Windows syncs only a file that is open for writing, and so never a folder
    real(descriptor)


for module, names in HIDDEN.items():
    hide(module, names.split())
sys.modules["fcntl"] = None
os.fsync = fsync
multiprocessing.context._default_context._default_context = multiprocessing.get_context("spawn")
del multiprocessing.context._concrete_contexts["fork"], multiprocessing.context._concrete_contexts["forkserver"]
