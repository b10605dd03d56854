"""Start from another run's weights (`load_model`)."""

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.console import say
from lm.corpus.store import Corpus
from lm.errors import UserError
from lm.model.network import model_spec
from lm.runs.folder import RunFolder
from lm.spec.initial import initial_params
from lm.spec.layout import Layout
from lm.spec.model import INPUT_TABLE
from lm.spec.params import HostParams


def _same_words(
    before: Layout, now: Layout, old_ids: NDArray[np.int64]
) -> dict[str, NDArray[np.int64]]:
    """For each weight with an entry for each word: where each entry was, or -1. A word that moves to
    another adaptive cluster starts anew, since each cluster has a space of its own."""
    places = {INPUT_TABLE: old_ids}
    for old, new in zip(before.bands, now.bands, strict=False):
        was = old_ids[new.start : new.stop] - old.start
        was = np.where((was >= 0) & (was < old.size), was, -1)
        clusters = np.arange(now.classes(new) - new.size)  # The shortlist's entries for them.
        was = np.append(was, np.where(clusters < len(before.clusters), old.size + clusters, -1))
        places[new.table] = places[new.bias] = was
    return places


def starting_weights(source: RunFolder, config: Config, corpus: Corpus) -> HostParams:
    old = source.read_model(config.restore_best_checkpoint).weights
    old_words = source.corpus.tokenizer
    old_spec = model_spec(config.model, len(old_words))
    wanted = {name: param.shape for name, param in old_spec.params.items()}
    found = {name: value.shape for name, value in old.items()}
    if differing := sorted(name for name in wanted | found if wanted.get(name) != found.get(name)):
        name = differing[0]
        raise UserError(
            f"load_model's {name} is {found.get(name, 'absent')}, and this model's is "
            f"{wanted.get(name, 'absent')}. Use that run's model settings; without --config_file "
            "they are taken from it."
        )
    if list(old_words.tokens) == list(corpus.tokenizer.tokens):
        return old
    spec = model_spec(config.model, len(corpus.counts))
    new = initial_params(spec, corpus.counts, config.random_seed)
    old_ids = np.array([old_words.index.get(token, -1) for token in corpus.tokenizer.tokens])
    places = _same_words(old_spec.layout, spec.layout, old_ids)
    for name in new.keys() & old.keys():
        if (was := places.get(name)) is None:
            new[name] = old[name]
        else:
            new[name][was >= 0] = old[name][was[was >= 0]]
    say(f"{(old_ids >= 0).sum():,} of {len(old_ids):,} tokens are known to load_model.")
    return new
