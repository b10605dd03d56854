"""How a text is cut up to be scored.

A *segment* is a range of the ids that is read from a zero state, with the token before it as context
(end-of-line before the first). Streams, lines and windows without carried state are all segments.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.corpus.store import Size
from lm.data.text.tokenizer import UNK, Ids, Tokenizer
from lm.runs.metrics import perplexity

Segments = NDArray[np.int64]
"""[segments, 2]: start and stop."""
MIN_STREAM = 256
"""A short text is read in fewer streams, so that each has at least this many tokens."""


def segments_at(length: int, boundaries: Any) -> Segments:
    edges = np.unique(np.concatenate([[0, length], boundaries]).astype(np.int64))
    return np.stack([edges[:-1], edges[1:]], 1)


def covered(segments: Segments, length: int) -> NDArray[np.bool_]:
    """[length]: which tokens lie in a segment."""
    opened, closed = (np.bincount(edges, minlength=length + 1) for edges in segments.T)
    return np.cumsum(opened - closed)[:-1] > 0


def segments_of(ids: Ids, config: Config, eos: int, in_order: bool = False) -> Segments:
    """They follow from the config and the text alone, never from the hardware. Dynamic evaluation
    must read `in_order`: parallel streams would let later text inform earlier text."""
    if config.data.sentences:
        return segments_at(len(ids), np.flatnonzero(ids == eos) + 1)
    if not config.eval.carry_state:  # Window k reads the ids from k x bptt on.
        return segments_at(len(ids), np.arange(1, len(ids), config.eval.bptt or config.bptt))
    streams = 1 if in_order else max(1, min(config.eval.streams, len(ids) // MIN_STREAM))
    return segments_at(len(ids), np.arange(streams) * len(ids) // streams)


def inputs_for(ids: Ids, positions: Ids, eos: int) -> NDArray[np.int64]:
    """The token before each of `positions`."""
    return np.where(positions > 0, ids[np.maximum(positions - 1, 0)], eos).astype(np.int64)


class PerToken(NamedTuple):
    """Means over a text's tokens."""

    loss: float
    words: float
    bytes: float
    spelling: float
    """The nats that spell the unknown tokens. NaN, as is the next, if those were not recorded."""
    unknown: float

    @staticmethod
    def of(
        nats: float, size: Size, oov_tokens: Sequence[str] | None, tokenizer: Tokenizer
    ) -> "PerToken":
        spelling = unknown = math.nan
        if oov_tokens is not None:
            spelling = -float(tokenizer.spelling_log_probs(oov_tokens).sum())
            unknown = len(oov_tokens) - oov_tokens.count(UNK)
        totals = nats, size.words, size.bytes, spelling, unknown
        return PerToken(*(x / size.tokens for x in totals))


def measures(name: str, tokens: int, mean: PerToken) -> dict[str, Any]:
    whole = mean.loss + mean.spelling
    with_spellings = {
        "word_perplexity": perplexity(whole / mean.words),
        "bits_per_byte": whole / math.log(2) / mean.bytes,
        "unknown_share": mean.unknown,
    }
    plain = {"split": name, "loss": mean.loss, "perplexity": perplexity(mean.loss)}
    plain["tokens"] = tokens
    return plain | (dict.fromkeys(with_spellings) if math.isnan(mean.unknown) else with_spellings)
