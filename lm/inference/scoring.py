"""Lines of text to their tokens' log-probabilities, in a few bytes a token."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.batches.segments import cut
from lm.inference.engine import Engine, Floats
from lm.text import coverage
from lm.text.tokenizer import UNK, Tokenizer

BATCH_TOKENS = 100_000
"""Lines are read until they hold this many tokens, then batched by length and scored."""


class ScoredLine(NamedTuple):
    text: str
    read_as: str
    """The text, or the text without the spaces at its end."""
    tokens: list[str]
    log_prob: float
    log_probs: Floats
    unknown: NDArray[np.bool_]
    entropies: Floats | None


Readings = dict[str, list[str]]
"""The ways to read a line, each with its tokens."""


class LineScorer:
    def __init__(self, tokenizer: Tokenizer, engine: Engine) -> None:
        self.tokenizer, self.engine = tokenizer, engine
        self._warned = False

    def check_coverage(self, ids: NDArray[np.integer], what: str) -> None:
        """It warns only once."""
        self._warned = self._warned or coverage.warn_if_unknown(
            self.tokenizer, np.bincount(ids), what
        )

    def _readings(self, line: str) -> Readings:
        """A space at a line's end is a token to some tokenizers. Most corpora never have one there,
        and a few, like WikiText, always do. So such a line is scored both ways."""
        ways = [line] if self.tokenizer.kind == "word" else dict.fromkeys([line, line.rstrip()])
        return {way: self.tokenizer.split(way + "\n") for way in ways}

    def _scored(self, lines: list[tuple[str, Readings]], entropy: bool) -> Iterator[ScoredLine]:
        by_reading = [self.tokenizer.lookup(x) for _, readings in lines for x in readings.values()]
        ids = np.concatenate(by_reading)
        self.check_coverage(ids, "the input")
        segments = cut(len(ids), np.cumsum(list(map(len, by_reading))))
        log_probs, entropies = self.engine.score(ids, segments, entropy)
        unknown, spans = ids == self.tokenizer.index[UNK], (slice(*each) for each in segments)
        for text, readings in lines:
            ways = [
                ScoredLine(
                    text,
                    way,
                    tokens,
                    math.fsum(log_probs[span]),
                    log_probs[span],
                    unknown[span],
                    None if entropies is None else entropies[span],
                )
                for (way, tokens), span in zip(readings.items(), spans, strict=False)
            ]
            yield max(ways, key=lambda each: each.log_prob)

    def __call__(self, lines: Iterable[str], entropy: bool = False) -> Iterator[ScoredLine]:
        held: list[tuple[str, Readings]] = []
        count = 0
        for line in lines:
            line = line.removesuffix("\n").removesuffix("\r")
            held.append((line, self._readings(line)))
            count += sum(map(len, held[-1][1].values()))
            if count >= BATCH_TOKENS:
                yield from self._scored(held, entropy)
                held, count = [], 0
        if held:
            yield from self._scored(held, entropy)
