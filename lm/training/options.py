"""How one start of a training job behaves. These are no part of the run's config."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm.runs.folder import Continue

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
