"""Dropout masks as a hash of (step's key, place in the model, row, position in the row).

A replica draws only its own rows, on its own device, and gets what a single device would have
drawn for them. The hash is spelled out in integer ops, so it is the same on every device and in
every TensorFlow version, and XLA fuses it into the product that uses it.
"""

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from lm.model.ops import compiled, f32
from lm.runtime import tf


class Noise(NamedTuple):
    key: tf.Tensor
    rows: tf.Tensor
    """[batch] the rows' numbers in the global batch."""


def _mix(x: tf.Tensor) -> tf.Tensor:
    """MurmurHash3's 32-bit finaliser."""

    def fold(x: tf.Tensor, bits: int) -> tf.Tensor:
        return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, tf.constant(bits, tf.uint32)))

    x = fold(x, 16) * tf.constant(0x85EBCA6B, tf.uint32)
    x = fold(x, 13) * tf.constant(0xC2B2AE35, tf.uint32)
    return fold(x, 16)


def mask(
    key: tf.Tensor, place: str, rate: float, rows: tf.Tensor, positions: tf.Tensor
) -> tf.Tensor:
    """0 or 1 / (1 - rate), in the shape that `rows` and `positions` broadcast to."""
    seed = _mix(tf.cast(key, tf.uint32) + tf.constant(zlib.crc32(place.encode()), tf.uint32))
    row_seeds = _mix(seed + _mix(tf.cast(rows, tf.uint32)))
    bits = _mix(row_seeds + tf.cast(positions, tf.uint32) * tf.constant(0x9E3779B9, tf.uint32))
    return f32(bits >= tf.constant(int(rate * 2**32), tf.uint32)) / (1 - rate)


def _positions(shape: Sequence[int]) -> tf.Tensor:
    return tf.reshape(tf.range(math.prod(shape)), shape)


@compiled
def activation_mask(noise: Noise, place: str, rate: float, time: int, units: int) -> tf.Tensor:
    """[time, batch, units]"""
    return mask(noise.key, place, rate, noise.rows[:, None], _positions([time, 1, units]))


def drop(x: tf.Tensor, noise: Noise | None, place: str, rate: float, locked: bool) -> tf.Tensor:
    """Dropout on `[time, batch, units]`; locked, one mask serves the whole window."""
    if noise is None or not rate:
        return x
    keep = activation_mask(noise, place, rate, 1 if locked else x.shape[0], x.shape[2])
    return x * tf.cast(keep, x.dtype)


def drop_weights(matrix: tf.Tensor, noise: Noise | None, place: str, rate: float) -> tf.Tensor:
    """One mask for all rows of the global batch."""
    if noise is None or not rate:
        return matrix
    rows, columns = matrix.shape
    return matrix * mask(noise.key, place, rate, _positions([rows, 1]), _positions([columns]))


def drop_words(
    vectors: tf.Tensor, ids: tf.Tensor, noise: Noise | None, word: float, element: float
) -> tf.Tensor:
    """Dropout on the table, applied to the rows read: a word has one mask wherever it occurs."""
    for place, rate, width in [("word", word, 1), ("table", element, vectors.shape[-1])]:
        if noise is not None and rate:
            vectors *= mask(noise.key, place, rate, ids[..., None], _positions([width]))
    return vectors
