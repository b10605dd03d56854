"""A recogniser's hypotheses in the letter case of the text that a model learnt from."""

import functools
import re
from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray

from lm.data.text.tokenizer import Tokenizer
from lm.data.text.words import WORD
from lm.inference.engine import Engine

RARE = 0.003
"""Text with so few letters of a case has none. Ordinary text has ten times as many capitals."""
TAG = re.compile(r"(<unk>|<eos>|<0x..>)")


def _capitals(tokenizer: Tokenizer, counts: NDArray[np.int64] | None) -> float | None:
    """Their share among the training text's letters, if its script has two cases."""
    weights = 1 / np.arange(1, len(tokenizer) + 1) ** 2 if counts is None else counts
    texts = [TAG.sub("", token) for token in tokenizer.tokens[:20_000]]
    upper, lower = (
        np.dot([sum(map(test, text)) for text in texts], weights[: len(texts)])
        for test in (str.isupper, str.islower)
    )
    return float(upper / (upper + lower)) if upper + lower else None


def _outside_tags(fold: Callable[[str], str]) -> Callable[[str], str]:
    return lambda text: "".join(x if i % 2 else fold(x) for i, x in enumerate(TAG.split(text)))


def _log_prob(
    form: str, tokenizer: Tokenizer, counts: NDArray[np.int64] | None, engine: Engine
) -> float:
    """Pieces are long enough for their counts to tell. Of characters, the model has to be asked."""
    if tokenizer.kind == "char":
        ids, state = tokenizer.lookup(f" {form} "), np.zeros((1, engine.state_size), np.float32)
        total = 0.0
        for place in range(1, len(ids)):
            log_probs, state = engine.step(ids[place - 1 : place].astype(np.int64), state)
            total += float(log_probs[0, ids[place]])
        return total
    ids = tokenizer.lookup(tokenizer.cut(form))
    return float(
        np.log(0.1 / (ids + 1) if counts is None else (counts[ids] + 0.5) / counts.sum()).sum()
    )


def _commonest_form(
    tokenizer: Tokenizer, counts: NDArray[np.int64] | None, engine: Engine
) -> Callable[[str], str]:
    """Of a word in lower case, among the forms that training saw."""
    if tokenizer.kind == "word":  # Ids are in order of frequency.
        forms = {token.lower(): token for token in reversed(tokenizer.tokens)}
        return lambda word: forms.get(word, word)

    @functools.lru_cache(1 << 17)
    def commonest(word: str) -> str:
        # An export cannot list its words, only answer for each.
        candidates = dict.fromkeys([word, word.capitalize(), word.title(), word.upper()])
        seen = list(filter(tokenizer.has_seen, candidates)) or [word]
        if len(seen) == 1:
            return seen[0]
        return max(seen, key=lambda form: _log_prob(form, tokenizer, counts, engine))

    return commonest


def _has_one_case(text: str) -> bool:
    return text.isupper() or text.islower()


def to_the_models_case(
    tokenizer: Tokenizer, counts: NDArray[np.int64] | None, engine: Engine, texts: Collection[str]
) -> Callable[[str], str]:
    """For each of `texts`. `counts` say how often training saw each token."""
    if tokenizer.spoken.case != "keep" or (capitals := _capitals(tokenizer, counts)) is None:
        return str
    if not RARE < capitals < 1 - RARE:
        return _outside_tags(str.lower if capitals < 0.5 else str.upper)
    if not _has_one_case(TAG.sub("", "".join(texts))):
        return str
    commonest = _commonest_form(tokenizer, counts, engine)
    return functools.partial(
        WORD.sub, lambda x: commonest(x[0].lower()) if _has_one_case(x[0]) else x[0]
    )
