"""The words that are never suggested, and the phrases that are never completed."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from lm.console import warn
from lm.data.corpus import reading
from lm.data.corpus.files import File
from lm.inference.completion.words import INVISIBLE, LONGEST, WORD

PUNCTUATION = "\"'“”„‘«»,;.:?!()"
"""Around a word, it is no part of the word. Signs that stand for letters, as in a$$, are."""


def _folded(text: str) -> str:
    """Without its letter case, its Unicode form, and what cannot be seen."""
    text = "".join(x for x in text if unicodedata.category(x) != "Cf" and x not in INVISIBLE)
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).upper().casefold())
    return re.sub("[’ʼ]", "'", text).replace("\u2010", "-").replace("i\u0307", "i")


def _words(text: str) -> tuple[str, ...]:
    return tuple(filter(None, (x.strip(PUNCTUATION) for x in _folded(text).split())))


class BlockList:
    def __init__(self, entries: Iterable[str]) -> None:
        self._last_words: dict[tuple[str, ...], set[str]] = {}
        """By the words before them, of which a single word has none."""
        for words in filter(None, map(_words, entries)):
            self._last_words.setdefault(words[:-1], set()).add(words[-1])
        self._most_before = max(map(len, self._last_words), default=0)

    def after(self, text: str) -> frozenset[str]:
        """The words that may not come next."""
        end = text[max(0, len(text) - (LONGEST + 1) * self._most_before) :]
        before = _words(end)
        endings = (before[start:] for start in range(len(before) + 1))
        return frozenset().union(*(self._last_words.get(x, ()) for x in endings))


block_list = functools.lru_cache(8)(BlockList)
"""A keyboard gives the same entries at each keystroke."""


def is_blocked(word: str, blocked: frozenset[str]) -> bool:
    """Whole, or in any stretch between its hyphens and apostrophes."""
    if not blocked:
        return False
    word = _folded(word)
    cuts = [-1, *(x.start() for x in re.finditer("['-]", word)), len(word)]
    return any(word[start + 1 : end] in blocked for start, end in itertools.combinations(cuts, 2))


def read_block_list(path: str | None, encoding: str) -> tuple[str, ...]:
    """The lines of the file that `complete.block` names, if it names one."""
    if not path:
        return ()
    file = File.on_disk(Path(path).expanduser(), path)
    lines = tuple(reading.in_lines(reading.read_as_it_is(file, encoding)))
    if not any(map(_words, lines)):
        warn(f"complete.block {path} is empty, so nothing is blocked.")
    others = [
        (number, line)
        for number, line in enumerate(lines, 1)
        if (words := _words(line)) and not WORD.fullmatch(" ".join(words))
    ]
    if others:
        number, line = others[0]
        more = f" (and {len(others) - 1:,} more)" * (len(others) > 1)
        warn(
            f"{path}, line {number}{more}: {line[:40]!r} is not a single word, and is blocked only "
            "as a whole. To block its words wherever they are, give each a line of its own."
        )
    return lines
