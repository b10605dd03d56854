"""With `score.beam`, the model reads only the hypotheses that a cheap guess leaves a chance."""

import itertools

import numpy as np
from numpy.typing import NDArray

from lm.data.text.tokenizer import Ids
from lm.inference.casing import to_the_models_case
from lm.inference.engine import Scores
from lm.inference.rescoring import choice
from lm.inference.rescoring.choice import Features, Weights
from lm.inference.rescoring.lists import Lists
from lm.inference.rescoring.ngram import Ngram
from lm.inference.scoring import LineScorer
from lm.inference.segments import Segments

LOG_PROB, BIGRAM_COST = map(Weights._fields.index, ("lm_weight", "bigram_discount"))


class Unread(LineScorer):
    """It cuts lines into tokens, and leaves their scores at 0."""

    def _scores(self, ids: Ids, segments: Segments, detailed: bool) -> Scores:
        return Scores(np.zeros(len(ids), np.float32), None)


def features_within(
    beam: float,
    weights: Weights,
    lists: Lists,
    scorer: LineScorer,
    counts: NDArray[np.int64] | None,
    ngram: Ngram | None,
) -> Features:
    """Those that would lose even if their guess were `beam` nats too low get no chance at all."""
    unread = Unread(scorer.tokenizer, scorer.engine)
    features = choice.features_of(lists, unread, counts, ngram, with_bigrams=True)
    terms, groups = features.weighted, features.groups
    terms[:, LOG_PROB] = -terms[:, BIGRAM_COST]
    totals = features.totals(weights)
    kept = totals + beam * abs(weights.lm_weight) >= totals[groups.best(totals)][groups.owners]

    texts = [each.text for group in lists.values() for each in group]
    fold = to_the_models_case(scorer.tokenizer, counts, scorer.engine, dict.fromkeys(texts))
    terms[kept, LOG_PROB] = [x.log_prob for x in scorer(map(fold, itertools.compress(texts, kept)))]
    return features._replace(acoustic=np.where(kept, features.acoustic, -np.inf))
