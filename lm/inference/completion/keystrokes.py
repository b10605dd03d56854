"""How many keystrokes the suggestions save a typist who makes no mistake and overlooks none.

A character costs a keystroke. So does taking a suggestion, which gives the space after it too, and
punctuation goes in before that space.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lm import console
from lm.data.text.spoken import Spoken
from lm.data.text.tokenizer import UNK, Tokenizer, composed
from lm.inference.completion.completer import Completer
from lm.inference.completion.tree import Context, Search
from lm.inference.completion.words import SPACED, WORD, with_apostrophe
from lm.inference.engine import Engine
from lm.inference.side_by_side import side_by_side

SPACE_AFTER = re.compile(r"[^\w\s]* ")
MOST_LINES, MOST_LOGITS = 48, 1 << 21
MEASURES = "keystroke_saving", "top_k_accuracy"


def typed(completer: Completer, line: str, k: int) -> Search[tuple[int, int, int]]:
    """The keystrokes saved, the words, and how many of those were offered before their first letter."""
    context, saved, count, foreseen = Context(completer.engine), 0, 0, 0
    line = with_apostrophe(line)
    place = 0
    while match := WORD.search(line, place):
        start, place = match.span()
        is_spaced, count = re.fullmatch(SPACED, match[0]), count + 1
        if line.startswith(UNK, start - 1):
            continue
        for end in range(start, place if is_spaced else start + 1):
            found = yield from completer.search(context, line, end, k, frozenset())
            offered = (with_apostrophe(x.word) for x in found)
            fit = [x for x in offered if (x == match[0] if is_spaced else match[0].startswith(x))]
            if fit or not is_spaced:
                place = start + max(map(len, fit), default=1)
                saved += bool(fit) * (place - end - 1 + bool(SPACE_AFTER.match(line, place)))
                foreseen += bool(fit) and end == start
                break
    return saved, count, foreseen


def of_all(completer: Completer, lines: Sequence[str], k: int, at_once: int) -> dict[str, float]:
    searches, totals, done = (typed(completer, line, k) for line in lines), np.zeros(3), 0
    with console.progress("Typing", characters := sum(map(len, lines))) as show:
        for number, counts in side_by_side(searches, completer.read, at_once):
            totals += counts
            show(done := done + len(lines[number]))
    saved, words, foreseen = totals.tolist()
    return dict(zip(MEASURES, (saved / max(1, characters), foreseen / max(1, words)), strict=True))


def measured(
    tokenizer: Tokenizer, engine: Engine, text: str, k: int, is_rewritten: bool
) -> dict[str, float]:
    """Each line is typed on its own. A model with a spoken form answers in it, so that is typed."""
    if tokenizer.spoken and not is_rewritten:
        text, is_rewritten = tokenizer.rewrite(text), True
    if is_rewritten:
        tokenizer = replace(tokenizer, replacements=(), spoken=Spoken())
    at_once = min(MOST_LINES, max(1, MOST_LOGITS // len(tokenizer)))
    return of_all(Completer(tokenizer, engine, True), composed(text).split("\n"), k, at_once)
