"""Which texts a classifier reads at a step: some of like length, from the seed and the step alone.

Each is padded at its end to a part of a window, or to whole windows. W is the number of windows.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.pipeline.draws import epoch_generator
from lm.data.text.tokenizer import Ids

SORTED_BATCHES = 50
"""An epoch's texts are shuffled, and then sorted by length within so many batches at a time."""


def framed(text: Ids, eos: int, most: int | None = None) -> Ids:
    """What the network reads: an end of line, as before any line, and the text. Training reads only
    the `most` tokens before the text's own end of line."""
    return np.concatenate([[eos], text[-1 - most :] if most else text])


def in_windows(texts: Sequence[Ids], windows: int, time: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The ids, and how many of its text's are left at each: both `[W, T, texts]`."""
    ids = np.zeros((windows * time, len(texts)), np.int64)
    for column, text in zip(ids.T, texts, strict=True):
        column[: len(text)] = text
    left = np.array(list(map(len, texts))) - np.arange(len(ids))[:, None]
    return ids.reshape(windows, time, -1), left.reshape(windows, time, -1)


class Texts:
    def __init__(self, ends: NDArray[np.int64], rows: int, config: Config) -> None:
        self.config, self.rows = config, rows
        self.steps_per_epoch = -(-len(ends) // rows)
        self.lengths = np.minimum(np.diff(ends, prepend=0), config.classifier.max_tokens + 1) + 1
        """Of each text, once it is `framed`."""
        self._epoch = functools.lru_cache(1)(self._arranged)

    def _arranged(self, epoch: int) -> NDArray[np.int64]:
        """`[steps, rows]` numbers of texts. A few come twice, to fill the last batch."""
        random = epoch_generator(self.config, epoch)
        order = np.resize(random.permutation(len(self.lengths)), self.steps_per_epoch * self.rows)
        groups = np.arange(len(order)) // (SORTED_BATCHES * self.rows)
        order = order[np.lexsort((self.lengths[order], groups))]
        return random.permutation(order.reshape(-1, self.rows))

    def members(self, step: int) -> NDArray[np.int64]:
        epoch, index = divmod(step, self.steps_per_epoch)
        members: NDArray[np.int64] = self._epoch(epoch)[index]
        return members

    def windows(self, step: int) -> tuple[int, int]:
        """How many, and how long."""
        longest, bptt = int(self.lengths[self.members(step)].max()), self.config.bptt
        time = next((x for x in (bptt // 4, bptt // 2) if x >= longest), bptt)
        return -(-longest // time), time
