"""Stopping before the end: on a signal or at max_minutes, with all ranks at the same step."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)
]


class Stopper:
    def __init__(self, max_minutes: float | None) -> None:
        self._deadline = time.monotonic() + 60 * max_minutes if max_minutes else float("inf")
        self._signals: list[int] = []
        self._previous_sums: Any = (0, 0)

    def _note(self, number: int, _frame: Any) -> None:
        if number == signal.SIGINT and number in self._signals:
            raise KeyboardInterrupt
        self._signals.append(number)

    @contextmanager
    def listening(self) -> Iterator[None]:
        in_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._note) for number in SIGNALS if in_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def wishes(self) -> tuple[bool, bool]:
        return bool(self._signals), time.monotonic() > self._deadline

    def agreed(self, sums: Any, processes: int) -> str | None:
        """Why to stop now, given the ranks' wishes as the latest step summed them.

        Those of the step before are read, so that the host never waits for the running step.
        """
        wishes: Any = self.wishes()
        if processes > 1:
            wishes, self._previous_sums = list(map(float, self._previous_sums)), sums
        return "signal" if wishes[0] else "max_minutes" if wishes[1] else None
