"""Scoring lines, records and files."""

import itertools
import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.corpus.store import Size
from lm.data.corpus.texts import read_text
from lm.data.text.tokenizer import (
    EOS,
    UNK,
    Floats,
    Ids,
    Tokenizer,
    nfc,
    warn_if_unknown,
    word_of_each_token,
    words_of,
)
from lm.evaluation.segments import PerToken, Segments, measures, segments_at, segments_of
from lm.inference import inputs
from lm.inference.engines import Engine, Scores
from lm.inference.inputs import Item
from lm.storage import to_json
from lm.util.errors import UserError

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


class Tokenized(NamedTuple):
    """One variant of a line."""

    text: str
    rewritten: str
    tokens: list[str]


class LineScorer:
    """Lines of text to their tokens' log-probabilities, in a few bytes a token."""

    def __init__(self, engine: Engine) -> None:
        self.tokenizer = engine.tokenizer
        self.engine = engine
        self._warned = False

    def check_coverage(self, ids: NDArray[np.integer], what: str) -> None:
        """It warns only once."""
        self._warned = self._warned or warn_if_unknown(self.tokenizer, np.bincount(ids), what)

    def _variants(self, line: str) -> list[Tokenized]:
        """A space at a line's end is a token to some tokenizers. Most corpora never have one there,
        and a few, like WikiText, always do. So such a line is scored both ways."""
        variants = [line] if self.tokenizer.kind == "word" else dict.fromkeys([line, line.rstrip()])
        texts = {variant: self.tokenizer.rewrite(variant + "\n") for variant in variants}
        return [Tokenized(x, text, self.tokenizer.tokenize(text)) for x, text in texts.items()]

    def _scores(self, ids: Ids, segments: Segments, detailed: bool) -> Scores:
        return self.engine.score(ids, segments, detailed)

    def _scored(
        self, lines: list[tuple[str, list[Tokenized]]], detailed: bool, carries: bool
    ) -> Iterator[ScoredLine]:
        tokenizer = self.tokenizer
        by_variant = [tokenizer.lookup(x.tokens) for _, variants in lines for x in variants]
        ids = np.concatenate(by_variant)
        self.check_coverage(ids, "the input")
        segments = segments_at(len(ids), np.cumsum(list(map(len, by_variant))))
        read_apart = segments
        if not carries:
            line_ends = np.flatnonzero(ids == tokenizer.eos) + 1
            read_apart = segments_at(len(ids), [*segments[:, 1], *line_ends])
        log_probs, predictions = self._scores(ids, read_apart, detailed)
        tokens = chain.from_iterable(x.tokens for _, variants in lines for x in variants)
        oov_tokens = tokenizer.oov_tokens(tokens, ids)
        spellings = tokenizer.spelling_log_probs(oov_tokens).tolist()
        unknown = ids == tokenizer.index[UNK]
        places = np.flatnonzero(unknown).tolist()
        unknown[places] = [token != UNK for token in oov_tokens]
        spans = (slice(*each) for each in segments.tolist())
        for text, variants in lines:
            scored = [
                ScoredLine(
                    text,
                    variant.text,
                    variant.tokens,
                    ids[span],
                    math.fsum(log_probs[span]),
                    log_probs[span],
                    unknown[span],
                    math.fsum(
                        spellings[bisect_left(places, span.start) : bisect_left(places, span.stop)]
                    ),
                    None if predictions is None else predictions[span],
                    tokenizer.unseen_words(variant.rewritten, ids[span]),
                )
                for variant, span in zip(variants, spans, strict=False)
            ]
            yield max(scored, key=lambda each: each.log_prob)

    def _batches(self, lines: Iterable[str]) -> Iterator[list[tuple[str, list[Tokenized]]]]:
        held: list[tuple[str, list[Tokenized]]] = []
        count = 0
        for line in lines:
            line = line.removesuffix("\n").removesuffix("\r")
            held.append((line, self._variants(line)))
            count += sum(len(each.tokens) for each in held[-1][1])
            if count >= BATCH_TOKENS:
                yield held
                held = []
                count = 0
        if held:
            yield held

    def __call__(
        self, lines: Iterable[str], detailed: bool = False, carries: bool = True
    ) -> Iterator[ScoredLine]:
        """With `carries`, the state goes on past a line's end within a text. While one batch is scored, the
        next is tokenized."""
        batches = self._batches(lines)
        batch = next(batches, None)
        with ThreadPoolExecutor(1) as thread:
            while batch:
                scored = thread.submit(list, self._scored(batch, detailed, carries))
                try:
                    batch = next(batches, None)
                finally:  # What came before a bad line still has its results.
                    yield from scored.result()


# Scores that keep their record: one result for each, with all of its fields.


ScoreLines = Callable[[Iterable[str]], Iterator[ScoredLine]]


