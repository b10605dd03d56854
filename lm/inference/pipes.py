"""Input whose writer may wait for an answer: what has come is answered, and no more is waited for."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")
MOST_ITEMS = 1 << 14
MOST_CHARACTERS = 1 << 21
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
        return len(self._items) < MOST_ITEMS and self._characters < MOST_CHARACTERS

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


def as_they_come(items: Iterable[T], length: Callable[[T], int]) -> Iterator[list[T]]:
    """Batches of all that came while the last was in use: one line from a writer that waits, and thousands
    from a fast one. An error in reading is raised after the items before it."""
    ahead = _ReadAhead[T]()
    threading.Thread(target=ahead.fill, args=(items, length), daemon=True).start()
    try:
        while batch := ahead.take():
            yield batch
    finally:
        ahead.end()
    if ahead.error:
        raise ahead.error
