"""Negatives for the sampled softmax: a fixed number of distinct words, with known chances.

The sampling is systematic: lay the chances end to end, and pick at u, u + 1, u + 2 and so on. No
chance is over 1, so no word is picked twice, and each is picked with exactly its chance.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.data.pipeline.draws import inclusion_chances, uncertain_widths
from lm.framework import tf
from lm.tensors import Scalar, Tensor, scrambled

CELLS = 64


class Draw(NamedTuple):
    words: Tensor
    log_chances: Tensor


class Sampler:
    def __init__(self, counts: NDArray[np.int64], size: int, power: float) -> None:
        chances = inclusion_chances(counts, size, power)
        self._size, ends = size, np.cumsum(chances)
        # For each of CELLS ranges of u, the first word that each pick can be.
        firsts = np.searchsorted(ends, np.arange(size) + np.arange(CELLS + 1)[:, None] / CELLS)
        self._firsts = tf.constant(firsts[:-1], tf.int32)
        self._halvings = int(np.diff(firsts, axis=0).max()).bit_length()
        self._ends = tf.constant(np.append(ends, np.full(1 << self._halvings, np.inf)))
        self._log_chances = tf.constant(np.log(chances).astype(np.float32))
        self._certain = np.flatnonzero(chances == 1)
        widths = uncertain_widths(chances)
        self._widths, self._width_ends = tf.constant(widths), tf.constant(np.cumsum(widths))

    def draw(self, u: Scalar) -> Draw:
        """`searchsorted(ends, points)`, in a quarter of its time: a binary search for all points
        at once, within the few words that u's cell leaves."""
        points = u + np.arange(self._size, dtype=np.float64)
        picked = tf.gather(self._firsts, tf.cast(u * CELLS, tf.int32))
        for stride in 1 << np.arange(self._halvings, dtype=np.int32)[::-1]:
            is_short = tf.gather(self._ends, picked + (stride - 1)) < points
            picked += tf.cast(is_short, tf.int32) * stride
        picked = tf.cast(picked, tf.int64)
        return Draw(picked, tf.gather(self._log_chances, picked))

    def draw_with(self, ids: Tensor, u: Scalar, key: Scalar) -> Draw:
        """The distinct `ids` are certain too, and all other chances shrink to make room.
        They take at most half of the free places, for which a hash of the key and the word chooses."""
        free = self._size - len(self._certain)
        wanted = tf.gather(ids, tf.where(tf.gather(self._widths, ids))[:, 0])
        most = tf.minimum(tf.size(wanted), free // 2)
        chosen = tf.math.top_k(tf.cast(scrambled(key, wanted), tf.int64), most, sorted=False)
        wanted = -tf.math.top_k(-tf.gather(wanted, chosen.indices), most).values

        # Pick as if the wanted words were cut out of the line, and then step over the cuts.
        cut_before = tf.cumsum(tf.concat([[0], tf.gather(self._widths, wanted)], 0))
        cuts = tf.gather(self._width_ends, wanted) - cut_before[1:]
        count = tf.cast(free - most, tf.float64)
        apart = tf.cast(self._width_ends[-1] - cut_before[-1], tf.float64) / count
        points = tf.cast((tf.range(count) + u) * apart, tf.int64)
        points += tf.gather(cut_before, tf.searchsorted(cuts, points, "right"))
        picked = tf.searchsorted(self._width_ends, points, "right", tf.int64)

        log_chances = tf.math.log(tf.cast(tf.gather(self._widths, picked), tf.float64) / apart)
        log_chances = tf.pad(tf.cast(log_chances, tf.float32), [[len(self._certain) + most, 0]])
        return Draw(tf.concat([self._certain, wanted, picked], 0), log_chances)
