"""Exact log-probabilities for the tokens of a text, read as segments.

A segment is a range of the ids. It starts from a zero state, with the token before it as context
(end-of-line before the first). Streams, lines and reset windows are all segments.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.evaluation.exact import target_log_probs
from lm.kernels import cudnn
from lm.model.network import Network
from lm.model.ops import Weights, traced
from lm.runtime import exact_float32, tf
from lm.spec.layout import Layout
from lm.text.tokenizer import Ids

Segments = NDArray[np.int64]
"""[segments, 2]: start and stop."""
SHORT_WINDOW, LONG_WINDOW = 16, 128
HELD_TOKENS = 16384


class Window(NamedTuple):
    positions: NDArray[np.int64]
    """[time, batch]: where in the text each prediction's target is; -1 for padding."""
    hidden: tf.Tensor
    features: tf.Tensor
    first: bool
    """Whether the rows begin new segments."""


Observer = Callable[[Window], Any]


def inputs_for(ids: Ids, positions: NDArray[np.int64], eos: int) -> tf.Tensor:
    return tf.constant(np.where(positions > 0, ids[np.maximum(positions - 1, 0)], eos), tf.int64)


def _groups(segments: Segments, most: int) -> Iterator[Segments]:
    """Segments of like length, longest first, so that little of a batch is padding."""
    segments = segments[np.argsort(segments[:, 0] - segments[:, 1], kind="stable")]
    lengths = segments[:, 1] - segments[:, 0]
    start = 0
    while start < len(segments):
        alike = lengths[start : start + most] * 2 + LONG_WINDOW >= lengths[start]
        yield segments[start : start + alike.sum()]
        start += alike.sum()


class Scorer:
    def __init__(self, config: Config, layout: Layout, eos: int, gpu: bool) -> None:
        self.network = Network(config, layout, tf.float32, gpu, for_gradient=False)
        self.eos = eos
        self.most_rows = config.eval_batch_size_per_gpu
        self._forward = traced(self.network.__call__)

    def windows(self, weights: Weights, ids: Ids, segments: Segments) -> Iterator[Window]:
        if self.network.uses_cudnn(None):
            cudnn.check(weights["output/table"].device, tf.float32)
        rows = 0
        for group in _groups(segments, self.most_rows):
            longest = group[0, 1] - group[0, 0]
            time = LONG_WINDOW if longest >= 4 * LONG_WINDOW else SHORT_WINDOW
            # Each shape is compiled, so rows come in powers of two, and a short rest takes the last.
            if time == LONG_WINDOW or len(group) > rows:
                rows = min(self.most_rows, 1 << (len(group) - 1).bit_length())
            starts, stops = np.pad(group, [(0, rows - len(group)), (0, 0)]).T
            state = self.network.zero_state(rows)
            for offset in range(0, longest, time):
                positions = starts + offset + np.arange(time)[:, None]
                positions[positions >= stops] = -1
                output = self._forward(weights, inputs_for(ids, positions, self.eos), state)
                state = output.state
                yield Window(positions, output.hidden, output.features, offset == 0)

    @exact_float32()
    def log_probs(
        self, weights: Weights, ids: Ids, segments: Segments, observers: Sequence[Observer] = ()
    ) -> NDArray[np.float32]:
        """One for each id; zero outside the segments. Padding never reaches the softmax."""
        result = np.zeros(len(ids), np.float32)
        held: list[Window] = []

        def score_held() -> None:
            positions = np.concatenate([window.positions.ravel() for window in held])
            hidden = tf.concat([tf.reshape(w.hidden, [w.positions.size, -1]) for w in held], 0)
            rows, network = np.flatnonzero(positions >= 0), self.network
            result[positions[rows]] = target_log_probs(
                network.layout, weights, hidden, rows, ids[positions[rows]], network.gpu
            )
            held.clear()

        for window in self.windows(weights, ids, segments):
            held.append(window)
            if sum(each.positions.size for each in held) >= HELD_TOKENS:
                score_held()
            for observe in observers:
                observe(window)
        if held:
            score_held()
        return result
