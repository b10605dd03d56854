"""A run's curves for TensorBoard. They repeat metrics.jsonl, so a failure here never ends a run.

They are written with TensorBoard's own writer. `tf.summary` cannot mark where a resumed run begins again.
"""

import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from lm.storage import explain
from lm.util.console import warn


class Board:
    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard drops what earlier starts wrote from `first_step` on."""
        name = f"events.out.tfevents.{time.time():017.6f}.{socket.gethostname()}.{os.getpid()}"
        self._path: Path | None = folder / name
        self._run = str(folder.parent)
        start = Event(step=first_step, session_log=SessionLog(status=SessionLog.START))
        # It takes a folder's first START for the run's beginning, and not every folder has one.
        self._append(Event(file_version="brain.Event:2"), start, start)

    def _append(self, *events: Event) -> None:
        if not self._path:
            return
        try:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                for event in events:
                    event.wall_time = time.time()
                    RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            warn(f"Writing for TensorBoard has stopped: {explain(error)}")
            self._path = None

    def describe(self, step: int, settings: Mapping[str, Any]) -> None:
        """For the HParams tab, which has a row for each run, with its settings and its last scalars."""
        values = {k: v if isinstance(v, int | float) else str(v) for k, v in settings.items()}
        summary = hparams_pb(values, trial_id=self._run)
        self._append(Event(step=step, summary=Summary.FromString(summary.SerializeToString())))

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._append(Event(step=step, summary=Summary(value=values)))
