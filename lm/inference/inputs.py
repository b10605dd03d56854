"""What --input names, or stdin, in the form that a mode reads."""

import dataclasses
import itertools
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar, cast

from lm.config import Config
from lm.data.corpus import reading
from lm.data.corpus.files import STDIN, File
from lm.util.errors import UserError

T = TypeVar("T")
MAX_ITEMS = 1 << 14
MAX_CHARACTERS = 1 << 21
"""No more is read ahead, so a fast writer is held back."""


class _ReadAhead(Generic[T]):
    """Any format's reader blocks where it lacks input, so it runs in a thread of its own."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._items: list[T] = []
        self._characters = 0
        self._has_ended = False
        self.error: Exception | None = None

    def _has_room(self) -> bool:
        return len(self._items) < MAX_ITEMS and self._characters < MAX_CHARACTERS

    def fill(self, items: Iterable[T], length: Callable[[T], int]) -> None:
        try:
            for item in items:
                with self._changed:
                    self._changed.wait_for(lambda: self._has_ended or self._has_room())
                    if self._has_ended:
                        return
                    self._items.append(item)
                    self._characters += length(item)
                    self._changed.notify()
        except Exception as error:
            self.error = error
        finally:
            self.end()

    def take(self) -> list[T]:
        """Empty only at the end."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._has_ended)
            taken = self._items
            self._items = []
            self._characters = 0
            self._changed.notify()
        return taken

    def end(self) -> None:
        with self._changed:
            self._has_ended = True
            self._changed.notify()


def available_batches(items: Iterable[T], length: Callable[[T], int]) -> Iterator[list[T]]:
    """Batches of all that came while the last was in use: one line from a writer that waits for its
    answer, and thousands from a fast one. An error in reading is raised after the items before it."""
    ahead = _ReadAhead[T]()
    threading.Thread(target=ahead.fill, args=(items, length), daemon=True).start()
    try:
        while batch := ahead.take():
            yield batch
    finally:
        ahead.end()
    if ahead.error:
        raise ahead.error


InputSource = str | Path | Iterable[Mapping[str, Any]] | None


def file_named(name: str | None) -> File:
    if name is None or name == "-":
        return STDIN
    path = Path(name).expanduser()
    if not path.exists() or path.is_dir():
        raise UserError(f"--input {name} is not a file.")
    return File.on_disk(path, name)


def is_pipe(source: InputSource) -> bool:
    """Or a terminal or a socket: whatever may have more to come."""
    if source is None or isinstance(source, str | Path):
        file = file_named(str(source) if source else None)
        with suppress(OSError, AttributeError):  # Stdin may be a stream in memory, or closed.
            status = os.stat(sys.stdin.fileno() if file.is_stdin else file.path)
            return not stat.S_ISREG(status.st_mode)
    return False


def with_every_row(name: str | Path | None) -> File:
    file = file_named(str(name) if name else None)
    return dataclasses.replace(file, has_blank_rows=True, is_pipe=is_pipe(name))


class Item(NamedTuple):
    """Each gets one result."""

    fields: dict[str, Any]
    texts: list[str]
    """Of the fields that were asked for."""
    is_a_record: bool


def _item(record: reading.Record, fields: Sequence[str]) -> Item:
    return Item(record[1], [reading.text_of(record, field) for field in fields], True)


def records(source: InputSource, encoding: str, fields: Sequence[str]) -> Iterator[Item]:
    """Each row of a table, or each line of plain text."""
    if not (source is None or isinstance(source, str | Path)):
        for number, record in enumerate(source, 1):
            yield _item((f"Record {number}", dict(record)), fields)
        return
    file = with_every_row(source)
    for kind, content in itertools.groupby(reading.read_content(file, encoding, fields), type):
        if kind is not str:
            yield from (_item(cast(reading.Record, each), fields) for each in content)
        elif len(fields) > 1:
            raise UserError(
                f"{file.name} is plain text, and has no fields. Give a table, or JSON Lines."
            )
        else:
            yield from (Item({"text": x}, [x], False) for x in reading.in_lines(map(str, content)))


def batches(source: InputSource, encoding: str, fields: Sequence[str]) -> Iterator[Iterable[Item]]:
    """The `records`, in batches that can each be read to its end without waiting for a pipe's writer."""
    found = records(source, encoding, fields)
    if is_pipe(source):
        yield from available_batches(found, lambda item: sum(map(len, item.texts)))
    else:
        yield found


def items(name: str | Path | None, config: Config) -> Iterator[str]:
    return (each.texts[0] for each in records(name, config.encoding, [config.data.text_field]))
