"""The cells' arithmetic for one time step, on either side of the big matrix product."""

from dataclasses import dataclass

import numpy as np

from lm.config.groups import Model
from lm.model.ops import Weights, f32
from lm.runtime import tf


@dataclass(frozen=True)
class Cell:
    """`axis` is where the units are: 1 for `[batch, units]`, 0 for `[units, batch]`."""

    model: Model
    axis: int

    @property
    def mogrifies(self) -> bool:
        return self.model.cell == "mogrifier"

    def _times(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        kernel = tf.cast(kernel, x.dtype)
        return x @ kernel if self.axis else tf.matmul(kernel, x, transpose_a=True)

    def mogrify(self, x: tf.Tensor, h: tf.Tensor, weights: Weights) -> tf.Tensor:
        """x and h gate each other in turn (Melis et al. 2020). Returns them concatenated."""
        pair = [x, h]
        for turn in range(self.model.mogrifier_rounds):
            low_rank = self._times(pair[1 - turn % 2], weights[f"down_{turn}"])
            pair[turn % 2] *= 2 * tf.sigmoid(self._times(low_rank, weights[f"up_{turn}"]))
        return tf.concat(pair, self.axis)

    def _normalised(self, x: tf.Tensor, weights: Weights, rows: slice) -> tf.Tensor:
        """Layer-normalise each of the equal parts of x on its own, with these rows of the gains."""
        if self.model.cell != "layer_norm":
            return x
        gain, bias = weights["norm_gain"][rows], weights["norm_bias"][rows]
        if self.axis:
            parts, shape = tf.reshape(x, [-1, *gain.shape]), [-1, x.shape[1]]
        else:
            parts, shape = tf.reshape(x, [*gain.shape, -1]), x.shape
            gain, bias = gain[..., None], bias[..., None]
        parts -= tf.reduce_mean(parts, self.axis + 1, keepdims=True)
        variance = tf.reduce_mean(parts * parts, self.axis + 1, keepdims=True)
        return tf.reshape(
            parts * tf.math.rsqrt(variance + self.model.norm_epsilon) * gain + bias, shape
        )

    def advance(
        self, z: tf.Tensor, c: tf.Tensor, weights: Weights, candidate_mask: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The gates' inputs `z` (4 x units) and the cell state, to the new (h, c), in float32."""
        # sigmoid(x) = (1 + tanh(x / 2)) / 2, so one tanh serves all four gates. Apart, XLA fuses
        # them into the in-place update of c, which it does not vectorise on a CPU.
        halves = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), c.shape[self.axis])
        z = self._normalised(f32(z), weights, slice(0, 4)) * np.expand_dims(halves, 1 - self.axis)
        i, f, g, o = tf.split(tf.tanh(z), 4, self.axis)
        g = g if candidate_mask is None else g * candidate_mask
        c = self._normalised((0.5 * f + 0.5) * c + (0.5 * i + 0.5) * g, weights, slice(4, 5))
        return (0.5 * o + 0.5) * tf.tanh(c), c

    def step(
        self, x: tf.Tensor, h: tf.Tensor, c: tf.Tensor, weights: Weights
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """A whole step in plain ops on `[batch, units]`, for decoding and export."""
        if self.mogrifies:
            x, h = tf.split(self.mogrify(x, h, weights), [x.shape[1], h.shape[1]], 1)
        z = x @ weights["kernel"] + h @ weights["recurrent"]
        return self.advance(z + weights["bias"] if "bias" in weights else z, c, weights)
