"""Printing that cannot end a run, whatever stdout and stderr are."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast


class SafeStream:
    """Wraps anything that has `write`, or None. Text that the stream refuses is dropped, and `error` says why."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.error: Exception | None = None

    @classmethod
    def of(cls, stream: Any) -> "SafeStream":
        return stream if isinstance(stream, cls) else cls(stream)

    @property
    def encoding(self) -> str:
        return getattr(self._stream, "encoding", None) or "utf-8"

    def write(self, text: str) -> int:
        try:
            try:
                self._call("write", text)
            except UnicodeEncodeError:  # people's names for files and classes fit no one encoding
                encoding = getattr(self._stream, "encoding", None) or "ascii"
                self._call("write", text.encode(encoding, "backslashreplace").decode(encoding))
        except Exception as error:
            self._failed(error)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        try:
            self._call("flush")
        except Exception as error:
            self._failed(error)

    def isatty(self) -> bool:
        with suppress(Exception):
            return bool(self._call("isatty"))
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_stream"), name)  # a copy is asked before it has one

    def _call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._stream, method)(*arguments) if hasattr(self._stream, method) else None

    def _failed(self, error: Exception) -> None:
        self.error = self.error or error
        for stream in (self._stream, sys.__stdout__, sys.__stderr__):  # a Tee hides the file that failed
            with suppress(Exception):
                _drain(stream)


def safe_print(text: str) -> None:
    print(text, file=SafeStream.of(sys.stdout), flush=True)


@contextmanager
def safe_streams() -> Iterator[SafeStream]:
    """Make every print in here safe. Gives stdout."""
    reserve_standard_descriptors()
    with open(os.devnull, "w") as nowhere:
        out, err = (SafeStream.of(nowhere if stream is None else stream) for stream in (sys.stdout, sys.stderr))
        with redirect_stdout(cast(TextIO, out)), redirect_stderr(cast(TextIO, err)):
            try:
                yield out
            finally:
                out.flush()


def reserve_standard_descriptors() -> None:
    """After `>&-`, the next file to be opened would become stdout, and get whatever a library prints."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _drain(stream: Any) -> None:
    """Text that a file refused stays in its buffer, where it would fail each fork and make the exit status 120."""
    try:
        stream.flush()
    except OSError:
        descriptor = stream.fileno()
        with open(os.dup(descriptor), "wb") as kept, open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
            try:
                stream.flush()
            finally:
                os.dup2(kept.fileno(), descriptor)
