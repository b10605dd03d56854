"""A guess at what an unfinished word will cost, from the frequencies of the tokens that could spell it.

A search that charged for a word only at its end would keep the beams that put off ending one.
"""

import functools
import itertools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.data.text.pieces import SPACE_MARK
from lm.data.text.tokenizer import UNK, Tokenizer

LONGEST = 30
MOST_LETTERS = 4 * LONGEST
"""Those of a word after these change no guess."""


class Guess(NamedTuple):
    rarity: float
    """Minus the log-probability of all its tokens but the last, by frequency."""
    last: str
    """What there is of the last."""
    breaks: int


class LookAhead:
    def __init__(self, tokenizer: Tokenizer, counts: NDArray[np.int64] | None) -> None:
        self._kind, sums = tokenizer.kind, Counter[str]()
        seen = [1] * len(tokenizer) if counts is None else counts.tolist()
        for token, count in zip(tokenizer.tokens, seen, strict=True):
            for start in itertools.accumulate(token.lower()[:LONGEST]) if count else ():
                sums[start] += count
        total = math.log(sum(seen))
        self._rarities = {start: total - math.log(count) for start, count in sums.items()}
        self._of_unknown = self._rarities.get(UNK, total) if self._kind == "word" else total
        self._start = Guess(0.0, SPACE_MARK * bool(tokenizer.begins_word.any()), 0)
        self._guess = functools.lru_cache(1 << 17)(self._with_last_letter)

    def _with_last_letter(self, letters: str) -> Guess:
        """Each token is taken to be as long as it can."""
        if not letters:
            return self._start
        rarity, last, breaks = self._guess(letters[:-1])
        if last + letters[-1] in self._rarities:
            return Guess(rarity, last + letters[-1], breaks)
        if self._kind == "word":
            return Guess(0.0, UNK + UNK, 2)
        return Guess(rarity + self._rarities.get(last, self._of_unknown), letters[-1], breaks + 1)

    def __call__(self, letters: str) -> tuple[float, float]:
        """The word's rarity, and how likely it is to be an unseen one."""
        rarity, last, breaks = self._guess(letters.lower()[:MOST_LETTERS])
        doubt = 0 if self._kind == "char" else min(1, breaks / 2)
        return rarity + self._rarities.get(last, self._of_unknown), doubt
