"""Word error rates against references, in percent."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from lm.console import say, warn
from lm.errors import UserError
from lm.rescoring.choice import Grid, as_grid
from lm.rescoring.lists import Lists

RESAMPLES = 2000


class Errors(NamedTuple):
    """An utterance without a reference has no words and no errors."""

    counts: Grid
    """Of each hypothesis: words replaced, dropped and added."""
    words: NDArray[np.int64]
    """[U]"""
    has_reference: NDArray[np.bool_]


def _named(ids: Collection[str]) -> str:
    return ", ".join(list(ids)[:10]) + (", ..." if len(ids) > 10 else "")


def errors_of(lists: Lists, references: dict[str, str]) -> Errors:
    truths = {key: references[key].split() for key in lists if key in references}
    if not any(truths.values()):
        raise UserError(
            f"The references have no words for any utterance, such as {next(iter(lists))}. A line of "
            "--references is an id and its words."
        )
    if lacking := [key for key in lists if key not in references]:
        warn(
            f"{len(lacking):,} utterances have no reference, and count in no error rate: {_named(lacking)}"
        )
    if unused := [key for key in references if key not in lists]:
        warn(
            f"{len(unused):,} references have no hypothesis, and count in no error rate: {_named(unused)}"
        )
    counts = (
        Levenshtein.distance(truths[key], each.text.split()) if key in truths else 0
        for key, group in lists.items()
        for each in group
    )
    words = np.array([len(truths.get(key, ())) for key in lists])
    return Errors(as_grid(lists, counts, np.inf), words, np.array([key in truths for key in lists]))


def summary(errors: Errors, before: NDArray[np.int64], after: NDArray[np.int64]) -> dict[str, Any]:
    """For two sets of choices. Also says the gain's bootstrap interval."""
    kept = np.flatnonzero(errors.has_reference)
    words, was, now = (
        errors.words[kept],
        errors.counts[kept, before[kept]],
        errors.counts[kept, after[kept]],
    )
    random = np.random.default_rng(0)
    draws = (random.integers(len(kept), size=len(kept)) for _ in range(RESAMPLES))
    gains = [100 * (was - now)[draw].sum() / max(1, words[draw].sum()) for draw in draws]
    low, high = np.percentile(gains, [2.5, 97.5])
    chosen = {"wer_before": was, "wer_after": now, "wer_oracle": errors.counts[kept].min(1)}
    rates = {name: float(100 * counts.sum() / words.sum()) for name, counts in chosen.items()}
    gain = rates["wer_before"] - rates["wer_after"]
    say(f"Gain: {gain:.2f} points; 95% bootstrap interval over utterances: {low:.2f} to {high:.2f}")
    return {"utterances": len(kept), "words": int(words.sum()), **rates}
