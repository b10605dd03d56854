"""What a run will need: memory, disk and time."""

import math
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from lm.config import Config
from lm.config.overrides import override
from lm.data.batches import Batch, Sharding
from lm.data.corpus.store import Corpus
from lm.evaluation.perplexity import HELD_TOKENS, LONG_WINDOW
from lm.kernels.plan import GPU_BLOCK_WORDS, runs_in_cudnn
from lm.kernels.softmax import MANY_TOKENS, MAX_LOGITS, MIN_CHUNK
from lm.model.heads import SampledSoftmax
from lm.model.spec import SPELLING, ModelSpec
from lm.optim.optimizers import OPTIMIZER
from lm.parallel import devices
from lm.parallel.replicas import Replicas
from lm.parallel.start import start
from lm.tasks import Task, task_for, task_type
from lm.training.learner import Learner
from lm.training.reporting import warn_of_waste
from lm.training.schedule import Progress, learning_rate, total_steps, validation_steps
from lm.training.state import size_per_step, trained_names
from lm.util.console import note, say
from lm.util.errors import UserError

FLOAT = 4
SAVED, OTHER_CELLS_SAVED = 7, 11
"""Values that a layer keeps for its backward pass, for each unit and token. An LSTM's are in the
step's precision. In the compiled loop, about half of another cell's are in float32."""
BACKWARD_WORK = 7
"""And those that only the layer at work needs."""
GIB = 2**30


