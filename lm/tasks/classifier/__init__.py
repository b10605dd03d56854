"""The classifier: it predicts a whole text's class."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lm.config import Config, merge
from lm.data.corpus.store import Corpus
from lm.model.heads import Layout
from lm.model.spec import INPUT_TABLE, initial_params, model_spec
from lm.model.weights import HostParams
from lm.runs.exported import ModelFolder
from lm.tasks.base import Task, Training
from lm.tasks.classifier.pooling import BIAS, KERNEL, ClassifierSpec, classifier_spec
from lm.tasks.transfer import check_shapes, ids_before, warn_of_unshaped_changes
from lm.util.console import say
from lm.util.tensors import Params

if TYPE_CHECKING:
    from lm.data.corpus.prepare import Reader
    from lm.parallel.replicas import Replicas


class ClassifierTask(Task):
    fixed_recipe = "lstm-classifier"

    def reader(self) -> Reader:
        from lm.tasks.classifier.labelled import LabelledText

        return LabelledText()

    def spec(self, vocab_size: int, classes: Sequence[str]) -> ClassifierSpec:
        return classifier_spec(self.config, vocab_size, len(classes))

    def starting_config(self, source: ModelFolder) -> Config:
        config = self.config
        fitted = merge.with_network_of(source.config, config)
        if fitted != config and source.path != Path(config.logdir or ""):
            also = ", and so is the tokenizer" if config.keep_tokenizer else ""
            say(f"The sizes and the cell are load_model's{also}.")
        tokenizer = source.config.tokenizer if config.keep_tokenizer else config.tokenizer
        return fitted.model_copy(update={"tokenizer": tokenizer})

    def starting_weights(
        self, source: ModelFolder, corpus: Corpus, replicas: Replicas | None = None
    ) -> HostParams:
        """The dense layer is new, unless the source has one for the same classes and pooling."""
        from lm.tasks.choice import for_use

        config = self.config
        warn_of_unshaped_changes(source.config, config)
        # This run's own choice of a checkpoint is about its own checkpoints.
        old = for_use(
            source, source.config, source.config.restore_best_checkpoint, replicas
        ).weights
        spec = classifier_spec(config, len(corpus.counts), len(corpus.classes))
        new = initial_params(spec, corpus.counts, config.random_seed)
        words = source.tokenizer
        kept = [layer.full_name(param) for layer in spec.layers for param in layer.params]
        same_head = source.classes == corpus.classes and KERNEL in old
        if same_head and source.config.classifier.pooling == spec.pooling:
            kept += [KERNEL, BIAS]
        found = HostParams({name: old[name] for name in kept if name in old})
        check_shapes({name: spec.params[name] for name in kept}, found)
        vectors = _word_vectors(old, model_spec(source.config.model, len(words)).layout)
        was = ids_before(words, corpus.tokenizer)
        new[INPUT_TABLE][was >= 0] = vectors[was[was >= 0]]
        return HostParams(new | found)

    def validation_settings(self) -> dict[str, Any]:
        return {}

    def validate(self, corpus: Corpus, replicas: Replicas, params: list[Params]) -> dict[str, Any]:
        from lm.tasks.classifier.training import TextReader, accuracy

        spec = self.spec(len(corpus.counts), corpus.classes)
        reader = TextReader(self.config, spec, corpus.tokenizer.eos, replicas.devices[0])
        return accuracy(reader, replicas, params, corpus.examples("valid"), "valid")

    def training(self, corpus: Corpus, replicas: Replicas) -> Training:
        from lm.tasks.classifier.training import ClassifierTraining

        return ClassifierTraining(self.config, corpus, replicas)


def _word_vectors(weights: HostParams, layout: Layout) -> NDArray[np.float32]:
    """In one table, also if they were tied or adaptive."""
    if INPUT_TABLE in weights:
        return weights[INPUT_TABLE]
    parts = [(weights[x.table][: x.size], weights.get(x.projection)) for x in layout.clusters]
    return np.concatenate([table if wider is None else table @ wider.T for table, wider in parts])
