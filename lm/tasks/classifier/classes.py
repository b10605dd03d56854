"""What training needs of a classifier."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.corpus.store import Corpus
from lm.framework import tf
from lm.kernels.plan import Plan
from lm.parallel.replicas import Replicas
from lm.runs.report import Page
from lm.tasks.base import Training
from lm.tasks.classifier.batches import TextPipeline
from lm.tasks.classifier.passes import TextPass
from lm.tasks.classifier.pooling import ClassifierSpec, classifier_spec
from lm.tasks.classifier.reader import TextReader, accuracy
from lm.tensors import Params

SHOWN_TOKENS, MOST_CLASSES, MISTAKES = 240, 30, 20
"""In the report."""


class Classes(Training):
    spec: ClassifierSpec
    starts_trained = False
    figures = ("accuracy",)

    def __init__(self, config: Config, corpus: Corpus, replicas: Replicas) -> None:
        self.corpus, self.replicas, self._valid = corpus, replicas, corpus.examples("valid")
        words, eos = len(corpus.counts), corpus.tokenizer.eos
        self.spec = classifier_spec(config, words, len(corpus.classes))
        self.pipeline = TextPipeline(config, corpus.examples("train"), words, eos, replicas.count)
        self.head = f"{', '.join(self.spec.pooling)} pooling into {self.spec.classes:,} classes"
        self.validation_rows = config.eval_batch_size_per_gpu
        self._reader = TextReader(config, self.spec, eos, replicas.devices[0])

    def objective(self, plan: Plan, trained: Sequence[str]) -> TextPass:
        return TextPass(self.spec, plan, trained)

    @property
    def valid_tokens(self) -> int:
        return len(self._valid.ids)

    def headline(self, result: Mapping[str, Any]) -> str:
        return f"accuracy {result['accuracy']:.2%}"

    def validate(self, params: list[Params], most_tokens: int | None = None) -> dict[str, Any]:
        ids, ends, labels = self._valid
        count = 1 + np.searchsorted(ends, most_tokens or len(ids))
        some = self._valid._replace(
            ids=ids[: ends[:count][-1]], ends=ends[:count], labels=labels[:count]
        )
        return accuracy(self._reader, self.replicas, params, some, "valid")

    def for_the_report(self, params: Params) -> Page:
        with tf.device(self.replicas.devices[0]):
            log_probs = self._reader.log_probs(
                params, self._valid.texts(), lambda _: self.replicas.watchdog.beat()
            )
        guesses, chances = log_probs.argmax(1), np.exp(log_probs.max(1))
        classes, labels = self.corpus.classes, self._valid.labels
        wrong, mistakes = np.flatnonzero(guesses != labels), []
        for i in wrong[np.argsort(-chances[wrong], kind="stable")][:MISTAKES]:
            ids = self._valid.text(i)[:-1].tolist()
            text = self.corpus.tokenizer.decode(ids[:SHOWN_TOKENS]) + " ..." * (
                len(ids) > SHOWN_TOKENS
            )
            mistakes.append([classes[labels[i]], classes[guesses[i]], f"{chances[i]:.1%}", text])
        values = {
            "confusion": _confusion(classes, labels, guesses),
            "mistakes": mistakes,
            "wrong": len(wrong),
        }
        return Page("tasks/classifier/report.html", values)


def _confusion(
    classes: Sequence[str], labels: NDArray[np.int64], guesses: NDArray[np.int64]
) -> list[tuple[str, list[int]]]:
    """Past the commonest classes, the others share a row and a column."""
    counts = np.bincount(labels, minlength=len(classes))
    shown = np.sort(np.argsort(-counts, kind="stable")[:MOST_CLASSES])
    names = [classes[i] for i in shown] + ["(others)"] * (len(shown) < len(classes))
    places = np.full(len(classes), len(shown))
    places[shown] = np.arange(len(shown))
    matrix = np.zeros((len(names), len(names)), int)
    np.add.at(matrix, (places[labels], places[guesses]), 1)
    return list(zip(names, matrix.tolist(), strict=True))
