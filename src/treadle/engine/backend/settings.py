"""The process's settings while a run lasts: determinism, threads and the heap."""

import ctypes
import os
import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch

from treadle._torch import eager

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # of mallopt
NOT_DETERMINISTIC = "does not have a deterministic implementation"
LARGEST_ON_HEAP = 32 << 20
_heap_users: list[int] = []
_attention_overrides: list[torch.library.Library] = []


@contextmanager
def configured(device: torch.device, deterministic: bool, threads: int, say: Callable[[str], None]) -> Iterator[None]:
    with ExitStack() as exits, torch.enable_grad():

        def change(owner: Any, name: str, value: Any) -> None:
            exits.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if threads != torch.get_num_threads():
            exits.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if deterministic:
            change(torch.utils.deterministic, "fill_uninitialized_memory", False)
            change(torch.backends.cudnn, "benchmark", False)
            change(torch.backends.cudnn, "deterministic", True)
            exits.enter_context(determinism(True))
        if deterministic and device.type != "cpu":
            exits.enter_context(_alerts_said(say))
        if deterministic and device.type == "cuda" and not _attention_overrides:  # else an outer run has them
            exits.enter_context(_deterministic_attention())
        yield


@contextmanager
def determinism(wanted: bool, strict: bool = False) -> Iterator[None]:
    """An operator with no deterministic form is a warning, unless `strict` or the user has made it an error."""
    mode = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    eager.set_deterministic(wanted, warn_only=not strict and (not mode or warn_only))
    try:
        yield
    finally:
        eager.set_deterministic(mode, warn_only=warn_only)


@contextmanager
def _deterministic_attention() -> Iterator[None]:
    """Attention's backward kernels are deterministic only in strict mode, in which other operators would raise.

    So they alone run in it, whoever calls them: an update, a hand-written backward pass or a compiled graph.
    """

    def strictly(kernel: Any, keys: Any, *arguments: Any, **keywords: Any) -> Any:
        with determinism(torch.are_deterministic_algorithms_enabled(), strict=True):
            return kernel.call_boxed(keys, *arguments, **keywords)

    library, cudnn = torch.library.Library("aten", "IMPL"), torch.backends.cuda.cudnn_sdp_enabled()
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for name in eager.ATTENTION_BACKWARD if torch.backends.cuda.is_built() else ():
            library.impl(name, partial(strictly, torch.library.get_kernel(name, "CUDA")), "CUDA", with_keyset=True)
    _attention_overrides.append(library)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it has no deterministic form
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        _attention_overrides.clear()
        del library  # which takes its kernels back


@contextmanager
def _alerts_said(say: Callable[[str], None]) -> Iterator[None]:
    """Torch's warning of an operator with no deterministic form becomes a line of the run's, once for each."""
    show, said = warnings.showwarning, set()

    def shown(message: Warning | str, *place: Any, **more: Any) -> None:
        if NOT_DETERMINISTIC not in str(message):
            show(message, *place, **more)
        elif (operator := str(message).partition(NOT_DETERMINISTIC)[0]) not in said:
            said.add(operator)
            say(f"This run cannot be resumed bit for bit: {operator}{NOT_DETERMINISTIC}.")

    with warnings.catch_warnings():
        warnings.filterwarnings("always", f".*{NOT_DETERMINISTIC}")
        warnings.showwarning = shown
        yield


@contextmanager
def warm_heap(wanted: bool, sharded: bool = False) -> Iterator[None]:
    """glibc would hand each step's activations back to the system, and fault them in again page by page.

    The layers that a `sharded` model gathers are handed back, or the holes they leave would add up to whole models.
    """
    if not (wanted and _tunes_glibc()):
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    _heap_users.append(1 << 20 if sharded else LARGEST_ON_HEAP)
    mallopt(MMAP_THRESHOLD, min(_heap_users))
    mallopt(TRIM_THRESHOLD, 1 << 30)
    try:
        yield
    finally:
        _heap_users.pop()
        mallopt(MMAP_THRESHOLD, min(_heap_users, default=LARGEST_ON_HEAP))
        if not _heap_users:
            mallopt(TRIM_THRESHOLD, 64 << 20)  # the old values cannot be read; glibc's own rise to these two


@cache
def _tunes_glibc() -> bool:
    """Not if the user has. Their variables are read once, as glibc reads them."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    return platform.libc_ver()[0] == "glibc" and not tuned
