"""Which stretch of the training ids each row reads at a step: a pure function of (seed, step).

The ids form a ring, cut into one stream for each row of the global batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.errors import UserError
from lm.text.tokenizer import Ids

EPOCH_DRAWS, STEP_DRAWS = 1, 2
# AWD-LSTM draws lengths from a normal curve around bptt, and around half of it one time in 20.
# These four stand in for that, so that there are only four shapes to compile.
VARIED_CYCLE = [1.0] * 7 + [0.9] * 6 + [1.1] * 6 + [0.5]


@dataclass(frozen=True)
class Epoch:
    number: int
    offset: int
    lengths: NDArray[np.int64]
    starts: NDArray[np.int64]
    order: NDArray[np.int64] | None


def _stretches(ring: Ids, starts: NDArray[np.int64], length: int) -> NDArray[np.int64]:
    """`length` ids from each start. Copying whole rows is several times faster than `take`."""
    starts = starts % len(ring)
    wraps = starts + length > len(ring)
    rows = np.empty((len(starts), length), np.int64)
    if not wraps.all():
        rows[:] = np.lib.stride_tricks.sliding_window_view(ring, length)[starts * ~wraps]
    rows[wraps] = ring.take(starts[wraps, None] + np.arange(length), mode="wrap")
    return rows


class Windows:
    def __init__(self, ids: Ids, rows: int, config: Config) -> None:
        self.ids = ids[: config.data.max_train_tokens]
        self.rows = rows
        self.config = config
        self.stream = len(self.ids) // rows
        if self.stream < config.bptt:
            raise UserError(
                f"A batch of {rows:,} rows x {config.bptt} tokens is larger than the corpus of "
                f"{len(self.ids):,} training tokens. Lower --batch_size_per_gpu or --bptt."
            )
        cycle = VARIED_CYCLE if config.data.varied_windows else [1.0]
        factors = np.resize(cycle, 2 * self.stream // config.bptt)
        lengths = np.maximum(1, np.round(factors * config.bptt)).astype(np.int64)
        self._lengths = lengths[np.cumsum(lengths) <= self.stream]
        self.steps_per_epoch = len(self._lengths)
        self._current = self._epoch(0)

    def _epoch(self, number: int) -> Epoch:
        data = self.config.data
        random = np.random.default_rng([self.config.random_seed, EPOCH_DRAWS, number])
        offset = int(random.integers(len(self.ids))) if data.random_offset else 0
        lengths = random.permutation(self._lengths)
        order = random.permutation(self.rows * len(lengths)) if data.shuffle else None
        return Epoch(number, offset, lengths, np.cumsum(lengths) - lengths, order)

    def carries_state(self, step: int) -> bool:
        """Whether each row's window follows on from its last."""
        return self.config.data.carry_state and step % self.steps_per_epoch > 0

    def survey(self, time: int, count: int) -> Iterator[NDArray[np.int64]]:
        """Windows like those of `at`, from evenly spaced places."""
        for offset in np.arange(count) * self.stream // count:
            yield _stretches(self.ids, np.arange(self.rows) * self.stream + offset, time + 1)

    def at(self, step: int) -> NDArray[np.int64]:
        """`[rows, time + 1]`: inputs are all but the last column, targets all but the first."""
        number, index = divmod(step, self.steps_per_epoch)
        epoch = self._current
        if epoch.number != number:
            epoch = self._current = self._epoch(number)
        if epoch.order is None:
            starts = np.arange(self.rows) * self.stream + epoch.starts[index]
        else:
            starts = epoch.order[index * self.rows : (index + 1) * self.rows] * self.config.bptt
        return _stretches(self.ids, starts + epoch.offset - 1, epoch.lengths[index] + 1)
