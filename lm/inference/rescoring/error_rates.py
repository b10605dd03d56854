"""Error rates against references, in percent: of words, or of characters in text without spaces."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from lm.console import say, warn
from lm.errors import UserError
from lm.inference.rescoring import comparing
from lm.inference.rescoring.groups import Groups, Values
from lm.inference.rescoring.lists import Lists

RESAMPLES = 2000
HOPELESS_RATE = 80
"""Where even the best hypotheses have so many errors, the references are of something else."""


class Errors(NamedTuple):
    """An utterance without a reference has no length and no errors."""

    counts: Values
    """Of each hypothesis: units replaced, dropped and added."""
    lengths: NDArray[np.int64]
    """[U] of the references."""
    has_reference: NDArray[np.bool_]
    unit: str
    """words or characters"""
    groups: Groups
    unheard: NDArray[np.int64]
    """The lengths of the references that have no hypothesis. No choice changes their errors, so only
    `summary` counts them."""

    def rate(self, choices: NDArray[np.int64]) -> float:
        return float(100 * self.counts[choices].sum() / self.lengths.sum())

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


def errors_of(lists: Lists, references: dict[str, str]) -> Errors:
    unspaced = comparing.has_no_spaces(references[key] for key in lists if key in references)
    units = comparing.characters if unspaced else comparing.words
    truths = {key: units(references[key]) for key in lists if key in references}
    if not any(truths.values()):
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
    counts = [
        Levenshtein.distance(truths[key], units(each.text)) if key in truths else 0
        for key, group in lists.items()
        for each in group
    ]
    return Errors(
        np.array(counts, np.float64),
        np.array([len(truths.get(key, ())) for key in lists]),
        np.array([key in truths for key in lists]),
        "characters" if unspaced else "words",
        Groups(list(map(len, lists.values()))),
        np.array([len(units(references[key])) for key in unheard], np.int64),
    )


def summary(errors: Errors, chosen: NDArray[np.int64]) -> dict[str, Any]:
    """Against the recogniser's own choices. Also says the gain's bootstrap interval."""
    kept = errors.has_reference
    lengths = np.append(errors.lengths[kept], errors.unheard)
    choices = {
        "before": errors.groups.starts,
        "after": chosen,
        "oracle": errors.groups.best(-errors.counts),
    }
    counts = {k: np.append(errors.counts[x][kept], errors.unheard) for k, x in choices.items()}
    gained = counts["before"] - counts["after"]
    random = np.random.default_rng(0)
    draws = (random.integers(len(lengths), size=len(lengths)) for _ in range(RESAMPLES))
    gains = [100 * gained[draw].sum() / max(1, lengths[draw].sum()) for draw in draws]
    low, high = np.percentile(gains, [2.5, 97.5])
    rates = {name: float(100 * each.sum() / lengths.sum()) for name, each in counts.items()}
    gain = rates["before"] - rates["after"]
    say(f"Gain: {gain:.2f} points; 95% bootstrap interval over utterances: {low:.2f} to {high:.2f}")
    named = {f"{errors.unit[0]}er_{name}": rate for name, rate in rates.items()}
    return {"utterances": len(lengths), errors.unit: int(lengths.sum()), **named}
