"""What the rest of the code may ask of a task.

A task's methods import what they need when they are called: the runtime reads configs, and has none
of the packages that preparing and training take.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from lm.config import Config
from lm.data.corpus.store import Corpus
from lm.model.spec import ModelSpec
from lm.model.weights import HostParams
from lm.runs.exported import ModelFolder
from lm.util.tensors import Params, State, Tensor

if TYPE_CHECKING:
    from lm.data.batches import Microbatch, Pipeline, Sample
    from lm.data.corpus.prepare import Reader
    from lm.kernels.backward import GradientSink
    from lm.kernels.plan import Plan
    from lm.model.dropout import Dropout
    from lm.parallel.replicas import Replicas
    from lm.runs.report import Page


class Task(ABC):
    fixed_recipe: ClassVar[str | None] = None
    """The shipped config that stands in for `auto`, whose rules were fitted to language models."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def reader(self) -> Reader: ...

    @abstractmethod
    def spec(self, vocab_size: int, classes: Sequence[str]) -> ModelSpec: ...

    @abstractmethod
    def starting_config(self, source: ModelFolder) -> Config:
        """Its config, if it is to start from that run's weights."""

    @abstractmethod
    def starting_weights(
        self, source: ModelFolder, corpus: Corpus, replicas: Replicas | None = None
    ) -> HostParams:
        """`replicas` validate a checkpoint of `source`, if that is needed to choose one."""

    @abstractmethod
    def validation_settings(self) -> dict[str, Any]:
        """By dotted name. Validation losses can be compared if these are the same."""

    @abstractmethod
    def validate(self, corpus: Corpus, replicas: Replicas, params: list[Params]) -> dict[str, Any]:
        """As training does, but with no need of the training split."""

    @abstractmethod
    def training(self, corpus: Corpus, replicas: Replicas) -> Training: ...


class Passed(Protocol):
    @property
    def losses(self) -> Tensor: ...
    @property
    def gradients(self) -> Params: ...
    @property
    def state(self) -> State: ...


class Objective(Protocol):
    def __call__(
        self,
        params: Params,
        part: Microbatch[Tensor],
        sample: Sample[Tensor] | None,
        state: State,
        dropout: Dropout,
        weight: Tensor,
        sink: GradientSink | None = None,
        /,
    ) -> Passed:
        """The forward and backward pass. The gradients are of the sum of `weight` times each loss."""


class Training(ABC):
    """A task on a corpus and on some replicas."""

    spec: ModelSpec
    pipeline: Pipeline[Any]
    head: str
    """What lies above the layers, for the summary."""
    starts_trained: bool
    """Whether the first weights are a whole model, which training must beat."""
    validation_rows: int
    figures: tuple[str, ...]
    """Those of a validation that describe a checkpoint in the last line, besides its loss."""

    @abstractmethod
    def objective(self, plan: Plan, trained: Sequence[str]) -> Objective: ...

    @property
    @abstractmethod
    def valid_tokens(self) -> int: ...

    @abstractmethod
    def validate(self, params: list[Params], most_tokens: int | None = None) -> dict[str, Any]:
        """`params` are on each local device. The result has a `loss`."""

    @abstractmethod
    def headline(self, result: Mapping[str, Any]) -> str: ...

    @abstractmethod
    def for_the_report(self, params: Params) -> Page:
        """Only the chief calls this."""
