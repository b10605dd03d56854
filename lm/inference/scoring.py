"""Lines of text to their tokens' log-probabilities, in a few bytes a token."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.data.text import coverage
from lm.data.text.tokenizer import UNK, Ids, Tokenizer
from lm.inference.engine import Engine, Floats, Scores
from lm.inference.segments import Segments, cut

BATCH_TOKENS = 100_000
"""Lines are read until they hold this many tokens, then batched by length and scored."""


class ScoredLine(NamedTuple):
    text: str
    read_as: str
    """The text, or the text without the spaces at its end."""
    tokens: list[str]
    ids: Ids
    log_prob: float
    log_probs: Floats
    unknown: NDArray[np.bool_]
    """A literal <unk> is a known word."""
    spelling_log_prob: float
    """Of the unknown tokens, given that each became <unk>."""
    predictions: Floats | None
    """As in `Scores`."""
    unseen_words: int
    """Those that training never saw. Without a word list, the unknown tokens."""


class Reading(NamedTuple):
    """One way to read a line."""

    text: str
    rewritten: str
    tokens: list[str]


class LineScorer:
    def __init__(self, tokenizer: Tokenizer, engine: Engine) -> None:
        self.tokenizer, self.engine = tokenizer, engine
        self._warned = False

    def check_coverage(self, ids: NDArray[np.integer], what: str) -> None:
        """It warns only once."""
        self._warned = self._warned or coverage.warn_if_unknown(
            self.tokenizer, np.bincount(ids), what
        )

    def _readings(self, line: str) -> list[Reading]:
        """A space at a line's end is a token to some tokenizers. Most corpora never have one there,
        and a few, like WikiText, always do. So such a line is scored both ways."""
        ways = [line] if self.tokenizer.kind == "word" else dict.fromkeys([line, line.rstrip()])
        texts = {way: self.tokenizer.rewrite(way + "\n") for way in ways}
        return [Reading(way, text, self.tokenizer.cut(text)) for way, text in texts.items()]

    def _scores(self, ids: Ids, segments: Segments, detailed: bool) -> Scores:
        return self.engine.score(ids, segments, detailed)

    def _scored(
        self, lines: list[tuple[str, list[Reading]]], detailed: bool, carries: bool
    ) -> Iterator[ScoredLine]:
        tokenizer = self.tokenizer
        by_reading = [tokenizer.lookup(x.tokens) for _, readings in lines for x in readings]
        ids = np.concatenate(by_reading)
        self.check_coverage(ids, "the input")
        segments = cut(len(ids), np.cumsum(list(map(len, by_reading))))
        read_apart = (
            segments
            if carries
            else cut(len(ids), [*segments[:, 1], *np.flatnonzero(ids == tokenizer.eos) + 1])
        )
        log_probs, predictions = self._scores(ids, read_apart, detailed)
        tokens = chain.from_iterable(x.tokens for _, readings in lines for x in readings)
        behind_unk = tokenizer.behind_unk(tokens, ids)
        spellings = tokenizer.spelling_log_probs(behind_unk).tolist()
        unknown = ids == tokenizer.index[UNK]
        places = np.flatnonzero(unknown).tolist()
        unknown[places] = [token != UNK for token in behind_unk]
        spans = (slice(*each) for each in segments.tolist())
        for text, readings in lines:
            ways = [
                ScoredLine(
                    text,
                    way.text,
                    way.tokens,
                    ids[span],
                    math.fsum(log_probs[span]),
                    log_probs[span],
                    unknown[span],
                    math.fsum(
                        spellings[bisect_left(places, span.start) : bisect_left(places, span.stop)]
                    ),
                    None if predictions is None else predictions[span],
                    tokenizer.unseen_words(way.rewritten, ids[span]),
                )
                for way, span in zip(readings, spans, strict=False)
            ]
            yield max(ways, key=lambda each: each.log_prob)

    def _batches(self, lines: Iterable[str]) -> Iterator[list[tuple[str, list[Reading]]]]:
        held: list[tuple[str, list[Reading]]] = []
        count = 0
        for line in lines:
            line = line.removesuffix("\n").removesuffix("\r")
            held.append((line, self._readings(line)))
            count += sum(len(each.tokens) for each in held[-1][1])
            if count >= BATCH_TOKENS:
                yield held
                held, count = [], 0
        if held:
            yield held

    def __call__(
        self, lines: Iterable[str], detailed: bool = False, carries: bool = True
    ) -> Iterator[ScoredLine]:
        """With `carries`, the state goes on past a line's end within a text. While one batch is scored, the
        next is cut into tokens."""
        batches = self._batches(lines)
        batch = next(batches, None)
        with ThreadPoolExecutor(1) as thread:
            while batch:
                scored = thread.submit(list, self._scored(batch, detailed, carries))
                try:
                    batch = next(batches, None)
                finally:  # What came before a bad line still has its results.
                    yield from scored.result()
