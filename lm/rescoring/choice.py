"""Choosing among hypotheses by a weighted sum of scores, and finding the weights.

U is utterances, and N the most hypotheses of any.
"""

import itertools
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.inference.scoring import LineScorer
from lm.rescoring.lists import Lists

Grid = NDArray[np.float64]
"""[U, N]"""


class Weights(NamedTuple):
    lm_weight: float
    length_bonus: float
    unknown_penalty: float
    graph_weight: float


RECOGNISER_ALONE = Weights(0, 0, 0, 1)
MILD = Weights(0.1, 0.5, 0, 1)
"""The bonus makes up for the five nats or so that any word costs."""
LM_WEIGHTS = [0, *np.geomspace(0.01, 20, 56).round(3)]
BONUSES = np.arange(-2, 10.1, 0.5)
"""As multiples of the model's weight."""
PENALTIES = [0, *np.geomspace(0.25, 32, 15).round(2)]
GRAPH_WEIGHTS = np.arange(0, 2.01, 0.1).round(1)


def as_grid(lists: Lists, values: Iterable[float], padding: float) -> Grid:
    """From a value for each hypothesis, in order."""
    sizes = np.array(list(map(len, lists.values())))
    grid = np.full((len(sizes), sizes.max()), padding, np.float64)
    grid[np.arange(sizes.max()) < sizes[:, None]] = list(values)
    return grid


class Features(NamedTuple):
    acoustic: Grid
    """Minus infinity where an utterance has fewer hypotheses."""
    graph: Grid
    log_prob: Grid
    words: Grid
    unknown: Grid

    def choices(self, weights: Weights) -> NDArray[np.int64]:
        """[U]. A tie goes to the hypothesis that was listed first."""
        total = (
            self.acoustic + weights.graph_weight * self.graph + weights.lm_weight * self.log_prob
        )
        total += weights.length_bonus * self.words - weights.unknown_penalty * self.unknown
        return total.argmax(1)


def features_of(lists: Lists, scorer: LineScorer) -> Features:
    hypotheses = [each for group in lists.values() for each in group]
    texts = dict.fromkeys(each.text for each in hypotheses)
    scored = {line.text: (line.log_prob, line.unknown.sum()) for line in scorer(texts)}
    return Features(
        as_grid(lists, (each.acoustic_score for each in hypotheses), -np.inf),
        as_grid(lists, (each.graph_score for each in hypotheses), 0),
        as_grid(lists, (scored[each.text][0] for each in hypotheses), 0),
        as_grid(lists, (len(each.text.split()) for each in hypotheses), 0),
        as_grid(lists, (scored[each.text][1] for each in hypotheses), 0),
    )


def tuned(features: Features, errors: Grid, start: Weights, fixed: Collection[str]) -> Weights:
    """The weights with the fewest errors that a search finds. It moves from `start` only for a gain,
    and leaves the `fixed` ones as they are there."""

    def count(weights: Weights) -> float:
        return errors[np.arange(len(errors)), features.choices(weights)].sum()

    def best(now: Weights, changes: Iterable[dict[str, float]]) -> Weights:
        free = (
            {k: round(float(v), 4) for k, v in each.items() if k not in fixed} for each in changes
        )
        return min(dict.fromkeys([now, *(now._replace(**each) for each in free)]), key=count)

    weights = start
    for _ in range(3):
        # These two pull against each other, so they are searched together.
        pairs = itertools.product(LM_WEIGHTS, BONUSES)
        weights = best(weights, ({"lm_weight": x, "length_bonus": x * y} for x, y in pairs))
        weights = best(weights, ({"unknown_penalty": x} for x in PENALTIES))
        weights = best(weights, ({"graph_weight": x} for x in GRAPH_WEIGHTS))
    return weights
