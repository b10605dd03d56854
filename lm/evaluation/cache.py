"""The neural cache (Grave et al. 2017): words that followed similar states are likelier again."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.data.text.tokenizer import Ids
from lm.evaluation.perplexity import ScoredWindow
from lm.util.framework import tf
from lm.util.tensors import compiled, f32


@compiled
def _look_up(
    keys: tf.Tensor, words: tf.Tensor, features: tf.Tensor, targets: tf.Tensor, thetas: tf.Tensor
) -> Any:
    """`keys` `[batch, size, units]` are past states, and `words` what followed each (-1: empty)."""
    size = keys.shape[1]
    time = features.shape[0]
    queries = tf.transpose(features, [1, 0, 2])
    targets = tf.transpose(targets)
    keys = tf.concat([keys, queries], 1)
    words = tf.concat([words, targets], 1)
    age = size + tf.range(time)[:, None] - tf.range(size + time)
    visible = (age >= 1) & (age <= size) & (words >= 0)[:, None]
    scores = tf.matmul(queries, keys, transpose_b=True)
    scores -= tf.reduce_max(tf.where(visible, scores, -1e30), 2, keepdims=True)
    hits = f32(tf.equal(words[:, None], targets[..., None]))
    probs = []
    for theta in tf.unstack(thetas):
        votes = tf.where(visible, tf.exp(theta * scores), 0.0)
        total = tf.reduce_sum(votes, 2)
        probs.append(tf.where(total > 0, tf.reduce_sum(votes * hits, 2) / total, -1.0))
    return keys[:, time:], words[:, time:], tf.transpose(tf.stack(probs), [0, 2, 1])


class Cache:
    """Observes a scorer's windows, and notes the cache's probability of each target."""

    def __init__(self, ids: Ids, size: int, thetas: Sequence[float]) -> None:
        self.ids = ids
        self.size = size
        self.thetas = tf.constant(thetas, tf.float32)
        self.probs = np.full((len(thetas), len(ids)), -1, np.float32)
        """For each theta and token; -1 where the cache was still empty."""

    def __call__(self, window: ScoredWindow) -> None:
        _, batch, units = window.features.shape
        if window.first:
            self._keys = tf.zeros([batch, self.size, units])
            self._words = tf.fill([batch, self.size], np.int64(-1))
        real = window.positions >= 0
        targets = tf.constant(np.where(real, self.ids[window.positions].astype(np.int64), -1))
        self._keys, self._words, probs = _look_up(
            self._keys, self._words, window.features, targets, self.thetas
        )
        self.probs[:, window.positions[real]] = probs.numpy()[:, real]


def mixed(log_probs: NDArray[Any], probs: NDArray[Any], share: float) -> NDArray[np.float64]:
    """(1 - share) x the model + share x the cache; the model alone where the cache was empty."""
    with np.errstate(divide="ignore", invalid="ignore"):
        from_cache = np.log(share * np.maximum(probs, 0, dtype=np.float64))
        mixture = np.logaddexp(np.log1p(-share) + log_probs, from_cache)
        return np.where(probs < 0, log_probs, mixture)
