"""Prefix beam search over a CTC model's output (Hannun et al. 2014), with the language model at each
word's end. Several utterances are searched side by side, and each step of the model serves all their beams.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.errors import UserError
from lm.inference.alphabet import Alphabet, spelt
from lm.inference.frames import Frames, probabilities
from lm.inference.look_ahead import MOST_LETTERS, LookAhead
from lm.inference.rescoring.choice import Features, Weights
from lm.inference.rescoring.lists import Hypothesis
from lm.inference.side_by_side import side_by_side
from lm.inference.word_by_word import History, Request, WordByWord, unrolled

MARGIN = 5.0
"""Once a search has outgrown its beam, it also drops what is this many nats behind the best. On
the benchmark's tuning utterances, 8 took twice as long for the same errors, and 4 added some."""
SIDE_BY_SIDE = 64
MOST_BEAM = 100_000
WORD_END, TUNING_ROUNDS = 1, 5
CONTEXT_LEAVES = 0.6
"""Of a word's cost by frequency alone, a little less than what the model will charge."""


@dataclass(eq=False, slots=True)
class Context:
    """Finished words. It refers to longer ones only, so it is freed once no beam can come to it."""

    history: History
    total: float
    longer: dict[str, "Context"] = field(default_factory=dict)


Prefix = tuple[Context, str, str, int]
"""The finished words; one more, if the model has not yet been asked about it; the unfinished one; and
the last label."""
Beams = dict[Prefix, tuple[float, float, float]]
"""The chances that its frames so far end in a blank and that they do not, and its share of the best total."""


class Ending(NamedTuple):
    acoustic_score: float
    terms: Weights


Endings = dict[str, Ending]
"""An utterance's texts, the best first."""


