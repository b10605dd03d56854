"""Choosing among hypotheses by a weighted sum of scores."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.data.text.tokenizer import Ids, Tokenizer
from lm.inference.casing import to_the_models_case
from lm.inference.rescoring import comparing
from lm.inference.rescoring.groups import Groups, Values
from lm.inference.rescoring.lists import Lists
from lm.inference.rescoring.ngram import Ngram
from lm.inference.scoring import LineScorer


class Weights(NamedTuple):
    lm_weight: float
    length_bonus: float
    unknown_penalty: float
    graph_weight: float
    ngram_weight: float = 0
    frequency_discount: float = 0
    bigram_discount: float = 0

    def total(self, terms: "Weights") -> float:
        return float(sum(map(operator.mul, self, terms)))


MILD = Weights(0.2, 0, 1, 1, frequency_discount=0.2)
"""With the discount equal to the weight, the model counts only for what the context tells it. So a
word costs nothing as such, and no bonus has to make up for it."""
MILD_NGRAM_WEIGHT = 0.05
MOST_LOGITS = 1 << 21


class Features(NamedTuple):
    acoustic: Values
    weighted: Values
    """[H, weights]: what each of `Weights` multiplies."""
    groups: Groups

    def totals(self, weights: Weights) -> Values:
        return self.acoustic + np.einsum("hw,w->h", self.weighted, weights)

    def choices(self, weights: Weights) -> NDArray[np.int64]:
        """[U] indices of hypotheses. A tie goes to the one that the recogniser ranked higher."""
        return self.groups.best(self.totals(weights))

    def telling(self) -> list[str]:
        """The weights that can change a choice."""
        differs = map(np.any, self.groups.gaps(self.weighted).T)
        return [name for name, tells in zip(Weights._fields, differs, strict=True) if tells]


def rarities(tokenizer: Tokenizer, counts: NDArray[np.int64] | None) -> NDArray[np.float64]:
    """Minus each token's log-probability by its count in training alone."""
    return np.zeros(len(tokenizer)) if counts is None else -np.log((counts + 0.5) / counts.sum())


def bigram_costs(lines: Sequence[Ids], scorer: LineScorer) -> Values:
    """Minus each line's log-probability, if the model is shown only the one token before each.

    A recogniser has learnt such short context itself. Zheng et al. (2022) take it off by a bigram of its
    transcripts, which users seldom have.
    """
    ids, size, engine = np.concatenate(lines), len(scorer.tokenizer), scorer.engine
    inputs, rows = np.unique(
        np.roll(ids, 1), return_inverse=True
    )  # Each line ends with an end of line.
    costs, at_once = np.empty(len(ids)), max(1, MOST_LOGITS // size)
    order = np.argsort(rows, kind="stable")
    bounds = np.searchsorted(rows[order], np.arange(0, len(inputs) + at_once, at_once))
    for turn, (start, stop) in enumerate(itertools.pairwise(bounds)):
        some, places = inputs[turn * at_once :][:at_once], order[start:stop]
        log_probs, _ = engine.step(some, np.zeros((len(some), engine.state_size), np.float32))
        costs[places] = -log_probs[rows[places] % at_once, ids[places]]
    return np.add.reduceat(costs, np.cumsum([0, *map(len, lines[:-1])]))


def features_of(
    lists: Lists,
    scorer: LineScorer,
    counts: NDArray[np.int64] | None,
    ngram: Ngram | None,
    with_bigrams: bool,
) -> Features:
    """`counts` say how often training saw each token."""
    hypotheses = [each for group in lists.values() for each in group]
    texts = dict.fromkeys(each.text for each in hypotheses)
    second = ngram.log_probs(texts) if ngram else {}
    rarity = rarities(scorer.tokenizer, counts)
    lines = scorer(map(to_the_models_case(scorer.tokenizer, counts, scorer.engine, texts), texts))
    scored = {
        text: (line.log_prob, line.unseen_words, rarity[line.ids].sum(), line.ids)
        for text, line in zip(texts, lines, strict=True)
    }
    short = dict.fromkeys(texts, 0.0)
    if with_bigrams:
        short.update(
            zip(texts, bigram_costs([x[3] for x in scored.values()], scorer).tolist(), strict=True)
        )
    unspaced = comparing.has_no_spaces(group[0].text for group in lists.values())
    rows = [
        Weights(
            lm_weight=scored[text][0],
            length_bonus=len(comparing.characters(text) if unspaced else text.split()),
            unknown_penalty=-scored[text][1],
            graph_weight=graph_score,
            ngram_weight=second.get(text, 0),
            frequency_discount=scored[text][2],
            bigram_discount=short[text],
        )
        for text, _, graph_score, _ in hypotheses
    ]
    acoustic = np.array([each.acoustic_score for each in hypotheses], np.float64)
    return Features(acoustic, np.array(rows, np.float64), Groups(list(map(len, lists.values()))))
