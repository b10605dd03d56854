"""Completion where each token is a word, perhaps with punctuation on it."""

import functools

import numpy as np

from lm.data.text.tokenizer import EOS, UNK, Ids, Tokenizer
from lm.inference.completion.blocking import is_blocked
from lm.inference.completion.tree import Context, Search
from lm.inference.completion.vocabulary import Vocabulary, likeliest_first
from lm.inference.completion.words import WORD, Completion, with_apostrophe


class WholeWords:
    def __init__(self, tokenizer: Tokenizer, apostrophe: str) -> None:
        self._tokenizer = tokenizer
        self._texts = [with_apostrophe(x, apostrophe) for x in tokenizer.tokens]
        self._respelt = {
            text: token
            for text, token in zip(self._texts, tokenizer.tokens, strict=True)
            if text not in tokenizer.index
        }
        """The tokens that the vocabulary has only with the other apostrophe."""
        self._vocabulary = Vocabulary([b"" if x in (EOS, UNK) else x.encode() for x in self._texts])
        self._words = functools.lru_cache(1024)(self._words_that_begin)

    def _words_that_begin(self, lead: str, start: str) -> tuple[Ids, Ids, list[str]]:
        """The tokens that fit; the number of each one's word, from 1; and the words."""
        ids, numbers = self._vocabulary.beginning_with((lead + start).encode()), {"": 0}
        matches = (WORD.match(self._texts[x], len(lead)) for x in ids.tolist())
        words = (x[0] if x and x[0].startswith(start) else "" for x in matches)
        return (
            ids,
            np.array([numbers.setdefault(x, len(numbers)) for x in words], int),
            list(numbers),
        )

    def __call__(
        self, context: Context, before: str, start: str, k: int, blocked: frozenset[str]
    ) -> Search[list[Completion]]:
        tokens = self._tokenizer.cut(f"\n{before}a")
        ids, numbers, words = self._words(tokens.pop()[:-1], start)
        tokens = [self._respelt.get(x, x) for x in tokens]
        node = yield from context.after(self._tokenizer.lookup(tokens).tolist())
        chances, found = np.bincount(numbers, node.chances[ids], 1), list[Completion]()
        for chance, number in likeliest_first(chances, np.arange(1, len(words))):
            if len(found) == k:
                break
            if not is_blocked(words[number], blocked):
                found.append(Completion(words[number], chance / float(chances.sum())))
        return found
