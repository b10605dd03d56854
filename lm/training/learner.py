"""A model on its replicas, ready to take steps. It knows nothing of the run folder."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lm.config import Config
from lm.data.batches import ControlsAt, Loader, Packed, StepInput, feed
from lm.data.corpus.store import Corpus
from lm.kernels.plan import plan_for
from lm.model.spec import SPELLING, initial_params
from lm.model.spelling import SpellingVectors
from lm.model.weights import HostParams
from lm.parallel.replicas import Replicas
from lm.runs.checkpoints import Arrays, as_model
from lm.tasks import task_for
from lm.training.schedule import Progress, learning_rate, total_steps
from lm.training.state import Controls, Variables, initial_state, loss_scale_of
from lm.training.step import TrainStep
from lm.util.errors import UserError
from lm.util.framework import tf, without_registering_gradients
from lm.util.tensors import Params


class StepMetrics(NamedTuple):
    loss: float
    """The mean since `clear_log`."""
    grad_norm: float
    loss_scale: float
    updates: int
    skipped: int
    skipped_in_a_row: int


class Learner:
    def __init__(
        self, config: Config, corpus: Corpus, replicas: Replicas, weights: HostParams | None = None
    ) -> None:
        self.config = config
        self.corpus = corpus
        self.replicas = replicas
        self.task = task_for(config, corpus, replicas)
        self.spec = spec = self.task.spec
        self.pipeline = self.task.pipeline
        self.sharding = self.pipeline.sharding
        self.steps_per_epoch = self.pipeline.steps_per_epoch
        self.global_batch = self.sharding.global_batch
        self.total_steps = total_steps(config, self.steps_per_epoch)
        as_run = config.model_copy(update={"batch_size_per_gpu": self.sharding.microbatch_rows})
        self.plan = plan_for(replicas.devices[0], as_run, spec, "train")
        self.spelling = None
        if SPELLING in spec.in_training:
            self.spelling = SpellingVectors(spec, corpus.tokenizer.tokens, corpus.counts)
        self.train_step = TrainStep(config, self.task, self.plan, replicas, self.spelling)
        weights = weights or initial_params(spec, corpus.counts, config.random_seed)
        first_state = functools.partial(initial_state, config, spec, weights, self.sharding)
        self.variables = [Variables(spec, x, first_state, self.spelling) for x in replicas.devices]
        self.in_step = False
        self._graphs: dict[object, Any] = {}

    @functools.cached_property
    def loader(self) -> Loader:
        return Loader(self.pipeline, self.replicas.local)

    def controls(self, progress: Progress, step: int) -> tuple[float, bool]:
        """The step's learning rate, and whether averaged SGD averages."""
        share = self.pipeline.share_of_tokens(self.pipeline.shape_at(step))
        lengths = self.total_steps, self.steps_per_epoch
        rate = learning_rate(self.config, step, *lengths, progress.rate_factor, share)
        return rate, progress.averages(self.config, step)

    def feed(self, steps: Sequence[int], controls_at: ControlsAt) -> Iterator[StepInput]:
        """`controls_at` is asked long before each step."""
        return feed(self.loader, self.replicas.devices, steps, controls_at)

    def step(self, step_input: StepInput) -> None:
        """Queue one step. On one device nothing waits for it until `read`. With several, TensorFlow
        queues the update only when the last all-reduce has ended."""
        graph = self.graph(step_input.shape)
        self.in_step = True
        # A plain call would match each tensor with the signature, for 6% of a small model's step.
        graph.inference_fn.call_flat(*itertools.chain(*step_input.packed), *graph.captured_inputs)
        self.in_step = False

    def graph(self, shape: Any) -> Any:
        """The step over all local replicas, traced once for each shape that the feed has given."""
        if shape not in self._graphs:
            traced = tf.function(functools.partial(self._on_replicas, shape), autograph=False)
            spec = Packed(tf.TensorSpec([None]), tf.TensorSpec([None], tf.int32))
            with without_registering_gradients():
                self._graphs[shape] = traced.get_concrete_function([spec] * len(self.variables))
        return self._graphs[shape]

    def _on_replicas(self, shape: Any, packed: Sequence[Packed]) -> None:
        def on_replica(index: int) -> None:
            batch, controls = self.loader.unpacked(packed[index], index, shape)
            own = Controls(*tf.unstack(controls))
            self.variables[index].apply(lambda x: self.train_step(x, batch, own), batch.touched)

        self.replicas.run(on_replica)

    def first_step_of_each_shape(self, steps: int) -> list[int]:
        """Among so many. Each window length is compiled when it is first met."""
        firsts = {self.pipeline.shape_at(step): step for step in reversed(range(steps))}
        return sorted(firsts.values())

    def read(self) -> StepMetrics:
        """This waits for the device."""
        state = self.variables[0].state
        loss_sum, steps, grad_norm = (float(each.numpy()) for each in state.log)
        updates, skipped, in_a_row, _ = (int(each.numpy()) for each in state.counters)
        scale = float(loss_scale_of(self.config, state.scaler))
        loss = loss_sum / steps if steps else math.nan
        return StepMetrics(loss, grad_norm, scale, updates, skipped, in_a_row)

    def clear_log(self) -> None:
        for variables in self.variables:
            for key in ("log/loss_sum", "log/steps"):
                variables.by_key[key].assign(0)

    def models(self) -> list[Params]:
        """The weights to evaluate, on each local device."""
        return [each.model() for each in self.variables]

    def model_on_host(self) -> HostParams:
        model = self.variables[0].model()
        return HostParams({name: value.numpy() for name, value in model.items()})

    def training_state(self, everywhere: bool = False) -> Arrays:
        """Every process must call this. The chief gets the whole state, with all rows' in order."""
        first = self.variables[0]
        arrays = {}
        for key in first.carried_keys:
            parts = [variables.by_key[key].numpy() for variables in self.variables]
            rows = np.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])
            arrays[key] = self.replicas.gather(rows)[: self.global_batch]
        return arrays | first.to_host() if self.replicas.is_chief or everywhere else arrays

    def snapshot(self) -> Arrays:
        """The training state, and the model to use where that differs from the weights in it."""
        arrays = self.training_state()
        state = self.variables[0].state
        if self.replicas.is_chief and (state.average or state.lazy or self.spelling):
            arrays |= as_model(self.model_on_host())
        return arrays

    def restore(self, arrays: Arrays) -> None:
        first = self.variables[0]
        if changed := set(arrays) ^ set(first.by_key):
            raise UserError(
                f"The optimizer's state no longer fits the checkpoint ({min(changed)}). A run cannot "
                "switch optimizer.momentum or optimizer.weight_decay on or off; use --load_model."
            )
        for replica, variables in zip(self.replicas.local, self.variables, strict=True):
            own = {key: arrays[key][self.sharding.rows[replica]] for key in first.carried_keys}
            variables.load(arrays | own)


def global_batch_of(arrays: Arrays) -> int:
    return next(len(value) for key, value in arrays.items() if key.startswith("carried/"))
