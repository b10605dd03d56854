"""What a run needs of a GPU's memory and of the disk, worked out from its sizes.

The factors count the copies that a step holds at once. They are held to the allocator's peaks
on null GPUs: docs/clusters.md has the figures.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lm.config import Config
from lm.data.pipeline.batch import Batch
from lm.data.pipeline.sharding import Sharding
from lm.kernels.exact import MANY_TOKENS
from lm.kernels.plan import GPU_WORDS_AT_ONCE, runs_in_cudnn
from lm.kernels.softmax import MAX_LOGITS, MIN_CHUNK
from lm.model.spec import SPELLING, ModelSpec
from lm.parts.heads.sampled import SampledSoftmax
from lm.parts.optimizers import RULE
from lm.tasks.language_model.scorer import HELD_TOKENS, LONG_WINDOW
from lm.training.sparse_rows import size_in_a_step
from lm.training.state import trained_names

FLOAT = 4
SAVED, OTHER_CELLS_SAVED = 7, 11
"""Values that a layer keeps for its backward pass, for each unit and token. An LSTM's are in the
step's precision. In the compiled loop, about half of another cell's are in float32."""
BACKWARD_WORK = 7
"""And those that only the layer at work needs."""
GIB = 2**30


@dataclass(frozen=True)
class Footprint:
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
        copies, averages = dict.fromkeys(self._sizes, 1), self.config.averaging.kind != "none"
        for name in trained_names(self.config, self.spec):
            moments = RULE.of(self.config.optimizer).moment_names(self.spec.in_training[name])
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
        spec, sharding = self.spec, self.sharding
        value = FLOAT if self.config.dtype == "float32" else 2
        touched = self.batch.sample.touched.shape[0] if self.batch.sample else 0
        gathered = {x: size_in_a_step(spec, x, touched) for x in spec.sparse}
        gradients = FLOAT * sum((self._sizes | gathered).values())
        held = sum(FLOAT * size * self._copies[name] for name, size in gathered.items())
        sums = sharding.microbatches > 1 or rows < sharding.microbatch_rows
        update = gradients * (1 + 2 * (sharding.replicas > 1)) + held
        return held + gradients * sums + max(update, self._passes(rows, value, gradients))

    def _passes(self, rows: int, value: int, gradients: int) -> float:
        spec, parts = self.spec, self.batch.microbatches
        tokens = rows * parts.inputs.shape[-2]
        units, padded = [layer.units for layer in spec.layers], tokens
        saved = (
            SAVED * value
            if spec.settings.cell == "lstm"
            else OTHER_CELLS_SAVED * (value + FLOAT) / 2
        )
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
        return (
            2 * value * logits
            + (value + 2 * FLOAT) * tables
            + 4 * FLOAT * tokens * layout.clusters[0].width
        )

    @property
    def validation(self) -> float:
        """Beyond the state."""
        spec, rows = self.spec, self.validation_rows
        layers = rows * LONG_WINDOW * BACKWARD_WORK * max(layer.units for layer in spec.layers)
        logits = MANY_TOKENS * min(
            GPU_WORDS_AT_ONCE, max((x.size for x in spec.softmaxes), default=0)
        )
        outputs = 2 * HELD_TOKENS * spec.layers[-1].units + logits
        copied = sum(map(spec.size, spec.sparse))
        return FLOAT * (copied + max(layers, outputs))

    def on_a_gpu(self, rows: int, validates: bool) -> float:
        return self.state + max(self.step(rows), self.validation * validates)

    def on_disk(self, steps: int | None, validates: bool) -> int:
        """The checkpoints at their most: an old one goes only once a new one is whole."""
        config, saves = self.config, 1
        if config.save_checkpoint_steps:
            saves = (
                math.ceil(steps / config.save_checkpoint_steps)
                if steps
                else config.num_checkpoints + 1
            )
        return self.checkpoint * min(saves, config.num_checkpoints + 1) + self.model * validates

    def advice(self, capacity: int | None, validates: bool) -> str:
        """For a run that did not fit into `capacity` bytes, if that is known."""
        config, rows = self.config, self.sharding.microbatch_rows
        usable = 0.8 * capacity if capacity else math.inf
        if validates and self.state + self.validation > usable > self.state + self.step(rows):
            return f"Lower --eval_batch_size_per_gpu from {config.eval_batch_size_per_gpu}."
        # Where the estimate says that it fits already, something else holds a part of the memory.
        most = rows - 1 if self.state + self.step(rows) > usable else rows // 2
        fitting = next((x for x in range(most, 0, -1) if self.state + self.step(x) <= usable), 0)
        others = ["--dtype=mixed"] * (config.dtype == "float32" and capacity is not None)
        is_large = sum(x.size for x in self.spec.softmaxes) > 2 * SampledSoftmax().num_sampled
        others += ["--model.softmax=sampled"] * (config.model.softmax == "full" and is_large)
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
