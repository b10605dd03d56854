"""From what has been typed to the likeliest words."""

import functools
import threading
from collections.abc import Iterable
from dataclasses import replace

from lm.config.using import MOST_SUGGESTIONS
from lm.data.text.tokenizer import Tokenizer, composed
from lm.errors import UserError
from lm.inference.completion import tree, words
from lm.inference.completion.blocking import block_list
from lm.inference.completion.spelling import Spelling
from lm.inference.completion.tree import Context, Search
from lm.inference.completion.whole import WholeWords
from lm.inference.completion.words import Completion
from lm.inference.engine import Engine
from lm.inference.side_by_side import side_by_side

CONTEXT = 1024
"""The model is shown the last one to two times so many characters, so a keystroke's time has a bound."""


class Completer:
    def __init__(self, tokenizer: Tokenizer, engine: Engine, reads_lines_alone: bool) -> None:
        self.engine, self.read = engine, functools.partial(tree.read, engine, len(tokenizer))
        self._tokenizer, self._reads_lines_alone = tokenizer, reads_lines_alone
        self._apostrophe = words.first_apostrophe(tokenizer.tokens)
        search = WholeWords if tokenizer.kind == "word" else Spelling
        self._search = search(tokenizer, self._apostrophe)
        # An unfinished word is not yet what it seems: mr may become mrs.
        self._for_letters = Tokenizer("word", spoken=replace(tokenizer.spoken, spell_out=False))
        self._rewritten = functools.lru_cache(64)(self._rewrite)
        self._context, self._lock = Context(engine), threading.Lock()

    def _rewrite(self, before: str) -> str:
        """It keeps the gap before the word, which the rules take for a space at a line's end."""
        text = self._tokenizer.rewrite(before)
        lacks_gap = (
            text[-1:].strip() and not before.endswith(text[-1:]) and not before[-1:].isalnum()
        )
        return text + " " * bool(lacks_gap)

    def search(
        self, context: Context, text: str, end: int, k: int, blocked: frozenset[str]
    ) -> Search[list[Completion]]:
        """For `text[:end]`."""
        first = max(0, end // CONTEXT - 1) * CONTEXT
        if self._reads_lines_alone:
            first = max(first, text.rfind("\n", first, end) + 1)
        text = words.with_apostrophe(text[first:end], self._apostrophe)
        text = words.GAP.sub(" ", text)
        start = words.unfinished(text)
        if len(start) > words.LONGEST:
            return []
        before = self._rewritten(text.removesuffix(start))
        if self._tokenizer.spoken.rules and start:
            *more, start = self._for_letters.rewrite(f"{start}x")[:-1].split(" ")
            before += "".join(f"{word} " for word in more)
        return (yield from self._search(context, before, composed(start), k, blocked))

    def __call__(self, text: str, k: int, block: Iterable[str]) -> list[Completion]:
        if not (isinstance(k, int) and 0 < k <= MOST_SUGGESTIONS):
            raise UserError(f"k must be a whole number from 1 to {MOST_SUGGESTIONS}.")
        entries = (block,) if isinstance(block, str) else tuple(block)
        text = text.replace("\r\n", "\n")
        start = words.unfinished(text)
        blocked = block_list(entries).after(text.removesuffix(start))
        with self._lock:
            ((_, found),) = side_by_side(
                [self.search(self._context, text, len(text), k, blocked)], self.read, 1
            )
        if typed := words.APOSTROPHE.search(start):
            return [replace(x, word=words.with_apostrophe(x.word, typed[0])) for x in found]
        return found
