"""The sampled softmax's negatives, and the logs of their chances."""

import numpy as np

from lm.data.pipeline import inclusion_probs, uncertain_widths


def _murmur(x):
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


class Sampler:
    def __init__(self, counts, size, power):
        self._size, self._chances = size, inclusion_probs(counts, size, power)
        self._ends, self._certain = np.cumsum(self._chances), np.flatnonzero(self._chances == 1)

    def draw(self, u):
        words = np.searchsorted(self._ends, np.arange(self._size) + u)
        return words, np.log(self._chances[words]).astype(np.float32)

    def draw_with(self, wanted, u, key):
        wanted, free = wanted[self._chances[wanted] < 1], self._size - len(self._certain)
        ranks = _murmur(np.uint32(key) + _murmur(wanted.astype(np.uint32)))
        wanted = wanted[np.argsort(ranks)[::-1][: free // 2]]
        widths, count = uncertain_widths(self._chances), free - len(wanted)
        widths[wanted] = 0
        apart = widths.sum() / count
        points = ((np.arange(count) + u) * apart).astype(np.int64)
        picked = np.searchsorted(np.cumsum(widths), points, "right")
        log_q = np.log(widths[picked] / apart).astype(np.float32)
        words = np.concatenate([self._certain, np.sort(wanted), picked])
        return words, np.pad(log_q, (self._size - count, 0))
