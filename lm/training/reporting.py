"""What a job measures, says and records of itself."""

import datetime
import os
import re
import resource
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lm.config import Config, effects
from lm.config.settings import flatten
from lm.data.batches import Sharding, StepInput
from lm.parallel import devices
from lm.runs import metrics
from lm.runs.board import Board
from lm.runs.folder import RunFolder
from lm.training.learner import Learner
from lm.training.state import size_per_step
from lm.util import console
from lm.util.console import note, say, warn
from lm.util.framework import tf
from lm.util.urls import redact


def bytes_exchanged(learner: Learner, touched: int) -> int:
    """The gradients that one replica hands to the all-reduce in a step with so many touched words."""
    if learner.replicas.count == 1:
        return 0
    values = sum(size_per_step(learner.spec, x, touched) for x in learner.train_step.trained)
    return values * np.dtype(learner.config.cluster.wire_dtype).itemsize


def _peak_rss_gib() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30


class Meter:
    """Measures from one `read` to the next. The caller first waits for the device."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self._flops = learner.spec.flops_per_token(learner.corpus.counts)
        self._restart()

    def _restart(self) -> None:
        self._started = time.perf_counter()
        self._waited = 0.0
        self._steps = 0
        self._tokens = 0.0
        self._bytes = 0

    def count(self, step_input: StepInput) -> None:
        learner = self.learner
        pipeline = self.learner.pipeline
        self._waited += step_input.data_wait
        self._steps += 1
        tokens_per_row = pipeline.share_of_tokens(step_input.shape) * pipeline.tokens_per_row
        self._tokens += tokens_per_row * learner.global_batch
        self._bytes += bytes_exchanged(learner, step_input.touched)

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._started += time.perf_counter() - began

    def read(self) -> dict[str, Any]:
        seconds = time.perf_counter() - self._started
        reading = {
            "seconds": seconds,
            "tokens_per_second": self._tokens / seconds,
            "flops_per_second": self._tokens * self._flops / seconds,
            "data_wait_share": self._waited / seconds,
            "bytes_per_step": self._bytes // max(1, self._steps),
            "peak_rss_gib": _peak_rss_gib(),
        }
        self._restart()
        return reading | devices.peak_memory(self.learner.replicas.devices)


def print_summary(learner: Learner, mode: str) -> None:
    config = learner.config
    replicas = learner.replicas
    model = learner.config.model
    backend = f"{replicas.count} ({replicas.name})"
    if replicas.processes > 1 or config.use_horovod:
        backend += (
            f"; this is rank {replicas.rank} of size {replicas.processes}: each rank is a process "
            f"with {len(replicas.devices)} of the replicas, and rank 0 alone writes"
        )
    mixed = {"mixed": "mixed float16", "mixed_bfloat16": "mixed bfloat16"}
    precision = mixed.get(config.dtype, "float32")
    if config.scales_loss:
        precision += f", loss scaling {config.loss_scaling}"
    spec = learner.spec
    layers = "-".join(map(str, model.layers))
    if (outputs := spec.layers[0].state_sizes[0][1]) != model.layers[0]:
        layers += f" projected to {outputs}"
    notes = [spec.layout.note, learner.plan.note]
    if model.residual and not any(layer.residual for layer in spec.layers):
        notes.append("model.residual has no effect: no layer's output is as wide as its input.")
    matrices = (x.name for x in spec.params.values() if x.is_matrix)
    reached = (re.match(config.optimizer.l2_variables, name) for name in matrices)
    if config.optimizer.l2 and not any(reached):
        notes.append(
            "optimizer.l2 has no effect: optimizer.l2_variables matches no matrix or table."
        )
    batch = f"{learner.global_batch:,} rows x {learner.pipeline.tokens_per_row:.0f} tokens"
    if config.global_batch_size:
        batch += f"; {learner.sharding}"
    lines = {
        "Devices": ", ".join(map(devices.describe, replicas.devices)),
        "Replicas": backend,
        "Kernel": learner.plan.summary,
        "Precision": precision,
        "Parameters": f"{sum(map(spec.size, spec.params)):,}: embedding {model.embedding_size}, "
        f"{model.cell} {layers}, {learner.task.head}",
        "Batch": batch,
        "Length": f"{'at most ' if config.schedule.stop_patience else ''}{learner.total_steps:,} steps, "
        f"{learner.steps_per_epoch:,} an epoch",
        "Note": " ".join(filter(None, notes)),
    }
    say("\n".join(f"{name + ':':<12}{text}" for name, text in lines.items() if text))
    for text in effects.unmet(effects.not_default(config), config, mode):
        note(text)
    min_rows = devices.min_rows(config, replicas.devices[0])
    warn_of_waste(config, learner.sharding, learner.total_steps, min_rows)
    waits = config.averaging.kind == "asgd" and config.averaging.start_step is None
    is_patient = config.schedule.plateau_patience or config.schedule.stop_patience
    if mode == "train" and (waits or is_patient):
        warn("Plateaus, early stopping and asgd's trigger need validation: use --mode=train_eval.")


def warn_of_waste(config: Config, sharding: Sharding, steps: int | None, min_rows: int) -> None:
    """Of a batch that is too small for its GPUs, and of a run that is too short for its warm-up."""
    if (rows := sharding.microbatch_rows) < min_rows:
        if sharding.microbatches > 1:
            advice = "If memory allows, raise --batch_size_per_gpu"
            advice += "." if config.global_batch_size else " and lower --iter_size."
        elif sharding.replicas > 1:
            enough = max(1, sharding.global_batch // min_rows)
            advice = (
                f"At this global batch, {enough} would be nearly as fast as {sharding.replicas}."
            )
        else:
            advice = "A larger batch would read the text faster, in fewer steps."
        note(f"A GPU takes {rows} rows at once, and is well used from {min_rows} on. {advice}")
    if steps and (warmup := config.schedule.warmup_steps) > steps:
        warn(
            f"The warm-up of {warmup:,} steps outlasts the run of {steps:,}, so the learning rate "
            "never reaches its peak. Lower --schedule.warmup_steps, or train for longer."
        )


def progress_line(learner: Learner, step: int, status: str, speed: Mapping[str, Any]) -> str:
    steps_left = learner.total_steps - step
    tokens_left = steps_left * learner.global_batch * learner.pipeline.tokens_per_row
    parts = [
        f"step {step}/{learner.total_steps}",
        status,
        f"{speed['flops_per_second'] / 1e9:,.0f} GFLOP/s",
        f"data wait {speed['data_wait_share']:.0%}",
        f"peak {speed.get('peak_gpu_gib', speed['peak_rss_gib']):.1f} GiB",
    ]
    if learner.replicas.count > 1:
        parts.append(f"sent {speed['bytes_per_step'] / 1e6:,.1f} MB a step")
    left = datetime.timedelta(seconds=round(tokens_left / speed["tokens_per_second"]))
    return "  ".join([*parts, f"{left} left"])


class Recorder:
    """The chief's record of a run: metrics.jsonl, TensorBoard and profiler traces.

    Drops what lies past `step`, where the run now goes on from. Without a run it does nothing."""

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
            trained_by = (x for x in settings if effects.modes_of(x) & effects.STEPS)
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


@contextmanager
def keeping_logs(run: Path, config_file: Path | None) -> Iterator[None]:
    """--enable_logs: keep the command, config file, git state and messages of each start."""
    folder = run / "logs" / time.strftime("%Y-%m-%d_%H-%M-%S")
    folder.mkdir(parents=True, exist_ok=True)
    files = {"command.txt": os.fsencode(shlex.join(map(redact, sys.argv)) + "\n")}
    if config_file:
        files["config.py"] = config_file.read_bytes()
    if shutil.which("git"):
        commands = (["git", "rev-parse", "HEAD"], ["git", "diff", "HEAD", "--"])
        files["git.txt"] = b"".join(subprocess.run(x, capture_output=True).stdout for x in commands)
    for name, content in files.items():
        (folder / name).write_bytes(os.fsencode(redact(os.fsdecode(content))))
    with console.copied_to(folder / "output.log"):
        yield
