"""The exact log-probability of given targets, in float32, whichever softmax trained the weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.kernels.plan import Plan
from lm.model.heads.base import bias_of, narrowed
from lm.model.ops import compiled, traced
from lm.model.types import Params, Tensor
from lm.runtime import tf
from lm.spec.layout import Band, Layout

MANY_TOKENS, FEW_TOKENS = 1024, 128
"""Tokens are taken in the larger number while enough are left, so two shapes are compiled."""


@compiled
def running_softmax(
    hidden: Tensor, targets: Tensor, table: Tensor, bias: Tensor, words: int
) -> Tensor:
    """A running log-sum-exp over at most `words` at a time, whose logits stay in the cache."""
    classes = table.shape[0]
    blocks = -(-classes // words)
    size = -(-classes // blocks)

    def add_block(block: Tensor, peak: Tensor, total: Tensor) -> Any:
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
def _side_by_side(splits: int, hidden: Tensor, targets: Tensor, *others: Any) -> Tensor:
    shares = zip(tf.split(hidden, splits), tf.split(targets, splits), strict=True)
    return tf.concat([running_softmax(*share, *others) for share in shares], 0)


def _in_band(
    plan: Plan,
    params: Params,
    band: Band,
    hidden: Tensor,
    tokens: NDArray[Any],
    targets: NDArray[Any],
) -> NDArray[np.float32]:
    table_and_more = params[band.table], bias_of(params, band), plan.words_at_once
    results, start = [], 0
    while start < len(targets):
        size = MANY_TOKENS if len(targets) - start >= MANY_TOKENS else FEW_TOKENS
        some = np.minimum(np.arange(start, start + size), len(targets) - 1)
        vectors = narrowed(params, band, tf.gather(hidden, tokens[some]))
        results.append(
            _side_by_side(plan.token_splits, vectors, tf.constant(targets[some]), *table_and_more)
        )
        start += size
    return tf.concat(results, 0).numpy()[: len(targets)]


def target_log_probs(
    plan: Plan,
    layout: Layout,
    params: Params,
    hidden: Tensor,
    tokens: NDArray[Any],
    targets: NDArray[Any],
) -> NDArray[np.float32]:
    """Of `targets[i]` after `hidden[tokens[i]]`. Only these results leave the device."""
    shortlist, targets = layout.bands[0], targets.astype(np.int64)
    bands = np.searchsorted([band.start for band in layout.clusters], targets, side="right")
    first = np.where(bands, shortlist.size + bands - 1, targets)
    result = _in_band(plan, params, shortlist, hidden, tokens, first)
    for band in layout.clusters:
        if (members := bands == band.number).any():
            within = targets[members] - band.start
            result[members] += _in_band(plan, params, band, hidden, tokens[members], within)
    return result
