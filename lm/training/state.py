"""All that training changes, as one flat dict of variables on one replica's device.

weights/NAME, average/NAME, mean/NAME, square/NAME   a weight, its average and its optimizer slots
carried/h_N, carried/c_N   the recurrent state of this replica's rows, [iter_size, batch, units]
scaler/...                 the loss scale
count/..., log/...         counters, and sums for the next line of the log
clock, stamps              see `lazy`
"""

import re
from typing import Any

import numpy as np

from lm.config import Config
from lm.errors import UserError
from lm.model.network import within
from lm.model.ops import Weights
from lm.model.weights import ROW_WEIGHTS, HostWeights
from lm.optim import lazy, loss_scale, rules
from lm.runs.checkpoints import Arrays
from lm.runtime import tf
from lm.spec.layout import Layout

COUNTS = ("updates", "skipped", "skipped_in_a_row", "averaged")
LOG = ("loss_sum", "steps", "grad_norm")


def _trained(config: Config, names: list[str]) -> tuple[str, ...]:
    pattern = config.optimizer.freeze
    trained = tuple(name for name in names if not (pattern and re.match(pattern, name)))
    if not trained or (pattern and len(trained) == len(names)):
        raise UserError(
            f"optimizer.freeze={pattern} matches {'none' if trained else 'all'} of the variables: "
            f"{', '.join(names)}."
        )
    return trained


class TrainState:
    def __init__(self, config: Config, layout: Layout, weights: HostWeights, device: str) -> None:
        self.device = device
        self.vocab_size = layout.vocab_size
        self.trained = _trained(config, list(weights))
        averages = config.averaging.kind != "none"
        decays = rules.weight_decay(config.optimizer) > 0
        self.lazy = bool(layout.num_sampled) and (averages or decays)
        self.differs_from_model = averages or self.lazy

        first: dict[str, Any] = {f"weights/{name}": value for name, value in weights.items()}
        for name in self.trained:
            for slot in rules.slot_names(config.optimizer, name):
                first[f"{slot}/{name}"] = tf.TensorShape(weights[name].shape)
            if averages:
                first[f"average/{name}"] = weights[name]
        for i, units in enumerate(config.model.layers):
            shape = tf.TensorShape([config.iter_size, config.batch_size_per_gpu, units])
            first |= {f"carried/h_{i}": shape, f"carried/c_{i}": shape}
        first |= {f"scaler/{k}": np.float32(v) for k, v in loss_scale.initial(config).items()}
        first |= {f"count/{name}": np.int64(0) for name in COUNTS}
        first |= {f"log/{name}": np.float64(0) for name in LOG}
        if self.lazy:
            first |= {
                "clock": np.array(lazy.START),
                "stamps": np.tile(lazy.START, (self.vocab_size, 1)),
            }

        self.by_row = [
            key
            for key in first
            if layout.num_sampled and (key == "stamps" or key.partition("/")[2] in ROW_WEIGHTS)
        ]
        """Variables that a step reads and writes by rows. Each ends with a spare row for padding."""
        with tf.device(device):
            self.variables = {k: tf.Variable(self._padded(k, v), False) for k, v in first.items()}

    def _padded(self, key: str, value: Any) -> Any:
        """A shape stands for zeros, which are made on the device."""
        spare = key in self.by_row
        if isinstance(value, tf.TensorShape):
            return tf.zeros([value[0] + spare, *value[1:]])
        return np.concatenate([value, np.zeros_like(value[:1])]) if spare else value

    def read(self, scope: str) -> dict[str, tf.Tensor]:
        """The variables under `scope`, but for those that go by rows."""
        whole = {key: value for key, value in self.variables.items() if key not in self.by_row}
        return {name: value.read_value() for name, value in within(whole, scope).items()}

    def _present(self, rows: Weights) -> Weights:
        return (
            lazy.caught_up(rows, self.variables["clock"].read_value(), self.trained)
            if self.lazy
            else rows
        )

    def gather_rows(self, block: tf.Tensor) -> Weights:
        return self._present({key: self.variables[key].sparse_read(block) for key in self.by_row})

    def scatter_rows(self, block: tf.Tensor, rows: Weights) -> None:
        for key, values in rows.items():
            self.variables[key].scatter_update(tf.IndexedSlices(values, block))

    def model(self) -> dict[str, tf.Tensor]:
        """The weights to evaluate: averaged, and caught up. The state itself is left as it is."""
        with tf.device(self.device):
            rows = {
                key: self.variables[key][: self.vocab_size]
                for key in self.by_row
                if key.startswith(("weights/", "average/", "stamps"))
            }
            rows = dict(self._present(rows))
            return {
                name: value
                for scope in ("weights", "average")
                for name, value in (self.read(scope) | within(rows, scope)).items()
            }

    def to_host(self) -> Arrays:
        """Copies, without the spare row and the carried state."""
        return {
            key: variable.numpy()[:-1] if key in self.by_row else np.asarray(variable.numpy())
            for key, variable in self.variables.items()
            if not key.startswith("carried/")
        }

    def load(self, arrays: Arrays) -> None:
        with tf.device(self.device):
            for key, variable in self.variables.items():
                variable.assign(self._padded(key, arrays[key]).reshape(variable.shape))
