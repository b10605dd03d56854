"""A trained classifier."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from lm.data.corpus.reading import text_value
from lm.data.text.tokenizer import warn_if_unknown
from lm.inference import inputs
from lm.inference.inputs import available_batches
from lm.storage import to_json
from lm.tasks.classifier import examples
from lm.tasks.classifier.examples import encode_document
from lm.tasks.classifier.pooling import classifier_spec
from lm.trained.arguments import checked
from lm.trained.base import OpenModel
from lm.util import machine
from lm.util.errors import UserError

if TYPE_CHECKING:
    from lm.inference.checkpoint_engine import ClassEngine

TEXTS_PER_BATCH = 2048
NOT_A_LANGUAGE_MODEL = (
    "It predicts classes, not text: use --mode=eval, infer or export, or `classify` from Python."
)


@dataclass(frozen=True, slots=True)
class Prediction:
    text: str
    label: str
    """The likeliest class."""
    probabilities: dict[str, float]
    """Of each class."""


class _NoSuchMethod(UserError, AttributeError):
    pass


class Classifier(OpenModel):
    """Made by `lm.load`."""

    noun = "a classifier"
    modes = frozenset({"eval", "infer", "export"})
    other_uses = NOT_A_LANGUAGE_MODEL

    _warned = False

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.folder.classes)

    def _from_checkpoint(self, weights: Mapping[str, Any], device: str) -> ClassEngine:
        from lm.inference.checkpoint_engine import ClassEngine

        return ClassEngine(self.config, self._tokenizer, len(self.classes), weights, device)

    def __getattr__(self, name: str) -> Any:
        raise _NoSuchMethod(f"A classifier has no `{name}`. {NOT_A_LANGUAGE_MODEL}")

    @checked
    def classify_stream(self, texts: Iterable[str]) -> Iterator[Prediction]:
        """`classify` for input of any length: results come in order, a batch at a time."""
        tokenizer = self._tokenizer
        numbered = enumerate(texts, 1)
        while some := list(itertools.islice(numbered, TEXTS_PER_BATCH)):
            plain = (text_value(text, "text", f"Item {number}") for number, text in some)
            ids = [encode_document(text, tokenizer) for text in plain]
            counts = np.bincount(np.concatenate(ids))
            self._warned = self._warned or warn_if_unknown(tokenizer, counts, "the input")
            classes = self.classes
            for (_, text), row in zip(some, np.exp(self._engine.classify(ids)), strict=True):
                probabilities = dict(zip(classes, row.tolist(), strict=True))
                yield Prediction(text, classes[row.argmax()], probabilities)

    @overload
    def classify(self, texts: str) -> Prediction: ...
    @overload
    def classify(self, texts: list[str]) -> list[Prediction]: ...
    @checked
    def classify(self, texts: str | list[str]) -> Prediction | list[Prediction]:
        """A text, or each of a list. No result depends on the other texts."""
        found = list(self.classify_stream([texts] if isinstance(texts, str) else texts))
        return found[0] if isinstance(texts, str) else found

    @checked
    def infer_lines(self, prompt: str | None, input: str | Path | None) -> Iterator[str]:
        if prompt is not None and not input:
            batches: Iterable[Iterable[str]] = [[text_value(prompt, "prompt", "The command")]]
        else:
            file = inputs.with_every_row(input)
            texts = (x.text for x in examples.read(file, self.config, labelled=False))
            batches = available_batches(texts, len) if file.is_pipe else [texts]
        found = itertools.chain.from_iterable(map(self.classify_stream, batches))
        return (to_json(dataclasses.asdict(each)) for each in found)

    @checked
    def evaluate(self, split: str = "valid", *, input: str | Path | None = None) -> dict[str, Any]:
        machine.require_tensorflow("A classifier's evaluations")
        config = self.config
        tokenizer = self._tokenizer
        from lm.tasks.classifier import labelled
        from lm.tasks.classifier.passes import TextReader, accuracy

        if input:
            texts = labelled.from_input(str(input), config, tokenizer, self.classes)
        else:
            texts = self.folder.as_run("Evaluation on a split").corpus.examples(split)
        warn_if_unknown(tokenizer, np.bincount(texts.ids), str(input or f"the {split} split"))
        spec = classifier_spec(config, len(tokenizer), len(self.classes))
        with self._on_replicas(config, spec) as (replicas, params):
            reader = TextReader(config, spec, tokenizer.eos, replicas.devices[0])
            result = accuracy(reader, replicas, params, texts, str(input or split))
        return self._evaluated(result, replicas, split == "test" and not input)