@dataclass(frozen=True)
class Footprint:
    """What a run needs of a GPU's memory and of the disk, worked out from its sizes.

    The factors count the copies that a step holds at once. They are held to the allocator's peaks on null
    GPUs: docs/clusters.md has the figures."""

    config: Config
    spec: ModelSpec
    sharding: Sharding
    batch: Batch[Any]
    """A usual one."""
    validation_rows: int

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {name: math.prod(each.shape) for name, each in self.spec.in_training.items()}

    @cached_property
    def _copies(self) -> dict[str, int]:
        """Of each weight in the training state: itself, its moments and its average."""
        copies = dict.fromkeys(self._sizes, 1)
        averages = self.config.averaging.kind != "none"
        for name in trained_names(self.config, self.spec):
            moments = OPTIMIZER.of(self.config.optimizer).moment_names(self.spec.in_training[name])
            copies[name] += len(moments) + averages
        return copies

    @property
    def model(self) -> int:
        return FLOAT * sum(map(self.spec.size, self.spec.params))

    @property
    def state(self) -> int:
        return FLOAT * sum(size * self._copies[name] for name, size in self._sizes.items())

    @property
    def checkpoint(self) -> int:
        """It holds the model apart from the weights where the two differ."""
        decays = self.spec.sparse and self.config.optimizer.decay
        apart = self.config.averaging.kind != "none" or decays or SPELLING in self._sizes
        return self.state + self.model * bool(apart)

    def step(self, rows: int) -> float:
        """Beyond the state, if a replica takes its rows so many at a time."""
        spec = self.spec
        sharding = self.sharding
        value = FLOAT if self.config.dtype == "float32" else 2
        touched = self.batch.sample.touched.shape[0] if self.batch.sample else 0
        gathered = {x: size_per_step(spec, x, touched) for x in spec.sparse}
        gradients = FLOAT * sum((self._sizes | gathered).values())
        held = sum(FLOAT * size * self._copies[name] for name, size in gathered.items())
        sums = sharding.microbatches > 1 or rows < sharding.microbatch_rows
        update = gradients * (1 + 2 * (sharding.replicas > 1)) + held
        return held + gradients * sums + max(update, self._passes(rows, value, gradients))

    def _passes(self, rows: int, value: int, gradients: int) -> float:
        spec = self.spec
        parts = self.batch.microbatches
        tokens = rows * parts.inputs.shape[-2]
        units = [layer.units for layer in spec.layers]
        padded = tokens
        is_lstm = spec.settings.cell == "lstm"
        saved = SAVED * value if is_lstm else OTHER_CELLS_SAVED * (value + FLOAT) / 2
        if runs_in_cudnn(self.config, spec):
            value = FLOAT if self.config.dtype == "mixed_bfloat16" else value
            saved = SAVED * value
            if parts.lines:  # Each line is a row of its own.
                padded = tokens * parts.lines.lengths.shape[-1] // self.sharding.microbatch_rows
        layers = sum(spec.size(x.full_name(param)) for x in spec.layers for param in x.params)
        forward = value * layers + padded * saved * sum(units)
        backward = padded * BACKWARD_WORK * value * max(units) + gradients / 2
        return forward + max(backward, self._head(tokens, value))

    def _head(self, tokens: int, value: int) -> float:
        layout = self.spec.layout
        if not self.spec.softmaxes:
            return 0
        classes = layout.num_sampled or max(cluster.size for cluster in layout.clusters)
        logits = classes * min(tokens, max(MIN_CHUNK, MAX_LOGITS // classes))
        tables = classes * layout.clusters[0].width
        if not layout.num_sampled:
            tables = sum(cluster.size * cluster.width for cluster in layout.clusters)
        hidden = 4 * FLOAT * tokens * layout.clusters[0].width
        return 2 * value * logits + (value + 2 * FLOAT) * tables + hidden

    @property
    def validation(self) -> float:
        """Beyond the state."""
        spec = self.spec
        rows = self.validation_rows
        layers = rows * LONG_WINDOW * BACKWARD_WORK * max(layer.units for layer in spec.layers)
        words = max((x.size for x in spec.softmaxes), default=0)
        logits = MANY_TOKENS * min(GPU_BLOCK_WORDS, words)
        outputs = 2 * HELD_TOKENS * spec.layers[-1].units + logits
        copied = sum(map(spec.size, spec.sparse))
        return FLOAT * (copied + max(layers, outputs))

    def on_a_gpu(self, rows: int, validates: bool) -> float:
        return self.state + max(self.step(rows), self.validation * validates)

    def on_disk(self, steps: int | None, validates: bool) -> int:
        """The checkpoints at their most: an old one goes only once a new one is whole."""
        config = self.config
        saves = 1
        if config.save_checkpoint_steps:
            saves = math.ceil(steps / config.save_checkpoint_steps) if steps else sys.maxsize
        return self.checkpoint * min(saves, config.num_checkpoints + 1) + self.model * validates

    def advice(self, capacity: int | None, validates: bool) -> str:
        """For a run that did not fit into `capacity` bytes, if that is known."""
        config = self.config
        rows = self.sharding.microbatch_rows
        usable = 0.8 * capacity if capacity else math.inf
        if validates and self.state + self.validation > usable > self.state + self.step(rows):
            return f"Lower --eval_batch_size_per_gpu from {config.eval_batch_size_per_gpu}."
        # Where the estimate says that it fits already, something else holds a part of the memory.
        most = rows - 1 if self.state + self.step(rows) > usable else rows // 2
        fitting = next((x for x in range(most, 0, -1) if self.state + self.step(x) <= usable), 0)
        others = ["--dtype=mixed"] if config.dtype == "float32" and capacity is not None else []
        is_large = sum(x.size for x in self.spec.softmaxes) > 2 * SampledSoftmax().num_sampled
        others += ["--model.softmax=sampled"] if config.model.softmax == "full" and is_large else []
        also = f" {' or '.join(others)} would save memory too." if others else ""
        if not fitting:
            return (
                f"The weights and the optimizer's state take {self.state / GIB:.1f} GiB, and not even one "
                f"row fits beside them. Choose a smaller model or vocabulary, or a lower --bptt.{also}"
            )
        fitting -= fitting % 8 if fitting > 8 else 0
        flags = f"--batch_size_per_gpu={fitting}"
        if not config.global_batch_size:
            flags += f" --global_batch_size={self.sharding.global_batch}"
        return f"Set {flags}: it should fit, and trains the same model.{also}"


# `train_minutes`: time a few steps before the first, and fix the run's length from their speed.
#
# The steps that were timed are undone, so the run equals one that was given that length in steps.


TIMED_SHARE, MAX_TIMED_SECONDS = 0.02, 20.0
SPARE_SHARE, SPARE_SECONDS = 0.03, 6.0
"""Left for an error in the timing, and for loading TensorFlow, saving and writing the report."""
TIMED_VALIDATION_TOKENS = 20_000
STEPS_SEARCHED_FOR_SHAPES = 200


def _seconds_for(learner: Learner, steps: list[int]) -> float:
    """As the chief measures them, so that all ranks decide alike."""
    began = time.perf_counter()
    for step_input in learner.feed(steps, lambda _: (0.0, False)):
        learner.step(step_input)
        learner.replicas.watchdog.heartbeat()
    learner.read()
    return learner.replicas.from_chief(lambda: time.perf_counter() - began)


def step_seconds(learner: Learner, allowed: float) -> float:
    _seconds_for(learner, learner.first_step_of_each_shape(STEPS_SEARCHED_FOR_SHAPES))
    steps = [0, 1]
    # A round that takes a third of the time ends it. The earlier ones have met most padded sizes.
    while (seconds := _seconds_for(learner, steps)) < allowed / 3:
        steps = list(range(2 * len(steps)))
    return seconds / len(steps)


def validation_seconds(learner: Learner, tokens: int = TIMED_VALIDATION_TOKENS) -> float:
    task = learner.task
    params = learner.models()
    task.validate(params, tokens)  # This one compiles.
    began = time.perf_counter()
    task.validate(params, tokens)
    scale = max(1, task.valid_tokens / tokens)
    return learner.replicas.from_chief(lambda: (time.perf_counter() - began) * scale)


class Deadline(NamedTuple):
    """Of a run that has just measured its speed."""

    time: float
    """By `perf_counter`: when its steps and scheduled validations should be done."""
    validation: float
    """The seconds that one takes."""

    def steps(self, learner: Learner, done: int, step: float, least_seconds: float) -> float:
        """The run's length, if each further step takes so many seconds."""
        left = learner.replicas.from_chief(lambda: self.time - time.perf_counter())
        left = max(left, least_seconds)
        last = done + int(left / step)
        for at in validation_steps(learner.config, learner.steps_per_epoch, last):
            if at > done and (at - done) * step + self.validation < left:
                left -= self.validation
        return done + left / step


def _length(learner: Learner, steps_a_minute: float) -> int:
    config = learner.config
    steps = math.ceil(steps_a_minute * (config.train_minutes or 0))
    if config.max_steps or config.num_epochs:
        return min(steps, total_steps(config, learner.steps_per_epoch))
    return steps


def set_length(learner: Learner, progress: Progress, validates: bool) -> Deadline | None:
    """A run that has one keeps it; new minutes change it in proportion."""
    if not (minutes := learner.config.train_minutes):
        return None
    deadline = None
    if progress.steps_a_minute is None:
        budget = 60 * minutes
        end = time.perf_counter() + budget * (1 - SPARE_SHARE) - SPARE_SECONDS
        say("Measuring the speed, for train_minutes")
        before = learner.replicas.broadcast(learner.training_state())
        step = step_seconds(learner, min(MAX_TIMED_SECONDS, TIMED_SHARE * budget))
        learner.restore(before)
        validation = validation_seconds(learner) if validates else 0.0
        deadline = Deadline(end - validation, validation)
        # Most of a very short time would go on compiling.
        progress.steps_a_minute = deadline.steps(learner, 0, step, budget / 2) / minutes
    learner.total_steps = progress.total_steps = _length(learner, progress.steps_a_minute)
    return deadline


def correct_length(learner: Learner, progress: Progress, deadline: Deadline) -> None:
    """By the speed of the steps so far, which a moment's load disturbs less than the first timing. It
    stays as it is if the schedule would have given those steps other rates."""
    config = learner.config
    done = progress.step
    step = learner.replicas.from_chief(lambda: progress.seconds / done)
    steps_a_minute = deadline.steps(learner, done, step, step) / (config.train_minutes or 1)
    lengths = learner.total_steps, _length(learner, steps_a_minute)
    rates = {
        tuple(learning_rate(config, x, length, learner.steps_per_epoch) for x in range(done))
        for length in lengths
    }
    if len(rates) == 1 and lengths[0] != lengths[1]:
        progress.steps_a_minute = steps_a_minute
        learner.total_steps = progress.total_steps = lengths[1]
        say(f"At the speed so far, train_minutes comes to {learner.total_steps:,} steps.")


# --plan: what a run would need. Nothing is trained or written.


TIMED_SECONDS = 6.0
FULL_SPEED_ROWS = 32
"""A CPU is no faster for each token with more rows than this."""


class MeasuredSpeed(NamedTuple):
    seconds_per_token: float
    seconds_per_validation: float
    device: str


def _timed(config: Config, corpus: Corpus, replicas: Replicas, validates: bool) -> MeasuredSpeed:
    spec = task_type(config).spec_for(config, len(corpus.counts), len(corpus.classes))
    sharding = Sharding.of(config, replicas.count)
    flops = devices.flops_to_time(replicas.devices[0])
    tokens = flops / spec.flops_per_token(corpus.counts)
    if sharding.global_batch * config.bptt > tokens:
        rows = min(sharding.microbatch_rows, FULL_SPEED_ROWS)
        smaller = {"batch_size_per_gpu": rows, "global_batch_size": None, "iter_size": 1}
        time = min(config.bptt, math.ceil(tokens / rows / replicas.count))
        config = override(config, smaller | {"bptt": time})
    say(f"Timing steps on {', '.join(map(devices.describe, replicas.devices))}")
    learner = Learner(config, corpus, replicas)
    step = step_seconds(learner, TIMED_SECONDS)
    scored = int(min(TIMED_VALIDATION_TOKENS, flops / 2 / sum(map(spec.size, spec.params))))
    validation = validation_seconds(learner, max(1, scored)) if validates else 0.0
    seconds_per_token = step / learner.global_batch / learner.pipeline.tokens_per_row
    return MeasuredSpeed(seconds_per_token, validation, replicas.devices[0])


def _speed(config: Config, corpus: Corpus, validates: bool) -> tuple[int, MeasuredSpeed | None]:
    """The number of replicas, and their speed if they are at hand."""
    count = config.num_gpus or len(config.gpu_ids or [0])
    try:
        with start(override(config, {"use_horovod": False})) as replicas:
            count = replicas.count
            return count, _timed(config, corpus, replicas, validates)
    except UserError as error:
        note(f"No hours, as the run cannot be timed here. {str(error).partition('. ')[0]}.")
    with suppress(UserError):
        devices.for_process(Config(device="cpu"))
    return count, None


def footprint_of(config: Config, task: Task) -> Footprint:
    """For the batch with the longest windows among the first few."""
    pipeline = task.pipeline
    batches = (x for (x,) in pipeline.batches(range(min(20, pipeline.steps_per_epoch)), [0]))
    usual = max(batches, key=lambda batch: batch.microbatches.inputs.shape[-2])
    return Footprint(config, task.spec, pipeline.sharding, usual, task.validation_rows)


def forecast(config: Config, corpus: Corpus, validates: bool) -> dict[str, Any]:
    count, speed = _speed(config, corpus, validates)
    task = task_for(config, corpus, Replicas(["/CPU:0"], processes=count))
    spec = task.spec
    pipeline = task.pipeline
    footprint = footprint_of(config, task)
    tokens_per_step = pipeline.sharding.global_batch * pipeline.tokens_per_row
    steps: int | None = total_steps(config, pipeline.steps_per_epoch)
    if config.train_minutes:
        seconds = 60 * config.train_minutes
        in_time = speed and math.ceil(seconds / speed.seconds_per_token / tokens_per_step)
        capped = steps if config.max_steps or config.num_epochs else None
        steps = min(filter(None, [in_time, capped]), default=None)
    min_rows = devices.min_rows(config, speed.device if speed else None)
    warn_of_waste(config, pipeline.sharding, steps, min_rows)
    copied = sum(x.stat().st_size for x in corpus.folder.glob("*") if x.name != "train.bin")
    result = {
        "steps": steps,
        "global_batch_size": pipeline.sharding.global_batch,
        "replicas": count,
        "parameters": sum(map(spec.size, spec.params)),
        "flops": steps and steps * tokens_per_step * spec.flops_per_token(corpus.counts),
        "gpu_memory_gib": footprint.on_a_gpu(pipeline.sharding.microbatch_rows, validates) / GIB,
        "disk_gib": (footprint.on_disk(steps, validates) + copied) / GIB,
    }
    if speed and steps:
        validations = {*validation_steps(config, pipeline.steps_per_epoch, steps), steps}
        seconds = steps * tokens_per_step * speed.seconds_per_token
        result["hours"] = (seconds + len(validations) * speed.seconds_per_validation) / 3600
    return result
