"""Error rates against references, in percent: of words, or of characters in text without spaces."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from lm.console import say, warn
from lm.data.corpus.transcripts import Choice, Marked, Words, as_said
from lm.errors import UserError
from lm.inference.rescoring import comparing
from lm.inference.rescoring.groups import Groups, Values
from lm.inference.rescoring.lists import Lists

RESAMPLES = 2000
HOPELESS_RATE = 80
"""Where even the best hypotheses have so many errors, the references are of something else."""
Units = Callable[[str], list[str]]
AN_ERROR = 1 << 32
"""An alignment's cost is this for each error, and 1 for each unit of the reference."""


def _rate(counts: Values, lengths: NDArray[np.int64]) -> float:
    return float(100 * counts.sum() / max(1, lengths.sum()))


class Errors(NamedTuple):
    """An utterance without a reference has no length and no errors."""

    counts: Values
    """Of each hypothesis: units replaced, dropped and added."""
    lengths: NDArray[np.int64]
    """For each hypothesis, of its reference. As in sclite, that is with the choices that fit it best."""
    has_reference: NDArray[np.bool_]
    unit: str
    """words or characters"""
    groups: Groups
    unheard: NDArray[np.int64]
    """[references, 2]: the errors and lengths of those that have no hypothesis. No choice changes
    their errors, so only `summary` counts them."""

    def rate(self, choices: NDArray[np.int64]) -> float:
        return _rate(self.counts[choices], self.lengths[choices])

    @property
    def least_rate(self) -> float:
        return self.rate(self.groups.best(-self.counts))

    def check_hope(self, references: str) -> None:
        if self.least_rate >= HOPELESS_RATE:
            raise UserError(
                f"Even the best hypotheses have {self.least_rate:.0f}% errors, so {references} cannot "
                "be what was said, and nothing was tuned. Check its ids, script and spelling."
            )


def _named(ids: Collection[str]) -> str:
    return ", ".join(list(ids)[:10]) + (", ..." if len(ids) > 10 else "")


def _advanced(
    costs: NDArray[np.int64], reference: Marked, heard: NDArray[np.str_], units: Units
) -> NDArray[np.int64]:
    """Levenshtein's recurrence. `costs` [len(heard) + 1] are of aligning each prefix of `heard` with
    what precedes `reference`, and the result is the same for its end."""
    insertions = AN_ERROR * np.arange(len(costs))
    for part in reference:
        if isinstance(part, Choice):
            costs = np.min([_advanced(costs, x, heard, units) for x in part.alternatives], axis=0)
            continue
        for unit in units(part.text):
            replaced = costs[:-1] + AN_ERROR * (heard != unit)
            costs = costs + AN_ERROR * (not part.is_optional)
            costs[1:] = np.minimum(costs[1:], replaced)
            costs = np.minimum.accumulate(costs - insertions) + insertions + 1
    return costs


def _aligned(reference: Marked, texts: list[str], units: Units) -> list[tuple[int, int]]:
    """For each text, its fewest errors and the reference's length with those."""
    if all(isinstance(part, Words) and not part.is_optional for part in reference):
        truth = units(as_said(reference))
        return [(Levenshtein.distance(truth, units(text)), len(truth)) for text in texts]
    found = []
    for text in texts:
        heard = np.array(units(text), np.str_)
        costs = _advanced(AN_ERROR * np.arange(len(heard) + 1), reference, heard, units)
        found.append(divmod(int(costs[-1]), AN_ERROR))
    return found


def errors_of(lists: Lists, references: Mapping[str, str | Marked]) -> Errors:
    truths: dict[str, Marked] = {
        key: [Words(x)] if isinstance(x, str) else x for key, x in references.items()
    }
    said = [as_said(truths[key]) for key in lists if key in truths]
    unspaced = comparing.has_no_spaces(said)
    units = comparing.characters if unspaced else comparing.words
    if not any(map(units, said)):
        raise UserError(
            f"The references have no words for any utterance, such as {next(iter(lists))}. A line of "
            "--references is an id and its words."
        )
    if lacking := [key for key in lists if key not in references]:
        warn(
            f"{len(lacking):,} utterances have no reference, and count in no error rate: {_named(lacking)}"
        )
    if unheard := [key for key in references if key not in lists]:
        warn(
            f"{len(unheard):,} references have no hypothesis, and count as deleted: {_named(unheard)}"
        )
    aligned = []
    for key, group in lists.items():
        texts = [each.text for each in group]
        aligned += _aligned(truths[key], texts, units) if key in truths else [(0, 0)] * len(texts)
    counts, lengths = np.array(aligned, np.int64).T
    return Errors(
        counts.astype(np.float64),
        lengths,
        np.array([key in truths for key in lists]),
        "characters" if unspaced else "words",
        Groups(list(map(len, lists.values()))),
        np.array([_aligned(truths[x], [""], units)[0] for x in unheard], np.int64).reshape(-1, 2),
    )


def summary(errors: Errors, chosen: NDArray[np.int64]) -> dict[str, Any]:
    """Against the recogniser's own choices. Also says the gain's bootstrap interval."""
    kept = errors.has_reference
    choices = {
        "before": errors.groups.starts,
        "after": chosen,
        "oracle": errors.groups.best(-errors.counts),
    }
    deleted, unheard = errors.unheard.T
    counts = {k: np.append(errors.counts[x][kept], deleted) for k, x in choices.items()}
    lengths = {k: np.append(errors.lengths[x][kept], unheard) for k, x in choices.items()}
    utterances = len(lengths["after"])

    def rate(name: str, among: NDArray[np.int64] | slice) -> float:
        return _rate(counts[name][among], lengths[name][among])

    random = np.random.default_rng(0)
    draws = (random.integers(utterances, size=utterances) for _ in range(RESAMPLES))
    low, high = np.percentile([rate("before", x) - rate("after", x) for x in draws], [2.5, 97.5])
    rates = {name: rate(name, slice(None)) for name in choices}
    gain = rates["before"] - rates["after"]
    say(f"Gain: {gain:.2f} points; 95% bootstrap interval over utterances: {low:.2f} to {high:.2f}")
    named = {f"{errors.unit[0]}er_{name}": each for name, each in rates.items()}
    return {"utterances": utterances, errors.unit: int(lengths["after"].sum()), **named}
