"""Which window of the training ids each row reads at a step: a pure function of (seed, step).

The ids form a ring, cut into one stream for each row of the global batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.pipeline.draws import epoch_generator
from lm.errors import UserError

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


class Windows:
    def __init__(self, tokens: int, rows: int, config: Config) -> None:
        self.tokens = min(tokens, config.data.max_train_tokens or tokens)
        self.rows = rows
        self.config = config
        self.stream = self.tokens // rows
        if self.stream < config.bptt:
            batch = "global_batch_size" if config.global_batch_size else "batch_size_per_gpu"
            raise UserError(
                f"A batch of {rows:,} rows x {config.bptt} tokens is larger than the corpus of "
                f"{self.tokens:,} training tokens. Lower --{batch} or --bptt."
            )
        cycle = VARIED_CYCLE if config.data.varied_windows else [1.0]
        factors = np.resize(cycle, 2 * self.stream // config.bptt)
        lengths = np.maximum(1, np.round(factors * config.bptt)).astype(np.int64)
        self._lengths = lengths[np.cumsum(lengths) <= self.stream]
        self.steps_per_epoch = len(self._lengths)
        self.times: list[int] = np.unique(self._lengths).tolist()
        """The lengths that windows have."""
        self._current = self._epoch(0)

    def _epoch(self, number: int) -> Epoch:
        data = self.config.data
        random = epoch_generator(self.config, number)
        offset = int(random.integers(self.tokens)) if data.random_offset else 0
        lengths = random.permutation(self._lengths)
        order = random.permutation(self.rows * len(lengths)) if data.shuffle else None
        return Epoch(number, offset, lengths, np.cumsum(lengths) - lengths, order)

    def carries_state(self, step: int) -> bool:
        """Whether each row's window follows on from its last."""
        return self.config.data.carry_state and step % self.steps_per_epoch > 0

    def survey(self, count: int) -> Iterator[NDArray[np.int64]]:
        """Starts like those of `at`, from evenly spaced places."""
        for offset in np.arange(count) * self.stream // count:
            yield np.arange(self.rows) * self.stream + offset

    def at(self, step: int) -> tuple[NDArray[np.int64], int]:
        """Where on the ring each row's first input lies, and the window's length."""
        number, index = divmod(step, self.steps_per_epoch)
        epoch = self._current
        if epoch.number != number:
            epoch = self._current = self._epoch(number)
        if epoch.order is None:
            starts = np.arange(self.rows) * self.stream + epoch.starts[index]
        else:
            starts = epoch.order[index * self.rows : (index + 1) * self.rows] * self.config.bptt
        return starts + epoch.offset - 1, int(epoch.lengths[index])
