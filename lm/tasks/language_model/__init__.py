"""The language model: it predicts each next token."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lm.config import Config
from lm.data.corpus.store import Corpus
from lm.model.spec import ModelSpec, model_spec
from lm.model.weights import HostParams
from lm.runs.exported import ModelFolder
from lm.tasks import transfer
from lm.tasks.base import Task, Training
from lm.util.errors import UserError
from lm.util.tensors import Params

if TYPE_CHECKING:
    from lm.data.corpus.prepare import Reader
    from lm.parallel.replicas import Replicas


class LanguageModelTask(Task):
    def reader(self) -> Reader:
        from lm.data.corpus.prepare import RUNNING_TEXT

        return RUNNING_TEXT

    def spec(self, vocab_size: int, classes: Sequence[str]) -> ModelSpec:
        return model_spec(self.config.model, vocab_size)

    def starting_config(self, source: ModelFolder) -> Config:
        if (theirs := source.config.task) != self.config.task:
            raise UserError(
                f"{source.path} holds a {theirs}, from which no language model can start. Give "
                f"--task={theirs}, or a language model's run."
            )
        return self.config

    def starting_weights(
        self, source: ModelFolder, corpus: Corpus, replicas: Replicas | None = None
    ) -> HostParams:
        from lm.tasks.choice import for_use

        transfer.warn_of_unshaped_changes(source.config, self.config)
        old = for_use(source, source.config, self.config.restore_best_checkpoint, replicas).weights
        return transfer.for_another_vocabulary(old, source.tokenizer, self.config, corpus)

    def validation_settings(self) -> dict[str, Any]:
        config = self.config
        return {
            "data.max_valid_tokens": config.data.max_valid_tokens,
            "data.sentences": config.data.sentences,
            "eval.streams": config.eval.streams,
            "eval.carry_state": config.eval.carry_state,
            "eval.bptt": None if config.eval.carry_state else config.eval.bptt or config.bptt,
        }

    def validate(self, corpus: Corpus, replicas: Replicas, params: list[Params]) -> dict[str, Any]:
        from lm.evaluation.perplexity import Evaluator, split_text

        spec = self.spec(len(corpus.counts), ())
        evaluator = Evaluator(self.config, spec, corpus.tokenizer.eos, replicas)
        return evaluator.evaluate(params, split_text(corpus, "valid", self.config))

    def training(self, corpus: Corpus, replicas: Replicas) -> Training:
        from lm.tasks.language_model.training import LanguageModelTraining

        return LanguageModelTraining(self.config, corpus, replicas)