@dataclass(frozen=True)
class Decoder:
    alphabet: Alphabet
    words: WordByWord
    look_ahead: LookAhead
    weights: Weights
    beam: int

    def __call__(self, utterances: Iterable[Frames]) -> list[Endings]:
        if not (isinstance(self.beam, int | np.integer) and 0 < self.beam <= MOST_BEAM):
            raise UserError(f"beam must be a whole number from 1 to {MOST_BEAM:,}.")
        guess = functools.lru_cache(1 << 17)(self._guess)
        searches = (self._search(self.alphabet.merged(probabilities(x)), guess) for x in utterances)
        results = dict(side_by_side(searches, self.words.extended, SIDE_BY_SIDE))
        return [results[number] for number in sorted(results)]

    def _guess(self, letters: str) -> float:
        """At what a word that begins so will add to the total. It steers only the pruning."""
        if not letters:
            return 0.0
        rarity, doubt = self.look_ahead(spelt(letters))
        return self.weights.total(Weights(-CONTEXT_LEAVES * rarity, 1, -doubt, 0, 0, rarity))

    def _following(
        self, beams: Beams, labels: list[tuple[int, float]], floor: float
    ) -> dict[Prefix, list[float]]:
        """After one more frame, whose `labels` come with their chances, the likeliest first."""
        texts, ends_a_word = self.alphabet.texts, self.alphabet.ends_a_word
        following: defaultdict[Prefix, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for prefix, (in_blank, in_label, share) in beams.items():
            context, _, partial, last = prefix
            for label, p in labels:
                if share * p < floor:
                    break
                chance = (in_blank + in_label) * p
                if not label:
                    following[prefix][0] += chance
                    continue
                if label == last:  # Without a blank between them, the two are one.
                    following[prefix][1] += in_label * p
                    if not (chance := in_blank * p):
                        continue
                if not (partial and ends_a_word[label]):
                    following[context, "", partial + texts[label], label][1] += chance
                elif known := context.longer.get(partial):
                    following[known, "", texts[label], label][1] += chance
                else:
                    following[context, partial, texts[label], label][1] += chance
        return following

    def _search(
        self, frames: NDArray[np.float64], guess: Callable[[str], float]
    ) -> Generator[list[Request], list[History], Endings]:
        """It yields whenever it needs words scored, which is only once they are in the beam."""
        beams: Beams = {(Context(self.words.start, 0.0), "", "", WORD_END): (1.0, 0.0, 1.0)}
        scale = floor = 0.0
        is_silent = False

        def ranked(chances: dict[Prefix, list[float]]) -> list[tuple[float, Prefix]]:
            scores = [
                (math.log(a + b) + x[0].total + guess(x[1]) + guess(x[2][:MOST_LETTERS]), x)
                for x, (a, b) in chances.items()
                if a or b
            ]
            return sorted(scores, key=operator.itemgetter(0), reverse=True)

        for frame, peak in zip(frames, frames.max(1).tolist(), strict=True):
            likely = (frame > floor * peak).nonzero()[0]
            was_silent, is_silent = is_silent, likely.tolist() == [0]
            scale += math.log(peak)
            if is_silent and was_silent:
                continue
            labels = zip(likely.tolist(), (frame[likely] / peak).tolist(), strict=True)
            following = self._following(beams, sorted(labels, key=lambda x: -x[1]), floor)
            if len(scores := ranked(following)) > self.beam or floor:
                floor, least = math.exp(-MARGIN), scores[0][0] - MARGIN
                scores = [each for each in scores[: self.beam] if each[0] > least]
            if new := list(dict.fromkeys(x[:2] for _, x in scores if x[1])):
                histories = yield [(context.history, spelt(word), False) for context, word in new]
                for (context, word), history in zip(new, histories, strict=True):
                    context.longer[word] = Context(history, self.weights.total(history.terms))
                following = {
                    (x[0].longer.get(x[1], x[0]), "", *x[2:]): following[x] for _, x in scores
                }
                scores = ranked(following)
            top, unit, beams = scores[0][0], sum(following[scores[0][1]]), {}
            for score, x in scores:
                if (share := math.exp(score - top)) >= floor:
                    beams[x] = following[x][0] / unit, following[x][1] / unit, share
            scale += math.log(unit)

        chances: defaultdict[str, float] = defaultdict(float)
        lasts: dict[str, Request] = {}
        for (context, _, partial, _), (in_blank, in_label, _) in beams.items():
            word = spelt(partial)
            text = self.alphabet.gap.join(filter(None, (*unrolled(context.history.words), word)))
            chances[text] += in_blank + in_label
            lasts[text] = context.history, word, True
        histories = yield list(lasts.values())
        found = {
            text: Ending(scale + math.log(chances[text]), x.terms)
            for text, x in zip(lasts, histories, strict=True)
        }
        return dict(
            sorted(
                found.items(), key=lambda x: -x[1].acoustic_score - self.weights.total(x[1].terms)
            )
        )

    def tuned(
        self, utterances: Sequence[Frames], references: Sequence[str], fixed: Collection[str]
    ) -> Weights:
        """Decode, tune on all the texts found so far, and decode again: other weights find other texts.
        Gives those whose own search made the fewest errors."""
        from lm.inference.rescoring import error_rates, tuning

        is_a_list = isinstance(references, Collection) and not isinstance(
            references, str | Mapping | Set
        )
        if not (is_a_list and all(isinstance(x, str) for x in references)):
            raise UserError(
                "references must be a list of strings: what was said in each utterance."
            )
        if not utterances or len(references) != len(utterances):
            raise UserError(
                "Give one or more utterances, and a reference for each. There are "
                f"{len(utterances)} utterances and {len(references)} references."
            )
        weights, found, tried = (
            self.weights,
            [Endings() for _ in utterances],
            dict[Weights, float](),
        )
        while True:
            results = replace(self, weights=weights)(utterances)
            for so_far, new in zip(found, results, strict=True):
                so_far.update(new)
            lists = {str(n): [Hypothesis(text, 0) for text in each] for n, each in enumerate(found)}
            errors = error_rates.errors_of(lists, dict(zip(lists, references, strict=True)))
            errors.check_hope("the references")
            chosen = [
                list(so_far).index(next(iter(new)))
                for so_far, new in zip(found, results, strict=True)
            ]
            tried[weights] = errors.rate(errors.groups.starts + chosen)
            acoustic, terms = zip(*(x for each in found for x in each.values()), strict=True)
            features = Features(np.array(acoustic), np.array(terms, np.float64), errors.groups)
            weights = tuning.tuned(
                features, errors.counts, min(tried, key=tried.__getitem__), fixed
            )
            if weights in tried or len(tried) == TUNING_ROUNDS:
                return min(tried, key=tried.__getitem__)