class Result(NamedTuple):
    item: Item
    scores: dict[str, Any]
    line: ScoredLine | None = None
    pair: tuple[ScoredLine, ...] = ()

    def fields(self, beside: Iterable[str] = ()) -> dict[str, Any]:
        """The record's and the scores. One of the record's whose name is taken has input_ put before that."""
        taken = {*self.scores, *beside}
        kept = {}
        for name, value in self.item.fields.items():
            new = name
            while new in taken or new in kept or (new != name and new in self.item.fields):
                new = f"input_{new}"
            kept[new] = value
        return kept | self.scores


def _bits_per_byte(line: ScoredLine) -> float:
    """The line's end is a byte."""
    nats = -(line.log_prob + line.spelling_log_prob)
    return nats / math.log(2) / (len(nfc(line.text).encode()) + 1)


def score_items(
    items: Iterable[Item], scorer: ScoreLines, against: ScoreLines | None
) -> Iterator[Result]:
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


def score_pairs(items: Iterable[Item], scorer: ScoreLines) -> Iterator[Result]:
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


# Scored records as JSON Lines, or as a table of surprisals. Both come in pieces of bounded size.


PIECE_TOKENS = 4096
COLUMNS = ("line", "position", "word", "surprisal_bits", "entropy_bits", "unknown")
ESCAPED = re.compile('[\\\\"\0-\x1f\x85\u2028\u2029\ud800-\udfff]')
PLAIN_NUMBER = re.compile(r"(?=.{1,15}\Z)-?(0|[1-9]\d*)(\.\d*[1-9])?", re.ASCII)
MAX_VALUE_LENGTH, MAX_REPEATED_LENGTH = 40, 1000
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
    return ("\\" if CONVERTED.fullmatch(word[:MAX_VALUE_LENGTH]) else "") + escaped


def _field(value: Any) -> str:
    """A number that a spreadsheet would leave as it is stays a number."""
    if value is None or isinstance(value, int | float):
        return "" if value is None else to_json(value)
    text = to_json(value) if isinstance(value, list | dict) else str(value)
    return text if PLAIN_NUMBER.fullmatch(text) else _cell(text)


def word_rows(line: ScoredLine, tokenizer: Tokenizer) -> Iterator[str]:
    """One for each word, and one for each line's end, without the number of the line.

    A word's surprisal is the sum over its tokens. But where a space begins the next token, part of that
    token's surprisal is for the word boundary, and it is moved to the word before (Pimentel and Meister 2024).
    """
    assert line.predictions is not None
    entropies, endings = line.predictions.T
    owners = word_of_each_token(tokenizer, line.read_as)
    rows = sum(1 for _ in words_of(line.read_as)) + 1
    owned, firsts = np.unique(owners, return_index=True)
    nats = np.bincount(owners, -line.log_probs, rows)
    entropy = np.zeros(rows)
    later = firsts[1:]
    ends = later[tokenizer.ends_word[line.ids[later]] & (line.ids[later - 1] != tokenizer.eos)]
    boundary_nats = -np.maximum(np.log(np.clip(endings[ends], 1e-38, 1)), line.log_probs[ends])
    gained, lost = (np.bincount(owners[x], boundary_nats, rows) for x in (ends - 1, ends))
    nats += gained - lost
    surprisals = np.maximum(nats, 0) / math.log(2)
    unknown = np.bincount(owners, line.unknown, rows) > 0
    entropy[owned] = entropies[firsts] / math.log(2)
    for i, word in enumerate(itertools.chain(words_of(line.read_as), "\n")):
        cell = EOS if word == "\n" else _cell(word)
        yield f"{i + 1}\t{cell}\t{surprisals[i]:.4f}\t{entropy[i]:.4f}\t{unknown[i]:d}"


def as_table(results: Iterable[Result], tokenizer: Tokenizer) -> Iterator[str]:
    """Records need not all have the same fields, so all are read before the header is written."""
    results = iter(results)
    first = list(itertools.islice(results, 1))
    names = []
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
            cells = [cell * (len(cell) <= MAX_REPEATED_LENGTH) for cell in cells]


def file_blocks(file: str | Path, config: Config, tokenizer: Tokenizer) -> Iterator[str]:
    """A file to evaluate, in blocks."""
    return read_text([inputs.file_named(str(file))], config, tokenizer.spoken)


def evaluate_export(name: str, written: str, config: Config, engine: Engine) -> dict[str, Any]:
    tokenizer = engine.tokenizer
    if not (tokens := tokenizer.tokenize(text := tokenizer.rewrite(written))):
        raise UserError(f"{name} is empty: there is nothing to evaluate.")
    ids = tokenizer.lookup(tokens)
    warn_if_unknown(tokenizer, np.bincount(ids), name)
    log_probs = engine.score(ids, segments_of(ids, config, tokenizer.eos)).log_probs
    counted = text if tokenizer.spoken else nfc(written)
    words = len(ids) if tokenizer.kind == "word" else len(counted.split()) + counted.count("\n")
    size = Size(len(ids), words, len(counted.encode()))
    nats = -float(log_probs.sum(dtype=np.float64))
    mean = PerToken.of(nats, size, tokenizer.oov_tokens(tokens, ids), tokenizer)
    return measures(name, len(ids), mean)
