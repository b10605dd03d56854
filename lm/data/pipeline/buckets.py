"""XLA compiles each shape anew, so what varies in size is padded to one *bucket size* for the whole run."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lm.framework import tf
from lm.tensors import Tensor, round_up

SURVEYED_STEPS = 48
"""A run's bucket size is judged from this many."""
MARGIN = 5
"""Standard deviations above the mean size."""
GROWTHS = 100
"""They take the least bucket beyond any tensor's size."""


def size_for(sizes: Sequence[int]) -> int:
    """Enough for nearly any size that comes about as these did."""
    return round_up(max(1, *sizes, int(np.mean(sizes) + MARGIN * np.std(sizes))), 8)


def sizes_from(usual: int) -> NDArray[np.int64]:
    """The sizes to pad to. For the rare batch that needs more, the bucket grows by quarters."""
    sizes = [usual]
    for _ in range(GROWTHS):
        sizes.append(round_up(sizes[-1] + sizes[-1] // 4 + 1, 8))
    return np.array(sizes)


def _least(sizes: Tensor, needed: Tensor) -> Tensor:
    return tf.gather(sizes, tf.searchsorted(sizes, tf.reshape(needed, [1])))


def padded(values: Tensor, sizes: Tensor, filler: int) -> Tensor:
    size = tf.size(values, tf.int64)
    return tf.concat([values, tf.fill(_least(sizes, size) - size, np.int64(filler))], 0)


def members(inside: Tensor, sizes: Tensor) -> Tensor:
    """`[rows, bucket size]`: where each row of `inside` is true, padded with the rows' length."""
    rows, length = tf.unstack(tf.shape(inside, tf.int64))
    row, place = tf.unstack(tf.where(inside), 2, axis=1)
    longest = tf.reduce_max(tf.reduce_sum(tf.cast(inside, tf.int64), 1))
    return tf.raw_ops.RaggedTensorToTensor(
        shape=tf.concat([[rows], _least(sizes, longest)], 0),
        values=place,
        default_value=length,
        row_partition_tensors=[rows, row],
        row_partition_types=["FIRST_DIM_SIZE", "VALUE_ROWIDS"],
    )


def distinct(ids: Tensor, vocab_size: int) -> Tensor:
    """In rising order, those of the flat `ids` that are in the vocabulary. `tf.unique` does not sort
    them, and is slower on a large batch."""
    # Given a vector in place of one row, the op would fill bins for each core.
    marks = tf.raw_ops.DenseBincount(
        input=tf.expand_dims(ids, 0),
        size=tf.constant(vocab_size, ids.dtype),
        weights=tf.zeros([0], tf.int32),
        binary_output=True,
    )
    return tf.reshape(tf.where(tf.cast(tf.reshape(marks, [-1]), tf.bool)), [-1])


def indices_in(touched: Tensor, ids: Tensor) -> Tensor:
    """Of `ids` of any shape, among the rising `touched`."""
    found = tf.searchsorted(touched, tf.reshape(ids, [-1]), out_type=tf.int64)
    return tf.reshape(found, tf.shape(ids))
