"""Shallow fusion: the language model's scores for a decoder's search."""

import bisect
import functools
import math
import os
import sys
import weakref
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Generic, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from lm.data.text.tokenizer import fold_case
from lm.inference.engines import CACHED_LOGITS, Engine, Node
from lm.inference.rescore import RescoringWeights, truecaser, unigram_nlls
from lm.util.errors import UserError

ZERO_TERMS = RescoringWeights(0, 0, 0, 0)
DECODING_WEIGHTS = {
    "lm_weight": 0.35,
    "length_bonus": 0.0,
    "unknown_penalty": 4.5,
    "frequency_discount": 0.0,
}
"""Untuned. Without a high penalty, a search would run words together into one unknown."""
T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Chain(Generic[T]):
    """A sequence that shares its prefix with others, so that making it longer copies nothing."""

    before: "Chain[T] | None"
    last: tuple[T, ...]


def unrolled(chain: Chain[T] | None) -> tuple[T, ...]:
    parts = []
    while chain:
        parts.append(chain.last)
        chain = chain.before
    return tuple(x for part in reversed(parts) for x in part)


@dataclass(eq=False, slots=True)
class History:
    """The words so far. Decoders keep these, so one never changes once it is returned."""

    words: Chain[str] | None
    ids: Chain[int] | None
    node: Node
    unseen_words: int = 0
    terms: RescoringWeights = ZERO_TERMS
    """What each of rescoring's weights multiplies."""


Request = tuple[History, str, bool]
"""A further word, which may be empty, and whether the line ends with it."""


