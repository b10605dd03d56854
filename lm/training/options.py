"""How one start of a training job behaves. These are no part of the run's config."""

import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm.runs.folder import Continue

if TYPE_CHECKING:
    from lm.parallel.replicas import Replicas

Callback = Callable[[dict[str, Any]], object]
"""It gets each line of the metrics. A true result saves the run and stops it."""


@dataclass(frozen=True)
class Options:
    validates: bool = True
    continue_learning: Continue = False
    check_empty: bool = True
    enable_logs: bool = False
    config_file: Path | None = None
    profile: range = range(0)
    callbacks: Sequence[Callback] = ()
    trust_code: bool = False
    flagged: Collection[str] = ()
    """The settings that flags gave."""

    @property
    def mode(self) -> str:
        return "train_eval" if self.validates else "train"


VOTE_SECONDS = 1.0
REGROUP = "regroup"
"""No reason to end the run: ranks are to join or leave an elastic job."""
SIGNALS = [
    getattr(signal, name)
    for name in ("SIGTERM", "SIGUSR1", "SIGINT", "SIGHUP")
    if hasattr(signal, name)
]


class Stopper:
    """Stopping before the end: on a signal or at max_minutes, with all ranks at the same step."""

    def __init__(self, max_minutes: float | None) -> None:
        self._deadline = time.monotonic() + 60 * max_minutes if max_minutes else float("inf")
        self._signals: list[int] = []
        self._steps = 0
        self._interval = 0.0
        self._voted = time.monotonic()

    def _note(self, number: int, _frame: Any) -> None:
        if number == signal.SIGINT and number in self._signals:
            raise KeyboardInterrupt
        self._signals.append(number)

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Ranks that have just joined vote at the first step.
        self._steps = 0
        self._interval = 0.0
        in_main = threading.current_thread() is threading.main_thread()
        # Under nohup, SIGHUP stays ignored.
        heard = [x for x in SIGNALS if x.name != "SIGHUP" or signal.getsignal(x) != signal.SIG_IGN]
        before = {number: signal.signal(number, self._note) for number in heard if in_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def pass_on(self) -> None:
        """Let the signal that was held back act as it would have."""
        if self._signals:
            signal.raise_signal(self._signals[0])

    def vote(self, replicas: "Replicas") -> str | None:
        """After each step: why every rank stops now, if they do.

        Several processes vote on the host, so that no device waits. They do so about once a second:
        at each vote the chief says how many steps go before the next.
        """
        self._steps += 1
        if replicas.processes > 1 and self._steps < self._interval:
            return None
        now = time.monotonic()
        proposal = min(2 * self._steps, VOTE_SECONDS * self._steps / max(now - self._voted, 1e-6))
        votes = [now > self._deadline, replicas.must_regroup(), proposal * replicas.is_chief]
        votes += [x in self._signals for x in SIGNALS]
        late, regroup, self._interval, *heard = replicas.host_sum(votes)
        self._signals += [x for x, ranks in zip(SIGNALS, heard, strict=True) if ranks]
        self._steps = 0
        self._voted = now
        return "signal" if any(heard) else "max_minutes" if late else REGROUP if regroup else None
