"""What a run says: a progress bar on a terminal, plain lines elsewhere, and always log.txt."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO, cast

from treadle.display.streams import SafeStream, reserve_standard_descriptors, safe_print
from treadle.display.words import duration, printable
from treadle.runs.redaction import redacted

SECONDS_BETWEEN_LINES = 10
LONGEST_SILENCE = 25.0  # seconds, so that a busy machine still prints within 30
MOST_SHOWN = 8
LONGEST_SAMPLE, FREE_SAMPLES = 400, 20


class Console:
    def __init__(self, quiet: bool) -> None:
        reserve_standard_descriptors()
        self._quiet = quiet
        self._log: Path | None = None
        self._early: list[str] = []
        self._last_line = -float("inf")
        self._last_said = time.monotonic()
        self._unshown_loss = ""  # from a row that came too soon after a line
        self.doing: Callable[[], str] = lambda: "setting up"
        """Gives the line that ends a long silence. Another thread calls it."""
        self._bar: Any = None
        self._samples: dict[str, str] = {}  # the last one shown under each name
        self._next_sample = time.monotonic() - FREE_SAMPLES * SECONDS_BETWEEN_LINES

    def open(self, log: Path | None) -> None:
        self._log = log
        self._append(self._early)

    @contextmanager
    def kept_alive(self, may_write: Callable[[], bool]) -> Iterator[None]:
        """A thread ends each long silence, since the loop may be inside a step, a validation or the compiler."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(self._last_said + LONGEST_SILENCE - time.monotonic()):
                if time.monotonic() >= self._last_said + LONGEST_SILENCE:
                    self._last_said = time.monotonic()
                    if may_write() and (self._log or not self._quiet):
                        (self.note if self._bar else self.say)(self.doing())

        thread = threading.Thread(target=watch, name="treadle-console", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def say(self, text: str) -> None:
        self._last_said = time.monotonic()
        text = "\n".join(map(printable, text.split("\n")))
        self._append([text]) if self._log else self._early.append(text)
        if self._bar:
            self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
        elif not self._quiet:
            safe_print(text)

    def note(self, text: str) -> None:
        """For log.txt alone."""
        self._append([text])

    def row(self, row: Mapping[str, Any], status: Mapping[str, Any], always: bool) -> None:
        if always or (not self._bar and time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES):
            self._last_line = time.monotonic()
            earlier, self._unshown_loss = "" if "train/loss" in row else self._unshown_loss, ""
            self.say("  ".join(filter(None, [position(status), earlier, _values(row), pace(status)])))
        elif loss := "train/loss" in row and _values({"train/loss": row["train/loss"]}):
            self._unshown_loss = f"{loss} (at step {row['step']})"
        for name, text in row.items():
            if isinstance(text, str):
                self._sample(row["step"], name, text, always)

    def _sample(self, step: int, name: str, text: str, always: bool) -> None:
        """Text that is logged at every step would flood the console, so after the first few it is paced."""
        if not always:
            if text == self._samples.get(name) or time.monotonic() < self._next_sample:
                return
            self._next_sample += SECONDS_BETWEEN_LINES
        self._samples[name] = text
        line = printable(redacted(text[: 10 * LONGEST_SAMPLE]))  # before the cut, which could halve a secret
        cut = f"... ({len(text):,} characters)" * (len(line) > LONGEST_SAMPLE)
        self.say(f"step {step}  {printable(name)}: {line[:LONGEST_SAMPLE]}{cut}")

    def progress(self, status: Mapping[str, Any]) -> None:
        if self._bar is None:
            self._bar = not self._quiet and _start_bar()
        if self._bar:
            texts = {"position": position(status), "rest": f"{pace(status)}  {_values(status['metrics'])}"}
            self._bar.update(0, total=status["total"], completed=status["step"], refresh=True, **texts)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = False

    def _append(self, lines: list[str]) -> None:
        if self._log and lines:
            with suppress(OSError), self._log.open("a", encoding="utf-8", errors="backslashreplace") as log:
                print(redacted("\n".join(lines)), file=log)


def _start_bar() -> Any:
    """False unless stdout is a terminal. Under another bar, such as an outer run's, lines are printed above that."""
    terminal = SafeStream.of(sys.stdout)
    if not terminal.isatty() or hasattr(terminal, "rich_proxied_file"):
        return False
    from rich.console import Console as RichConsole
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column

    bar = Progress(
        TextColumn("{task.fields[position]}", markup=False),
        BarColumn(16),
        TextColumn("{task.fields[rest]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
        console=RichConsole(file=cast(TextIO, terminal)),
        auto_refresh=False,
        transient=True,
        expand=True,
    )
    bar.add_task("", position="", rest="")
    bar.start()
    bar.console.show_cursor()  # a killed run could not bring it back
    return bar


def position(status: Mapping[str, Any]) -> str:
    total = f"/{status['total']}" if status["total"] else ""
    return f"step {status['step']}{total}  epoch {status['epoch']}"


def pace(status: Mapping[str, Any]) -> str:
    if not status["speed"]:
        return ""
    left = f", {duration(status['seconds_left'])} left" if status["seconds_left"] else ""
    return f"{status['speed']:,.{0 if status['speed'] >= 100 else 2}f} steps/s{left}"


def _values(row: Mapping[str, Any]) -> str:
    names = [name for name, value in row.items() if isinstance(value, float | None) and name.isprintable()]
    names = [name for name in names if not name.startswith(("time/", "train/lr"))]
    shown = sorted(names, key=lambda name: name.startswith("train/") and name != "train/loss")[:MOST_SHOWN]
    return "  ".join(
        f"{name} {'nan' if row[name] is None else format(row[name], '.4g')}" for name in names if name in shown
    )