class WordScorer:
    """A text's rescoring total, a word at a time, for many texts at once. Decoders search with this."""

    def __init__(
        self,
        engine: Engine,
        counts: NDArray[np.int64] | None,
        letters: Collection[str],
        gap: str = " ",
    ) -> None:
        """`letters` show the case that words come in, and `gap` goes between two."""
        self.tokenizer = tokenizer = engine.tokenizer
        self.engine = engine
        self.gap = gap
        self._fold = truecaser(engine, counts, letters)
        self._unigram_nlls = unigram_nlls(tokenizer, counts).tolist()
        self._encode = functools.lru_cache(1 << 16)(self._ids_and_unseen)
        self._cached: deque[weakref.ref[Node]] = deque()  # A pruned node is freed at once.
        self._max_cached = max(1, CACHED_LOGITS // len(tokenizer))
        self.start = History(None, None, Node(tokenizer.eos, engine.zero_state()[0]))

    def _ids_and_unseen(self, words: tuple[str, ...]) -> tuple[tuple[int, ...], int]:
        text = self.tokenizer.rewrite(self._fold(self.gap.join(words)))
        ids = self.tokenizer.lookup(self.tokenizer.tokenize(text))
        return tuple(ids.tolist()), self.tokenizer.unseen_words(text, ids)

    def _with_word(self, history: History, word: str) -> tuple[History, tuple[int, ...], int]:
        """A history that the longer text's ids begin with, the rest of them, and its unseen words.

        A word can change how those before it are rewritten or cut. Mostly the last one shows that.
        """
        if not word:
            return history, (), history.unseen_words
        if not self.tokenizer.replacements:
            last = history.words.last if history.words else ()
            before, old = self._encode(last)
            after, new = self._encode((*last, word))
            if (before or not last) and after[: len(before)] == before:
                return history, after[len(before) :], history.unseen_words + new - old
        ids, unseen = self._ids_and_unseen((*unrolled(history.words), word))
        so_far = unrolled(history.ids)
        if ids[: len(so_far)] == so_far:
            return history, ids[len(so_far) :], unseen
        return self.start, ids, unseen

    def extended(self, requests: Sequence[Request]) -> list[History]:
        longer = []
        new_ids = []
        for history, word, ends in requests:
            known, rest, unseen = self._with_word(history, word)
            rest += (self.tokenizer.eos,) * ends
            unigram_nll = known.terms.frequency_discount + sum(self._unigram_nlls[x] for x in rest)
            words = Chain(history.words, (word,)) if word else history.words
            length = history.terms.length_bonus + bool(word)
            terms = RescoringWeights(known.terms.lm_weight, length, -unseen, 0, 0, unigram_nll)
            longer.append(History(words, Chain(known.ids, rest), known.node, unseen, terms))
            new_ids.append(rest)
        for place in range(max(map(len, new_ids), default=0)):
            pairs = zip(longer, new_ids, strict=True)
            self._advance([(history, ids[place]) for history, ids in pairs if place < len(ids)])
        return longer

    def _advance(self, tokens: list[tuple[History, int]]) -> None:
        """Add one token to each new history, with one step of the model for all."""
        pending = [node for node in dict.fromkeys(x.node for x, _ in tokens) if not node.output]
        self._cached.extend(map(weakref.ref, self.engine.forward(pending)))
        children: dict[tuple[Node, int], Node] = {}
        for history, token in tokens:
            node = history.node
            log_prob = history.terms.lm_weight + float(node.log_probs[token])
            history.terms = history.terms._replace(lm_weight=log_prob)
            if (node, token) not in children:
                children[node, token] = Node(token, node.state)
            history.node = children[node, token]
        while len(self._cached) > self._max_cached:
            if oldest := self._cached.popleft()():
                oldest.output = None


class PyctcdecodeScorer:
    """A language model as pyctcdecode's beam search wants one."""

    order = sys.maxsize
    """The decoder takes histories for equal if their last `order` words are."""

    def __init__(self, words: WordScorer, weights: RescoringWeights, survives_a_fork: bool) -> None:
        self._words = words
        tokenizer = words.tokenizer
        self.lm_weight = weights.lm_weight
        self.length_bonus = weights.length_bonus
        self.unknown_penalty = weights.unknown_penalty
        self.frequency_discount = weights.frequency_discount
        seen = tokenizer.tokens if tokenizer.kind == "word" else tokenizer.word_list.split()
        self._seen = sorted(map(fold_case, seen))
        self._process = None if survives_a_fork else os.getpid()

    def reset_params(
        self,
        alpha: float | None = None,
        beta: float | None = None,
        unk_score_offset: float | None = None,
        **_: object,
    ) -> None:
        """pyctcdecode's offset is in log10, and counts by alpha."""
        self.lm_weight = self.lm_weight if alpha is None else alpha
        self.length_bonus = self.length_bonus if beta is None else beta
        if unk_score_offset is not None:
            self.unknown_penalty = -unk_score_offset * math.log(10) * self.lm_weight

    def save_to_dir(self, _folder: str) -> NoReturn:
        raise UserError(
            "pyctcdecode can load only KenLM's models back. Keep the export folder, and call "
            "for_pyctcdecode again."
        )

    def get_start_state(self) -> History:
        if self._process not in (None, os.getpid()):
            raise UserError(
                "TensorFlow would hang in a forked process. For a pool, load the run's export "
                "(--mode=export); or give decode_ctc the whole list."
            )
        return self._words.start

    def score_partial_token(self, partial_token: str) -> float:
        """The penalty, as soon as no word that training saw begins this way. An export has no list
        to tell by, so there it comes at the word's end."""
        if not (self.unknown_penalty and self._seen):
            return 0.0
        start = (fold_case(self._words.tokenizer.rewrite(partial_token)).split() or [""])[-1]
        index = min(bisect.bisect_left(self._seen, start), len(self._seen) - 1)
        return 0.0 if self._seen[index].startswith(start) else -self.unknown_penalty

    def score(
        self, before: History, word: str, is_last_word: bool = False
    ) -> tuple[float, History]:
        """What `word` adds to the total that rescoring would give the whole text."""
        (after,) = self._words.extended([(before, word, is_last_word)])
        weights = RescoringWeights(
            self.lm_weight, self.length_bonus, self.unknown_penalty, 0, 0, self.frequency_discount
        )
        return weights.total(after.terms) - weights.total(before.terms), after
