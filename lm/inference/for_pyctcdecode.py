"""A language model as pyctcdecode's beam search wants one."""

import bisect
import math
import os
import sys
from typing import NoReturn

from lm.errors import UserError
from lm.inference.rescoring.choice import Weights
from lm.inference.word_by_word import History, WordByWord


class PyctcdecodeScorer:
    order = sys.maxsize
    """The decoder takes histories for equal if their last `order` words are."""

    def __init__(self, words: WordByWord, weights: Weights, survives_a_fork: bool) -> None:
        self._words, tokenizer = words, words.tokenizer
        self.lm_weight, self.length_bonus = weights.lm_weight, weights.length_bonus
        self.unknown_penalty, self.frequency_discount = (
            weights.unknown_penalty,
            weights.frequency_discount,
        )
        seen = tokenizer.tokens if tokenizer.kind == "word" else tokenizer.word_list.split()
        self._seen = sorted(map(str.casefold, seen))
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
        start = (self._words.tokenizer.rewrite(partial_token).casefold().split() or [""])[-1]
        index = min(bisect.bisect_left(self._seen, start), len(self._seen) - 1)
        return 0.0 if self._seen[index].startswith(start) else -self.unknown_penalty

    def score(
        self, before: History, word: str, is_last_word: bool = False
    ) -> tuple[float, History]:
        """What `word` adds to the total that rescoring would give the whole text."""
        (after,) = self._words.extended([(before, word, is_last_word)])
        weights = Weights(
            self.lm_weight, self.length_bonus, self.unknown_penalty, 0, 0, self.frequency_discount
        )
        return weights.total(after.terms) - weights.total(before.terms), after
