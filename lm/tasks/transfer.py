"""Start from another run's weights (`load_model`)."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.config.roles import Names
from lm.data.corpus.store import Corpus
from lm.data.text.tokenizer import Tokenizer
from lm.model.heads import Layout
from lm.model.spec import INPUT_TABLE, first_difference, initial_params, model_spec
from lm.model.weights import HostParams, Param
from lm.util.console import say, warn
from lm.util.errors import UserError


def check_shapes(wanted: Mapping[str, Param], found: HostParams) -> None:
    if difference := first_difference(wanted, found):
        name, ours, theirs = difference
        raise UserError(
            f"load_model's {name} is {theirs}, and this model's is {ours}. Use that run's model "
            "settings; without --config_file they are taken from it."
        )


def ids_before(before: Tokenizer, now: Tokenizer) -> NDArray[np.int64]:
    if list(before.tokens) == list(now.tokens):
        return np.arange(len(now))
    old_ids = np.array([before.index.get(token, -1) for token in now.tokens])
    say(f"{(old_ids >= 0).sum():,} of {len(old_ids):,} tokens are known to load_model.")
    return old_ids


def warn_of_changed_maths(source: Config, config: Config) -> None:
    """These change what the same weights compute, and their shapes do not show it."""
    names = Names("model.residual model.input_scale model.norm_epsilon")
    theirs = names.of(source)
    for name, ours in names.of(config).items():
        if theirs[name] != ours:
            warn(
                f"load_model was trained with another {name}, so its weights now compute "
                f"something else. To keep its model, give --{name}={str(theirs[name]).lower()}."
            )


def _same_words(
    before: Layout, now: Layout, old_ids: NDArray[np.int64]
) -> dict[str, NDArray[np.int64]]:
    """For each weight with an entry for each word: where each entry was, or -1. A word that moves to
    another adaptive cluster starts anew, since each cluster has a space of its own."""
    places = {INPUT_TABLE: old_ids}
    for old, new in zip(before.clusters, now.clusters, strict=False):
        was = old_ids[new.start : new.stop] - old.start
        was = np.where((was >= 0) & (was < old.size), was, -1)
        clusters = np.arange(now.classes(new) - new.size)  # The shortlist's entries for them.
        was = np.append(was, np.where(clusters < len(before.tail), old.size + clusters, -1))
        places[new.table] = places[new.bias] = was
    return places


def for_another_vocabulary(
    old: HostParams, words: Tokenizer, config: Config, corpus: Corpus
) -> HostParams:
    """`old` are for `words`. Those that the corpus has too keep their vectors."""
    old_spec = model_spec(config.model, len(words))
    check_shapes(old_spec.params, old)
    if list(words.tokens) == list(corpus.tokenizer.tokens):
        return old
    spec = model_spec(config.model, len(corpus.counts))
    new = initial_params(spec, corpus.counts, config.random_seed)
    places = _same_words(old_spec.layout, spec.layout, ids_before(words, corpus.tokenizer))
    for name in new.keys() & old.keys():
        if (was := places.get(name)) is None:
            new[name] = old[name]
        else:
            new[name][was >= 0] = old[name][was[was >= 0]]
    return new
