"""--plan: what a run would need. Nothing is trained or written."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

from lm.config import Config
from lm.config.overrides import override
from lm.console import note, say
from lm.data.corpus.store import Corpus
from lm.data.pipeline.sharding import Sharding
from lm.errors import UserError
from lm.parallel import devices
from lm.parallel.replicas import Replicas
from lm.parallel.start import start
from lm.tasks import task_of
from lm.tasks.base import Training
from lm.training import summary, timing
from lm.training.footprint import GIB, Footprint
from lm.training.learner import Learner
from lm.training.schedule import total_steps, validation_steps

TIMED_SECONDS = 6.0
FULL_SPEED_ROWS = 32
"""A CPU is no faster for each token with more rows than this."""


class Speed(NamedTuple):
    seconds_a_token: float
    seconds_a_validation: float
    device: str


def _timed(config: Config, corpus: Corpus, replicas: Replicas, validates: bool) -> Speed:
    spec, sharding = (
        task_of(config).spec(len(corpus.counts), corpus.classes),
        Sharding.of(config, replicas.count),
    )
    flops = devices.flops_to_time(replicas.devices[0])
    tokens = flops / spec.flops_per_token(corpus.counts)
    if sharding.global_batch * config.bptt > tokens:
        rows = min(sharding.microbatch_rows, FULL_SPEED_ROWS)
        smaller = {"batch_size_per_gpu": rows, "global_batch_size": None, "iter_size": 1}
        time = min(config.bptt, math.ceil(tokens / rows / replicas.count))
        config = override(config, smaller | {"bptt": time})
    say(f"Timing steps on {', '.join(map(devices.describe, replicas.devices))}")
    learner = Learner(config, corpus, replicas)
    step = timing.step_seconds(learner, TIMED_SECONDS)
    scored = int(min(timing.TIMED_VALIDATION_TOKENS, flops / 2 / sum(map(spec.size, spec.params))))
    validation = timing.validation_seconds(learner, max(1, scored)) if validates else 0.0
    seconds_a_token = step / learner.global_batch / learner.pipeline.tokens_a_row
    return Speed(seconds_a_token, validation, replicas.devices[0])


def _speed(config: Config, corpus: Corpus, validates: bool) -> tuple[int, Speed | None]:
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


def footprint_of(config: Config, task: Training) -> Footprint:
    """For the batch with the longest windows among the first few."""
    pipeline = task.pipeline
    batches = (x for (x,) in pipeline.batches(range(min(20, pipeline.steps_per_epoch)), [0]))
    usual = max(batches, key=lambda batch: batch.microbatches.inputs.shape[-2])
    return Footprint(config, task.spec, pipeline.sharding, usual, task.validation_rows)


def forecast(config: Config, corpus: Corpus, validates: bool) -> dict[str, Any]:
    count, speed = _speed(config, corpus, validates)
    task = task_of(config).training(corpus, Replicas(["/CPU:0"], processes=count))
    spec, pipeline, footprint = task.spec, task.pipeline, footprint_of(config, task)
    tokens_a_step = pipeline.sharding.global_batch * pipeline.tokens_a_row
    steps: int | None = total_steps(config, pipeline.steps_per_epoch)
    if config.train_minutes:
        in_time = speed and math.ceil(
            60 * config.train_minutes / speed.seconds_a_token / tokens_a_step
        )
        capped = steps if config.max_steps or config.num_epochs else None
        steps = min(filter(None, [in_time, capped]), default=None)
    fewest_rows = devices.fewest_rows(config, speed.device if speed else None)
    summary.warn_of_waste(config, pipeline.sharding, steps, fewest_rows)
    copied = sum(x.stat().st_size for x in corpus.folder.glob("*") if x.name != "train.bin")
    result = {
        "steps": steps,
        "global_batch_size": pipeline.sharding.global_batch,
        "replicas": count,
        "parameters": sum(map(spec.size, spec.params)),
        "flops": steps and steps * tokens_a_step * spec.flops_per_token(corpus.counts),
        "gpu_memory_gib": footprint.on_a_gpu(pipeline.sharding.microbatch_rows, validates) / GIB,
        "disk_gib": (footprint.on_disk(steps, validates) + copied) / GIB,
    }
    if speed and steps:
        validations = {*validation_steps(config, pipeline.steps_per_epoch, steps), steps}
        seconds = steps * tokens_a_step * speed.seconds_a_token
        result["hours"] = (seconds + len(validations) * speed.seconds_a_validation) / 3600
    return result
