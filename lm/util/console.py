"""Messages, through the logger `lm`, and progress bars. They go to stderr; stdout is for results."""

import importlib.util
import logging
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO

from lm.util.urls import redact

PLAIN_LINE_SECONDS = 10.0
LOGGER = logging.getLogger("lm")
_muted = False
_recent: deque[logging.LogRecord] = deque(maxlen=100)


class _Labelled(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.title()}: " if record.levelno >= logging.WARNING else ""
        return label + record.getMessage()


class _ToStderr(logging.Handler):
    """To what is stderr at the time, unless the program's own handler writes there too."""

    def emit(self, record: logging.LogRecord) -> None:
        others = [*LOGGER.handlers, *(logging.root.handlers if LOGGER.propagate else ())]
        is_shown = any(getattr(each, "stream", None) is sys.stderr for each in others)
        if is_shown or (getattr(record, "is_in_the_bar", False) and shows_bars()):
            return
        try:
            print(_Labelled().format(record), file=sys.stderr, flush=True)
        except OSError:  # The reader has gone, as `| head` does, which is no reason to lose a run.
            discard(sys.stderr)


def _remember(record: logging.LogRecord) -> bool:
    _recent.append(record)
    return True


LOGGER.addHandler(_TO_STDERR := _ToStderr())
LOGGER.addFilter(_remember)
LOGGER.setLevel(LOGGER.level or logging.INFO)


def say(message: str, on_terminal: bool = True) -> None:
    """A message that a progress bar already shows is not repeated on a terminal."""
    if not _muted:
        LOGGER.info(redact(message), extra={"is_in_the_bar": not on_terminal})


def note(message: str) -> None:
    say(f"Note: {message}")


def warn(message: str) -> None:
    LOGGER.warning(redact(message))


def fail(message: str) -> None:
    LOGGER.error(redact(message))


def mute(muted: bool) -> None:
    """Silence `say` and `progress`, as on every rank but the chief. Warnings still show."""
    global _muted
    _muted = muted


@contextmanager
def without_propagation() -> Iterator[None]:
    """For a command. Libraries give the root logger a handler as soon as they log anything."""
    before = LOGGER.propagate
    LOGGER.propagate = False
    try:
        yield
    finally:
        LOGGER.propagate = before


@contextmanager
def copied_to(path: Path) -> Iterator[None]:
    """Append all messages to `path` as well, starting with the recent ones."""
    with closing(logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")) as log:
        log.setFormatter(_Labelled())
        for record in _recent:
            log.handle(record)
        LOGGER.addHandler(log)
        try:
            yield
        except Exception as error:
            line = {"msg": redact(f"Error: {error}"), "levelno": 0, "levelname": ""}
            log.handle(logging.makeLogRecord(line))
            raise
        finally:
            LOGGER.removeHandler(log)


def discard(stream: IO[str]) -> None:
    """Send all that is still written to `stream` nowhere."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def shows_bars() -> bool:
    is_wanted = _TO_STDERR in LOGGER.handlers and LOGGER.isEnabledFor(logging.INFO)
    if not is_wanted or _muted or not sys.stderr.isatty():
        return False
    return bool(importlib.util.find_spec("rich"))  # The runtime package lacks it.


@contextmanager
def progress(
    title: str, total: int | None, *, start: int = 0, plain_lines: bool = True
) -> Iterator[Callable[..., None]]:
    """Yield `update(done, detail="", total=total)`: a bar on a terminal, and elsewhere a few lines."""
    if shows_bars():
        from rich import progress as bars
        from rich.console import Console

        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=20),
            bars.TaskProgressColumn(),
            bars.TextColumn("{task.fields[detail]}", markup=False),
            bars.TimeRemainingColumn(),
        )
        console = Console(stderr=True)
        with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(redact(title), total=total, completed=start, detail="")
            yield lambda done, detail="", total=None: bar.update(
                task, completed=done, detail=detail, total=total
            )
        return

    last_line = time.monotonic()

    def update(done: int, detail: str = "", total: int | None = total) -> None:
        nonlocal last_line
        if plain_lines and time.monotonic() - last_line > PLAIN_LINE_SECONDS:
            last_line = time.monotonic()
            amount = f"{done / total:.0%} {detail}" if total else detail or f"{done:,}"
            say(f"{title}: {amount}".rstrip())

    yield update
