"""Negatives for the sampled softmax: a fixed number of distinct words, with known chances."""

import numpy as np
from numpy.typing import NDArray


def inclusion_chances(counts: NDArray[np.int64], size: int, power: float) -> NDArray[np.float64]:
    """Chances in proportion to count ** power, capped at 1, that sum to `size`."""
    weights = np.maximum(counts, 1).astype(np.float64) ** power
    falling = np.sort(weights)[::-1]
    # With the k heaviest words certain, the others share size - k. Take the least k that fits.
    rates = (size - np.arange(size)) / np.cumsum(falling[::-1])[::-1][:size]
    rate = rates[np.argmax(falling[:size] * rates <= 1)]
    chances: NDArray[np.float64] = np.minimum(1, weights * rate)
    return chances


class Sampler:
    """Systematic sampling: lay the chances end to end, and pick at u, u + 1, u + 2 and so on.

    No chance is over 1, so no word is picked twice, and each is picked with exactly its chance.
    """

    def __init__(self, counts: NDArray[np.int64], size: int, power: float) -> None:
        chances = inclusion_chances(counts, size, power)
        self.log_chances = np.log(chances).astype(np.float32)
        self._ends = np.cumsum(chances)
        self._ticks = np.arange(size)

    def draw(self, random: np.random.Generator) -> NDArray[np.int64]:
        # The margin keeps rounding in the running sum from moving a pick over a boundary.
        return np.searchsorted(self._ends, self._ticks + random.uniform(1e-6, 1 - 1e-6))
