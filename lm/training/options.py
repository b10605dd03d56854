"""How one start of a training job behaves. These are no part of the run's config."""

from dataclasses import dataclass
from pathlib import Path

from lm.runs.folder import Continue


@dataclass(frozen=True)
class Options:
    validates: bool = True
    continue_learning: Continue = False
    check_empty: bool = True
    enable_logs: bool = False
    config_file: Path | None = None
    profile: range = range(0)

    @property
    def mode(self) -> str:
        return "train_eval" if self.validates else "train"
