"""Scores that keep their record: one result for each, with all of its fields."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from lm.data.text.tokenizer import composed
from lm.inference.inputs import Item
from lm.inference.scoring import ScoredLine

Scorer = Callable[[Iterable[str]], Iterator[ScoredLine]]


class Result(NamedTuple):
    item: Item
    scores: dict[str, Any]
    line: ScoredLine | None = None
    pair: tuple[ScoredLine, ...] = ()

    def fields(self, beside: Iterable[str] = ()) -> dict[str, Any]:
        """The record's and the scores. One of the record's whose name is taken has input_ put before that."""
        taken, kept = {*self.scores, *beside}, {}
        for name, value in self.item.fields.items():
            new = name
            while new in taken or new in kept or (new != name and new in self.item.fields):
                new = f"input_{new}"
            kept[new] = value
        return kept | self.scores


def _bits_per_byte(line: ScoredLine) -> float:
    """The line's end is a byte."""
    nats = -(line.log_prob + line.spelling_log_prob)
    return nats / math.log(2) / (len(composed(line.text).encode()) + 1)


def scored(items: Iterable[Item], scorer: Scorer, against: Scorer | None) -> Iterator[Result]:
    scorers = [scorer, *([against] if against else [])]
    items, *copies = itertools.tee(items, len(scorers) + 1)
    columns = (each(x.texts[0] for x in copy) for each, copy in zip(scorers, copies, strict=True))
    for line, *other, item in zip(*columns, items, strict=True):
        scores = {} if "text" in item.fields else {"text": line.text}
        scores |= {
            "log_prob": line.log_prob,
            "token_count": len(line.ids),
            "bits_per_byte": _bits_per_byte(line),
            "unknown_share": int(line.unknown.sum()) / len(line.ids),
        }
        if other:
            scores["difference"] = _bits_per_byte(line) - _bits_per_byte(other[0])
        yield Result(item, scores, line)


def in_pairs(items: Iterable[Item], scorer: Scorer) -> Iterator[Result]:
    """In a tie, only the spellings of unknown words can make the first correct."""
    items, copy = itertools.tee(items)
    lines = scorer(text for item in copy for text in item.texts)
    for first, second, item in zip(lines, lines, items, strict=True):
        # The same ids in two rows of a batch may differ by rounding.
        same_ids = first.ids.tolist() == second.ids.tolist()
        lead = 0.0 if same_ids else first.log_prob - second.log_prob
        scores = {
            "log_probs": [first.log_prob, second.log_prob],
            "spelling_log_probs": [first.spelling_log_prob, second.spelling_log_prob],
            "correct": lead + first.spelling_log_prob > second.spelling_log_prob,
            "tie": lead == 0,
        }
        yield Result(item, scores, pair=(first, second))
