"""Start from another run's weights (`load_model`)."""

import numpy as np

from lm.config import Config
from lm.console import say
from lm.corpus.store import Corpus
from lm.errors import UserError
from lm.model import weights as model_weights
from lm.model.weights import HostWeights
from lm.runs.folder import RunFolder
from lm.spec.layout import Layout, layout


def _copy_words(
    old: HostWeights, new: HostWeights, layouts: tuple[Layout, Layout], old_ids: np.ndarray
) -> None:
    """`old_ids[i]` is the source's id for word i, or -1. A word that moves to another adaptive
    cluster starts anew, since each cluster has a space of its own."""
    if "input/table" in new:
        new["input/table"][old_ids >= 0] = old["input/table"][old_ids[old_ids >= 0]]
    for before, now in zip(*(each.bands for each in layouts), strict=False):
        rows = old_ids[now.start : now.stop] - before.start
        kept = np.flatnonzero((rows >= 0) & (rows < before.size))
        for name in {f"output/table{now.suffix}", f"output/bias{now.suffix}"} & set(new) & set(old):
            new[name][kept] = old[name][rows[kept]]


def starting_weights(source: RunFolder, config: Config, corpus: Corpus) -> HostWeights:
    old = source.checkpoints.read_model(config.restore_best_checkpoint).arrays
    old_words = source.corpus.tokenizer
    old_layout = layout(source.config.model, len(old_words))
    wanted = model_weights.shapes(config.model, layout(config.model, len(old_words)))
    found = {name: value.shape for name, value in old.items()}
    if differing := sorted(name for name in wanted | found if wanted.get(name) != found.get(name)):
        name = differing[0]
        raise UserError(
            f"load_model's {name} is {found.get(name, 'absent')}, and this model's is "
            f"{wanted.get(name, 'absent')}. Use that run's model settings; without --config_file "
            "they are taken from it."
        )
    if list(old_words.tokens) == list(corpus.tokenizer.tokens):
        return {name: old[name] for name in wanted}
    new_layout = layout(config.model, len(corpus.counts))
    new = model_weights.initial(config.model, new_layout, corpus.counts, config.random_seed)
    old_ids = np.array([old_words.index.get(token, -1) for token in corpus.tokenizer.tokens])
    _copy_words(old, new, (old_layout, new_layout), old_ids)
    say(f"{(old_ids >= 0).sum():,} of {len(old_ids):,} tokens are known to load_model.")
    by_word = ("input/table", "output/table", "output/bias")
    return new | {k: v for k, v in old.items() if k in new and not k.startswith(by_word)}
