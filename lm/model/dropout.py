"""The regularisers of Merity et al. (2017) and of OpenSeq2Seq. They act only in training.

A mask is a hash of (the step's key, a place in the model, a row, a position in the row). So a replica
draws only its own rows, on its own device, and gets what a single device would have drawn for them.
The strings that name the places seed the masks, so a run resumes exactly only while they stay.
"""

import math
import zlib
from typing import Any, NamedTuple

from lm.model.spec import DropoutRates, Layer
from lm.util.framework import tf
from lm.util.tensors import (
    Activations,
    Params,
    Scalar,
    Tensor,
    TokenIds,
    compiled,
    f32,
    jit_remat,
    keyed_hash,
    murmur_mix,
)


class Dropout(NamedTuple):
    """One step's masks, for some rows of the batch. `Dropout()` does nothing."""

    rates: DropoutRates = DropoutRates()
    key: Scalar | None = None
    global_rows: Tensor | None = None
    """[B]"""
    row_weights: Tensor | None = None
    """[B] 0 for the rows that the penalties leave out."""

    def words(self, vectors: Activations, ids: TokenIds) -> Activations:
        """Dropout on the table, applied to what was read: a word has one mask wherever it occurs."""
        kinds = [("word", self.rates.word, 1), ("table", self.rates.table, vectors.shape[-1])]
        for place, rate, width in kinds:
            if rate and self.key is not None:
                vectors *= mask(self.key, place, rate, ids[..., None], numbered(width))
        return vectors

    def activations(self, x: Activations, place: str, rate: float) -> Activations:
        """Locked, one mask serves the whole window."""
        time = 1 if self.rates.locked else x.shape[0]
        return _drop(x, self.key, self.global_rows, place, rate, time) if rate else x

    def between(self, layer: Layer, layers_above: int, x: Activations) -> Activations:
        if layers_above == 1 and self.rates.last_hidden is not None:
            return self.activations(x, layer.name, self.rates.last_hidden)
        return self.activations(x, layer.name, self.rates.hidden)

    def weights(self, layer: Layer, p: Params) -> Params:
        """Weight drop: one mask serves all rows of the global batch."""
        rates = {"recurrent_matrix": self.rates.weight, "input_matrix": self.rates.input_weight}
        dropped = {
            param.name: _drop_weights(p[param.name], self.key, layer.full_name(param), rate)
            for param in layer.params
            if (rate := rates.get(param.role))
        }
        return Params(p | dropped)

    def candidate_mask(self, layer: Layer, time: int) -> Activations | None:
        if not self.rates.candidate:
            return None
        place = f"{layer.name}/candidate"
        rate = self.rates.candidate
        return _mask_of_rows(self.key, self.global_rows, place, rate, time, layer.units)

    def penalty(self, dropped: Activations, features: Activations) -> Scalar:
        """On the last layer's size after dropout, and on its change from step to step before it."""
        penalty = tf.zeros([])
        if self.rates.activation_penalty:
            penalty += self.rates.activation_penalty * self._mean_square(f32(dropped))
        if self.rates.temporal_penalty and features.shape[0] > 1:
            change = f32(features[1:]) - f32(features[:-1])
            penalty += self.rates.temporal_penalty * self._mean_square(change)
        return penalty

    def _mean_square(self, x: Activations) -> Scalar:
        if self.row_weights is None:
            return tf.reduce_mean(tf.square(x))
        by_row = tf.reduce_mean(tf.square(x), [0, 2]) * self.row_weights
        return tf.reduce_sum(by_row) / tf.maximum(tf.reduce_sum(self.row_weights), 1.0)


@compiled
def _mask_of_rows(
    key: Any, rows: Any, place: str, rate: float, time: int, width: int
) -> Activations:
    return mask(key, place, rate, rows[:, None], numbered(time, 1, 1) * width, numbered(width))


@jit_remat
def _drop(x: Activations, key: Any, rows: Any, place: str, rate: float, time: int) -> Activations:
    return x * tf.cast(_mask_of_rows(key, rows, place, rate, time, x.shape[2]), x.dtype)


@jit_remat
def _drop_weights(matrix: Tensor, key: Any, place: str, rate: float) -> Tensor:
    return matrix * mask(key, place, rate, numbered(matrix.shape[0], 1), numbered(matrix.shape[1]))


def mask(key: Scalar, place: str, rate: float, rows: Tensor, *positions: Tensor) -> Tensor:
    """0 or 1 / (1 - rate), in the shape that `rows` and `positions` broadcast to.

    A position is the sum of `positions`. Give a term for each axis: XLA would store their sum as a
    constant as large as a window, and read it from memory."""
    seed = murmur_mix(tf.cast(key, tf.uint32) + tf.constant(zlib.crc32(place.encode()), tf.uint32))
    counter = keyed_hash(seed, rows)
    for term in positions:
        counter += tf.cast(term, tf.uint32) * tf.constant(0x9E3779B9, tf.uint32)
    return f32(murmur_mix(counter) >= tf.constant(int(rate * 2**32), tf.uint32)) / (1 - rate)


def numbered(*shape: int) -> Tensor:
    return tf.reshape(tf.range(math.prod(shape)), shape)
