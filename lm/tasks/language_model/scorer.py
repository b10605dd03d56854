"""Exact log-probabilities for the tokens of a text, read as segments side by side."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.pipeline.feed import feed_arrays
from lm.data.text.tokenizer import Ids
from lm.framework import exact_float32, tf
from lm.inference.segments import Segments, inputs_for
from lm.kernels.exact import ExactLogProbs, Turn
from lm.kernels.plan import Plan, plan_for
from lm.model.network import Network, Output, zero_state
from lm.model.spec import ModelSpec
from lm.tensors import Activations, Params, State, Tensor

SHORT_WINDOW, LONG_WINDOW = 16, 128
HELD_TOKENS = 16384
"""The softmax runs once the network's outputs for this many are at hand."""


class Window(NamedTuple):
    positions: NDArray[np.int64]
    """[T, B]: where in the text each prediction's target is; -1 for padding."""
    hidden: Activations
    features: Activations
    first: bool
    """Whether the rows begin new segments."""


Observer = Callable[[Window], Any]


class Span(NamedTuple):
    """A `Window` before it is read."""

    positions: NDArray[np.int64]
    first: bool


class Work(NamedTuple):
    """Windows of about `HELD_TOKENS` in all, and their softmax. Its input takes one copy."""

    spans: list[Span]
    turns: list[Turn]
    """Their tokens index the windows' positions, flattened and joined."""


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
    def __init__(self, config: Config, spec: ModelSpec, eos: int, device: str) -> None:
        self.config, self.spec, self.eos, self.device = config, spec, eos, device

    @cached_property
    def plan(self) -> Plan:
        return plan_for(self.device, self.config, self.spec, "score")

    @cached_property
    def forward(self) -> Callable[..., Output]:
        return Network.shared(self.spec, self.plan.recurrence, self.plan.dtype).traced

    def _spans(self, segments: Segments) -> Iterator[Span]:
        rows, most_rows = 0, self.config.eval_batch_size_per_gpu
        for group in _groups(segments, most_rows):
            longest = group[0, 1] - group[0, 0]
            time = LONG_WINDOW if longest >= 4 * LONG_WINDOW else SHORT_WINDOW
            # Each shape is compiled, so rows come in powers of two, and a short rest takes the last.
            if time == LONG_WINDOW or len(group) > rows:
                rows = min(most_rows, 1 << (len(group) - 1).bit_length())
            starts, stops = np.pad(group, [(0, rows - len(group)), (0, 0)]).T
            for offset in range(0, longest, time):
                positions = starts + offset + np.arange(time)[:, None]
                positions[positions >= stops] = -1
                yield Span(positions, offset == 0)

    def _work(self, exact: ExactLogProbs, ids: Ids, segments: Segments) -> Iterator[Work]:
        """Padding never reaches the softmax."""
        spans = self._spans(segments)
        for first in spans:
            held, count = [first], first.positions.size
            while count < HELD_TOKENS and (span := next(spans, None)):
                held.append(span)
                count += span.positions.size
            positions = _joined(held)
            real = np.flatnonzero(positions >= 0)
            yield Work(held, exact.turns(real, ids[positions[real]].astype(np.int64)))

    def first_features(self, params: Params, ids: Ids, segments: Segments) -> Activations:
        positions = next(self._spans(segments)).positions
        inputs = tf.constant(inputs_for(ids, positions, self.eos))
        return self.forward(params, inputs, zero_state(self.spec, positions.shape[1])).features

    @exact_float32()
    def log_probs(
        self, params: Params, ids: Ids, segments: Segments, observers: Sequence[Observer] = ()
    ) -> NDArray[np.float32]:
        """One for each id; NaN for what was not scored. Only these leave the device, at the end."""

        def arrays_of(work: Work) -> list[NDArray[np.int64]]:
            inputs = [inputs_for(ids, span.positions, self.eos) for span in work.spans]
            return inputs + [x for turn in work.turns for x in (turn.tokens, turn.targets)]

        exact, zeros = self.plan.exact, cache(partial(zero_state, self.spec))
        queued: list[tuple[Work, Tensor]] = []
        state: State = ()
        for work, tensors in feed_arrays(self._work(exact, ids, segments), arrays_of):
            given, outputs = iter(tensors), []
            for positions, first in work.spans:
                state = zeros(positions.shape[1]) if first else state
                hidden, features, state, _ = self.forward(params, next(given), state)
                outputs.append(tf.reshape(hidden, [positions.size, -1]))
                for observe in observers:
                    observe(Window(positions, hidden, features, first))
            hidden = tf.concat(outputs, 0)
            terms = [
                exact(params, turn.cluster, tf.gather(hidden, next(given)), next(given))
                for turn in work.turns
            ]
            queued.append((work, tf.concat(terms, 0)))

        result = np.full(len(ids), np.nan, np.float32)
        for work, tensor in queued:
            positions, values = _joined(work.spans), tensor.numpy()
            result[positions[positions >= 0]] = 0
            for turn in work.turns:
                result[positions[turn.tokens[: turn.real]]] += values[: turn.real]
                values = values[len(turn.tokens) :]
        return result


def _joined(spans: Sequence[Span]) -> NDArray[np.int64]:
    return np.concatenate([span.positions.ravel() for span in spans])
