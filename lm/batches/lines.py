"""A window cut at the ends of lines, for `data.sentences`.

The state is reset before each end-of-line is read. cuDNN cannot reset it in the middle of a row,
but it takes rows of unequal length. So each stretch between two resets becomes a row of its own.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.batches.batch import Lines


def cut_at_ends(inputs: NDArray[np.int64], eos: int) -> Lines[NDArray[Any]]:
    """`inputs` are [parts, T, B]."""
    parts, time, _ = inputs.shape
    begins = inputs == eos
    keep = (~begins).astype(np.float32)
    begins[:, 0] = True
    numbers = (begins.reshape(parts, -1).cumsum(1) - 1).reshape(inputs.shape)
    numbers = np.maximum.accumulate(numbers * begins, 1)
    now = np.arange(time)[:, None]
    positions = now - np.maximum.accumulate(now * begins, 1)
    # At least one spare stretch of one token. TensorFlow decides at its first call whether cuDNN
    # may meet unequal lengths, so they must be unequal even in a window with no end of line.
    count = numbers.max() + 2
    lengths = [np.bincount(part.ravel(), minlength=count).clip(1) for part in numbers]
    return Lines(keep, np.stack([positions, numbers], -1), np.array(lengths, np.int32))
