"""The chief's record of a run: metrics.jsonl, TensorBoard, lines in the log, profiler traces."""

from typing import Any

from lm.console import say
from lm.runs import metrics
from lm.runs.folder import RunFolder
from lm.runtime import tf


class Recorder:
    """Drops what lies past `step`, where the run now goes on from. Without a run it does nothing."""

    def __init__(self, run: RunFolder | None, step: int, profile: range) -> None:
        self.run = run
        self.profile = profile if run else range(0)
        self._profiling = False
        if run:
            metrics.drop_after(run.metrics, step)
            self._events = str(run.path / "tensorboard")
            with tf.device("/CPU:0"):
                self._board = tf.summary.create_file_writer(self._events)

    def write(self, record: dict[str, Any]) -> None:
        if not self.run:
            return
        metrics.append(self.run.metrics, record)
        with tf.device("/CPU:0"), self._board.as_default(record["step"]):
            for name, value in record.items():
                if name not in ("step", "split"):
                    tf.summary.scalar(f"{record['split']}/{name}", value)
            self._board.flush()

    def before_step(self, number: int | None) -> None:
        """Start or end the profiler's trace. None is the end of the run."""
        if number in self.profile and not self._profiling:
            tf.profiler.experimental.start(self._events)
        elif self._profiling and number not in self.profile:
            tf.profiler.experimental.stop()
            say(f"Profiler trace: {self._events}/plugins/profile")
        self._profiling = number in self.profile
