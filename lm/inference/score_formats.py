"""Scored lines as JSON Lines, or as a table of surprisals."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

from lm.inference.model import LineScore, TokenScore
from lm.text.tokenizer import Tokenizer

# A cell is one field on one line, whatever the token holds.
ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\r": "\\r", "\n": "\\n", '"': '\\"'})


def _entry(token: TokenScore) -> dict[str, Any]:
    entry = {"token": token.token, "log_prob": token.log_prob}
    return entry | {"unknown": True} if token.unknown else entry


def as_json(scores: Iterable[LineScore]) -> Iterator[str]:
    for line in scores:
        record = {
            "text": line.text,
            "log_prob": line.log_prob,
            "tokens": [*map(_entry, line.tokens)],
        }
        yield one_line(record)


def one_line(record: dict[str, Any]) -> str:
    """JSON that even a reader which splits at Unicode's other line separators takes as one line."""
    text = json.dumps(record, ensure_ascii=False)
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text


def as_table(scores: Iterable[LineScore], tokenizer: Tokenizer) -> Iterator[str]:
    """A row for each word, and one for the line's end. A word's surprisal is the sum over its
    tokens, and its entropy is that of the prediction at its first."""
    yield "line\tposition\tword\tsurprisal_bits\tentropy_bits\tunknown"
    for number, line in enumerate(scores, 1):
        words = tokenizer.words([token.token for token in line.tokens])
        for position, (word, span) in enumerate(words, 1):
            tokens = line.tokens[span]
            surprisal = -sum(token.log_prob for token in tokens) / math.log(2)
            entropy = (tokens[0].entropy or 0) / math.log(2)
            unknown = int(any(token.unknown for token in tokens))
            yield f"{number}\t{position}\t{word.translate(ESCAPES)}\t{surprisal:.4f}\t{entropy:.4f}\t{unknown}"
