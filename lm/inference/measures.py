"""What an evaluation reports, and the evaluation of an export, which needs no TensorFlow."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lm.config import Config
from lm.data.corpus.store import Size
from lm.data.corpus.texts import read_text
from lm.data.text import coverage
from lm.data.text.tokenizer import UNK, Tokenizer, composed
from lm.errors import UserError
from lm.inference import inputs
from lm.inference.engine import Engine
from lm.inference.segments import segments_of
from lm.runs.metrics import perplexity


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
        nats: float, size: Size, behind_unk: Sequence[str] | None, tokenizer: Tokenizer
    ) -> "PerToken":
        spelling = unknown = math.nan
        if behind_unk is not None:
            spelling = -float(tokenizer.spelling_log_probs(behind_unk).sum())
            unknown = len(behind_unk) - behind_unk.count(UNK)
        return PerToken(
            *(x / size.tokens for x in (nats, size.words, size.bytes, spelling, unknown))
        )


def measures(name: str, tokens: int, mean: PerToken) -> dict[str, Any]:
    whole = mean.loss + mean.spelling
    with_spellings = {
        "word_perplexity": perplexity(whole / mean.words),
        "bits_per_byte": whole / math.log(2) / mean.bytes,
        "unknown_share": mean.unknown,
    }
    plain = {
        "split": name,
        "loss": mean.loss,
        "perplexity": perplexity(mean.loss),
        "tokens": tokens,
    }
    return plain | (dict.fromkeys(with_spellings) if math.isnan(mean.unknown) else with_spellings)


def text_of(file: str | Path, config: Config, tokenizer: Tokenizer) -> Iterator[str]:
    """A file to evaluate, in blocks."""
    return read_text([inputs.file_named(str(file))], config, tokenizer.spoken)


def of_an_export(
    name: str, written: str, config: Config, tokenizer: Tokenizer, engine: Engine
) -> dict[str, Any]:
    if not (tokens := tokenizer.cut(text := tokenizer.rewrite(written))):
        raise UserError(f"{name} is empty: there is nothing to evaluate.")
    ids = tokenizer.lookup(tokens)
    coverage.warn_if_unknown(tokenizer, np.bincount(ids), name)
    log_probs = engine.score(ids, segments_of(ids, config, tokenizer.eos), False).log_probs
    counted = text if tokenizer.spoken else composed(written)
    words = len(ids) if tokenizer.kind == "word" else len(counted.split()) + counted.count("\n")
    size = Size(len(ids), words, len(counted.encode()))
    nats = -float(log_probs.sum(dtype=np.float64))
    mean = PerToken.of(nats, size, tokenizer.behind_unk(tokens, ids), tokenizer)
    return measures(name, len(ids), mean)
