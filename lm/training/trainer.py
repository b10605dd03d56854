"""A model on its replicas: take a step, read the counters, save and restore."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lm.batches.builder import Batches
from lm.config import Config
from lm.corpus.store import Corpus
from lm.distribute.replicas import Replicas
from lm.errors import UserError
from lm.model import weights as model_weights
from lm.model.network import DTYPES, Network
from lm.model.ops import Weights
from lm.optim import loss_scale
from lm.runs.checkpoints import Arrays
from lm.runtime import tf, use_up_notices
from lm.spec.layout import layout
from lm.training import feed
from lm.training.state import TrainState
from lm.training.step import ReplicaStep


class Trainer:
    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        replicas: Replicas,
        weights: model_weights.HostWeights | None = None,
    ) -> None:
        self.config, self.corpus, self.replicas = config, corpus, replicas
        self.layout = layout(config.model, len(corpus.counts))
        self.shapes = model_weights.shapes(config.model, self.layout)
        eos = corpus.tokenizer.eos if config.data.sentences else -1
        self.batches = Batches(
            corpus.ids("train"), corpus.counts, self.layout, replicas.count, config, eos
        )
        self.rows = self.batches.windows.rows
        self.steps_per_epoch = self.batches.windows.steps_per_epoch
        self.total_steps = config.max_steps or math.ceil(
            (config.num_epochs or 1) * self.steps_per_epoch
        )
        weights = weights or model_weights.initial(
            config.model, self.layout, corpus.counts, config.random_seed
        )
        weights = {name: weights[name] for name in self.shapes}  # Their order fixes that of sums.
        self.states = [
            TrainState(config, self.layout, weights, device) for device in replicas.devices
        ]
        if config.dtype != "float32":
            use_up_notices(DTYPES[config.dtype])
        network = Network(config, self.layout, DTYPES[config.dtype], replicas.gpu)
        self.replica_steps = [ReplicaStep(config, network, replicas, s) for s in self.states]
        self.graph = functools.cache(self._graph)

    def _graph(self, time: int) -> Any:
        """The step over all local replicas, traced once for each window length."""

        def step(batches: Sequence[Weights], controls: tf.Tensor) -> None:
            self.replicas.run(lambda i: self.replica_steps[i](batches[i], controls))

        batch_types = (feed.specs(self.batches.example, time),) * len(self.states)
        return tf.function(step, autograph=False).get_concrete_function(
            batch_types, tf.TensorSpec([2])
        )

    def step(
        self,
        batches: Sequence[Weights],
        rate: float,
        averaging: bool = False,
    ) -> None:
        """Launch one step. Nothing waits for the device until the counters are read."""
        time = batches[0]["inputs"].shape[1]
        controls = np.array([rate * time / self.config.bptt, averaging], np.float32)
        self.graph(time)(tuple(batches), tf.constant(controls))

    def bytes_exchanged(self, batch: Weights) -> int:
        """What one replica hands to the all-reduce for this batch."""
        state = self.states[0]
        sizes = (
            len(batch["block"]) * math.prod(shape[1:])
            if f"weights/{name}" in state.by_row
            else math.prod(shape)
            for name, shape in self.shapes.items()
            if name in state.trained
        )
        return (
            sum(sizes)
            * np.dtype(self.config.cluster.wire_dtype).itemsize
            * (self.replicas.count > 1)
        )

    def counters(self) -> dict[str, Any]:
        """Reading these waits for the device."""
        state = self.states[0]
        values = {k: v.numpy().item() for k, v in (state.read("count") | state.read("log")).items()}
        values["loss"] = values["loss_sum"] / values["steps"] if values["steps"] else math.nan
        return values | {"loss_scale": float(loss_scale.current(self.config, state.read("scaler")))}

    def clear_log(self) -> None:
        for state in self.states:
            for name in ("log/loss_sum", "log/steps"):
                state.variables[name].assign(0)

    def model_on_host(self) -> Arrays:
        return {f"model/{name}": value.numpy() for name, value in self.states[0].model().items()}

    def snapshot(self) -> Arrays:
        """Every process must call this. The chief gets the whole state, with all rows' in order."""
        arrays = {}
        for name in self.states[0].read("carried"):
            parts = [state.variables[f"carried/{name}"].numpy() for state in self.states]
            rows = np.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])
            arrays[f"carried/{name}"] = self.replicas.gather(rows)
        if self.replicas.is_chief:
            arrays |= self.states[0].to_host()
            arrays |= self.model_on_host() if self.states[0].differs_from_model else {}
        return arrays

    def restore(self, arrays: Arrays) -> None:
        if (rows := len(arrays["carried/h_0"])) != self.rows:
            raise UserError(
                f"The run was saved at a global batch of {rows} rows, and this one is {self.rows}. "
                f"Make replicas x batch_size_per_gpu x iter_size equal {rows}, or start a new run "
                "from its weights with --load_model."
            )
        if changed := set(arrays) ^ set(self.states[0].variables):
            raise UserError(
                f"The optimizer's state no longer fits the checkpoint ({min(changed)}). A run cannot "
                "switch optimizer.momentum or optimizer.weight_decay on or off; use --load_model."
            )
        share = self.batches.rows_per_replica
        for replica, state in zip(self.replicas.local, self.states, strict=True):
            own = slice(replica * share, (replica + 1) * share)
            state.load({k: v[own] if k.startswith("carried/") else v for k, v in arrays.items()})
