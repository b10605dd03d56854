"""The exact log-probability of given targets, in float32, whichever softmax trained the weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lm.framework import tf
from lm.model.spec import ModelSpec
from lm.parts.heads.full import bias_of, narrowed
from lm.parts.heads.layout import Layout
from lm.tensors import Params, Tensor, compiled, traced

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


class Turn(NamedTuple):
    """Some tokens that go through one cluster's softmax together. A token's log-probability is the
    sum over its turns."""

    cluster: int
    tokens: NDArray[np.int64]
    """Padded with copies of the last, as are the `targets`."""
    targets: NDArray[np.int64]
    """Indices into the cluster's table."""
    real: int
    """How many are no padding."""


class ExactLogProbs(Protocol):
    def turns(self, tokens: NDArray[np.int64], targets: NDArray[np.int64]) -> list[Turn]:
        """On the host: the work that scores each of the `tokens` against its target."""

    def __call__(self, params: Params, cluster: int, hidden: Tensor, targets: Tensor) -> Tensor:
        """On the device: one turn."""


def _turns(
    cluster: int, most: int, tokens: NDArray[np.int64], targets: NDArray[np.int64]
) -> list[Turn]:
    turns, start = [], 0
    while (left := len(targets) - start) > 0:
        size = most if left >= most else FEW_TOKENS
        some = np.minimum(np.arange(start, start + size), len(targets) - 1)
        turns.append(Turn(cluster, tokens[some], targets[some], min(size, left)))
        start += size
    return turns


class ByTheEquations:
    """Any head, from its `log_probs`."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self._score = spec, compiled(self._of_targets)

    def _of_targets(self, params: Params, hidden: Tensor, targets: Tensor) -> Tensor:
        return tf.gather(
            self.spec.log_probs(params, hidden), tf.cast(targets, tf.int32), batch_dims=1
        )

    def turns(self, tokens: NDArray[np.int64], targets: NDArray[np.int64]) -> list[Turn]:
        return _turns(0, FEW_TOKENS, tokens, targets)

    def __call__(self, params: Params, cluster: int, hidden: Tensor, targets: Tensor) -> Tensor:
        return self._score(self.spec.of_the_head(params), hidden, targets)


@dataclass(frozen=True)
class RunningSoftmax:
    layout: Layout
    words_at_once: int
    token_splits: int
    """So many shares of the tokens go side by side."""

    def turns(self, tokens: NDArray[np.int64], targets: NDArray[np.int64]) -> list[Turn]:
        shortlist, *tail = self.layout.clusters
        numbers = np.searchsorted([cluster.start for cluster in tail], targets, side="right")
        entries = np.where(numbers, shortlist.size + numbers - 1, targets)
        turns = _turns(0, MANY_TOKENS, tokens, entries)
        for cluster in tail:
            members = numbers == cluster.number
            own = targets[members] - cluster.start
            turns += _turns(cluster.number, MANY_TOKENS, tokens[members], own)
        return turns

    def __call__(self, params: Params, cluster: int, hidden: Tensor, targets: Tensor) -> Tensor:
        words = self.layout.clusters[cluster]
        weights = params[words.table], bias_of(params, words)
        vectors = narrowed(params, words, hidden)
        return _side_by_side(self.token_splits, vectors, targets, *weights, self.words_at_once)
