"""A classifier's training: where it starts, and what it reports."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.config import Config, merge
from lm.data.corpus.store import Corpus, Examples
from lm.kernels.plan import Plan
from lm.model.heads import Layout
from lm.model.spec import INPUT_TABLE, initial_params, model_spec
from lm.model.weights import HostParams
from lm.parallel.replicas import Replicas
from lm.runs.exported import ModelFolder
from lm.runs.report import Page
from lm.tasks import Task, choice
from lm.tasks.classifier.batches import TextPipeline
from lm.tasks.classifier.passes import TextPass, TextReader, accuracy
from lm.tasks.classifier.pooling import BIAS, KERNEL, ClassifierSpec, classifier_spec
from lm.tasks.transfer import check_shapes, ids_before, warn_of_changed_maths
from lm.util.console import say
from lm.util.framework import tf
from lm.util.tensors import Params

SHOWN_TOKENS, SHOWN_CLASSES, MISTAKES = 240, 30, 20
"""In the report."""


class ClassifierTask(Task):
    spec: ClassifierSpec
    figures = ("accuracy",)
    fixed_recipe = "lstm-classifier"

    def __init__(self, config: Config, corpus: Corpus, replicas: Replicas) -> None:
        super().__init__(config, corpus, replicas)
        self.head = f"{', '.join(self.spec.pooling)} pooling into {self.spec.classes:,} classes"
        self._reader = TextReader(config, self.spec, self.eos, replicas.devices[0])

    spec_for = staticmethod(classifier_spec)

    @staticmethod
    def starting_config(config: Config, source: ModelFolder) -> Config:
        fitted = merge.with_network_of(source.config, config)
        if fitted != config and source.path != Path(config.logdir or ""):
            also = ", and so is the tokenizer" if config.keep_tokenizer else ""
            say(f"The sizes and the cell are load_model's{also}.")
        tokenizer = source.config.tokenizer if config.keep_tokenizer else config.tokenizer
        return fitted.model_copy(update={"tokenizer": tokenizer})

    def starting_weights(self, source: ModelFolder) -> HostParams:
        """The dense layer is new, unless the source has one for the same classes and pooling."""
        config = self.config
        corpus = self.corpus
        spec = self.spec
        warn_of_changed_maths(source.config, config)
        # This run's own choice of a checkpoint is about its own checkpoints.
        setting = source.config.restore_best_checkpoint
        old = choice.for_use(source, source.config, setting, self.replicas).weights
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

    @cached_property
    def pipeline(self) -> TextPipeline:
        examples = self.corpus.examples("train")
        words = len(self.corpus.counts)
        return TextPipeline(self.config, examples, words, self.eos, self.replicas.count)

    @cached_property
    def _valid(self) -> Examples:
        return self.corpus.examples("valid")

    def objective(self, plan: Plan, trained: Sequence[str]) -> TextPass:
        return TextPass(self.spec, plan, trained)

    @property
    def valid_tokens(self) -> int:
        return len(self._valid.ids)

    def headline(self, result: Mapping[str, Any]) -> str:
        return f"accuracy {result['accuracy']:.2%}"

    def validate(self, params: list[Params], max_tokens: int | None = None) -> dict[str, Any]:
        ids, ends, labels = self._valid
        count = 1 + np.searchsorted(ends, max_tokens or len(ids))
        some = Examples(ids[: ends[:count][-1]], ends[:count], labels[:count])
        return accuracy(self._reader, self.replicas, params, some, "valid")

    def report_page(self, params: Params) -> Page:
        with tf.device(self.replicas.devices[0]):
            heartbeat = self.replicas.watchdog.heartbeat
            log_probs = self._reader.log_probs(params, self._valid.texts(), lambda _: heartbeat())
        predictions = log_probs.argmax(1)
        probs = np.exp(log_probs.max(1))
        classes = self.corpus.classes
        labels = self._valid.labels
        wrong = np.flatnonzero(predictions != labels)
        mistakes = []
        for i in wrong[np.argsort(-probs[wrong], kind="stable")][:MISTAKES]:
            ids = self._valid.text(i)[:-1].tolist()
            text = self.corpus.tokenizer.decode(ids[:SHOWN_TOKENS])
            text += " ..." if len(ids) > SHOWN_TOKENS else ""
            mistakes.append([classes[labels[i]], classes[predictions[i]], f"{probs[i]:.1%}", text])
        confusion = _confusion(classes, labels, predictions)
        values = {"confusion": confusion, "mistakes": mistakes, "wrong": len(wrong)}
        return Page("tasks/classifier/report.html", values)


def _confusion(
    classes: Sequence[str], labels: NDArray[np.int64], predictions: NDArray[np.int64]
) -> list[tuple[str, list[int]]]:
    """Past the commonest classes, the others share a row and a column."""
    counts = np.bincount(labels, minlength=len(classes))
    shown = np.sort(np.argsort(-counts, kind="stable")[:SHOWN_CLASSES])
    names = [classes[i] for i in shown] + (["(others)"] if len(shown) < len(classes) else [])
    places = np.full(len(classes), len(shown))
    places[shown] = np.arange(len(shown))
    matrix = np.zeros((len(names), len(names)), int)
    np.add.at(matrix, (places[labels], places[predictions]), 1)
    return list(zip(names, matrix.tolist(), strict=True))


def _word_vectors(weights: HostParams, layout: Layout) -> NDArray[np.float32]:
    """In one table, also if they were tied or adaptive."""
    if INPUT_TABLE in weights:
        return weights[INPUT_TABLE]
    parts = [(weights[x.table][: x.size], weights.get(x.projection)) for x in layout.clusters]
    return np.concatenate([table if wider is None else table @ wider.T for table, wider in parts])
