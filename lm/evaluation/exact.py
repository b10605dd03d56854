"""Exact log-probabilities in float32, whichever softmax trained the weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.model.heads import bias_of
from lm.model.ops import Weights, compiled, traced
from lm.runtime import tf
from lm.spec.layout import Band, Layout

TOKEN_BLOCKS = (1024, 128)
"""Tokens are taken in the larger size while enough are left, so two shapes are compiled."""
CPU_WORDS, GPU_WORDS = 512, 32768


def _projected(weights: Weights, hidden: tf.Tensor, band: Band) -> tf.Tensor:
    projection = weights.get(f"output/projection{band.suffix}")
    return hidden if projection is None else hidden @ projection


def log_probs(layout: Layout, weights: Weights, hidden: tf.Tensor) -> tf.Tensor:
    """`[tokens, vocabulary]`, for a few tokens."""
    parts = []
    for band in layout.bands:
        table = weights[f"output/table{band.suffix}"]
        logits = tf.matmul(_projected(weights, hidden, band), table, transpose_b=True)
        parts.append(tf.nn.log_softmax(logits + bias_of(weights, band.suffix)))
    if not layout.clusters:
        return parts[0]
    shortlist, *clusters = tf.split(
        parts[0], [layout.bands[0].size] + [1] * len(layout.clusters), 1
    )
    return tf.concat([shortlist, *(a + b for a, b in zip(clusters, parts[1:], strict=True))], 1)


@compiled
def _by_blocks(
    hidden: tf.Tensor, targets: tf.Tensor, table: tf.Tensor, bias: tf.Tensor, words: int
) -> tf.Tensor:
    """A running log-sum-exp over blocks of at most `words`, which stay in the processor's cache."""
    classes = table.shape[0]
    blocks = -(-classes // words)
    size = -(-classes // blocks)

    def add_block(block: tf.Tensor, peak: tf.Tensor, total: tf.Tensor) -> Any:
        # The last block reaches back to stay whole; the words it shares are masked.
        start = tf.minimum(block * size, classes - size)
        fresh = start + tf.range(size) >= block * size
        logits = tf.matmul(
            hidden, tf.slice(table, [start, 0], [size, table.shape[1]]), transpose_b=True
        )
        logits += tf.where(fresh, tf.slice(bias, [start], [size]), -np.inf)
        new_peak = tf.maximum(peak, tf.reduce_max(logits, 1))
        added = tf.reduce_sum(tf.exp(logits - new_peak[:, None]), 1)
        return block + 1, new_peak, total * tf.exp(peak - new_peak) + added

    own = tf.reduce_sum(hidden * tf.gather(table, targets), 1) + tf.gather(bias, targets)
    _, peak, total = tf.while_loop(
        lambda i, *_: i < blocks, add_block, (0, own, tf.zeros_like(own))
    )
    return own - peak - tf.math.log(total)


@traced
def _in_halves(hidden: tf.Tensor, targets: tf.Tensor, *table_and_size: Any) -> tf.Tensor:
    """Side by side, so that two cores need not meet after every block."""
    halves = zip(tf.split(hidden, 2), tf.split(targets, 2), strict=True)
    return tf.concat([_by_blocks(*half, *table_and_size) for half in halves], 0)


def _in_band(
    weights: Weights,
    band: Band,
    hidden: tf.Tensor,
    rows: NDArray[Any],
    targets: NDArray[Any],
    gpu: bool,
) -> NDArray[np.float32]:
    table, bias = weights[f"output/table{band.suffix}"], bias_of(weights, band.suffix)
    run, words = (_by_blocks, GPU_WORDS) if gpu else (_in_halves, CPU_WORDS)
    results, start = [], 0
    while start < len(targets):
        size = TOKEN_BLOCKS[len(targets) - start < TOKEN_BLOCKS[0]]
        part = np.minimum(np.arange(start, start + size), len(targets) - 1)
        projected = _projected(weights, tf.gather(hidden, rows[part]), band)
        results.append(run(projected, tf.constant(targets[part]), table, bias, words))
        start += size
    return tf.concat(results, 0).numpy()[: len(targets)]


def target_log_probs(
    layout: Layout,
    weights: Weights,
    hidden: tf.Tensor,
    rows: NDArray[Any],
    targets: NDArray[Any],
    gpu: bool,
) -> NDArray[np.float32]:
    """The log-probability of each target, given its one of the `rows` of `hidden`. Only these
    results leave the device, and all the logits are never held."""
    shortlist = layout.bands[0]
    targets = targets.astype(np.int64)
    bands = np.searchsorted([band.start for band in layout.clusters], targets, side="right")
    first = np.where(bands, shortlist.size + bands - 1, targets)
    result = _in_band(weights, shortlist, hidden, rows, first, gpu)
    for number, band in enumerate(layout.clusters, 1):
        if (members := bands == number).any():
            result[members] += _in_band(
                weights, band, hidden, rows[members], targets[members] - band.start, gpu
            )
    return result
