"""What a job says of itself: at its start, and as it goes."""

import datetime
import re
from collections.abc import Mapping
from typing import Any

from lm.config import Config, effects
from lm.console import note, say, warn
from lm.data.pipeline.sharding import Sharding
from lm.parallel import devices
from lm.training.learner import Learner


def announce(learner: Learner, mode: str) -> None:
    config, replicas, model = learner.config, learner.replicas, learner.config.model
    backend = f"{replicas.count} ({replicas.name})"
    if replicas.processes > 1 or config.use_horovod:
        backend += (
            f"; this is rank {replicas.rank} of size {replicas.processes}: each rank is a process "
            f"with {len(replicas.devices)} of the replicas, and rank 0 alone writes"
        )
    precision = {"mixed": "mixed float16", "mixed_bfloat16": "mixed bfloat16"}.get(
        config.dtype, "float32"
    )
    if config.scales_loss:
        precision += f", loss scaling {config.loss_scaling}"
    spec, layers = learner.spec, "-".join(map(str, model.layers))
    if (outputs := spec.layers[0].state_sizes[0][1]) != model.layers[0]:
        layers += f" projected to {outputs}"
    notes = [spec.layout.note, learner.plan.note]
    if model.residual and not any(layer.residual for layer in spec.layers):
        notes.append("model.residual has no effect: no layer's output is as wide as its input.")
    reached = (
        re.match(config.optimizer.l2_variables, x.name) for x in spec.params.values() if x.is_matrix
    )
    if config.optimizer.l2 and not any(reached):
        notes.append(
            "optimizer.l2 has no effect: optimizer.l2_variables matches no matrix or table."
        )
    batch = f"{learner.global_batch:,} rows x {learner.pipeline.tokens_a_row:.0f} tokens"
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
    fewest_rows = devices.fewest_rows(config, replicas.devices[0])
    warn_of_waste(config, learner.sharding, learner.total_steps, fewest_rows)
    waits = config.averaging.kind == "asgd" and config.averaging.start_step is None
    if mode == "train" and (
        waits or config.schedule.plateau_patience or config.schedule.stop_patience
    ):
        warn("Plateaus, early stopping and asgd's trigger need validation: use --mode=train_eval.")


def warn_of_waste(config: Config, sharding: Sharding, steps: int | None, fewest_rows: int) -> None:
    """Of a batch that is too small for its GPUs, and of a run that is too short for its warm-up."""
    if (rows := sharding.microbatch_rows) < fewest_rows:
        if sharding.microbatches > 1:
            advice = "If memory allows, raise --batch_size_per_gpu"
            advice += "." if config.global_batch_size else " and lower --iter_size."
        elif sharding.replicas > 1:
            enough = max(1, sharding.global_batch // fewest_rows)
            advice = (
                f"At this global batch, {enough} would be nearly as fast as {sharding.replicas}."
            )
        else:
            advice = "A larger batch would read the text faster, in fewer steps."
        note(f"A GPU takes {rows} rows at once, and is well used from {fewest_rows} on. {advice}")
    if steps and (warmup := config.schedule.warmup_steps) > steps:
        warn(
            f"The warm-up of {warmup:,} steps outlasts the run of {steps:,}, so the learning rate "
            "never reaches its peak. Lower --schedule.warmup_steps, or train for longer."
        )


def progress_line(learner: Learner, step: int, status: str, speed: Mapping[str, Any]) -> str:
    tokens_left = (
        (learner.total_steps - step) * learner.global_batch * learner.pipeline.tokens_a_row
    )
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
