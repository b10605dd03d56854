"""What a run learns. A `Task` holds all that differs between a language model and a classifier.

The tasks import TensorFlow, so each is imported only when it is asked for.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from lm.config import Config
from lm.data.corpus.store import Corpus
from lm.model.spec import ModelSpec
from lm.model.weights import HostParams
from lm.runs.exported import ModelFolder
from lm.util.tensors import Params

if TYPE_CHECKING:
    from lm.data.batches import Pipeline
    from lm.data.corpus.prepare import Reader
    from lm.kernels.backward import Objective
    from lm.kernels.plan import Plan
    from lm.parallel.replicas import Replicas
    from lm.runs.report import Page


class Task(ABC):
    """On a corpus and on some replicas. Only its `pipeline` needs the training split."""

    figures: ClassVar[tuple[str, ...]]
    """Those of a validation that describe a checkpoint in the last line, besides its loss."""
    fixed_recipe: ClassVar[str | None] = None
    """The shipped config that stands in for `auto`, whose rules were fitted to language models."""
    starts_trained = False
    """Whether the first weights are a whole model, which training must beat."""
    head: str
    """What lies above the layers, for the summary."""

    def __init__(self, config: Config, corpus: Corpus, replicas: Replicas) -> None:
        self.config = config
        self.corpus = corpus
        self.replicas = replicas
        self.eos = corpus.tokenizer.eos
        self.spec = self.spec_for(config, len(corpus.counts), len(corpus.classes))
        self.validation_rows = config.eval_batch_size_per_gpu

    @staticmethod
    @abstractmethod
    def spec_for(config: Config, vocab_size: int, classes: int) -> ModelSpec: ...

    @staticmethod
    @abstractmethod
    def starting_config(config: Config, source: ModelFolder) -> Config:
        """For a run that is to start from that one's weights."""

    @abstractmethod
    def starting_weights(self, source: ModelFolder) -> HostParams: ...

    @staticmethod
    def validation_settings(config: Config) -> dict[str, Any]:
        """By dotted name. Validation losses can be compared if these are the same."""
        return {}

    @property
    @abstractmethod
    def pipeline(self) -> Pipeline[Any]: ...

    @property
    @abstractmethod
    def valid_tokens(self) -> int: ...

    @abstractmethod
    def objective(self, plan: Plan, trained: Sequence[str]) -> Objective:
        """Differentiated with respect to the weights named in `trained`."""

    @abstractmethod
    def validate(self, params: list[Params], max_tokens: int | None = None) -> dict[str, Any]:
        """`params` are on each local device. The result has a `loss`."""

    @abstractmethod
    def headline(self, result: Mapping[str, Any]) -> str: ...

    @abstractmethod
    def report_page(self, params: Params) -> Page:
        """Only the chief calls this."""


def task_type(config: Config) -> type[Task]:
    from lm.tasks.classifier.task import ClassifierTask
    from lm.tasks.language_model import LanguageModelTask

    return ClassifierTask if config.task == "classifier" else LanguageModelTask


def task_for(config: Config, corpus: Corpus, replicas: Replicas) -> Task:
    return task_type(config)(config, corpus, replicas)


def reader_for(config: Config) -> Reader:
    """How the task's text is prepared, which needs no TensorFlow."""
    if config.task == "classifier":
        from lm.tasks.classifier.labelled import LabelledText

        return LabelledText()
    from lm.data.corpus.prepare import Reader

    return Reader()
