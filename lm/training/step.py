"""The training step, the same for one device and for every backend. It takes dense tensors alone."""

from typing import Any

from lm.batches.builder import SHARED
from lm.config import Config
from lm.distribute.replicas import Replicas
from lm.model.dropout import Noise
from lm.model.gradients import window_gradients
from lm.model.network import Network, within
from lm.model.ops import Weights, compiled, scan
from lm.optim import loss_scale
from lm.runtime import tf
from lm.training.state import TrainState
from lm.training.update import update


@compiled
def _usable(carried: Weights, carry: tf.Tensor) -> Weights:
    """Zero the state if it does not carry over, and in rows where it is not finite: those would
    otherwise spoil every later step."""
    sums = sum(tf.reduce_sum(part, -1, keepdims=True) for part in carried.values())
    usable = tf.math.is_finite(sums) & (carry > 0)
    return {name: tf.where(usable, part, 0.0) for name, part in carried.items()}


class ReplicaStep:
    def __init__(
        self, config: Config, network: Network, replicas: Replicas, state: TrainState
    ) -> None:
        self.config, self.network, self.replicas, self.state = config, network, replicas, state
        self.update = compiled(lambda *arguments: update(config, state, *arguments))

    def _window(self, weights: Weights, batch: Weights, token_weight: tf.Tensor) -> Any:
        layers = range(len(self.config.model.layers))
        before = [(batch[f"h_{i}"], batch[f"c_{i}"]) for i in layers]
        noise = Noise(batch["key"], batch["rows"])
        losses, gradients, output = window_gradients(
            self.network, weights, self.state.trained, batch, before, token_weight, noise
        )
        return (tf.reduce_sum(losses), gradients), [part for pair in output.state for part in pair]

    def gradients(self, weights: Weights, batch: Weights) -> tuple[tf.Tensor, Weights]:
        """This replica's share of the mean loss, and of the scaled loss's gradients."""
        tokens = batch["inputs"].shape.num_elements() * self.replicas.count
        token_weight = loss_scale.current(self.config, self.state.read("scaler")) / tokens
        carried = self.state.read("carried")
        shared = {name: value for name, value in batch.items() if name in SHARED}
        parts = {name: value for name, value in batch.items() if name not in SHARED}
        parts |= _usable(carried, batch["carry"])

        def accumulate(totals: Any, part: Weights) -> Any:
            results, after = self._window(weights, {**shared, **part}, token_weight)
            return tf.nest.map_structure(_add, totals, results), after

        if self.config.iter_size == 1:
            part = {name: value[0] for name, value in parts.items()}
            (loss, gradients), after = self._window(weights, shared | part, token_weight)
            after = [value[None] for value in after]
        else:
            zeros = (0.0, {name: tf.zeros_like(weights[name]) for name in self.state.trained})
            (loss, gradients), after = scan(accumulate, zeros, parts, [tf.float32] * len(carried))
        for name, value in zip(carried, after, strict=True):
            self.state.variables[f"carried/{name}"].assign(value)
        return loss / tokens, gradients

    def __call__(self, batch: Weights, controls: tf.Tensor) -> None:
        """`controls` are the learning rate, and whether averaging has begun."""
        rows = self.state.gather_rows(batch["block"]) if self.state.by_row else {}
        loss, gradients = self.gradients(
            self.state.read("weights") | within(rows, "weights"), batch
        )
        wire = self.config.cluster.wire_dtype
        sent = [tf.cast(gradient, wire) for gradient in gradients.values()]
        loss, *sums = self.replicas.sum([loss, *sent])
        summed = dict(zip(gradients, sums, strict=True))
        rows = self.update(rows, summed, loss, controls[0], controls[1])
        if rows:
            self.state.scatter_rows(batch["block"], rows)


def _add(total: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(total + part, tf.convert_to_tensor(total).shape)
