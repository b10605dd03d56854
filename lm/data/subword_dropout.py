"""`data.subword_dropout`: in training, a rare piece is sometimes spelt as smaller ones.

SentencePiece gives a piece of its own to nearly every word that a small text has twice. New text is full
of words that have none, so a model must learn to spell them. This is a kind of subword regularisation
(Kudo 2018). A run resumes exactly only while the splits and the draws stay as they are.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.corpus.store import Corpus
from lm.data.pipeline import SUBWORD_DRAWS
from lm.data.text.tokenizer import SPECIAL_TOKEN, Ids
from lm.util.errors import UserError

MAX_TOKENS = 1 << 24
"""In all segmentations together, which are held in memory."""
MAX_SEGMENTATIONS = 32


def likeliest_split(piece: str, log_probs: Mapping[str, float]) -> list[str]:
    """Viterbi's search for two or more pieces that spell this one. Without any, it is the piece itself."""
    best: dict[int, tuple[float, list[str]]] = {0: (0.0, [])}
    for stop in range(1, len(piece) + 1):
        paths = [
            (score + log_probs[part], [*parts, part])
            for start, (score, parts) in best.items()
            if (part := piece[start:stop]) != piece and part in log_probs
        ]
        if paths:
            best[stop] = max(paths)
    return best[len(piece)][1] if len(piece) in best else [piece]


def splits_of(tokens: Sequence[str], counts: NDArray[np.int64]) -> list[list[int]]:
    """For each id, those that stand in for it."""
    total = int(counts.sum()) + len(tokens)
    index = {token: i for i, token in enumerate(tokens) if not SPECIAL_TOKEN.fullmatch(token)}
    log_probs = {token: math.log((counts[i] + 1) / total) for token, i in index.items()}
    return [
        [index[part] for part in likeliest_split(token, log_probs)] if token in index else [i]
        for i, token in enumerate(tokens)
    ]


def segmentations(config: Config, corpus: Corpus, ids: Ids) -> Ids:
    """The text of `ids` several times over, each time with other pieces split."""
    strength = config.data.subword_dropout
    if not (strength and corpus.tokenizer.piece_model):
        return ids
    if len(ids) > MAX_TOKENS:
        raise UserError(
            f"data.subword_dropout is for small texts, of up to {MAX_TOKENS:,} tokens, and this has "
            f"{len(ids):,}. Give --data.subword_dropout=0."
        )
    counts = corpus.counts
    # Entry i is id i alone, and entry vocabulary + i its split.
    entries = [[i] for i in range(len(counts))] + splits_of(corpus.tokenizer.tokens, counts)
    flat = np.concatenate(entries).astype(ids.dtype)
    lengths = np.array([len(entry) for entry in entries])
    stops = np.cumsum(lengths)
    probs = (strength / (strength + counts))[ids]
    random = np.random.default_rng([config.random_seed, SUBWORD_DRAWS])

    def drawn() -> Ids:
        chosen = ids + len(counts) * (random.random(len(ids)) < probs)
        ends = np.cumsum(lengths[chosen])
        return flat[np.arange(ends[-1]) + np.repeat(stops[chosen] - ends, lengths[chosen])]

    return np.concatenate([drawn() for _ in range(min(MAX_SEGMENTATIONS, MAX_TOKENS // len(ids)))])
