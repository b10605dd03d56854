"""The chief's record of a run: metrics.jsonl, TensorBoard and profiler traces."""

from collections.abc import Mapping
from typing import Any

from lm.config.overrides import flatten
from lm.config.settings import SETTINGS
from lm.console import say, warn
from lm.framework import tf
from lm.runs import metrics
from lm.runs.board import Board
from lm.runs.folder import RunFolder
from lm.setting import In


class Recorder:
    """Drops what lies past `step`, where the run now goes on from. Without a run it does nothing."""

    def __init__(self, run: RunFolder | None, step: int, profile: range) -> None:
        self.run = run
        self.profile = profile if run else range(0)
        self._profiling = False
        if run:
            first = step + 1 if step else 0  # A start from step 0 validates there again.
            metrics.drop_from(run.metrics, first)
            self._folder = run.path / "tensorboard"
            self._board = Board(self._folder, first)
            settings = flatten(RunFolder(run.path).config.model_dump(mode="json"))
            trained_by = (x for x in settings if x not in SETTINGS or SETTINGS[x].modes & In.STEPS)
            self._board.describe(first, {name: settings[name] for name in trained_by})

    def write(self, record: dict[str, Any]) -> None:
        if self.run:
            metrics.append(self.run.metrics, record)
            figures = flatten({k: v for k, v in record.items() if k not in ("step", "split")}, "/")
            scalars = {f"{record['split']}/{k}": v for k, v in figures.items()}
            self._board.write(record["step"], scalars)

    def write_best(self, step: int, figures: Mapping[str, float | None]) -> None:
        """Only for TensorBoard, where runs are compared by the last value of a curve."""
        if self.run:
            self._board.write(step, {f"best/{k}": v for k, v in figures.items() if v is not None})

    def before_step(self, number: int | None) -> None:
        """Start or end the profiler's trace. None is the end of the run."""
        if number in self.profile and not self._profiling:
            tf.profiler.experimental.start(str(self._folder))
        elif self._profiling and number not in self.profile:
            try:
                tf.profiler.experimental.stop()
                say(f"Profiler trace: {self._folder}/plugins/profile")
            except tf.errors.OpError as error:
                warn(f"The profiler's trace could not be written: {error.message}")
        self._profiling = number in self.profile
