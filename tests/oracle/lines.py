"""A window cut at the ends of lines."""

import numpy as np

from lm.util.tensors import Lines


def cut_at_ends(inputs, eos):
    """`inputs` are [parts, T, B]."""
    parts, time, _ = inputs.shape
    begins = inputs == eos
    keep = (~begins).astype(np.float32)
    begins[:, 0] = True
    numbers = (begins.reshape(parts, -1).cumsum(1) - 1).reshape(inputs.shape)
    numbers = np.maximum.accumulate(numbers * begins, 1)
    now = np.arange(time)[:, None]
    positions = now - np.maximum.accumulate(now * begins, 1)
    count = numbers.max() + 2  # One is spare.
    lengths = [np.bincount(part.ravel(), minlength=count).clip(1) for part in numbers]
    return Lines(keep, np.stack([positions, numbers], -1), np.array(lengths, np.int32))
