"""Scored records as JSON Lines, or as a table of surprisals. Both come in pieces of bounded size."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lm.data.text.tokenizer import EOS, Tokenizer
from lm.data.text.words import word_of_each_token, words_of
from lm.inference.records import Result
from lm.inference.scoring import ScoredLine
from lm.json_lines import to_json

PIECE_TOKENS = 4096
COLUMNS = ("line", "position", "word", "surprisal_bits", "entropy_bits", "unknown")
ESCAPED = re.compile('[\\\\"\0-\x1f\x85\u2028\u2029\ud800-\udfff]')
PLAIN_NUMBER = re.compile(r"(?=.{1,15}\Z)-?(0|[1-9]\d*)(\.\d*[1-9])?", re.ASCII)
LONGEST_VALUE, LONGEST_REPEATED = 40, 1000
MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
CONVERTED = re.compile(
    rf"(?is)[=+\-@].*|true|false|#n/a|#[a-z/0]+[!?]|(?=.*\d)([\d\W]|(?<=[\d.])[et](?=[\d+-])|[ap]m|z$|({MONTH})[a-z]*+)+"
)
"""What a spreadsheet takes for a formula, a truth value, an error, a number, a date or a time."""


def token_entries(line: ScoredLine, span: slice = slice(None)) -> list[dict[str, Any]]:
    columns = zip(line.tokens[span], line.log_probs[span].tolist(), line.unknown[span], strict=True)
    return [
        {"token": token, "log_prob": log_prob, **({"unknown": True} if unknown else {})}
        for token, log_prob, unknown in columns
    ]


def as_json(results: Iterable[Result], with_tokens: bool) -> Iterator[str]:
    for result in results:
        if not (with_tokens and (line := result.line)):
            yield f"{to_json(result.fields())}\n"
            continue
        yield f'{to_json(result.fields(["tokens"]))[:-1]}, "tokens": ['
        for start in range(0, len(line.tokens), PIECE_TOKENS):
            entries = to_json(token_entries(line, slice(start, start + PIECE_TOKENS)))[1:-1]
            yield f", {entries}" if start else entries
        yield "]}\n"


def with_accuracy(pairs: Iterable[Result]) -> Iterator[str]:
    count = correct = ties = tokens = unknown = 0
    for result in pairs:
        count += 1
        correct += result.scores["correct"]
        ties += result.scores["tie"]
        tokens += sum(len(line.ids) for line in result.pair)
        unknown += sum(int(line.unknown.sum()) for line in result.pair)
        yield f"{to_json(result.fields())}\n"
    totals = {
        "pairs": count,
        "accuracy": correct / count if count else None,
        "ties": ties,
        "unknown_share": unknown / tokens if count else None,
    }
    yield f"{to_json(totals)}\n"


def _cell(word: str) -> str:
    """One field, which a spreadsheet shows as text."""
    escaped = ESCAPED.sub(lambda match: to_json(match[0])[1:-1], word)
    return "\\" * bool(CONVERTED.fullmatch(word[:LONGEST_VALUE])) + escaped


def _field(value: Any) -> str:
    """A number that a spreadsheet would leave as it is stays a number."""
    if value is None or isinstance(value, int | float):
        return "" if value is None else to_json(value)
    text = to_json(value) if isinstance(value, list | dict) else str(value)
    return text if PLAIN_NUMBER.fullmatch(text) else _cell(text)


def word_rows(line: ScoredLine, tokenizer: Tokenizer) -> Iterator[str]:
    """One for each word, and one for each line's end, without the number of the line.

    A word's surprisal is the sum over its tokens. But where a space begins the next token, part of that
    token's surprisal is the news that the word has ended, and it is moved there (Pimentel and Meister 2024).
    """
    assert line.predictions is not None
    (entropies, endings), owners = line.predictions.T, word_of_each_token(tokenizer, line.read_as)
    rows, (owned, firsts) = (
        sum(1 for _ in words_of(line.read_as)) + 1,
        np.unique(owners, return_index=True),
    )
    nats, entropy = np.bincount(owners, -line.log_probs, rows), np.zeros(rows)
    later = firsts[1:]
    ends = later[tokenizer.ends_a_word[line.ids[later]] & (line.ids[later - 1] != tokenizer.eos)]
    news = -np.maximum(np.log(np.clip(endings[ends], 1e-38, 1)), line.log_probs[ends])
    nats += np.bincount(owners[ends - 1], news, rows) - np.bincount(owners[ends], news, rows)
    surprisals, unknown = (
        np.maximum(nats, 0) / math.log(2),
        np.bincount(owners, line.unknown, rows) > 0,
    )
    entropy[owned] = entropies[firsts] / math.log(2)
    for i, word in enumerate(itertools.chain(words_of(line.read_as), "\n")):
        cell = EOS if word == "\n" else _cell(word)
        yield f"{i + 1}\t{cell}\t{surprisals[i]:.4f}\t{entropy[i]:.4f}\t{unknown[i]:d}"


def as_table(results: Iterable[Result], tokenizer: Tokenizer) -> Iterator[str]:
    """Records need not all have the same fields, so all are read before the header is written."""
    results = iter(results)
    first, names = list(itertools.islice(results, 1)), []
    if first and first[0].item.is_a_record:
        first += results
        names = list(dict.fromkeys(name for result in first for name in result.fields(COLUMNS)))
    elif first and "difference" in first[0].scores:
        names = ["difference"]
    yield "\t".join([*COLUMNS, *map(_field, names)]) + "\n"
    for number, result in enumerate(itertools.chain(first, results), 1):
        assert result.line
        cells = [_field(value) for value in map(result.fields(COLUMNS).get, names)]
        for row in word_rows(result.line, tokenizer):
            yield "\t".join([str(number), row, *cells]) + "\n"
            cells = [cell * (len(cell) <= LONGEST_REPEATED) for cell in cells]
